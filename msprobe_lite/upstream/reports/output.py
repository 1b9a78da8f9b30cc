"""Writes the three-way CSVs of a join, and builds its summary."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from msprobe_lite.errors import SkipCause
from msprobe_lite.operators.patterns import any_match
from msprobe_lite.records.findings import Finding, UncheckedCalls
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.csv import rows as csv_rows
from msprobe_lite.report.csv.appender import CsvAppender
from msprobe_lite.report.files import FILE_MODE
from msprobe_lite.upstream.reports.read_details import DetailsRow
from msprobe_lite.upstream.reports.three_way import CallVerdict, JoinedRow
from msprobe_lite.util.text import pluralize

# The calls that have one status and one operator.
_Groups = dict[tuple[Status, str], list[CallVerdict]]


def write_reports(out: Path, rows: Sequence[JoinedRow], calls: Sequence[CallVerdict], language: str) -> Path:
    """Write the result CSV and the details CSV to the folder `out`, and return the path of the first."""
    result_path, details_path = _reserve_paths(out)
    result = CsvAppender(result_path, csv_rows.SUMMARY_COLUMNS)
    for call in calls:
        # Upstream marks a call that it cannot check in both columns.
        absent = Status.SKIP.label if call.verdict.status is Status.SKIP else csv_rows.EMPTY_CELL
        labels = (call.worst[way].status.label if way in call.worst else absent for way in ("forward", "backward"))
        result.rows.append([call.call, *labels, csv_rows.escape_cell(call.verdict.message)])
    details = CsvAppender(details_path, csv_rows.three_way_columns(language))
    for row, _, verdict in rows:
        details.rows.append(csv_rows.three_way_cells(row.name, verdict.standard, *verdict[:2], language))
    details.flush()
    result.flush()
    return result_path


def _reserve_paths(out: Path) -> tuple[Path, Path]:
    """Return the two paths of the first unused second, so that no join overwrites another."""
    moment = datetime.now()
    while True:
        result, details = (
            out / f"api_precision_compare_{kind}_{moment:%Y%m%d%H%M%S}.csv" for kind in ("result", "details")
        )
        moment += timedelta(seconds=1)
        if not details.exists():
            with contextlib.suppress(FileExistsError):
                result.touch(FILE_MODE, exist_ok=False)
                return result, details


def summarize(
    calls: Sequence[CallVerdict], rows: Sequence[JoinedRow], only_on_gpu: Sequence[DetailsRow], policy: Policy
) -> Summary:
    """Return the findings and the gaps of a join. The policy's known issues can accept gaps."""
    groups: _Groups = {}
    for call in sorted(calls, key=lambda call: -call.verdict.status):
        groups.setdefault((call.verdict.status, call.call.rpartition(".")[0]), []).append(call)
    findings = tuple(
        Finding(operator, status.label, len(group), group[0].call, 0, 0, "", "", group[0].verdict.message)
        for (status, operator), group in groups.items()
        if status is not Status.PASS
    )
    unpaired = {
        "that the GPU's file has no matching row for": [each.row for each in rows if each.verdict.lacks_partner],
        "that only the GPU's file has": only_on_gpu,
    }
    problems = tuple(
        f"{pluralize(len(lost), 'output')} {which}, such as {lost[0].name}" for which, lost in unpaired.items() if lost
    )
    counts = Counter(call.verdict.status for call in calls)
    totals = len(calls) - counts[Status.SKIP], counts[Status.ERROR], counts[Status.WARNING], counts[Status.SKIP]
    return Summary(*totals, findings, Tally(problems=problems), unjudged=tuple(_unchecked_operators(groups, policy)))


def _unchecked_operators(groups: _Groups, policy: Policy) -> Iterator[UncheckedCalls]:
    """Yield the operators whose calls were all skipped, apart from calls that are reported as unpaired."""
    known = [pattern.lower() for issue in policy.known_issues for pattern in issue.operator]
    checked = {operator for status, operator in groups if status is not Status.SKIP}
    for (_, operator), group in groups.items():
        lost = [call.verdict for call in group if not (call.verdict.has_no_values or call.verdict.lacks_partner)]
        if lost and operator not in checked:
            accepted = any_match([operator.lower(), operator.partition(".")[2].lower()], known)
            yield UncheckedCalls(operator, SkipCause.OTHER, len(lost), "", lost[0].message, accepted)
