"""Computes torch's fused attention, which has one operator for each backend.

Tensors are [batch, heads, tokens, width]. The references of all attention take two arguments that no operator has:

- `token_positions`, for a slice that holds only some tokens of its sequence. See `TokenPositions`.
- `kept_weights`, for a call with dropout. It is [batch, heads, queries, keys], and True where a weight was kept.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import HiddenDropout, PartialOutput, Unspecified

TOKEN_POSITIONS, KEPT_WEIGHTS = "token_positions", "kept_weights"
# Where the queries and the keys lie in their sequence, and how many more keys than queries the whole sequence has.
# Chosen tokens have a tensor of positions, and consecutive ones only the position of the first.
TokenPositions = Sequence[Any]

# A row in which every key has a finite bias near this or lower is meant to be masked. Kernels differ on its output.
MASKING_BIAS = -9984.0


def repeat_kv_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Repeat each head of a key or a value once for every query head in its group."""
    group = query.shape[-3] // tensor.shape[-3]
    return tensor if group == 1 else tensor.repeat_interleave(group, -3)


def sum_over_head_groups(grad: Tensor, tensor: Tensor) -> Tensor:
    """Sum a gradient over each group of query heads, so that it has as many heads as `tensor`."""
    return torch.unflatten(grad, -3, (tensor.shape[-3], -1)).sum(-3)


def positions_in_sequence(scores: Tensor, token_positions: TokenPositions | None) -> tuple[Tensor, Tensor, int]:
    """Return the queries' positions as a column, the keys' as a row, and how many more keys the sequence has."""
    queries, keys = scores.shape[-2:]
    *given, extra_keys = token_positions or (0, 0, keys - queries)
    row, column = (
        each if isinstance(each, Tensor) else torch.arange(each, each + count, device=scores.device)
        for each, count in zip(given, (queries, keys), strict=True)
    )
    return row[:, None], column, extra_keys


def complete_sums(token_positions: TokenPositions | None) -> tuple[bool, bool]:
    """Return whether a slice has all that its queries' gradient sums over, and all that its keys' gradient does."""
    queries, keys, _ = token_positions or (0, 0, 0)
    return not isinstance(keys, Tensor), not isinstance(queries, Tensor)


def dropped(weights: Tensor, kept: Tensor | None, keep_probability: float) -> Tensor:
    """Apply dropout to the weights or to their gradient. Without a mask they stay as they are."""
    return weights if kept is None else weights * kept / keep_probability


def _scores(
    query: Tensor,
    key: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
    from_end: bool,
    token_positions: TokenPositions | None,
) -> Tensor:
    """Return the scaled scores with the bias added, and -inf where a key is masked."""
    scores = scale * query @ repeat_kv_heads(key, query).mT
    if bias is not None:
        scores = scores.masked_fill(~bias, -math.inf) if bias.dtype == torch.bool else scores + bias
    if is_causal:
        row, column, extra_keys = positions_in_sequence(scores, token_positions)
        scores.masked_fill_(column > row + (extra_keys if from_end else 0), -math.inf)
    return scores


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _without_padding(statistic: Tensor, query: Tensor) -> Tensor:
    """Return one statistic for each query. Backends pad the token dimension, or add one of length 1 after it."""
    return statistic.flatten(query.dim() - 2)[..., : query.shape[-2]]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    compute_log_sumexp: bool = True,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
    *,
    causal_from_end: bool,
    token_positions: TokenPositions | None = None,
    kept_weights: Tensor | None = None,
) -> list[PartialOutput]:
    """Compute the output and its log-sum-exp, with grouped heads, a bias, a causal mask and dropout.

    With `causal_from_end`, the causal mask aligns the last query with the last key, not the first with the first.
    """
    bias = attn_mask if attn_bias is None else attn_bias
    scores = _scores(query, key, bias, is_causal, _scale(query, scale), causal_from_end, token_positions)
    top = scores.amax(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(top == -math.inf, 0)  # a fully masked row attends to nothing
    weights = dropped(weights, kept_weights, 1 - dropout_p)
    masked_by_bias = (top <= MASKING_BIAS / 2) & (bias is not None)
    output = PartialOutput(weights @ repeat_kv_heads(value, query), ignored=masked_by_bias & top.isfinite())
    statistic = PartialOutput(
        scores.logsumexp(-1), lambda got: _without_padding(got, query), (masked_by_bias | top.isinf()).squeeze(-1)
    )
    return [output, statistic] if compute_log_sumexp else [output]


def scaled_dot_product_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    grad_out: Tensor | None = None,
    grad_out_: Tensor | None = None,
    attn_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    grad_input_mask: list[bool] | None = None,
    *,
    causal_from_end: bool,
    token_positions: TokenPositions | None = None,
    kept_weights: Tensor | None = None,
    **_random_state_and_packing: Any,
) -> list[Tensor | Unspecified]:
    """Compute the gradients from the saved output and log-sum-exp, with dropout."""
    if dropout_p and kept_weights is None:
        raise HiddenDropout
    grad = grad_out if grad_out is not None else grad_out_
    assert grad is not None
    bias, scale = attn_mask if attn_bias is None else attn_bias, _scale(query, scale)
    scores = _scores(query, key, bias, is_causal, scale, causal_from_end, token_positions)
    # In place, because allocating takes longer than computing for a slice of a long sequence.
    masked = scores == -math.inf
    weights = scores.sub_(_without_padding(logsumexp, query).unsqueeze(-1)).exp_().masked_fill_(masked, 0)
    grad_weights = dropped(grad @ repeat_kv_heads(value, query).mT, kept_weights, 1 - dropout_p)
    grad_scores = grad_weights.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)
    of_queries, of_keys = complete_sums(token_positions)
    grads: list[Tensor | Unspecified] = [Unspecified()] * 3
    if of_queries:
        grads[0] = scale * grad_scores @ repeat_kv_heads(key, query)
    if of_keys:
        grads[1] = sum_over_head_groups(scale * grad_scores.mT @ query, key)
        grads[2] = sum_over_head_groups(dropped(weights, kept_weights, 1 - dropout_p).mT @ grad, value)
    return [*grads, grad_scores] if grad_input_mask and grad_input_mask[3] else grads


def visible_draws(
    query: Tensor,
    key: Tensor,
    kept_weights: Tensor,
    is_causal: bool = False,
    *,
    causal_from_end: bool,
    token_positions: TokenPositions | None = None,
    **_others: Any,
) -> Tensor:
    """Return the elements of `kept_weights` that the causal mask does not hide."""
    scores = _scores(query[..., :0], key[..., :0], None, is_causal, 1, causal_from_end, token_positions)
    return kept_weights[scores == 0]
