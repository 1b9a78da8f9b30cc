"""Defines `Summary`, the result of a run, and decides the run's outcome."""

import msgspec

from msprobe_lite.records.findings import Finding, Misuse, UncheckedCalls
from msprobe_lite.records.gaps import Gap, find_gaps
from msprobe_lite.records.summary_html import summary_html
from msprobe_lite.records.tally import Tally

_EXIT_STATUSES = {"clean": 0, "wrong": 1, "incomplete": 2}


class Summary(msgspec.Struct, frozen=True):
    """The result of a run: what was found, and what happened to every call that was seen.

    `outcome` is the only place that decides whether a run is clean. Every report format shows it.
    """

    checked: int = 0
    errors: int = 0
    warnings: int = 0
    skipped: int = 0
    findings: tuple[Finding, ...] = ()
    tally: Tally = Tally()
    files: tuple[str, ...] = ()
    # Why the end of the run was not seen. Empty if it was.
    incomplete: str = ""
    # The operators whose every call was a SKIP.
    never_judged: tuple[str, ...] = ()
    unjudged: tuple[UncheckedCalls, ...] = ()
    misuses: tuple[Misuse, ...] = ()

    @property
    def not_sampled(self) -> int:
        """The number of calls in checked steps that sampling, `include` or `exclude` left out."""
        return self.tally.not_sampled

    @property
    def dropped(self) -> int:
        """The number of calls that were sampled, but could not be sent."""
        return self.tally.dropped

    @property
    def unanswered(self) -> int:
        """The number of calls that were sent, but got no verdict."""
        return max(0, self.tally.sent - self.checked - self.skipped)

    @property
    def wrong_operators(self) -> list[str]:
        """The names of the operators with an error, as in `Aten.mm`."""
        return [finding.operator for finding in self.findings if finding.status == "error"]

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """Everything that has no verdict. The accepted gaps come last."""
        return find_gaps(
            self.tally,
            # A wrong operator explains a non-finite step, so that is then no gap.
            () if self.errors else self.findings,
            self.unjudged,
            checked=self.checked,
            unanswered=self.unanswered,
            incomplete=self.incomplete,
        )

    @property
    def open_gaps(self) -> tuple[Gap, ...]:
        """The gaps that the user has not accepted."""
        return tuple(gap for gap in self.gaps if not gap.accepted)

    @property
    def outcome(self) -> str:
        """The first of `wrong`, `incomplete` and `clean` that applies."""
        return "wrong" if self.errors else "incomplete" if self.open_gaps else "clean"

    @property
    def exit_status(self) -> int:
        """The exit status for the outcome: 0 if clean, 1 if wrong, and 2 if incomplete."""
        return _EXIT_STATUSES[self.outcome]

    @property
    def ok(self) -> bool:
        """Whether the run is clean: nothing was wrong, and no gap is open. That nothing was checked is a gap."""
        return self.outcome == "clean"

    def _repr_html_(self) -> str:
        """Return what a notebook shows for the summary."""
        counts = {"calls checked": self.checked, "wrong": self.errors, "with a Warning": self.warnings}
        counts |= {"skipped": self.skipped, "not sampled": self.not_sampled}
        counts[f"of {self.tally.steps:,} steps checked"] = self.tally.watched_steps
        return summary_html(self.outcome, counts, self.findings, self.gaps, self.misuses)
