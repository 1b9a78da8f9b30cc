"""Defines what a slicing rule returns: a plan that names the axes of a call and says how each tensor uses them.

An *axis* is something that a slice can take a subset of, such as "row" or "head". A *layout* describes one tensor, with
one entry for each dimension:

- an axis's name, or `Blocks`, where the dimension is sliced;
- otherwise its length, or None where the length can be read from the tensor.

Dimensions after the last entry stay whole. In an argument's layout, a leading `...` aligns the other entries with the
last dimensions. A dimension of length 1 is broadcast, and is not sliced.

Example:
    A rule for `mm`. Some rows of `self` and some columns of `mat2` give that block of the output::

        def mm(args: BoundArguments) -> Iterator[SlicePlan]:
            yield SlicePlan({"self": ("row", None), "mat2": (None, "column")}, outputs=[("row", "column")])
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.gather import OffsetCache, gather_blocks
from msprobe_lite.records.call import SliceRelation

# For each axis that is not taken whole, the indices that a slice takes.
Indices = dict[str, Tensor]
Layout = tuple[Any, ...]
WHOLE: Layout = ()


class NotSliceable(Exception):
    """Raised when a call or a tensor does not have the form that its slicing rule expects."""


def require(condition: object) -> None:
    """Raise `NotSliceable` unless the condition holds."""
    if not condition:
        raise NotSliceable("the rule does not cover this call")


class Blocks(NamedTuple):
    """A layout entry in which each index of the axis stands for `size` adjacent elements.

    For example, a dimension that holds heads of width 64 is `Blocks("head", 64)`.
    """

    axis: str
    size: int


def sliced_axis(entry: Any) -> Blocks | None:
    """Return a layout entry as `Blocks`, or None if its dimension is not sliced."""
    return Blocks(entry, 1) if isinstance(entry, str) else entry if isinstance(entry, Blocks) else None


def axis_per_dim(shape: Sequence[int], whole: Sequence[int] = (), name: str = "axis") -> Layout:
    """Return a layout that gives each dimension an axis of its own, except the dimensions in `whole`."""
    kept = {dim % len(shape) for dim in whole} if shape else ()
    return tuple(size if dim in kept else f"{name}{dim}" for dim, size in enumerate(shape))


def with_entry(layout: Layout, dim: int, entry: Any) -> Layout:
    """Return the layout with the entry of one dimension replaced."""
    entries = list(layout)
    entries[dim] = entry
    return tuple(entries)


def last_axis(layout: Layout) -> Any:
    """Return the last entry of a layout, or None for a scalar's."""
    return layout[-1] if layout else None


@dataclass
class SliceContext:
    """The slice that is being gathered, as the functions in a plan see it."""

    # The arguments of the whole call. Empty while the result is gathered.
    arguments: Arguments
    # The full length of each axis.
    axes: dict[str, int]
    indices: Indices
    offsets: OffsetCache = field(default_factory=dict)
    # What the plan's functions have computed on the device and share, by names of their own.
    memo: dict[str, Any] = field(default_factory=dict)

    def size(self, entry: Any) -> Any:
        """Return the length in the slice of the dimension that has this layout entry."""
        if (blocks := sliced_axis(entry)) is None:
            return entry
        axis = blocks.axis
        return blocks.size * (self.indices[axis].shape[0] if axis in self.indices else self.axes[axis])

    def sizes(self, layout: Layout) -> list[int]:
        """Return the shape in the slice of the tensor that has this layout."""
        return [self.size(entry) for entry in layout]

    def index(self, axis: str, device: torch.device) -> Tensor:
        """Return the indices that the slice takes of an axis, also when it takes them all."""
        return self.indices[axis].to(device) if axis in self.indices else torch.arange(self.axes[axis], device=device)

    def gather(self, tensor: Tensor, layout: Layout) -> Tensor:
        """Return the slice of a tensor: a copy, or the tensor itself if the slice takes all of it."""
        if not (chosen := self.chosen_blocks(tensor, layout)):
            return tensor
        values = gather_blocks(tensor, chosen, self.offsets)
        return values.detach().requires_grad_() if tensor.requires_grad else values

    def chosen_blocks(self, tensor: Tensor, layout: Layout) -> dict[int, tuple[Tensor, int]]:
        """Return, for each dimension that is not taken whole, the indices of its blocks and their size."""
        shape, device, chosen = tensor.shape, tensor.device, {}
        for dim, (axis, size) in sliced_dims(layout):
            if axis not in self.indices:
                continue
            length = self.axes[axis] * size
            if dim < len(shape) and shape[dim] == 1 != length:
                continue
            # An index out of range would stop the device.
            if dim >= len(shape) or shape[dim] != length:
                raise NotSliceable(f"a tensor of shape {tuple(shape)} does not have the expected axis `{axis}`")
            index = self.indices[axis]
            chosen[dim] = (index if index.device == device else index.to(device), size)
        return chosen


