"""Copies chosen indices of a large tensor on its device, without copying the whole tensor first."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.records.call import storage_span

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Every device can gather these. Other dtypes are gathered as integers of the same size, because an unsupported dtype
# can end the job on an NPU.
_GATHERABLE_DTYPES = frozenset(
    {*_INTEGERS.values(), torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128}
)

Shape = tuple[int, ...]
# The offsets that gathers have computed on the device. Tensors of one layout, gathered at the same indices, share them.
OffsetCache = dict[Any, tuple[Tensor, Any]]
# With one offset for each element, more 64-bit offsets than this would take too much memory.
_MAX_WIDE_OFFSETS = 1 << 14


def expand_blocks(index: Tensor, block: int) -> Tensor:
    """Return the indices of the elements in the chosen blocks. Blocks [0, 2] of size 2 give [0, 1, 4, 5]."""
    return index if block == 1 else (index[:, None] * block + torch.arange(block, device=index.device)).flatten()


def without_broadcast(tensor: Tensor) -> Tensor:
    """Return a view in which each broadcast dimension has length 1."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


def memory_order(tensor: Tensor) -> list[int]:
    """Return the dimensions by decreasing stride. A dense tensor that is permuted in this order is contiguous."""
    return _by_decreasing_stride(tensor.stride())


