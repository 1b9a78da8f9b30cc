"""How a tensor lies along the axes of a cut, and the gather that takes a piece of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.records.call import Relation

Arguments = dict[str, Any]
Indices = dict[str, Tensor]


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
        shape, picks = list(tensor.shape), {}
        for dim, (axis, block) in chosen.items():
            length = self.axes[axis] * block
            if dim < len(shape) and shape[dim] == 1 != length:
                continue
            # An index out of range would stop the device.
            if dim >= len(shape) or shape[dim] != length:
                raise Misfit(f"a tensor of shape {tuple(tensor.shape)} does not have the expected axis `{axis}`")
            shape[dim] = self.indices[axis].shape[0] * block
            if tensor.stride(dim) or tensor.shape[dim] == 1:
                picks[dim] = spread(self.indices[axis].to(tensor.device), block)
        if not picks and tuple(shape) == tensor.shape:
            return tensor
        values = _gathered(_unexpanded(tensor), picks)
        values = values if values.shape == tuple(shape) else values.expand(shape)
        return values.detach().requires_grad_() if tensor.requires_grad else values


def spread(index: Tensor, block: int) -> Tensor:
    return index if block == 1 else (index[:, None] * block + torch.arange(block, device=index.device)).flatten()


def _unexpanded(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


def _gathered(tensor: Tensor, picks: dict[int, Tensor]) -> Tensor:
    if not picks:
        return tensor.clone()
    if tensor.element_size() == 1 and tensor.is_floating_point():  # not every device indexes fp8
        return _gathered(tensor.view(torch.uint8), picks).view(tensor.dtype)
    dims = list(picks)
    key: list[Any] = [slice(None)] * (dims[-1] + 1)
    for later, dim in enumerate(reversed(dims)):
        key[dim] = picks[dim].reshape(-1, *[1] * later) if later else picks[dim]
    values = tensor[tuple(key)]
    # Indexed dimensions that are not neighbours come out in front.
    if dims[-1] - dims[0] >= len(dims):
        values = values.movedim(tuple(range(len(dims))), tuple(dims))
    return values.contiguous() if tensor.is_contiguous() else values  # some kernels insist on it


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
