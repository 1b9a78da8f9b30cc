"""Routes tokens as Megatron does, by a map that marks each token's experts.

Without `drop_and_pad`, every token has the same number of experts, and the indices give the row of each choice. With
it, every expert has the same number of rows, and the indices give the token of each row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, Unspecified


class _Choices(NamedTuple):
    """The row, the token and the expert of each choice. The experts are known only from a map."""

    rows: Tensor
    tokens: Tensor
    experts: Tensor | None

    def weights(self, probs: Tensor) -> Tensor:
        """Return each choice's entry of a tensor that has one for each token and expert."""
        return probs[self.tokens, self._known_experts]

    def spread(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the tensor by token and expert that has a value for each choice, and zeros elsewhere."""
        return values.new_zeros(shape).index_put((self.tokens, self._known_experts), values)

    def summed(self, values: Tensor, tokens: int) -> Tensor:
        """Return the sum of each token's choices."""
        return values.new_zeros(tokens, values.shape[1]).index_add(0, self.tokens, values)

    @property
    def _known_experts(self) -> Tensor:
        if self.experts is None:
            raise NotModelled("the reference does not model `probs` without `routing_map`")
        return self.experts


def _unpadded(rows: Tensor, tokens: int, routing_map: Tensor | None) -> _Choices:
    per_token = len(rows) // tokens
    if len(rows) % tokens or (routing_map is not None and (routing_map.bool().sum(1) != per_token).any()):
        raise NotModelled("the reference models only a `routing_map` that gives every token the same number of experts")
    experts = None if routing_map is None else routing_map.nonzero()[:, 1]
    return _Choices(rows.long(), torch.arange(len(rows), device=rows.device) // per_token, experts)


def _padded(rows: Tensor, tokens: Tensor, by_expert: Tensor | None) -> _Choices:
    return _Choices(
        rows.long(), tokens.long(), None if by_expert is None else rows.long() * by_expert.shape[1] // len(rows)
    )


def _choices(indices: Tensor, tokens: int, routing_map: Tensor | None, drop_and_pad: bool) -> _Choices:
    if drop_and_pad:
        return _padded(torch.arange(len(indices), device=indices.device), indices, routing_map)
    return _unpadded(indices, tokens, routing_map)


def permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor | Unspecified, Tensor]:
    """Return the tokens and their weights sorted by expert, and the indices."""
    count, by_expert = len(tokens) if num_out_tokens is None else num_out_tokens, routing_map.bool().T
    if drop_and_pad:
        indices = (~by_expert).byte().argsort(stable=True)[:, : count // len(by_expert)].flatten()
    else:
        indices = by_expert.nonzero()[:, 1].argsort(stable=True)
        if len(indices) != count // len(tokens) * len(tokens):
            raise NotModelled("the reference does not model a `num_out_tokens` that differs from the map's choices")
    choices = _choices(indices, len(tokens), routing_map, drop_and_pad)
    order = choices.rows.argsort()
    return (
        tokens[choices.tokens[order]],
        Unspecified() if probs is None else choices.weights(probs)[order],
        indices.int(),
    )


def permute_grad(
    permuted_token_out_grad: Tensor,
    probs_grad: Tensor | None,
    sorted_indices: Tensor,
    routing_map: Tensor,
    experts_num: int,
    tokens_num: int,
    drop_and_pad: bool,
) -> tuple[Tensor, Tensor | Unspecified]:
    """Sum the gradients of each token's copies, and put those of the weights back in their places."""
    choices = _choices(sorted_indices, tokens_num, routing_map, drop_and_pad)
    of_tokens = choices.summed(permuted_token_out_grad[choices.rows], tokens_num)
    if probs_grad is None:
        return of_tokens, Unspecified()
    return of_tokens, choices.spread(probs_grad[choices.rows], (tokens_num, experts_num))


def unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool = False,
) -> Tensor:
    """Sum each token's expert outputs with their weights."""
    choices = _choices(sorted_indices, restore_shape[0], routing_map, drop_and_pad)
    rows = permuted_tokens[choices.rows]
    return choices.summed(rows if probs is None else rows * choices.weights(probs)[:, None], restore_shape[0])


def unpermute_and_save(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool = False,
) -> list[Tensor | Unspecified]:
    """Do the same, and also return the weights of the choices and, if padded, the rows in the order of their tokens."""
    merged = unpermute(permuted_tokens, sorted_indices, restore_shape, probs, routing_map, drop_and_pad)
    choices, (tokens, rows) = (
        _choices(sorted_indices, len(merged), routing_map, drop_and_pad),
        sorted_indices.sort(stable=True),
    )
    order: list[Tensor | Unspecified] = [rows.to(tokens.dtype), tokens] if drop_and_pad else [Unspecified()] * 2
    return [merged, *order, Unspecified() if probs is None else choices.weights(probs)]


def unpermute_grad(
    unpermuted_tokens_grad: Tensor,
    out_index: Tensor,
    permuted_token_id: Tensor,
    routing_map: Tensor | None,
    permuted_tokens: Tensor | None,
    probs: Tensor | None,
    drop_and_pad: bool,
    restore_shape: Sequence[int],
) -> tuple[Tensor, Tensor | Unspecified]:
    """Compute the gradients of the experts' outputs and of their weights."""
    if drop_and_pad:
        choices = _padded(out_index, permuted_token_id, routing_map)
    else:
        choices = _unpadded(out_index, len(unpermuted_tokens_grad), routing_map)
    grads, order = unpermuted_tokens_grad[choices.tokens], choices.rows.argsort()
    if probs is None or permuted_tokens is None:
        return grads[order], Unspecified()
    of_weights = choices.spread((grads * permuted_tokens[choices.rows]).sum(1), probs.shape)
    return (grads * choices.weights(probs)[:, None])[order], of_weights
