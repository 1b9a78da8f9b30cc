"""Screens a whole output on its device for the elements that are most likely wrong, so that they can be sliced.

The indices that it finds stay on the device, so nothing waits.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.matmul_operands import MatmulOperands
from msprobe_lite.operators.slicing.gather import gather, memory_order

# By dimension of the output: distinct indices, the most suspicious first.
OutlierIndices = dict[int, Tensor]

# Some devices upcast a tensor before they sum it, so no reduction takes more elements than this at once.
_CHUNK_ELEMENTS = 1 << 25
# Enough rows or columns to hold a wrong tile, and some correct elements beside it.
_OUTLIER_COUNT = 20
_TINY = torch.finfo(torch.float32).tiny


def find_extreme(output: Tensor) -> OutlierIndices:
    """Return the index of a NaN, or else of the largest magnitude."""
    order = memory_order(output)  # an NPU would first copy a tensor that is not contiguous
    return {order[dim]: index for dim, index in _find_extreme(output.permute(order)).items()}


def _find_extreme(output: Tensor) -> OutlierIndices:
    longest = max(range(output.dim()), key=output.shape.__getitem__)
    others = [dim for dim in range(output.dim()) if dim != longest]
    if not others:
        ends = torch.stack([output.argmax(), output.argmin()]).clamp_(0, len(output) - 1)
        return {0: ends.index_select(0, _top_indices(gather(output, {0: ends}).abs(), 1))}
    found = {longest: _top_indices(torch.maximum(output.amax(others), -output.amin(others)), 1)}
    flat = _top_indices(gather(output, {longest: found[longest]}).abs().flatten(), 1)
    for dim in reversed(others):
        found[dim], flat = flat % output.shape[dim], flat // output.shape[dim]
    return found


def find_matmul_outliers(output: Tensor, operands: MatmulOperands) -> OutlierIndices:
    """Return the batch member, rows and columns of a matmul's output that are most likely wrong.

    The rows are those whose sums differ most from `left @ right.sum(-1)`. They are then computed again, and the columns
    are those in which the two results differ most.
    """
    left, right, shape = operands.left, operands.right, output.shape
    sums = _row_sums(right)
    expected = _scaled(_by_rows(lambda chunk: chunk.to(sums.dtype) @ sums, left, upcasts=True), operands.alpha)
    bias = None if operands.bias is None else operands.bias.expand(shape)
    if bias is not None:
        expected.add_(_distinct_row_sums(bias), alpha=operands.beta)
    norms = _by_rows(lambda chunk: torch.linalg.vector_norm(chunk, 2, -1, True, dtype=_sum_dtype(chunk)), output)
    # A row's norm sets its rounding error. A row that is wrongly all zeros ranks first.
    errors = (_distinct_row_sums(output) - expected).abs_().div_(norms.add_(_TINY)).squeeze(-1)
    found = {}
    for dim in range(output.dim() - 2):
        found[dim] = member = _top_indices(errors.flatten(1).amax(1), 1)
        rank = output.dim()
        errors = _batch_member(errors, member, errors.dim())
        output, left, right, bias = (_batch_member(each, member, rank) for each in (output, left, right, bias))
    rows = _top_indices(errors, _OUTLIER_COUNT)
    # Transposed, so that a fault in the kernel does not hit the same elements again.
    again = _scaled((right.mT @ gather(left, {0: rows}).mT).mT.to(sums.dtype), operands.alpha)
    if bias is not None:
        again.add_(gather(bias, {0: rows}), alpha=operands.beta)
    differences = (gather(output, {0: rows}) - again).abs_() / (again.abs().mean(1, keepdim=True) + 1e-30)
    return found | {len(shape) - 2: rows, len(shape) - 1: _top_indices(differences.amax(0), _OUTLIER_COUNT)}


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _batch_member(batch: Any, index: Tensor, rank: int) -> Any:
    """Select along the first dimension. None, and a tensor that is broadcast up to `rank`, stay as they are."""
    if batch is None or batch.dim() < rank:
        return batch
    return (batch if len(batch) == 1 else gather(batch, {0: index}))[0]


def _row_sums(matrix: Tensor) -> Tensor:
    return _by_rows(lambda chunk: chunk.sum(-1, keepdim=True, dtype=_sum_dtype(chunk)), matrix)


def _distinct_row_sums(matrix: Tensor) -> Tensor:
    """Return the row sums, but only one if the rows are an expanded bias."""
    return _row_sums(matrix if matrix.stride(-2) else matrix[..., :1, :])


def _by_rows(reduce: Callable[[Tensor], Tensor], matrix: Tensor, *, upcasts: bool = False) -> Tensor:
    """Reduce the rows, a few at a time if that may need an upcast copy of them. CUDA's reductions need none."""
    if matrix.numel() <= _CHUNK_ELEMENTS or (matrix.is_cuda and not upcasts):
        return reduce(matrix)
    chunks = matrix.split(max(1, _CHUNK_ELEMENTS * matrix.shape[-2] // matrix.numel()), -2)
    return torch.cat([reduce(chunk) for chunk in chunks], -2)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else factor * tensor


def _top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the highest scores. A NaN counts as the highest of all."""
    indices = scores.float().nan_to_num(math.inf, 3e38).topk(min(count, len(scores))).indices
    # The device under test may return an index that is out of range, which would crash the next kernel.
    return indices.clamp_(0, len(scores) - 1)
