"""Finds the first nodes of a wrong compiled graph whose values differ from the eager run's.

A compiler fuses most values away. One that the compiled run does show is right if it matches an eager value, and then
so are the fused values that it was computed from. Only the others can have made an output wrong.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from msprobe_lite.capture.padding import Padding
from msprobe_lite.capture.sources.compiled.sketches import Seen, Sketch, sketch_of
from msprobe_lite.capture.torch_compat.state import storage_id

# A wrong tensor that is closer than this to an eager value is taken for that value. Unrelated ones are at about 1.4.
_RELATED = 0.9


@dataclass(eq=False)
class _Value:
    """A tensor that an operator of the eager run has computed."""

    node: int
    op: str
    in_backward: bool
    sources: list["_Value"]
    # False for a mask or a table that is computed from constants alone.
    depends_on_inputs: bool
    # Its own, and those of its views.
    sketches: list[Sketch] = field(default_factory=list)

    def distance(self, other: Sketch) -> float:
        return min(sketch.distance(other) for sketch in self.sketches)


class Suspects(NamedTuple):
    """The part of a graph in which its first wrong value arises."""

    # The positions of its nodes, in the order in which they run.
    nodes: list[int]
    # The operator of the eager run that computes the first wrong value that could be seen.
    op: str
    # The kernel of the compiled run that has written that value, if it is known.
    kernel: str


class Trace:
    """The values of an eager run, with what each was computed from."""

    def __init__(self, padding: Padding | None = None) -> None:
        self._padding = padding
        self._values: list[_Value] = []
        self._by_storage: dict[int, _Value] = {}

    def add(self, node: int, op: str, in_backward: bool, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Record the outputs of an operator that computes."""
        found = [self._by_storage.get(storage_id(tensor)) for tensor in inputs]
        depends_on_inputs = in_backward or any(each is None or each.depends_on_inputs for each in found)
        for tensor in outputs:
            if (sketch := sketch_of(tensor, self._padding)) is not None:
                value = _Value(node, op, in_backward, [*filter(None, found)], depends_on_inputs, [sketch])
                self._values.append(value)
                self._by_storage[storage_id(tensor)] = value

    def add_view(self, tensor: Tensor) -> None:
        """Record that a value may also appear with its elements in another order."""
        value = self._by_storage.get(storage_id(tensor))
        is_whole = value and (self._padding or tensor.numel() == value.sketches[0].numel)
        sketch = sketch_of(tensor, self._padding) if is_whole else None
        if value and sketch and sketch.numel == value.sketches[0].numel:
            value.sketches.append(sketch)

    def forget(self, tensor: Tensor) -> None:
        """Record that a tensor is new, and has no values yet."""
        self._by_storage.pop(storage_id(tensor), None)

    def suspects(
        self, wrong: Iterable[Tensor], seen: list[Seen], tolerance: float, in_backward: bool
    ) -> Suspects | None:
        """Return where the first wrong value arises, or None if that cannot be told.

        Args:
            wrong: The outputs of the eager run whose compiled counterparts are wrong.
            seen: What the compiled run has shown, in order.
            tolerance: The relative difference up to which two values match.
            in_backward: The forward pass was right, and the outputs are gradients.
        """
        values = [value for value in self._values if value.in_backward == in_backward]
        ends = [*filter(None, (self._by_storage.get(storage_id(tensor)) for tensor in wrong))]
        by_size = defaultdict(list)
        for value in values:
            by_size[value.sketches[0].numel].append(value)
        matched, unmatched = set(), []
        for each in seen:
            sketch = each.sketch
            distances = {value: value.distance(sketch) for value in by_size[sketch.numel]}
            if near := {value for value, distance in distances.items() if distance <= tolerance}:
                matched |= near if sketch.sums.any() else set()
            elif distances:
                unmatched.append((min(distances, key=distances.__getitem__), min(distances.values()), each))
        # An error in a few elements of an output can be too small for a sketch.
        matched -= set(ends)
        candidates = _ancestors(ends, set(values) - _ancestors(matched, set(values) - set(ends)))
        if not candidates:
            return None
        last, kernel = _first_wrong(unmatched, [value for value in values if value in candidates], ends)
        region = _ancestors([last], candidates) | {last}
        nodes = [value.node for value in values if value in region and (value.depends_on_inputs or value is last)]
        return Suspects([*dict.fromkeys(nodes)], last.op, kernel)


def _first_wrong(
    unmatched: list[tuple[_Value, float, Seen]], candidates: list[_Value], ends: list[_Value]
) -> tuple[_Value, str]:
    """Return the value that stands for the first wrong tensor of the compiled run, and the kernel that wrote it.

    `unmatched` has each tensor that matches no value, with the nearest value and its distance from that.
    """
    known = set(candidates)
    # A value that was right may have been changed before an operator read it.
    operands = {(source, value.op) for value in candidates for source in value.sources}
    for nearest, distance, seen in unmatched:
        if distance < _RELATED and (nearest in known or (nearest, seen.reader) in operands):
            return nearest, seen.kernel
    return next(value for value in candidates if value in ends), ""


def _ancestors(values: Iterable[_Value], among: set[_Value]) -> set[_Value]:
    """Return the values and all that they were computed from, as far as the way leads through `among`."""
    found = {value for value in values if value in among}
    waiting = list(found)
    while waiting:
        new = (among & set(waiting.pop().sources)) - found
        found |= new
        waiting += new
    return found
