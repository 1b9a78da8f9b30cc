"""Searches for smaller shapes, simpler layouts and simpler values with which a call is still wrong."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Arguments, Overload
from msprobe_lite.operators.slicing.plan import NotSliceable
from msprobe_lite.operators.slicing.rules import pointwise
from msprobe_lite.operators.slicing.slicer import SLICE_OF, Slicer, position_count, slicers_for
from msprobe_lite.records.call import TensorSnapshot, storage_span, stored_shape
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.repro.reproduction import tensor_arguments

# Returns the arguments with only the part of some axis from `start` to `end`, or None if that is not possible.
KeepRange = Callable[[int, int], Arguments | None]

# The endings of the names of arguments that hold a shape.
_SHAPE_ARGUMENTS = ("size", "sizes", "shape")
# The tensors of a longer list are simplified all at once.
_MAX_SINGLE_TENSORS = 16
# From the simplest to the least simple.
_SIMPLER_VALUES: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.ones_like,
    lambda values: torch.full_like(values, 2),
    torch.round,
    lambda values: (values * 16).round() / 16,
)


def count_elements(arguments: Arguments) -> int:
    """Return the number of elements in a call's tensor arguments."""
    return sum(math.prod(tensor.shape) for tensor in tensor_arguments(arguments).values())


class Shrinker:
    """Tries ever simpler arguments, and keeps each with which the call is still wrong.

    Args:
        op: The operator.
        arguments: The arguments to start from, with a `TensorSnapshot` for each tensor.
        still_wrong: Runs the operator on the device with these arguments, and returns whether the fault shows.

    Attributes:
        arguments: The last arguments for which `still_wrong` returned True.
    """

    def __init__(self, op: Overload, arguments: Arguments, still_wrong: Callable[[Arguments], bool]) -> None:
        self.arguments, self._op, self._still_wrong = arguments, op, still_wrong
        self._spec = lookup(op)
        self._is_elementwise = self._spec.slicing is pointwise.broadcasting

    def shrink(self) -> None:
        """Shorten lists and axes until nothing more can go, and then simplify the layouts and the values."""
        elements = None
        while elements != count_elements(self.arguments):
            elements = count_elements(self.arguments)
            self._shorten_lists()
            self._apply_slicing_rule()
            if self._inputs_are_independent():
                self._shorten_equal_axes()
        self._simplify_layouts()
        if self._inputs_are_independent():
            self._simplify_values()

    def _inputs_are_independent(self) -> bool:
        """Return whether the inputs may be changed freely.

        A backward kernel may assume that the forward's saved results fit its inputs, and is not wrong if they do not.
        """
        floats = sum(tensor.dtype.is_floating_point for tensor in _distinct_tensors(self.arguments))
        return not self._spec.is_backward or self._is_elementwise or floats < 2

    def _try(self, arguments: Arguments | None) -> bool:
        """Keep the arguments if the call is still wrong with them, and return whether it is."""
        if arguments is None or not self._still_wrong(arguments):
            return False
        self.arguments = arguments
        return True

    def _bisect(self, length: int, keep_range: KeepRange) -> None:
        """Remove as much from either end of an axis as the fault allows."""
        start, end, step = 0, length, length // 2
        while step:
            if self._try(keep_range(start, end - step)):
                end -= step
            elif self._try(keep_range(start + step, end)):
                start += step
            else:
                step //= 2
            step = min(step, (end - start) // 2)

    def _shorten_lists(self) -> None:
        """Shorten the lists of tensors together, as those of a foreach call, if they all have one length."""
        arguments = self.arguments
        lengths = {len(value) for value in arguments.values() if isinstance(value, list) and tensor_arguments(value)}
        if len(lengths) == 1:
            self._bisect(length := lengths.pop(), partial(_keep_list_range, arguments, length))

    def _apply_slicing_rule(self) -> None:
        """Shorten each axis of the operator's slicing rule, which keeps all the arguments consistent."""
        rule, done = self._spec.slicing, set[tuple[int, str]]()
        while True:
            arguments, tensors = self.arguments, _as_tensors(self.arguments)
            if (positions := position_count(rule, self._op, tensors)) > 1:
                break
            slicers = slicers_for(rule, self._op, tensors)
            axes = [(n, axis) for n, slicer in enumerate(slicers) for axis in slicer.axes if (n, axis) not in done]
            if not axes:
                return
            number, axis = axes[0]
            done.add(axes[0])
            self._bisect(slicers[number].axes[axis], partial(_keep_slice, arguments, tensors, slicers[number], axis))
        # The rule first picks one of several positions, such as a sequence. Keep the first in which the fault shows.
        for position in range(positions):
            for slicer in slicers_for(rule, self._op, tensors, position):
                if self._try(_keep_slice(arguments, tensors, slicer, "", 0, 0)):
                    return

    def _shorten_equal_axes(self) -> None:
        """Shorten all axes of one length together, on the guess that they belong together."""
        lengths = {size for tensor in _distinct_tensors(self.arguments) for size in tensor.shape}
        for length in sorted(lengths, reverse=True):
            if any(length in tensor.shape for tensor in _distinct_tensors(self.arguments)):
                self._bisect(length, partial(_keep_axis_range, self.arguments, length))

    def _simplify_layouts(self) -> None:
        tensors = _distinct_tensors(self.arguments)
        if self._is_elementwise and all(math.prod(tensor.shape) == 1 for tensor in tensors):
            flat = {each: replace(_contiguous(each, each.tensor().flatten()), offset=each.offset) for each in tensors}
            self._try(_replace_tensors(self.arguments, {old: new for old, new in flat.items() if old.shape}))
        for group in self._tensor_groups():
            if any(each.offset or each.strides != each.tensor().contiguous().stride() for each in group):
                self._try(_replace_tensors(self.arguments, {each: _contiguous(each, each.tensor()) for each in group}))

    def _simplify_values(self) -> None:
        for group in self._tensor_groups():
            floats = [each for each in group if each.dtype.is_floating_point and each.nbytes]
            for simplify in _SIMPLER_VALUES if floats else ():
                new = {each: replace(each, values=simplify(each.values.double()).to(each.dtype)) for each in floats}
                if self._try(_replace_tensors(self.arguments, new)):
                    break

    def _tensor_groups(self) -> Iterator[list[TensorSnapshot]]:
        """Yield each tensor alone, but those of a long list together."""
        for name in list(self.arguments):
            tensors = _distinct_tensors(self.arguments[name])
            yield from [tensors] if len(tensors) > _MAX_SINGLE_TENSORS else ([each] for each in tensors)


def _distinct_tensors(value: Any) -> list[TensorSnapshot]:
    return list(dict.fromkeys(leaf for _, leaf in leaves(value) if isinstance(leaf, TensorSnapshot)))


def _replace_tensors(arguments: Arguments, new: dict[TensorSnapshot, Any]) -> Arguments:
    replaced: Arguments = map_leaves(
        lambda leaf: new.get(leaf, leaf) if isinstance(leaf, TensorSnapshot) else leaf, arguments
    )
    return replaced


def _as_tensors(arguments: Arguments) -> Arguments:
    return _replace_tensors(arguments, {snapshot: snapshot.tensor() for snapshot in _distinct_tensors(arguments)})


def _contiguous(old: TensorSnapshot, values: Tensor) -> TensorSnapshot:
    """Return a snapshot of `values` that is contiguous and has a storage of its own."""
    values = values.clone(memory_format=torch.contiguous_format)
    storage = hash((old.storage, id(values)))
    return replace(old, values=values, shape=tuple(values.shape), strides=values.stride(), offset=0, storage=storage)


def _with_same_layout(old: TensorSnapshot, values: Tensor) -> TensorSnapshot:
    """Return a snapshot of `values` with the old one's offset, order of axes and expanded axes, and its gaps if any."""
    new = replace(_contiguous(old, values), offset=old.offset)
    if values.dim() != len(old.shape) or any(map(int.__gt__, values.shape, old.shape)):
        return new
    stored = stored_shape(new.shape, old.strides)
    strides, step = list(old.strides), 1
    if storage_span(old.shape, old.strides) == old.values.numel():  # it had no gaps, so the new one must have none
        for axis in sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda n: (strides[n], -n)):
            strides[axis], step = step, step * max(stored[axis], 1)
    return replace(new, values=new.values[tuple(map(slice, stored))].contiguous(), strides=tuple(strides))


