"""What a run found, and what became of every call that it saw."""

from collections import Counter
from collections.abc import Iterable

import msgspec


class Tally(msgspec.Struct, frozen=True):
    """A training process's own count of the calls in its watched steps."""

    sent: int = 0
    not_sampled: int = 0
    dropped: int = 0
    passed_over: dict[str, int] = {}
    capture_faults: int = 0
    steps: int = 0
    watched_steps: int = 0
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

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        """Calls add up; steps do not, because the processes of a job take them together."""
        parts = list(tallies)
        return cls(
            sent=sum(part.sent for part in parts),
            not_sampled=sum(part.not_sampled for part in parts),
            dropped=sum(part.dropped for part in parts),
            passed_over=dict(sum((Counter(part.passed_over) for part in parts), Counter[str]())),
            capture_faults=sum(part.capture_faults for part in parts),
            steps=max((part.steps for part in parts), default=0),
            watched_steps=max((part.watched_steps for part in parts), default=0),
            unseen=tuple(sorted({what for part in parts for what in part.unseen})),
            held_back=sum(part.held_back for part in parts),
            too_large=dict(sum((Counter(part.too_large) for part in parts), Counter[str]())),
            coverage=max((part.coverage for part in parts), default=(0, 0, 0, 0)),
            steps_with_values=max((part.steps_with_values for part in parts), default=0),
            scope="; ".join(dict.fromkeys(part.scope for part in parts if part.scope)),
            problems=tuple(dict.fromkeys(problem for part in parts for problem in part.problems)),
            notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        )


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


class Summary(msgspec.Struct, frozen=True):
    checked: int = 0
    errors: int = 0
    warnings: int = 0
    skipped: int = 0
    findings: tuple[Finding, ...] = ()
    tally: Tally = Tally()
    files: tuple[str, ...] = ()
    # Why the end of the run was not seen, if it was not.
    incomplete: str = ""
    # Operators that do much of a model's work, and were only ever SKIP.
    never_judged: tuple[str, ...] = ()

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
    def exit_status(self) -> int:
        if self.errors:
            return 1
        return 2 if not self.checked or self.dropped or self.unanswered or self.incomplete else 0

    @property
    def ok(self) -> bool:
        """Something was checked, nothing was wrong, and nothing was lost."""
        return self.exit_status == 0
