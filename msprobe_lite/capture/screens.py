"""Cheap passes over a whole output that say where to look. What they find stays on the device."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.factors import Factors
from msprobe_lite.operators.slicing.layouts import gathered, memory_order

# By dimension of the output: distinct indices, the most suspect first.
Suspects = dict[int, Tensor]

# Some devices widen a tensor before they sum it, so no pass takes more elements at once.
_CHUNK = 1 << 25
# Enough to hold a wrong tile, and some right elements beside it.
_WORST = 20


def extreme_of(output: Tensor) -> Suspects:
    """A NaN, or else the largest magnitude."""
    order = memory_order(output)
    return {order[dim]: index for dim, index in _extreme_of(output.permute(order)).items()}


def _extreme_of(output: Tensor) -> Suspects:
    """The dimensions are in memory order, since an NPU first copies a tensor that is not contiguous."""
    longest = max(range(output.dim()), key=output.shape.__getitem__)
    others = [dim for dim in range(output.dim()) if dim != longest]
    if not others:
        ends = torch.stack([output.argmax(), output.argmin()]).clamp_(0, len(output) - 1)
        return {0: ends.index_select(0, _ranked(gathered(output, {0: ends}).abs(), 1))}
    found = {longest: _ranked(torch.maximum(output.amax(others), -output.amin(others)), 1)}
    flat = _ranked(gathered(output, {longest: found[longest]}).abs().flatten(), 1)
    for dim in reversed(others):
        found[dim], flat = flat % output.shape[dim], flat // output.shape[dim]
    return found


def worst_of_product(output: Tensor, factors: Factors) -> Suspects:
    """The rows whose sums disagree most with `left @ right.sum(-1)`, and the columns that a second product doubts."""
    left, right, shape = factors.left, factors.right, output.shape
    sums = torch.cat([part.sum(-1, keepdim=True, dtype=_wide(part)) for part in _chunks(right)], -2)
    due = factors.alpha * torch.cat([part.to(sums.dtype) @ sums for part in _chunks(left)], -2)
    term = None if factors.term is None else factors.term.expand(shape)
    if term is not None:
        due += factors.beta * _row_sums(term)
    sizes = torch.cat([torch.linalg.vector_norm(part, 2, -1, True, dtype=_wide(part)) for part in _chunks(output)], -2)
    # Against the row's own size, since that sets its rounding. A row that should not be zero and is comes first.
    doubts = ((_row_sums(output) - due).abs() / (sizes + torch.finfo(torch.float32).tiny)).squeeze(-1)
    found = {}
    for dim in range(output.dim() - 2):
        found[dim] = _ranked(doubts.flatten(1).amax(1), 1)
        doubts, output, left, right, term = (
            _member(tensor, found[dim], rank)
            for tensor, rank in zip(
                (doubts, output, left, right, term), [doubts.dim(), *[output.dim()] * 4], strict=True
            )
        )
    rows = _ranked(doubts, _WORST)
    # Transposed, so that a kernel's fault does not fall on the same elements again.
    again = factors.alpha * (right.mT @ gathered(left, {0: rows}).mT).mT.to(sums.dtype)
    if term is not None:
        again += factors.beta * gathered(term, {0: rows})
    gaps = (gathered(output, {0: rows}) - again).abs_() / (again.abs().mean(1, keepdim=True) + 1e-30)
    return found | {len(shape) - 2: rows, len(shape) - 1: _ranked(gaps.amax(0), _WORST)}


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _member(batch: Any, index: Tensor, rank: int) -> Any:
    if batch is None or batch.dim() < rank:
        return batch
    return (batch if len(batch) == 1 else gathered(batch, {0: index}))[0]


def _row_sums(matrix: Tensor) -> Tensor:
    if not matrix.stride(-2):  # a bias
        matrix = matrix[..., :1, :]
    return torch.cat([part.sum(-1, keepdim=True, dtype=_wide(part)) for part in _chunks(matrix)], -2)


def _chunks(matrix: Tensor) -> Iterator[Tensor]:
    yield from matrix.split(max(1, _CHUNK * matrix.shape[-2] // matrix.numel()), -2)


def _ranked(scores: Tensor, count: int) -> Tensor:
    # The device is under test, and an index out of range would stop it.
    best = scores.float().nan_to_num(math.inf, 3e38).topk(min(count, len(scores))).indices
    return best.clamp_(0, len(scores) - 1)
