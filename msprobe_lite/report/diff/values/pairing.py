"""Decides which processes of two runs are compared, and joins the shards of runs that are split differently."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.records.trace import Series, StepReadings, Trace, add_reading
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.diff.values.settings import merged_settings
from msprobe_lite.report.formatting import format_ranks
from msprobe_lite.util.text import pluralize

_MAX_RANKS = 64
# Two sums of the same floating-point batch, or two losses of one model, are this close in any dtype.
_SAME_SUM = 0.02


class CannotJoin(Exception):
    """The runs are split differently, and their shards cannot be put together. The message says why."""


class Pairing(NamedTuple):
    """The processes of both runs that do the same work."""

    old: list[RoleRank]
    new: list[RoleRank]
    # Whether the runs divide the batch or the weights differently, so that only their totals are equal.
    is_joined: bool = False

    @property
    def process(self) -> RoleRank | None:
        """The role and rank, or None for several."""
        return self.old[0] if len(self.old) == 1 and self.old == self.new else None

    @property
    def where(self) -> str:
        """A phrase such as "rank 3"."""
        if self.process:
            return f"rank {format_ranks([self.process])}"
        return f"{pluralize(len(self.old), 'rank')} against {len(self.new)}, joined"


def pairings(old: RunValues, new: RunValues, notes: list[str]) -> Iterator[Pairing]:
    """Yield the pairings of each role, and note what is left out.

    Raises:
        CannotJoin: The runs are split differently, and one lacks a rank, or their weights have different names.
    """
    for name, run, other in (("old", old, new), ("new", new, old)):
        if roles := {role for role, _ in run.processes} - {role for role, _ in other.processes}:
            notes.append(
                f"only the {name} run has rank {format_ranks(key for key in run.processes if key[0] in roles)}"
            )
    for role in sorted({role for role, _ in old.processes} & {role for role, _ in new.processes}):
        old_keys, new_keys = (sorted(key for key in run.processes if key[0] == role) for run in (old, new))
        if _are_split_differently(old, new, old_keys, new_keys):
            yield Pairing(old_keys, new_keys, is_joined=True)
            continue
        common = [key for key in old_keys if key in new.processes]
        chosen = common[:: max(1, -(-len(common) // _MAX_RANKS))]
        if chosen != common:
            notes.append(f"{len(chosen)} of the {len(common):,} ranks are compared")
        for name, keys in (("old", old_keys), ("new", new_keys)):
            if extra := set(keys) - set(common):
                notes.append(f"only the {name} run has rank {format_ranks(extra)}")
        yield from (Pairing([key], [key]) for key in chosen)


def joined_trace(run: RunValues, processes: list[RoleRank]) -> Trace:
    """Return the sum of the processes' traces, without the readings that some rank has only in other steps."""
    if len(processes) == 1:
        return run.trace(processes[0])
    total, settings = Trace(), []
    holders, readers = Counter[Series](), Counter[tuple[int, Series]]()
    for trace in map(run.trace, processes):
        total.world_size, total.roundoff = max(total.world_size, trace.world_size), max(total.roundoff, trace.roundoff)
        settings.append(trace.settings)
        holders.update({series for readings in trace.steps.values() for series in readings})
        for step, readings in trace.steps.items():
            for series, reading in readings.items():
                add_reading(total.steps.setdefault(step, {}), series, reading)
                readers[step, series] += 1
    for (step, series), count in readers.items():
        if count < holders[series]:
            del total.steps[step][series]
    total.settings = merged_settings(settings)
    return total


def _are_split_differently(old: RunValues, new: RunValues, old_keys: list[RoleRank], new_keys: list[RoleRank]) -> bool:
    firsts = old.trace(old_keys[0]), new.trace(new_keys[0])
    if (step := min(firsts[0].steps.keys() & firsts[1].steps.keys(), default=None)) is None:
        return False
    both_keys = (old_keys, new_keys)
    counts = [trace.world_size for trace in firsts]
    a, b = (trace.steps[step] for trace in firsts)
    has_other_shards = counts[0] > 1 and any(s.role == "weight" and a[s].size != b[s].size for s in a.keys() & b.keys())
    # One run may average the gradients, where the other divides the loss and adds them up.
    low, high = sorted(abs(trace.loss(step) or 0.0) for trace in firsts)
    has_other_reduction = counts[0] > 1 and low > 0 and abs(high / low / counts[0] - 1) < _SAME_SUM
    must_join = counts[0] != counts[1] or has_other_shards or has_other_reduction
    if not must_join and _have_same_batch(a, b, in_same_parts=True):
        return False
    for name, count, keys in zip(("old", "new"), counts, both_keys, strict=True):
        if len(keys) < count:
            if not must_join:
                return False
            raise CannotJoin(f"the {name} run has recorded only {len(keys)} of its {count} ranks; record all of them")
    a, b = (joined_trace(run, keys).steps.get(step, {}) for run, keys in zip((old, new), both_keys, strict=True))
    if not must_join:
        return _have_same_batch(a, b, in_same_parts=False)
    if lone := sorted(series.module for series in a.keys() ^ b.keys() if series.role == "weight"):
        raise CannotJoin(
            f"only one of them has weights in {lone[0] or 'the model itself'}, so its shards have no match"
        )
    return True


def _have_same_batch(old: StepReadings, new: StepReadings, in_same_parts: bool) -> bool:
    for series in (each for each in old.keys() & new.keys() if each.role in ("batch", "input")):
        a, b = old[series], new[series]
        margin = _SAME_SUM * abs(a.numbers[0]) ** 0.5 if len(a.numbers) > 1 else 0.0
        if a.size != b.size or abs(a.numbers[-1] - b.numbers[-1]) > margin or (in_same_parts and a.parts != b.parts):
            return False
    return True
