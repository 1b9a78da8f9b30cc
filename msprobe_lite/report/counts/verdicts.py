"""Counts verdicts by status, and groups the calls that did not pass into findings."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.findings import WORST_FIRST, Finding, Misuse, status_label
from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.records.result import Result, Status, api_name
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.counts.processes import ProcessCounts
from msprobe_lite.report.counts.skips import SkipCounts
from msprobe_lite.report.summary_text import describe_rerun

_MAX_MISUSES = 100


class VerdictCounts:
    """The running counts of one client, or of a whole run."""

    def __init__(self) -> None:
        self.processes: set[RoleRank] = set()
        self._by_status: Counter[Status] = Counter()
        self._by_process = ProcessCounts()
        self._skips = SkipCounts()
        # By status label and operator.
        self._findings: dict[tuple[str, str], Finding] = {}
        # By operator and source line.
        self._misuses: dict[tuple[str, str], Misuse] = {}

    def add(self, name: str, result: Result, client: str = "", calls: int = 1) -> None:
        """Count the verdict on the call that reports call `name`. Only a pass may stand for several `calls`."""
        operator, origin = api_name(result.op), result.origin
        self.processes.add(origin.role_rank)
        self._by_status[result.status] += calls
        self._by_process.add(client, operator, result, calls)
        self._skips.add(client, operator, result)
        if result.misuse and len(self._misuses) < _MAX_MISUSES:
            misuse = Misuse(operator, origin.module, origin.source, result.misuse)
            self._misuses.setdefault((operator, origin.source), misuse)
        if result.status is not Status.PASS:
            self._add_to_finding(name, operator, result)
        if result.rerun is not None:
            self._add_rerun(operator, result, result.rerun.differing > 0)

    def summary(self, tally: Tally, files: Iterable[str], incomplete: str, tallies: Mapping[str, Tally]) -> Summary:
        """Return the summary so far. `tallies` has the tally of each client, and `tally` is their total."""
        counts, unchecked = self._by_status, self._skips.unchecked_calls()
        never_checked = {
            row.operator
            for row in unchecked
            if row.cause is not SkipCause.EXCLUDED
            and CallKind.of(row.operator) is not CallKind.UNSEEN_WORK
            and not self._by_process.was_checked(row.operator)
        }
        findings = (
            replace(each, alone=self._by_process.describe_isolated_errors(each.operator, tallies))
            if each.status == "error" and CallKind.of(each.operator) is not CallKind.INVARIANT
            else each
            for each in self._findings.values()
        )
        return Summary(
            checked=counts.total() - counts[Status.SKIP],
            errors=counts[Status.ERROR],
            warnings=counts[Status.WARNING],
            skipped=counts[Status.SKIP],
            findings=tuple(sorted(findings, key=lambda finding: WORST_FIRST.index(finding.status))),
            tally=tally,
            files=tuple(files),
            incomplete=incomplete,
            never_judged=tuple(sorted(never_checked)),
            unjudged=unchecked,
            misuses=tuple(self._misuses.values()),
        )

    def _add_to_finding(self, name: str, operator: str, result: Result) -> None:
        status, origin = status_label(result), result.origin
        location = (origin.rank, origin.step, origin.module, origin.source)
        finding = self._findings.get((status, operator)) or Finding(
            operator, status, 0, name, *location, result.message, role=origin.role
        )
        self._findings[status, operator] = replace(finding, calls=finding.calls + 1)

    def _add_rerun(self, operator: str, result: Result, reruns_differ: bool) -> None:
        """Keep the most informative rerun of a wrong operator: one that differs, then a wrong one, then any."""
        finding = self._findings.get(("error", operator))
        if finding is None or finding.repeats is False:
            return
        if reruns_differ or result.status is Status.ERROR or finding.repeats is None:
            self._findings["error", operator] = replace(
                finding, repeats=not reruns_differ, rerun=describe_rerun(result)
            )
