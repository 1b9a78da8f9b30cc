"""Computes attention for one sequence, one tile of keys at a time. Tensors are [heads, tokens, width]."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.primitives import row_sum, tiled_matmul, to_fp32

_TILE = 16


@dataclass(frozen=True)
class AttentionInputs:
    """The inputs of one sequence."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    masked: Tensor | None = None
    # For each weight, 0 if it is dropped, and else 1 / keep_prob.
    kept: Tensor | None = None

    def tiles(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | int]]:
        """Yield each tile's keys and values for every query head, its scores, and its part of `kept`."""
        heads = torch.arange(len(self.query)) * len(self.key) // len(self.query)
        for start in range(0, self.key.shape[1], _TILE):
            span = slice(start, start + _TILE)
            key, value = self.key[heads, span], self.value[heads, span]
            scores = self.matmul(self.query, key.mT) * self.scale
            if self.masked is not None:
                scores.masked_fill_(self.masked[..., span], -math.inf)
            yield key, value, scores, 1 if self.kept is None else self.kept[..., span]

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiply in the query's dtype, like the cube unit, which rounds weights and their gradients first."""
        return tiled_matmul(left.to(self.query.dtype), right, may_use_hf32=False)


def flash_forward(sequence: AttentionInputs) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, each row's largest score, and each row's sum of weights."""
    rows = sequence.query.shape[:2]
    row_max = torch.full((*rows, 1), torch.finfo(torch.float32).min, dtype=torch.float32)
    total, mixed = torch.zeros_like(row_max), row_max.new_zeros(*rows, sequence.value.shape[-1])
    for _, value, scores, kept in sequence.tiles():
        before, row_max = row_max, torch.maximum(row_max, scores.amax(-1, keepdim=True))
        rescale, weights = (before - row_max).exp(), (scores - row_max).exp()
        total = total * rescale + row_sum(weights)
        mixed = mixed * rescale + sequence.matmul(weights * kept, value)
    return (mixed / total.clamp(min=1)).to(sequence.query.dtype), row_max, total


def flash_backward(sequence: AttentionInputs, dy: Tensor, out: Tensor, row_max: Tensor, total: Tensor) -> list[Tensor]:
    """Return the gradients of the query, the key and the value."""
    mean = row_sum(to_fp32(dy) * to_fp32(out))
    dq, dks, dvs = row_max.new_zeros(sequence.query.shape), [], []
    for key, value, scores, kept in sequence.tiles():
        weights = (scores - row_max).exp() / total.where(total > 0, 1)
        of_scores = weights * (sequence.matmul(dy, value.mT) * kept - mean)
        dq += sequence.matmul(of_scores, key)
        dks.append(sequence.matmul(of_scores.mT, sequence.query))
        dvs.append(sequence.matmul((weights * kept).mT, dy))
    dk, dv = (torch.cat(tiles, 1).unflatten(0, (len(sequence.key), -1)).sum(1) for tiles in (dks, dvs))
    return [dq * sequence.scale, dk * sequence.scale, dv]
