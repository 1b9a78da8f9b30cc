"""How a tensor lies along the axes of a cut, and the gather that takes a piece of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.records.call import Relation, span_of

Arguments = dict[str, Any]
Indices = dict[str, Tensor]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Every device gathers these. Any other dtype is gathered as integers of its size: a refusal can end an NPU's job.
_GATHERED_AS_THEY_ARE = frozenset(
    {*_INTEGERS.values(), torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128}
)


class Misfit(Exception):
    """A tensor is not as the rule expects it."""


class Blocks(NamedTuple):
    """Each index of the axis stands for `size` neighbours, as a head does where heads and width share a dimension."""

    axis: str
    size: int


# An entry for each dimension: an axis's name or `Blocks` where it is cut, and else its length, or None where that
# can be read from the tensor. Dimensions after the last entry are whole. In an argument's layout, a leading `...`
# aligns the rest with the last dimensions. A dimension of length 1 is broadcast, and stays.
Layout = tuple[Any, ...]
WHOLE: Layout = ()


def along(entry: Any) -> Blocks | None:
    return Blocks(entry, 1) if isinstance(entry, str) else entry if isinstance(entry, Blocks) else None


def numbered(shape: Sequence[int], whole: Sequence[int] = (), name: str = "axis") -> Layout:
    """An axis for each dimension but those in `whole`."""
    kept = {dim % len(shape) for dim in whole} if shape else ()
    return tuple(size if dim in kept else f"{name}{dim}" for dim, size in enumerate(shape))


def require(condition: object) -> None:
    if not condition:
        raise Misfit("the rule does not cover this call")


def view_of(tensor: Tensor) -> tuple[Any, ...]:
    storage = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    bits = (tensor.is_conj(), tensor.is_neg())
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, bits


@dataclass
class Piece:
    """What a rule's functions are given while a piece is gathered."""

    # Those of the whole call. Empty while the result is gathered.
    arguments: Arguments
    axes: dict[str, int]
    indices: Indices

    def size(self, entry: Any) -> Any:
        if (cut := along(entry)) is None:
            return entry
        return cut.size * (self.indices[cut.axis].shape[0] if cut.axis in self.indices else self.axes[cut.axis])

    def sizes(self, layout: Layout) -> list[int]:
        return [self.size(entry) for entry in layout]

    def index(self, axis: str, device: torch.device) -> Tensor:
        return self.indices[axis].to(device) if axis in self.indices else torch.arange(self.axes[axis], device=device)

    def take(self, tensor: Tensor, layout: Layout) -> Tensor:
        """A new tensor, unless the layout cuts nothing off."""
        chosen = {dim: cut for dim, entry in enumerate(layout) if (cut := along(entry)) and cut.axis in self.indices}
        shape, picks = tensor.shape, {}
        for dim, (axis, block) in chosen.items():
            length = self.axes[axis] * block
            if dim < len(shape) and shape[dim] == 1 != length:
                continue
            # An index out of range would stop the device.
            if dim >= len(shape) or shape[dim] != length:
                raise Misfit(f"a tensor of shape {tuple(tensor.shape)} does not have the expected axis `{axis}`")
            picks[dim] = (self.indices[axis].to(tensor.device), block)
        if not picks:
            return tensor
        values = _gathered_blocks(tensor, picks)
        return values.detach().requires_grad_() if tensor.requires_grad else values


def spread(index: Tensor, block: int) -> Tensor:
    return index if block == 1 else (index[:, None] * block + torch.arange(block, device=index.device)).flatten()


