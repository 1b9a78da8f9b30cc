"""`msprobe-lite check --npu A.csv --gpu B.csv`."""

import contextlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from msprobe_lite.cli.server import options_with_notes
from msprobe_lite.config.errors import MsprobeError, require_writable
from msprobe_lite.config.options import as_flag
from msprobe_lite.records.policy import Scope
from msprobe_lite.records.result import SkipCause, Status
from msprobe_lite.records.summary import Finding, Summary, Tally, Unjudged

if TYPE_CHECKING:
    from msprobe_lite.upstream.join import CallVerdict, Joined

log = logging.getLogger(__name__)

NpuDetails = Annotated[Path | None, Option(metavar="FILE", help="The NPU's accuracy_checking_details_*.csv.")]
GpuDetails = Annotated[Path | None, Option(metavar="FILE", help="The GPU's, to join it with.")]


def join(
    path: Path | None, npu: Path | None, gpu: Path | None, given: Mapping[str, object], config: Path | None
) -> int:
    """Returns the exit status."""
    from msprobe_lite.cli.loading import in_plain_words
    from msprobe_lite.upstream.details_file import read_details
    from msprobe_lite.util.text import counted

    if path or not npu or not gpu:
        raise MsprobeError("give either the PATH of what to judge, or both --npu and --gpu")
    if idle := [as_flag(key) for key, value in given.items() if value and key not in ("out", "headers")]:
        raise MsprobeError(f"a join of two CSVs replays nothing; leave out {' and '.join(idle)}")
    options = options_with_notes(given, config)
    if options.policy.scope != Scope() or options.policy.tolerances or options.policy.known_issues:
        log.warning("a join ignores the lists and tolerances in %s, and its known issues accept only gaps", config)
    with in_plain_words():
        own, peers = read_details(npu), read_details(gpu)
    if npu.samefile(gpu):
        raise MsprobeError(f"--npu and --gpu are both {npu}; give each device's own details")
    if {row.name.lower() for row in own}.isdisjoint(row.name.lower() for row in peers):
        raise MsprobeError(f"{npu} and {gpu} have no API Name in common; give the details of the same calls")
    require_writable(options.out, "--out")

    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch_npu cannot load without Ascend's drivers
    from msprobe_lite.upstream.join import by_call, join_rows

    rows, unmatched = join_rows(own, peers)
    calls = by_call(rows)
    with in_plain_words():
        result = _write(options.out, rows, calls, options.policy.headers or "zh")
    holes = {
        "that the GPU's file has no fitting row for": [each.row for each in rows if each.verdict.lacks_partner],
        "that only the GPU's file has": unmatched,
    }
    gaps = [f"{counted(len(lost), 'output')} {which}, as {lost[0].name}" for which, lost in holes.items() if lost]
    known = [pattern for issue in options.policy.known_issues for pattern in issue.operator]
    return _show(calls, gaps, known, result)


def _write(out: Path, rows: Sequence["Joined"], calls: Sequence["CallVerdict"], language: str) -> Path:
    from msprobe_lite.report import csv_files
    from msprobe_lite.report.growing import GrowingFile

    result, details = _free_names(out)
    summary = GrowingFile(result, csv_files.SUMMARY_COLUMNS)
    for call in calls:
        # Upstream marks a call that it cannot judge in both columns.
        absent = Status.SKIP.word if call.verdict.status is Status.SKIP else csv_files.UNUSED
        words = (call.worst[way].status.word if way in call.worst else absent for way in ("forward", "backward"))
        summary.rows.append([call.call, *words, csv_files.as_text(call.verdict.message)])
    outputs = GrowingFile(details, csv_files.three_way_columns(language))
    for row, _, verdict in rows:
        outputs.rows.append(csv_files.three_way_cells(row.name, verdict.standard, *verdict[:2], language))
    outputs.flush()
    summary.flush()
    return result


def _free_names(out: Path) -> tuple[Path, Path]:
    """Takes the first free second, so that no join overwrites another."""
    from msprobe_lite.report.store import FILE_MODE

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


def _show(calls: Sequence["CallVerdict"], gaps: list[str], known: list[str], result: Path) -> int:
    """Print the table, and return the exit status. `known` has the operator patterns of the known issues."""
    from msprobe_lite.operators.patterns import any_match
    from msprobe_lite.report.terminal import print_findings

    groups: dict[tuple[Status, str], list[CallVerdict]] = {}
    for call in sorted(calls, key=lambda call: -call.verdict.status):
        groups.setdefault((call.verdict.status, call.call.rpartition(".")[0]), []).append(call)
    findings = [
        Finding(operator, status.word, len(alike), alike[0].call, 0, 0, "", "", alike[0].verdict.message)
        for (status, operator), alike in groups.items()
        if status is not Status.PASS
    ]
    counts = Counter(call.verdict.status for call in calls)
    checked, skipped = len(calls) - counts[Status.SKIP], counts[Status.SKIP]
    judged = {operator for status, operator in groups if status is not Status.SKIP}
    unjudged = []
    for (_, operator), alike in groups.items():
        # `gaps` has those that lack a row in the GPU's file.
        lost = [call.verdict for call in alike if not (call.verdict.has_no_values or call.verdict.lacks_partner)]
        if lost and operator not in judged:
            accepted = any_match([operator.lower(), operator.partition(".")[2].lower()], map(str.lower, known))
            unjudged.append(Unjudged(operator, SkipCause.OTHER, len(lost), "", lost[0].message, accepted))
    totals = checked, counts[Status.ERROR], counts[Status.WARNING], skipped
    summary = Summary(*totals, tuple(findings), Tally(problems=tuple(gaps)), unjudged=tuple(unjudged))
    lines = [f"calls: {checked:,} checked, {skipped:,} skipped", str(result)]
    print_findings(summary, sys.stdout, "msprobe_lite", lambda finding: finding.first_call, lines)
    return summary.exit_status
