"""Cuts a call's shapes and simplifies its values for as long as its fault remains."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators import slicing
from msprobe_lite.operators.names import family
from msprobe_lite.operators.schemas import Overload
from msprobe_lite.operators.slicing.cut import PIECE_OF
from msprobe_lite.operators.slicing.pointwise import is_elementwise
from msprobe_lite.records.call import Snapshot, leaves, map_leaves, span_of, stored_shape

Arguments = dict[str, Any]
# The arguments with only the part of some axis from `start` to `end`.
Narrow = Callable[[int, int], Arguments | None]

_SIZE_LISTS = ("size", "sizes", "shape")
_MOST_LISTED_TENSORS = 16
_SIMPLER_VALUES: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.ones_like,
    lambda values: torch.full_like(values, 2),
    torch.round,
    lambda values: (values * 16).round() / 16,
)


class Shrinker:
    """`still_wrong` runs arguments on the device. `arguments` are always the last for which it said yes."""

    def __init__(self, op: Overload, arguments: Arguments, still_wrong: Callable[[Arguments], bool]) -> None:
        self.arguments, self._op, self._still_wrong = arguments, op, still_wrong

    def shrink(self) -> None:
        before = None
        while before != (before := _elements(self.arguments)):
            self._shorten_lists()
            self._cut_exactly()
            if self._inputs_are_free():
                self._narrow_alike()
        self._simplify_layouts()
        if self._inputs_are_free():
            self._simplify_values()

    def _inputs_are_free(self) -> bool:
        """A backward kernel may count on saved results fitting its inputs, and is not wrong if they do not."""
        is_backward = any(word in family(str(self._op)) for word in ("backward", "_grad"))
        floats = sum(tensor.dtype.is_floating_point for tensor in _tensors(self.arguments))
        return not is_backward or is_elementwise(self._op) or floats < 2

    def _try(self, arguments: Arguments | None) -> bool:
        if arguments is None or not self._still_wrong(arguments):
            return False
        self.arguments = arguments
        return True

    def _bisect(self, length: int, narrow: Narrow) -> None:
        """Takes as much off either end as the fault allows."""
        start, end, step = 0, length, length // 2
        while step:
            if self._try(narrow(start, end - step)):
                end -= step
            elif self._try(narrow(start + step, end)):
                start += step
            else:
                step //= 2
            step = min(step, (end - start) // 2)

    def _shorten_lists(self) -> None:
        whole = self.arguments
        lengths = {len(value) for value in whole.values() if isinstance(value, list) and _tensors(value)}
        if len(lengths) == 1:
            self._bisect(length := lengths.pop(), partial(_shortened, whole, length))

    def _cut_exactly(self) -> None:
        """By the slicing rules, whose pieces are right in every argument."""
        done = set()
        while True:
            whole, live = self.arguments, _as_tensors(self.arguments)
            cuts = slicing.cuts(self._op, live)
            axes = [
                (number, axis) for number, cut in enumerate(cuts) for axis in cut.axes if (number, axis) not in done
            ]
            if not axes or slicing.positions(self._op, live) > 1:
                break
            number, axis = axes[0]
            done.add(axes[0])
            self._bisect(cuts[number].axes[axis], partial(_piece, whole, live, cuts[number], axis))
        if (count := slicing.positions(self._op, live)) > 1:
            pieces = (cut for position in range(count) for cut in slicing.cuts(self._op, live, position))
            any(self._try(_piece(whole, live, cut, "", 0, 0)) for cut in pieces)

    def _narrow_alike(self) -> None:
        """Axes of one length are taken to belong together."""
        for length in sorted({size for tensor in _tensors(self.arguments) for size in tensor.shape}, reverse=True):
            if any(length in tensor.shape for tensor in _tensors(self.arguments)):
                self._bisect(length, partial(_narrowed, self.arguments, length))

    def _simplify_layouts(self) -> None:
        tensors = _tensors(self.arguments)
        if is_elementwise(self._op) and all(math.prod(tensor.shape) == 1 for tensor in tensors):
            flat = {each: replace(_dense(each, each.tensor().flatten()), offset=each.offset) for each in tensors}
            self._try(_with(self.arguments, {old: new for old, new in flat.items() if old.shape}))
        for group in self._groups():
            if any(each.offset or each.strides != each.tensor().contiguous().stride() for each in group):
                self._try(_with(self.arguments, {each: _dense(each, each.tensor()) for each in group}))

    def _simplify_values(self) -> None:
        for group in self._groups():
            floats = [each for each in group if each.dtype.is_floating_point and each.nbytes]
            for simpler in _SIMPLER_VALUES if floats else ():
                new = {each: replace(each, values=simpler(each.values.double()).to(each.dtype)) for each in floats}
                if self._try(_with(self.arguments, new)):
                    break

    def _groups(self) -> Iterator[list[Snapshot]]:
        """Each tensor alone, but for those of a long list."""
        for name in list(self.arguments):
            tensors = _tensors(self.arguments[name])
            yield from [tensors] if len(tensors) > _MOST_LISTED_TENSORS else ([each] for each in tensors)


def _tensors(value: Any) -> list[Snapshot]:
    return list(dict.fromkeys(leaf for _, leaf in leaves(value) if isinstance(leaf, Snapshot)))


def _elements(arguments: Arguments) -> int:
    return sum(math.prod(tensor.shape) for tensor in _tensors(arguments))


def _with(arguments: Arguments, new: dict[Snapshot, Any]) -> Arguments:
    changed: Arguments = map_leaves(lambda leaf: new.get(leaf, leaf) if isinstance(leaf, Snapshot) else leaf, arguments)
    return changed


def _as_tensors(arguments: Arguments) -> Arguments:
    return _with(arguments, {tensor: tensor.tensor() for tensor in _tensors(arguments)})


def _dense(old: Snapshot, values: Tensor) -> Snapshot:
    """In a storage of its own."""
    values = values.clone(memory_format=torch.contiguous_format)
    storage = hash((old.storage, id(values)))
    return replace(old, values=values, shape=tuple(values.shape), strides=values.stride(), offset=0, storage=storage)


def _laid_out_like(old: Snapshot, values: Tensor) -> Snapshot:
    """With the same offset, order of axes and expanded axes, and with gaps if it had any."""
    new = replace(_dense(old, values), offset=old.offset)
    if values.dim() != len(old.shape) or any(map(int.__gt__, values.shape, old.shape)):
        return new
    stored = stored_shape(new.shape, old.strides)
    strides, step = list(old.strides), 1
    if span_of(old.shape, old.strides) == old.values.numel():
        for axis in sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda n: (strides[n], -n)):
            strides[axis], step = step, step * max(stored[axis], 1)
    return replace(new, values=new.values[tuple(map(slice, stored))].contiguous(), strides=tuple(strides))


def _shortened(whole: Arguments, length: int, start: int, end: int) -> Arguments:
    def part(name: str, value: Any) -> Any:
        if name == "scalars" and isinstance(value, Snapshot):
            return _dense(value, value.tensor()[start:end])
        is_positionwise = isinstance(value, list) and len(value) == length and (_tensors(value) or name == "scalars")
        return value[start:end] if is_positionwise else value

    return {name: part(name, value) for name, value in whole.items()}


def _piece(whole: Arguments, live: Arguments, cut: slicing.Cut, axis: str, start: int, end: int) -> Arguments | None:
    olds, made = dict(leaves(whole)), {}
    with contextlib.suppress(slicing.Misfit):
        piece = cut.arguments(live, {axis: torch.arange(start, end)} if axis else {})
        for label, tensor in leaves(piece):
            if isinstance(tensor, Tensor) and id(tensor) not in made:
                old = olds[cut.whole_index(label)[0].removeprefix(PIECE_OF)]
                relation = cut.relation(label)
                laid_out = _laid_out_like if relation == "slice" else _dense
                made[id(tensor)] = old if relation == "corner" else laid_out(old, tensor)
        arguments: Arguments = map_leaves(lambda leaf: made.get(id(leaf), leaf), piece)
        return arguments
    return None


def _narrowed(whole: Arguments, length: int, start: int, end: int) -> Arguments:
    def part(tensor: Snapshot) -> Snapshot:
        window = tuple(slice(start, end) if size == length else slice(None) for size in tensor.shape)
        return _laid_out_like(tensor, tensor.tensor()[window])

    sizes = {
        name: [end - start if size == length else size for size in value]
        for name, value in whole.items()
        if isinstance(value, list) and name.endswith(_SIZE_LISTS) and "kernel" not in name
    }
    return _with(whole, {tensor: part(tensor) for tensor in _tensors(whole) if length in tensor.shape}) | sizes