def _keep_list_range(arguments: Arguments, length: int, start: int, end: int) -> Arguments:
    """Keep a range of each list of tensors, and of a foreach call's `scalars`, which may be a list or a tensor."""

    def shorten(name: str, value: Any) -> Any:
        if name == "scalars" and isinstance(value, TensorSnapshot):
            return _contiguous(value, value.tensor()[start:end])
        if isinstance(value, list) and len(value) == length and (name == "scalars" or tensor_arguments(value)):
            return value[start:end]
        return value

    return {name: shorten(name, value) for name, value in arguments.items()}


def _keep_slice(
    arguments: Arguments, tensors: Arguments, slicer: Slicer, axis: str, start: int, end: int
) -> Arguments | None:
    """Keep a range of one of the slicer's axes, or all of them if `axis` is "". `tensors` is `arguments` as tensors."""
    originals, snapshots = dict(leaves(arguments)), {}
    with contextlib.suppress(NotSliceable):
        sliced = slicer.slice_arguments(tensors, {axis: torch.arange(start, end)} if axis else {})
        for label, tensor in leaves(sliced):
            if isinstance(tensor, Tensor) and id(tensor) not in snapshots:
                old = originals[slicer.origin_of(label)[0].removeprefix(SLICE_OF)]
                match slicer.relation(label):
                    case "slice":
                        snapshots[id(tensor)] = _with_same_layout(old, tensor)
                    case "corner":  # the device accepts only the whole mask
                        snapshots[id(tensor)] = old
                    case _:
                        snapshots[id(tensor)] = _contiguous(old, tensor)
        shortened: Arguments = map_leaves(lambda leaf: snapshots.get(id(leaf), leaf), sliced)
        return shortened
    return None


def _keep_axis_range(arguments: Arguments, length: int, start: int, end: int) -> Arguments:
    """Keep a range of every axis of that length, and change the arguments that hold a shape to match."""

    def shorten(tensor: TensorSnapshot) -> TensorSnapshot:
        window = tuple(slice(start, end) if size == length else slice(None) for size in tensor.shape)
        return _with_same_layout(tensor, tensor.tensor()[window])

    shapes = {
        name: [end - start if size == length else size for size in value]
        for name, value in arguments.items()
        if isinstance(value, list) and name.endswith(_SHAPE_ARGUMENTS) and "kernel" not in name
    }
    shortened = {tensor: shorten(tensor) for tensor in _distinct_tensors(arguments) if length in tensor.shape}
    return _replace_tensors(arguments, shortened) | shapes
