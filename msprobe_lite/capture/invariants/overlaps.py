"""Finds weights, buffers and caches that share memory by mistake, so that a write to one lands in the other."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from msprobe_lite.capture.invariants.context import CheckContext
from msprobe_lite.capture.invariants.fingerprints import Fingerprint, local_values
from msprobe_lite.capture.invariants.memory_map import Entry, MemoryMap, Span, partial_overlap, span_of
from msprobe_lite.capture.kernel import Args, Kernel
from msprobe_lite.capture.ranks import world_size
from msprobe_lite.records.invariants import Invariant

_MAX_REMEMBERED = 8192
_MAX_WATCHED_PAIRS = 64
_KEY_OR_VALUE = re.compile(r"(?<![a-z])(k|keys?|v|values?)(?![a-z])")
# A checkpoint may hold two roundings of one weight, and one for a tied weight may hold two slightly different updates.
_ROUNDING_ERROR, _UNRELATED_ERROR = 2e-2, 0.5


class _Load(NamedTuple):
    """A copy into a tensor, outside any forward pass."""

    span: Span
    # The id of the tensor through whose views it went.
    through: int
    source: Fingerprint | None


class OverlapCheck:
    """Compares the addresses of a model's tensors with each other, and with the copies that have loaded them."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        # By the address at which they start, oldest first: the last two loads.
        self._loads: dict[int, list[_Load]] = {}
        # By the id of a view: the id of the tensor that it was taken from.
        self._origins: dict[int, int] = {}
        # By the names of two tensors that share memory: its fingerprint when they were first seen.
        self._baselines: dict[tuple[str, str], Fingerprint | None] = {}
        self._watched: list[tuple[Entry, Entry, str]] = []

    def after_loose_operator(self, kernel: Kernel, args: Args, result: Any) -> None:
        """Note a view or a copy outside any forward pass, backward pass or optimizer."""
        if not (args and isinstance(args[0], Tensor)):
            return
        origin = self._origins.get(id(args[0]), id(args[0]))
        if kernel.ignores_values and not kernel.written:
            _remember(self._origins, id(result), origin)
            return
        is_copy = kernel.ignores_first_argument and kernel.written and len(args) > 1 and isinstance(args[1], Tensor)
        if is_copy and (target := local_values(args[0])) is not None and target.numel() > 1:
            # A copy into every other row has not written the whole of its span.
            span = span_of(target) if target.is_contiguous() else (target.data_ptr(), target.data_ptr() + 1)
            load = _Load(span, origin, self._context.take(args[1]))
            _remember(self._loads, span[0], [*self._loads.pop(span[0], [])[-1:], load])

    def on_pass_start(self, memory: MemoryMap) -> None:
        """Judge the layout, and the loads since the last checked pass."""
        self._context.counts[Invariant.OVERLAP.value] += len(memory.entries)
        self._watched = []
        for one, other in memory.nearby_pairs:
            if other.start >= one.end:
                self._check_spill(one, other)
            elif problem := _describe_sharing(one, other):
                self._on_shared_memory(one, other, problem)
            elif one.start == other.start:
                self._check_loads(one, other)
        for entry in memory.entries:
            if entry.is_parameter and any(size > 1 and not stride for size, stride in entry.layout):
                self._check_expanded(entry)
        self._loads, self._origins = {}, {}

    def on_pass_end(self) -> None:
        """Report the watched pairs whose common memory has been written since they were first seen."""
        for one, other, problem in self._watched:
            before, now = self._baselines.get((one.name, other.name)), self._take_shared(one, other)
            self._report_if(_differ, [before, now], one, other, problem)
        self._watched = []

    def on_load(self, memory: MemoryMap, names: Mapping[int, list[str]], state: Mapping[str, Any]) -> None:
        """Find an entry of a state dict that a later one has overwritten. `names` has the keys of each tensor's id."""
        tied = [(each, each) for each in memory.entries if len(names.get(id(each.original), ())) > 1]
        for one, other in [*tied, *(pair for pair in memory.nearby_pairs if pair[1].start < pair[0].end)]:
            keys = [*dict.fromkeys([*names.get(id(one.original), ()), *names.get(id(other.original), ())])]
            if len(keys := [key for key in keys if key in state]) > 1:
                holder = {key: one if key in names.get(id(one.original), ()) else other for key in keys}
                tensors = (each for key in (keys[0], keys[-1]) for each in (state[key], holder[key].original))
                fingerprints = [*map(self._context.take, tensors)]
                judge = partial(self._judge_load, [(key, holder[key]) for key in (keys[0], keys[-1])], fingerprints)
                self._context.judge_later(fingerprints, partial(judge, one.original is other.original))

    def _judge_load(self, entries: list[tuple[str, Entry]], fingerprints: list[Any], is_tied: bool) -> None:
        pairs = [*zip(fingerprints[::2], fingerprints[1::2], strict=True)]
        if not all(given and now and given.shape == now.shape for given, now in pairs):
            return
        errors = [given.difference(now).error for given, now in pairs]
        (lost, entry), (kept, _) = entries if errors[0] > errors[1] else reversed(entries)
        # If neither has the given values, a hook has converted them.
        if min(errors) <= _ROUNDING_ERROR and max(errors) > (_UNRELATED_ERROR if is_tied else _ROUNDING_ERROR):
            cause = "they are tied, but the state dict has two different weights" if is_tied else "they share memory"
            message = f"loading {kept} overwrote {lost} (in {entry.site.module_class}) in step {self._step}: {cause}"
            self._report(entry, lost, f"{message}; give each its own tensor")

    def _on_shared_memory(self, one: Entry, other: Entry, problem: str) -> None:
        """Report two weights at once, since both must have been written. Anything else is watched for a write."""
        shared = other.start, min(one.end, other.end)
        spans = (load.span for entry in (one, other) for load in self._loads.get(entry.start, ()))
        if (one.is_parameter and other.is_parameter) or any(a < shared[1] and shared[0] < b for a, b in spans):
            self._report_if(lambda: True, [], one, other, problem)
        elif len(self._watched) < _MAX_WATCHED_PAIRS:
            self._watched.append((one, other, problem))
            if self._baselines.get((one.name, other.name)) is None:
                _remember(self._baselines, (one.name, other.name), self._take_shared(one, other))

    def _check_spill(self, one: Entry, other: Entry) -> None:
        """Report a load of `one` that has run on into the next weight. A sharded optimizer writes any range."""
        loads = self._loads.get(one.start)
        if not (loads and other.is_parameter and other.start < (end := loads[-1].span[1]) < other.end):
            return
        order = [*self._loads]
        is_mended = any(start in (end, other.start) for start in order[order.index(one.start) + 1 :])
        if not is_mended and world_size() == 1:
            problem = f"the copy that loaded the first ran {end - other.start:,} bytes into the second"
            self._report_if(lambda: True, [], one, other, problem, "look at the length of that copy")

    def _check_loads(self, one: Entry, other: Entry) -> None:
        """Report two weights in the same memory that were loaded with different values."""
        loads, tensors = self._loads.get(one.start, []), {id(one.original), id(other.original)}
        if len(loads) < 2 or len(tensors) < 2 or not (one.is_parameter and other.is_parameter):
            return
        through = {load.through for load in loads}
        # One alias may be loaded twice, and a flat weight before its parts.
        is_deliberate = (len(through) == 1 or one.end != other.end) and through <= tensors
        if not is_deliberate and {load.span[1] for load in loads} == {one.end, other.end}:
            problem = "they have the same memory, and were loaded with different values"
            self._report_if(_hold_other_values, [load.source for load in loads], one, other, problem, "clone each")

    def _check_expanded(self, entry: Entry) -> None:
        if len(loads := self._loads.get(entry.start, [])) == 2:
            problem = "it is expanded, so all its slices are the same memory"
            sources = [load.source for load in loads]
            self._report_if(_hold_other_values, sources, entry, entry, problem, "use `repeat`, not `expand`")

    def _take_shared(self, one: Entry, other: Entry) -> Fingerprint | None:
        if (tensor := other.tensor()) is None or one.tensor() is None:
            return None
        count = (min(one.end, other.end) - other.start) // tensor.element_size()
        return self._context.take(tensor.as_strided((count,), (1,)))

    def _report_if(
        self,
        test: Any,
        fingerprints: list[Fingerprint | None],
        one: Entry,
        other: Entry,
        problem: str,
        advice: str = "look at the offsets and sizes of their views",
    ) -> None:
        if one is other:
            message = f"a write to one slice of {one} lands in the others in step {self._step}: {problem}; {advice}"
        else:
            message = f"a write to {one} lands in {other} in step {self._step}: {problem}; {advice}"
        report = partial(self._report, other, other.name, message, self._step)

        def judge() -> None:
            if test(*fingerprints):
                report()

        if None not in fingerprints and not self._context.is_excluded(one.name):
            self._context.judge_later(fingerprints, judge)

    def _report(self, entry: Entry, label: str, message: str, step: int | None = None) -> None:
        step = self._step if step is None else step
        self._context.report(Invariant.OVERLAP, entry.site, step, "forward", entry.device, label, message)

    @property
    def _step(self) -> int:
        return self._context.steps.number


