"""Defines `Tally`, a training process's own counts, and adds up those of a job."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

import msgspec


class Tally(msgspec.Struct, frozen=True):
    """A training process's own count of the calls in its checked steps.

    The field names are public: they are the keys of `tally` in the store and in the JSON report.
    """

    sent: int = 0
    # The calls that were seen and left out, by sampling or by the user's patterns.
    not_sampled: int = 0
    # The calls that should have been sent, and were lost.
    dropped: int = 0
    # By reason: the calls that have nothing to check, such as views.
    passed_over: dict[str, int] = {}
    # The exceptions that our own capture code raised.
    capture_faults: int = 0
    steps: int = 0
    # The steps that were checked, in full or in windows.
    watched_steps: int = 0
    # Values of `UnseenWork`.
    unseen: tuple[str, ...] = ()
    # How many calls and steps were not checked because the server was slow or gone.
    held_back: int = 0
    # By operator: the calls that were over the size limit and could not be sliced.
    too_large: dict[str, int] = {}
    # Signatures checked, signatures seen, call sites checked, call sites seen.
    coverage: tuple[int, int, int, int] = (0, 0, 0, 0)
    # Identifies the accelerator by its host and its index on that host.
    chip: str = ""
    # The process is idle and has sent everything, so it may be killed without a goodbye.
    at_rest: bool = False
    # The steps that `diff --values` can compare.
    steps_with_values: int = 0
    # A note for a check that did not use the device's own results, as for a statistics dump.
    # The report's first line shows it.
    scope: str = ""
    # Sentences that say what kept a part of the run from being checked. Each makes the run incomplete.
    problems: tuple[str, ...] = ()
    # Sentences that the report shows, and that do not change the outcome.
    notes: tuple[str, ...] = ()
    # Operators with a signature that was never captured, because the server was slow or gone.
    lost: tuple[str, ...] = ()
    # Operators with a signature that was never captured, because a step had used up `step_bytes`.
    over_budget: tuple[str, ...] = ()
    # The patterns that matched nothing, each with the most similar name that was seen.
    unmatched_includes: dict[str, str] = {}
    unmatched_excludes: dict[str, str] = {}
    # By `exclude` pattern: the calls that it left out.
    excluded: dict[str, int] = {}
    # The calls that no `include` pattern matched.
    not_included: int = 0
    # The names of the gaps that `exclude` accepts, as in `Unseen.thread`.
    excluded_gaps: tuple[str, ...] = ()
    # Those of `watched_steps` in which only windows were checked.
    window_steps: int = 0
    # By module path: the call sites that the first checked step captured, and those that it saw.
    module_coverage: dict[str, tuple[int, int]] = {}
    # How often the windows have covered a whole step, and how many steps that took the last time.
    rotations: int = 0
    rotation_steps: int = 0
    # The process is the worker of an inference server, which is killed in the end, and delivers each full step at once.
    serves: bool = False
    # By `Invariant.value`: the comparisons that were made for it.
    invariants: dict[str, int] = {}
    # The patterns of `replace`. For one that has matched nothing, the most similar name that was seen; otherwise None.
    replaced: dict[str, str | None] = {}

    @property
    def has_only_values(self) -> bool:
        """Whether the user's `include` has asked for the values of steps, and for no call that ran."""
        return bool(self.steps_with_values and self.not_included and not self.sent)

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        """Return the tally of a job, given those of its processes.

        Calls are added up. Steps are not, because the processes of a job run the same steps.
        """
        parts = list(tallies)
        with_checked_steps = [part for part in parts if part.watched_steps]
        return cls(
            sent=sum(part.sent for part in parts),
            not_sampled=sum(part.not_sampled for part in parts),
            dropped=sum(part.dropped for part in parts),
            passed_over=_sum_counts(part.passed_over for part in parts),
            capture_faults=sum(part.capture_faults for part in parts),
            steps=max((part.steps for part in parts), default=0),
            watched_steps=max((part.watched_steps for part in parts), default=0),
            unseen=_sorted_union(part.unseen for part in parts),
            held_back=sum(part.held_back for part in parts),
            too_large=_sum_counts(part.too_large for part in parts),
            coverage=max((part.coverage for part in parts), default=(0, 0, 0, 0)),
            steps_with_values=max((part.steps_with_values for part in parts), default=0),
            scope="; ".join(dict.fromkeys(part.scope for part in parts if part.scope)),
            problems=_sorted_union(part.problems for part in parts),
            notes=_sorted_union(part.notes for part in parts),
            lost=_sorted_union(part.lost for part in parts),
            over_budget=_sorted_union(part.over_budget for part in parts),
            # A pattern may name a module that only one stage of a pipeline has.
            unmatched_includes=_common_items([part.unmatched_includes for part in with_checked_steps]),
            unmatched_excludes=_common_items([part.unmatched_excludes for part in with_checked_steps]),
            excluded=_sum_counts(part.excluded for part in parts),
            not_included=sum(part.not_included for part in parts),
            excluded_gaps=_sorted_union(part.excluded_gaps for part in parts),
            window_steps=max((part.window_steps for part in parts), default=0),
            module_coverage=dict(sorted(chain.from_iterable(part.module_coverage.items() for part in parts))),
            rotations=min((part.rotations for part in with_checked_steps), default=0),
            replaced={
                pattern: None if any(part.replaced.get(pattern, "") is None for part in parts) else nearest
                for part in parts
                for pattern, nearest in part.replaced.items()
            },
            rotation_steps=max((part.rotation_steps for part in parts), default=0),
            invariants=_sum_counts(part.invariants for part in parts),
        )


def _sum_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def _sorted_union(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(sorted(set(chain.from_iterable(groups))))


def _common_items(tables: list[dict[str, str]]) -> dict[str, str]:
    """Return the items of the first table whose keys are in every table."""
    return {key: value for table in tables[:1] for key, value in table.items() if all(key in each for each in tables)}
