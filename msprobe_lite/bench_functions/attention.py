"""Torch's fused attention, which has an operator for each backend. Tensors are [batch, heads, sequence, width]."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import HiddenDropout, Partly, bench

# A row whose keys all have a finite bias below this was meant to be hidden; kernels differ on what it then holds.
_HIDING_BIAS = -9984.0


def per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def per_key_head(grad: Tensor, tensor: Tensor) -> Tensor:
    return torch.unflatten(grad, -3, (tensor.shape[-3], -1)).sum(-3)


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, is_causal: bool, scale: float, from_end: bool) -> Tensor:
    scores = scale * query @ per_query_head(key, query).mT
    if bias is not None:
        scores = scores.masked_fill(~bias, -math.inf) if bias.dtype == torch.bool else scores + bias
    if is_causal:
        queries, keys = scores.shape[-2:]
        later = scores.new_ones(queries, keys, dtype=torch.bool).triu(1 + (keys - queries if from_end else 0))
        scores = scores.masked_fill(later, -math.inf)
    return scores


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _per_row(statistic: Tensor, query: Tensor) -> Tensor:
    """Backends pad the sequence axis, or add one of length 1 after it."""
    return statistic.flatten(query.dim() - 2)[..., : query.shape[-2]]


def attention(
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
) -> list[Partly]:
    """The output and its log-sum-exp, with grouped heads, a bias or a causal mask; not dropout."""
    bias = attn_mask if attn_bias is None else attn_bias
    scores = _scores(query, key, bias, is_causal, _scale(query, scale), causal_from_end)
    top = scores.amax(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(top == -math.inf, 0)  # a fully masked row attends to nothing
    faint = (top <= _HIDING_BIAS / 2) & (bias is not None)
    output = Partly(weights @ per_query_head(value, query), free=faint & top.isfinite())
    statistic = Partly(scores.logsumexp(-1), lambda got: _per_row(got, query), (faint | top.isinf()).squeeze(-1))
    return [output, statistic] if compute_log_sumexp else [output]


def attention_backward(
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
    **_random_state_and_packing: Any,
) -> list[Tensor]:
    """From the output and the log-sum-exp that it is given; not dropout."""
    if dropout_p:
        raise HiddenDropout
    grad = grad_out if grad_out is not None else grad_out_
    assert grad is not None
    bias, scale = attn_mask if attn_bias is None else attn_bias, _scale(query, scale)
    scores = _scores(query, key, bias, is_causal, scale, causal_from_end)
    weights = (scores - _per_row(logsumexp, query).unsqueeze(-1)).exp().masked_fill(scores == -math.inf, 0)
    grad_scores = weights * (grad @ per_query_head(value, query).mT - (grad * out).sum(-1, keepdim=True))
    grads = [
        scale * grad_scores @ per_query_head(key, query),
        per_key_head(scale * grad_scores.mT @ query, key),
        per_key_head(weights.mT @ grad, value),
    ]
    return [*grads, grad_scores] if grad_input_mask and grad_input_mask[3] else grads


_BACKENDS = "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention fused_attention_overrideable"
for _backend in _BACKENDS.split():
    _from_end = _backend == "flash_attention"
    bench(f"aten::_scaled_dot_product_{_backend}")(partial(attention, causal_from_end=_from_end))
    bench(f"aten::_scaled_dot_product_{_backend}_backward")(partial(attention_backward, causal_from_end=_from_end))