def _describe_sharing(one: Entry, other: Entry) -> str:
    """Return what is wrong with the memory that two entries have in common, or nothing if it looks deliberate."""
    (_, _, attribute), (_, _, other_attribute) = one.name.rpartition("."), other.name.rpartition(".")
    if shared := partial_overlap(one, other):
        # A server with two kinds of layers lays the caches of both over one pool, and gives each block to one kind.
        is_pooled = attribute.partition("[")[0] == other_attribute.partition("[")[0] == "kv_cache"
        if not (is_pooled and one.site.module_class != other.site.module_class):
            return f"they overlap in {shared:,} bytes, and neither is a part of the other"
    elif (one.owner, one.start, one.layout) == (other.owner, other.start, other.layout) and not one.is_parameter:
        kinds = {found[0] for name in (attribute, other_attribute) for found in _KEY_OR_VALUE.findall(name)}
        if kinds == {"k", "v"} and _KEY_OR_VALUE.sub("", attribute) == _KEY_OR_VALUE.sub("", other_attribute):
            return "the keys and the values are the same memory"
    return ""


def _differ(before: Fingerprint, now: Fingerprint) -> bool:
    return before.shape == now.shape and not before.equals(now)


def _hold_other_values(one: Fingerprint, other: Fingerprint) -> bool:
    # A transposed alias is loaded from the transposed values.
    if one.shape != other.shape:
        return one.shape != other.shape[::-1]
    return (difference := one.difference(other)).error > _ROUNDING_ERROR and not difference.is_reordered


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MAX_REMEMBERED:
        del table[next(iter(table))]
    table[key] = value