@lru_cache(maxsize=4096)
def sliced_dims(layout: Layout) -> tuple[tuple[int, Blocks], ...]:
    """Return each sliced dimension of a layout, with its axis."""
    return tuple((dim, blocks) for dim, entry in enumerate(layout) if (blocks := sliced_axis(entry)))


def sliced_shape(layout: Layout) -> Callable[[SliceContext], list[int]]:
    """Return an override for an argument that holds the shape of a tensor with this layout."""
    return lambda context: context.sizes(layout)


def sliced_length(entry: Any) -> Callable[[SliceContext], int]:
    """Return an override for an argument that holds the length of a dimension with this entry."""
    return lambda context: context.size(entry)


@dataclass(frozen=True, eq=False)
class Computed:
    """Replaces a layout for a tensor whose slice needs more than a gather, such as renumbered indices."""

    # Takes the whole call's tensor, and returns the slice's.
    function: Callable[[SliceContext, Tensor], Tensor]
    # The layout of the new tensor, with every length given.
    layout: Layout
    # Whether that layout also maps the new tensor's elements back to the whole tensor's.
    traceable: bool = False
    # "slice" if the new tensor can be written back to those elements without changing the slice's outputs.
    relation: SliceRelation = "other"


# For a tensor whose contents do not affect the result, such as a workspace.
EMPTY = Computed(lambda context, tensor: tensor.new_empty(0), (0,))


class DerivedAxis(NamedTuple):
    """An axis whose indices follow from those of other axes, as an embedding's rows follow from the tokens."""

    # Returns the indices. They must be in range, and may repeat.
    function: Callable[[SliceContext], Tensor]
    # The number of indices is the product of these entries.
    count_layout: Layout
    # The full length of the axis.
    length: int


def fixed_range(start: int, end: int, length: int, device: torch.device) -> DerivedAxis:
    """Return an axis of which every slice takes the indices from `start` up to `end`."""
    require(0 <= start < end <= length)
    return DerivedAxis(lambda context: torch.arange(start, end, device=device), (end - start,), length)


@dataclass
class SlicePlan:
    """One way to slice a call. A rule yields several if its outputs need different slices.

    Attributes:
        inputs: For each tensor argument a layout or a `Computed`; for a list, one for all its tensors or one for each.
            A call that has any other tensor of more than one element is not sliced. An `out=` tensor needs no entry
            if it has the layout of its output and is passed in that order.
        outputs: For each flattened result a layout with every length given, a `Computed`, or None if this slice does
            not produce it.
        overrides: Other arguments to replace, each by a value or by a function of the `SliceContext`.
        axes: The lengths of the axes that no argument shows.
        derived: The axes whose indices follow from the others.
        prefer_whole: The axis to take whole if the budget allows it.
        counts: The axes of which a slice takes this many indices, whatever the budget.
        reusable: Its functions and overrides hold no tensor and no random state, so it serves every call with the same
            layouts and host values. A plan of layouts alone always does, unless its rule is a `PerPosition`.
        position: If set, the slice takes only this position of each list.
    """

    inputs: dict[str, Any]
    outputs: Sequence[Any]
    overrides: Arguments = field(default_factory=dict)
    axes: dict[str, int] = field(default_factory=dict)
    derived: dict[str, DerivedAxis] = field(default_factory=dict)
    prefer_whole: Any = None
    position: int | None = None
    counts: dict[str, int] = field(default_factory=dict)
    reusable: bool = False

    @property
    def is_only_layouts(self) -> bool:
        """Whether it holds no function and no value, so that it cannot refer to the tensors of one call."""
        layouts = [*self.inputs.values(), *self.outputs]
        layouts += [each for layout in layouts if isinstance(layout, list) for each in layout]
        return not (self.overrides or self.derived or any(isinstance(layout, Computed) for layout in layouts))


# A rule reads shapes, strides, dtypes and host values only, and its plans are used again for calls in which those are
# equal. It calls `require` to decline a call.
SliceRule = Callable[[BoundArguments], Iterable[SlicePlan]]


@dataclass(frozen=True)
class PerPosition:
    """A rule for a call that consists of independent positions: the tensors of a list, or separate sequences.

    The host first chooses a position, and the rule then slices that one.
    """

    # Yields the plans for `args.position`.
    plans: SliceRule
    # Returns the number of positions in a call.
    count: Callable[[BoundArguments], int]

    def __call__(self, args: BoundArguments) -> Iterable[SlicePlan]:
        """Return the plans for the chosen position."""
        return self.plans(args)
