"""Attention for one sequence, a tile of keys at a time. Tensors are [heads, tokens, width]."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.units import product, row_sum, widened

_TILE = 16


@dataclass(frozen=True)
class Sequence:
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    hidden: Tensor | None = None
    # For each weight, 0 if it is dropped, and else 1 / keep_prob.
    kept: Tensor | None = None

    def tiles(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | int]]:
        """Keys and values for each query head, their scores, and their part of `kept`."""
        heads = torch.arange(len(self.query)) * len(self.key) // len(self.query)
        for start in range(0, self.key.shape[1], _TILE):
            span = slice(start, start + _TILE)
            key, value = self.key[heads, span], self.value[heads, span]
            scores = self.times(self.query, key.mT) * self.scale
            if self.hidden is not None:
                scores.masked_fill_(self.hidden[..., span], -math.inf)
            yield key, value, scores, 1 if self.kept is None else self.kept[..., span]

    def times(self, left: Tensor, right: Tensor) -> Tensor:
        """The cube takes the query's dtype alone, so weights and their gradients are rounded on their way in."""
        return product(left.to(self.query.dtype), right, may_use_hf32=False)


def attend(sequence: Sequence) -> tuple[Tensor, Tensor, Tensor]:
    """The result, each row's largest score, and its sum of weights."""
    rows = sequence.query.shape[:2]
    peak = torch.full((*rows, 1), torch.finfo(torch.float32).min, dtype=torch.float32)
    total, mixed = torch.zeros_like(peak), peak.new_zeros(*rows, sequence.value.shape[-1])
    for _, value, scores, kept in sequence.tiles():
        before, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        fading, weights = (before - peak).exp(), (scores - peak).exp()
        total = total * fading + row_sum(weights)
        mixed = mixed * fading + sequence.times(weights * kept, value)
    return (mixed / total.clamp(min=1)).to(sequence.query.dtype), peak, total


def differentiate(sequence: Sequence, dy: Tensor, out: Tensor, peak: Tensor, total: Tensor) -> list[Tensor]:
    """The gradients of the query, the key and the value."""
    mean = row_sum(widened(dy) * widened(out))
    dq, dks, dvs = peak.new_zeros(sequence.query.shape), [], []
    for key, value, scores, kept in sequence.tiles():
        weights = (scores - peak).exp() / total.where(total > 0, 1)
        of_scores = weights * (sequence.times(dy, value.mT) * kept - mean)
        dq += sequence.times(of_scores, key)
        dks.append(sequence.times(of_scores.mT, sequence.query))
        dvs.append(sequence.times((weights * kept).mT, dy))
    dk, dv = (torch.cat(tiles, 1).unflatten(0, (len(sequence.key), -1)).sum(1) for tiles in (dks, dvs))
    return [dq * sequence.scale, dk * sequence.scale, dv]
