"""What a run found, and what became of every call that it saw."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

import msgspec

from msprobe_lite.records.gaps import Gap, gaps_in
from msprobe_lite.records.result import SkipCause

_EXIT_STATUSES = {"clean": 0, "wrong": 1, "incomplete": 2}


class Tally(msgspec.Struct, frozen=True):
    """A training process's own count of the calls in its watched steps."""

    sent: int = 0
    not_sampled: int = 0
    dropped: int = 0
    passed_over: dict[str, int] = {}
    capture_faults: int = 0
    steps: int = 0
    watched_steps: int = 0
    # Values of `Unseen`.
    unseen: tuple[str, ...] = ()
    # How many calls and steps went unchecked because the server was slow or gone.
    held_back: int = 0
    # By operator: the calls that were over the limit and could not be cut.
    too_large: dict[str, int] = {}
    # Signatures checked and seen, then call sites checked and seen.
    coverage: tuple[int, int, int, int] = (0, 0, 0, 0)
    # The accelerator, by its host and its number there.
    chip: str = ""
    # The process is idle and has sent everything, so it may be ended without a goodbye.
    at_rest: bool = False
    # Those that `diff --values` can compare.
    steps_with_values: int = 0
    # What the check covers, if it is not the calls as the device ran them. The report's first line shows it.
    scope: str = ""
    # Sentences on what kept a part of the run from being checked. Each makes the run incomplete.
    problems: tuple[str, ...] = ()
    # Sentences that the report shows, and that do not change the outcome.
    notes: tuple[str, ...] = ()
    # Operators with a signature that was never taken: because the server was slow or gone, or a step had no bytes left.
    lost: tuple[str, ...] = ()
    over_budget: tuple[str, ...] = ()
    # The patterns that matched nothing, each with the nearest name that was seen.
    unmatched_includes: dict[str, str] = {}
    unmatched_excludes: dict[str, str] = {}
    # The calls that each `exclude` pattern left out, and those that no `include` pattern matched.
    excluded: dict[str, int] = {}
    not_included: int = 0
    # The names of the gaps that `exclude` accepts, as in `Unseen.thread`.
    excluded_gaps: tuple[str, ...] = ()

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        """Calls add up; steps do not, because the processes of a job take them together."""
        parts = list(tallies)
        watching = [part for part in parts if part.watched_steps]
        return cls(
            sent=sum(part.sent for part in parts),
            not_sampled=sum(part.not_sampled for part in parts),
            dropped=sum(part.dropped for part in parts),
            passed_over=_added(part.passed_over for part in parts),
            capture_faults=sum(part.capture_faults for part in parts),
            steps=max((part.steps for part in parts), default=0),
            watched_steps=max((part.watched_steps for part in parts), default=0),
            unseen=_united(part.unseen for part in parts),
            held_back=sum(part.held_back for part in parts),
            too_large=_added(part.too_large for part in parts),
            coverage=max((part.coverage for part in parts), default=(0, 0, 0, 0)),
            steps_with_values=max((part.steps_with_values for part in parts), default=0),
            scope="; ".join(dict.fromkeys(part.scope for part in parts if part.scope)),
            problems=_united(part.problems for part in parts),
            notes=_united(part.notes for part in parts),
            lost=_united(part.lost for part in parts),
            over_budget=_united(part.over_budget for part in parts),
            # A pattern may name a module that only one stage of a pipeline has.
            unmatched_includes=_shared([part.unmatched_includes for part in watching]),
            unmatched_excludes=_shared([part.unmatched_excludes for part in watching]),
            excluded=_added(part.excluded for part in parts),
            not_included=sum(part.not_included for part in parts),
            excluded_gaps=_united(part.excluded_gaps for part in parts),
        )


def _added(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def _united(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(sorted(set(chain.from_iterable(groups))))


def _shared(tables: list[dict[str, str]]) -> dict[str, str]:
    return {key: value for table in tables[:1] for key, value in table.items() if all(key in each for each in tables)}


class Finding(msgspec.Struct, frozen=True):
    """All the calls of one operator that share a status. The place and the message are the first one's."""

    operator: str
    status: str
    calls: int
    first_call: str
    rank: int
    step: int
    module: str
    source: str
    message: str
    # Whether two runs on the same inputs agreed, and what that suggests. None until the client has tried.
    repeats: bool | None = None
    rerun: str = ""
    role: str = ""
    # In words, if only one of a run's ranks or chips is wrong.
    alone: str = ""


class Unjudged(msgspec.Struct, frozen=True):
    """The skipped calls of one operator that no other call makes up for. The module and message are the first one's."""

    operator: str
    cause: SkipCause
    calls: int
    module: str
    message: str
    accepted: bool = False


class Misuse(msgspec.Struct, frozen=True):
    """An argument that looks like a mistake of the caller."""

    operator: str
    module: str
    source: str
    message: str


class Summary(msgspec.Struct, frozen=True):
    """The result of a run. `outcome` is the one place that decides whether it is clean."""

    checked: int = 0
    errors: int = 0
    warnings: int = 0
    skipped: int = 0
    findings: tuple[Finding, ...] = ()
    tally: Tally = Tally()
    files: tuple[str, ...] = ()
    # Why the end of the run was not seen, if it was not.
    incomplete: str = ""
    # Operators that were only ever SKIP.
    never_judged: tuple[str, ...] = ()
    unjudged: tuple[Unjudged, ...] = ()
    misuses: tuple[Misuse, ...] = ()

    @property
    def not_sampled(self) -> int:
        return self.tally.not_sampled

    @property
    def dropped(self) -> int:
        return self.tally.dropped

    @property
    def unanswered(self) -> int:
        return max(0, self.tally.sent - self.checked - self.skipped)

    @property
    def wrong_operators(self) -> list[str]:
        return [finding.operator for finding in self.findings if finding.status == "error"]

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """What has no verdict. The accepted gaps come last."""
        return gaps_in(self)

    @property
    def open_gaps(self) -> tuple[Gap, ...]:
        return tuple(gap for gap in self.gaps if not gap.accepted)

    @property
    def outcome(self) -> str:
        """`wrong`, `incomplete` or `clean`: the first that applies."""
        return "wrong" if self.errors else "incomplete" if self.open_gaps else "clean"

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUSES[self.outcome]

    @property
    def ok(self) -> bool:
        """Returns whether the run is clean: something was checked, nothing was wrong, and no gap is open."""
        return self.outcome == "clean"