class GatherPlan(NamedTuple):
    """How to gather from any tensor of one shape and layout, given the number of indices of each dimension.

    It reads through one `index_select` on a contiguous view. An NPU copies the whole of any other source first, and
    its `index` refuses some dtypes and is slow with several indices.
    """

    # Those of the result. A broadcast dimension keeps its stride of 0.
    shape: Shape
    strides: Shape
    # The shape and strides of the contiguous view. None if that is the tensor itself.
    source: tuple[Shape, Shape] | None
    # The dimension of the view that is selected from.
    dim: int
    # The terms of an offset, outermost first: a dimension, its step, and its length or None if it has indices.
    terms: tuple[tuple[int, int, int | None], ...]
    offset_dtype: torch.dtype
    # The shape and strides of what `index_select` returns, and its number of elements.
    selected: tuple[Shape, Shape]
    numel: int

    def select(self, tensor: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the result's memory, in the shape `selected`. The tensor must have its `gather_dtype`."""
        source = tensor if self.source is None else tensor.as_strided(*self.source)
        return torch.index_select(source, self.dim, index, out=out)

    def source_index(self, indices: dict[int, Tensor], cache: OffsetCache, device: torch.device) -> Tensor:
        """Return the index for `select`, given the indices of the tensor's dimensions."""
        if len(self.terms) == 1 and self.terms[0][1:] == (1, None):
            return indices[self.terms[0][0]]
        key = (self.terms, self.offset_dtype, *map(id, indices.values()), *indices)
        if key not in cache:
            total = None
            for dim, step, length in self.terms:
                if length is not None:
                    term = torch.arange(0, length * step, step, dtype=self.offset_dtype, device=device)
                else:
                    term = (
                        indices[dim] if indices[dim].dtype == self.offset_dtype else indices[dim].to(self.offset_dtype)
                    )
                    term = term if step == 1 else term * step
                total = term if total is None else total.unsqueeze(-1) + term
            assert total is not None
            cache[key] = total.view(-1), indices  # the indices stay alive, so that their ids are not used again
        return cache[key][0]


def gather_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of this dtype are gathered."""
    return dtype if dtype in _GATHERABLE_DTYPES else _INTEGERS[dtype.itemsize]


def plan_gather(tensor: Tensor, indices: dict[int, Tensor]) -> GatherPlan | None:
    """Return the plan, or None if the result is empty or only broadcast dimensions are indexed."""
    return _plan(tensor.shape, tensor.stride(), tuple([(dim, index.numel()) for dim, index in indices.items()]))


def gather(tensor: Tensor, indices: dict[int, Tensor], offsets: OffsetCache | None = None) -> Tensor:
    """Return a copy that has only the given indices of some dimensions, in the same memory order."""
    if (plan := plan_gather(tensor, indices)) is None:
        shape = [len(indices[dim]) if dim in indices else size for dim, size in enumerate(tensor.shape)]
        return tensor.new_empty(shape) if 0 in shape else without_broadcast(tensor).clone().expand(shape)
    dtype = gather_dtype(tensor.dtype)
    source = tensor if dtype == tensor.dtype else tensor.view(dtype)
    values = plan.select(source, plan.source_index(indices, {} if offsets is None else offsets, tensor.device))
    values = values if plan.selected == (plan.shape, plan.strides) else values.as_strided(plan.shape, plan.strides)
    return values if dtype == tensor.dtype else values.view(tensor.dtype)


def gather_blocks(tensor: Tensor, blocks: dict[int, tuple[Tensor, int]], offsets: OffsetCache | None = None) -> Tensor:
    """Gather blocks of adjacent elements. For each dimension, `blocks` has their indices and their size."""
    # A block gets a dimension of its own, so that it is copied as one row.
    split = [dim for dim, (_, size) in blocks.items() if size > 1]
    for dim in reversed(split):
        tensor = torch.unflatten(tensor, dim, (-1, blocks[dim][1]))
    indices = {dim + sum(other < dim for other in split): index for dim, (index, _) in blocks.items()}
    values = gather(tensor, indices, offsets)
    for dim in split:
        values = values.flatten(dim, dim + 1)
    return values


@lru_cache(maxsize=4096)
def _plan(full_shape: Shape, strides: Shape, index_counts: tuple[tuple[int, int], ...]) -> GatherPlan | None:
    counts = dict(index_counts)
    shape = tuple(counts.get(dim, size) for dim, size in enumerate(full_shape))
    broadcast = {dim for dim, size in enumerate(full_shape) if size > 1 and not strides[dim]}
    if 0 in shape or counts.keys() <= broadcast:
        return None
    order = _by_decreasing_stride(strides)
    is_contiguous = _is_dense(full_shape, strides, range(len(shape)))
    if is_contiguous and any(full_shape[dim] == 1 for dim in counts):
        order = [*range(len(shape))]  # some kernels require that the result is contiguous too
    order = [dim for dim in order if dim not in broadcast]
    dense_strides = dict(zip(order, _row_major([shape[dim] for dim in order]), strict=True))
    result_strides = tuple(dense_strides.get(dim, 0) for dim in range(len(shape)))
    indexed, sizes = [dim for dim in order if dim in counts], [full_shape[dim] for dim in order]
    terms: list[tuple[int, int, int | None]]
    if len(indexed) == 1 and _is_dense(full_shape, strides, order):
        source, along, terms = tuple(sizes), order.index(indexed[0]), [(indexed[0], 1, None)]
        selected, offset_dtype = tuple(shape[dim] for dim in order), torch.int64
    else:
        outer, width = _rows(full_shape, strides, order, counts)
        steps = {dim: strides[dim] // width if full_shape[dim] > 1 else 1 for dim in outer}
        terms = [
            (dim, steps[dim], None if dim in counts else shape[dim]) for dim in outer if dim in counts or shape[dim] > 1
        ]
        rows, taken = storage_span(full_shape, strides) // width, math.prod(shape[dim] for dim in outer)
        source, selected, along = ((rows, width), (taken, width), 0) if width > 1 else ((rows,), (taken,), 0)
        offset_dtype = torch.int32 if width == 1 and taken > _MAX_WIDE_OFFSETS and rows < 1 << 31 else torch.int64
    view = None if is_contiguous and source == full_shape and order == sorted(order) else (source, _row_major(source))
    layout = (selected, _row_major(selected))
    return GatherPlan(shape, result_strides, view, along, tuple(terms), offset_dtype, layout, math.prod(selected))


def _rows(shape: Shape, strides: Shape, order: list[int], indexed: dict[int, int]) -> tuple[list[int], int]:
    """Return the dimensions that need offsets, and the number of adjacent elements that one offset copies.

    The last dimensions that are whole and contiguous are copied as rows, if each row starts at a multiple of a row.
    """
    outer, width = [*order], 1
    while outer[-1] not in indexed and (shape[outer[-1]] == 1 or strides[outer[-1]] == width):
        width *= shape[outer.pop()]
    return (order, 1) if any(strides[dim] % width for dim in outer if shape[dim] > 1) else (outer, width)


def _by_decreasing_stride(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _is_dense(shape: Shape, strides: Shape, order: Sequence[int]) -> bool:
    """Return whether these dimensions, in this order, make a contiguous tensor."""
    expected = _row_major([shape[dim] for dim in order])
    return all(shape[dim] == 1 or strides[dim] == stride for dim, stride in zip(order, expected, strict=True))
