"""Holds the result of each case, and formats the results as Markdown tables."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from msprobe_lite.report.formatting import markdown_table

# Warnings, and cases that make no call, come in dozens and need no action. Only this many of each group are listed.
_MAX_ROUTINE_LISTED = 2
_GROUP_COLUMNS = ("operator", "dtype", "direction")


class CaseStatus(Enum):
    """The status of one direction of a case, from worst to best. The values are the words of the reports."""

    ERROR = "error"
    # The candidate raised an exception, and stock torch does not.
    RAISED = "raised"
    # An error that the config file lists as a known issue.
    ACCEPTED = "accepted"
    SKIP = "SKIP"
    WARNING = "Warning"
    PASS = "pass"


class CaseVerdict(NamedTuple):
    """The status of one direction of a case, and the reason for it."""

    status: CaseStatus
    note: str = ""
    # There was nothing to check, as in the backward of `add`.
    makes_no_call: bool = False


@dataclass(frozen=True)
class CaseResult:
    """One row of a sweep's tables: the forward or the backward of one case."""

    operator: str
    dtypes: str
    size: str
    variant: str
    direction: str
    status: CaseStatus
    note: str = ""
    makes_no_call: bool = False
    # The bytes that one call reads and writes.
    nbytes: int = 0
    # Only a correct result is timed.
    baseline_seconds: float | None = None
    candidate_seconds: float | None = None

    @property
    def is_correct(self) -> bool:
        """Whether the case was checked and is not wrong."""
        return self.status in (CaseStatus.PASS, CaseStatus.WARNING)

    @property
    def is_wrong(self) -> bool:
        """Whether the candidate gave a wrong result or none, even if that is a known issue."""
        return self.status in (CaseStatus.ERROR, CaseStatus.RAISED, CaseStatus.ACCEPTED)

    @property
    def speed_up(self) -> float | None:
        """The baseline's latency over the candidate's, if the case is correct and both were timed."""
        if self.is_correct and self.baseline_seconds and self.candidate_seconds:
            return self.baseline_seconds / self.candidate_seconds
        return None

    @property
    def inputs(self) -> str:
        """The text of the `size` column, as in `17x33 (transposed)`."""
        return f"{self.size} ({self.variant})" if self.variant else self.size


def verdict_table(results: Sequence[CaseResult]) -> str:
    """Return a table of counts for each operator, dtype and direction, and one of the cases that did not pass."""
    counts = [(*key, _status_counts(group)) for key, group in _groups(results).items()]
    tables = [_table((*_GROUP_COLUMNS, "cases"), counts)]
    if rows := [row for status in CaseStatus if status is not CaseStatus.PASS for row in _rows_with(status, results)]:
        tables.append(_table(("status", *_GROUP_COLUMNS, "size", "note"), rows, pad_last=False))
    return "\n\n".join(tables)


def timing_table(results: Sequence[CaseResult]) -> str:
    """Return a table of each case's latencies, and one of the mean speed-up for each operator, dtype and direction."""
    groups = _groups(results)
    header = (*_GROUP_COLUMNS, "status", "baseline ms", "candidate ms", "speed-up", "GB/s", "size", "note")
    rows = [
        (*key, result.status.value, *_timing_cells(result), result.inputs, result.note)
        for key, group in groups.items()
        for result in group
    ]
    means = [(*key, _status_counts(group), _mean_speed_up(group)) for key, group in groups.items()]
    tables = _table(header, rows, pad_last=False), _table((*_GROUP_COLUMNS, "cases", "mean speed-up"), means)
    return "\n\n".join(tables)


def _groups(results: Sequence[CaseResult]) -> dict[tuple[str, str, str], list[CaseResult]]:
    groups: dict[tuple[str, str, str], list[CaseResult]] = {}
    for result in results:
        groups.setdefault((result.operator, result.dtypes, result.direction), []).append(result)
    return groups


def _rows_with(status: CaseStatus, results: Sequence[CaseResult]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for key, group in _groups([result for result in results if result.status is status]).items():
        routine = [result for result in group if status is CaseStatus.WARNING or result.makes_no_call]
        listed = [result for result in group if result not in routine[_MAX_ROUTINE_LISTED:]]
        rows += [(status.value, *key, result.inputs, result.note) for result in listed]
        if len(group) > len(listed):
            rows.append((status.value, *key, f"{len(group) - len(listed)} more", ""))
    return rows


def _status_counts(results: Sequence[CaseResult]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[status]} {status.value}" for status in CaseStatus if counts[status])


def _timing_cells(result: CaseResult) -> tuple[str, ...]:
    baseline, candidate = result.baseline_seconds, result.candidate_seconds
    if not result.is_correct or not candidate:
        return ("-",) * 4
    baseline_cell, speed_up = (f"{baseline * 1e3:.4f}", f"{result.speed_up:.2f}x") if baseline else ("-", "-")
    return baseline_cell, f"{candidate * 1e3:.4f}", speed_up, f"{result.nbytes / candidate / 1e9:.3f}"


def _mean_speed_up(results: Sequence[CaseResult]) -> str:
    """Return the geometric mean, in which half the speed cancels twice the speed. One wrong case means no mean."""
    speed_ups = [result.speed_up for result in results if result.speed_up]
    if not speed_ups or any(result.is_wrong for result in results):
        return "-"
    return f"{statistics.geometric_mean(speed_ups):.2f}x"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], *, pad_last: bool = True) -> str:
    return "\n".join(markdown_table(header, [list(map(_cell, row)) for row in rows], pad_last=pad_last))


def _cell(text: str) -> str:
    """Escape only what would break the table, since it is mostly read in a terminal."""
    return "".join(character if character.isprintable() else " " for character in text).replace("|", "\\|")