def unexpanded(tensor: Tensor) -> Tensor:
    """Returns a view in which each broadcast dimension has length 1."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


def memory_order(tensor: Tensor) -> list[int]:
    """Returns the dimensions, outermost first. Permuted so, a dense tensor is contiguous."""
    strides = tensor.stride()
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def gathered(tensor: Tensor, picks: dict[int, Tensor]) -> Tensor:
    """Returns a copy that has only the picked indices of some dimensions. Its dimensions keep their order in memory.

    It reads through one `index_select` on a contiguous view. An NPU copies the whole of any other source first, and
    its `index` refuses some dtypes and is slow with several indices.
    """
    shape = [len(picks[dim]) if dim in picks else size for dim, size in enumerate(tensor.shape)]
    if 0 in shape:
        return tensor.new_empty(shape)
    source = unexpanded(tensor)
    picks = {dim: index for dim, index in picks.items() if source.shape[dim] > 1 or tensor.shape[dim] == 1}
    if not picks:
        return source.clone().expand(shape)
    if source.dtype not in _GATHERED_AS_THEY_ARE:
        source = source.view(_INTEGERS[source.element_size()])
    order = memory_order(source)
    values = _selected(source.permute(order), {order.index(dim): index for dim, index in picks.items()})
    values = values.permute([order.index(dim) for dim in range(len(order))])
    values = values if values.dtype == tensor.dtype else values.view(tensor.dtype)
    values = values.contiguous() if tensor.is_contiguous() else values  # some kernels insist on it
    return values if values.shape == tuple(shape) else values.expand(shape)


def _gathered_blocks(tensor: Tensor, picks: dict[int, tuple[Tensor, int]]) -> Tensor:
    """Each index picks a block of neighbours. A block gets a dimension of its own, so that it is copied as one row."""
    split = [dim for dim, (_, block) in picks.items() if block > 1]
    for dim in reversed(split):
        tensor = torch.unflatten(tensor, dim, (-1, picks[dim][1]))
    values = gathered(tensor, {dim + sum(other < dim for other in split): index for dim, (index, _) in picks.items()})
    for dim in split:
        values = values.flatten(dim, dim + 1)
    return values


def _selected(source: Tensor, picks: dict[int, Tensor]) -> Tensor:
    """Gathers from a tensor whose dimensions are in memory order."""
    if len(picks) == 1 and source.is_contiguous():
        return source.index_select(*next(iter(picks.items())))
    sizes, strides = source.shape, source.stride()
    # The last dimensions that are whole and contiguous are copied as rows, if each row starts at a multiple of a row.
    outer, width = len(sizes), 1
    while outer - 1 not in picks and (sizes[outer - 1] == 1 or strides[outer - 1] == width):
        outer, width = outer - 1, width * sizes[outer - 1]
    if any(stride % width for size, stride in zip(sizes[:outer], strides, strict=False) if size > 1):
        outer, width = len(sizes), 1
    count, terms = span_of(sizes, strides) // width, []
    # With one offset for each element, the offsets would outweigh the values in 64 bits.
    dtype = torch.int32 if width == 1 and count < 1 << 31 else torch.int64
    for dim in range(outer):
        step = strides[dim] // width if sizes[dim] > 1 else 1
        if dim in picks:
            terms.append(picks[dim].to(dtype) if step == 1 else picks[dim].to(dtype) * step)
        elif sizes[dim] > 1:
            terms.append(torch.arange(0, sizes[dim] * step, step, dtype=dtype, device=source.device))
    rows = reduce(lambda earlier, term: earlier.unsqueeze(-1) + term, terms).flatten()
    memory = source.as_strided((count, width), (width, 1)) if width > 1 else source.as_strided((count,), (1,))
    return memory.index_select(0, rows).view([len(picks[dim]) if dim in picks else n for dim, n in enumerate(sizes)])


@dataclass(frozen=True, eq=False)
class Made:
    """In place of a layout, for a tensor of the piece that is no plain gather."""

    function: Callable[[Piece, Tensor], Tensor]
    # Of the new tensor, with every length given.
    layout: Layout
    # Whether that layout also leads back to the elements of the whole tensor.
    traceable: bool = False
    # "slice" if it may be put back at those elements, with no change to the outputs of the piece.
    relation: Relation = "other"


class Derived(NamedTuple):
    """An axis whose indices follow from the others', as the rows of a table follow from the tokens."""

    # Its indices must be in range, and need not be distinct.
    function: Callable[[Piece], Tensor]
    # Their number is the product of these entries.
    how_many: Layout
    # Of the whole axis.
    length: int


def stretch(start: int, end: int, length: int, device: torch.device) -> Derived:
    """The part of an axis that the host has chosen."""
    require(0 <= start < end <= length)
    return Derived(lambda piece: torch.arange(start, end, device=device), (end - start,), length)


@dataclass
class Plan:
    """What a rule says of one cut."""

    # By name: a layout, a `Made`, or for a list one of these or a list of them. A tensor of more than one element
    # that is left out spoils the plan, since nobody knows how it lies; but `out=` tensors lie as the outputs do.
    inputs: dict[str, Any]
    # For each flattened result a layout with every length given, a `Made`, or None if the cut does not give it.
    outputs: Sequence[Any]
    # Other arguments to replace: by a value, or by a function of the piece.
    plain: Arguments = field(default_factory=dict)
    # The lengths that no argument shows.
    axes: dict[str, int] = field(default_factory=dict)
    derived: dict[str, Derived] = field(default_factory=dict)
    # The axis that is best taken whole.
    row: Any = None
    # Whether the piece takes only this position of each list.
    position: int | None = None


def sized(layout: Layout) -> Callable[[Piece], list[int]]:
    return lambda piece: piece.sizes(layout)


def counted(entry: Any) -> Callable[[Piece], int]:
    return lambda piece: piece.size(entry)


def last_of(layout: Layout) -> Any:
    return layout[-1] if layout else None


# For scratch space, whose contents mean nothing to the judge.
EMPTIED = Made(lambda piece, tensor: tensor.new_empty(0), (0,))
