"""What became of each case, and the tables of that."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

# The worst first. `accepted` is an error that a config file lists as a known issue.
# `raised` is a call that the device refused.
STATUSES = ("error", "raised", "accepted", "SKIP", "Warning", "pass")
NO_CALL = "it makes no call that computes"
# Of the cases that come in dozens and need no action.
_LISTED_ROUTINE = 2
_RIGHT = ("pass", "Warning")
_WRONG = ("error", "raised", "accepted")


@dataclass(frozen=True)
class Row:
    operator: str
    dtypes: str
    size: str
    variant: str
    direction: str
    status: str
    note: str = ""
    # Read and written by one call.
    nbytes: int = 0
    # In seconds. Only a right result is timed.
    baseline: float | None = None
    candidate: float | None = None

    @property
    def is_right(self) -> bool:
        return self.status in _RIGHT

    @property
    def speed_up(self) -> float | None:
        return self.baseline / self.candidate if self.is_right and self.baseline and self.candidate else None

    @property
    def inputs(self) -> str:
        return f"{self.size} ({self.variant})" if self.variant else self.size


def verdict_table(rows: Sequence[Row]) -> str:
    """The counts for each operator, dtype and direction, and then the cases that did not pass."""
    counts = [(*key, _counted(group)) for key, group in _groups(rows).items()]
    tables = [_markdown(("operator", "dtype", "direction", "cases"), counts)]
    lines = []
    for status in STATUSES[:-1]:
        for key, group in _groups([row for row in rows if row.status == status]).items():
            routine = [row for row in group if status == "Warning" or row.note == NO_CALL]
            listed = [row for row in group if row not in routine[_LISTED_ROUTINE:]]
            lines += [(status, *key, row.inputs, row.note) for row in listed]
            if len(group) > len(listed):
                lines.append((status, *key, f"{len(group) - len(listed)} more", ""))
    if lines:
        tables.append(_markdown(("status", "operator", "dtype", "direction", "size", "note"), lines))
    return "\n\n".join(tables)


def timing_table(rows: Sequence[Row]) -> str:
    groups = _groups(rows)
    figures = ("baseline ms", "candidate ms", "speed-up", "GB/s")
    lines = [(*key, row.status, *_figures(row), row.inputs, row.note) for key in groups for row in groups[key]]
    means = [(*key, _counted(group), _mean(group)) for key, group in groups.items()]
    cases = _markdown(("operator", "dtype", "direction", "status", *figures, "size", "note"), lines)
    return f"{cases}\n\n" + _markdown(("operator", "dtype", "direction", "cases", "mean speed-up"), means)


def _groups(rows: Sequence[Row]) -> dict[tuple[str, str, str], list[Row]]:
    groups: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.operator, row.dtypes, row.direction), []).append(row)
    return groups


def _counted(rows: Sequence[Row]) -> str:
    counts = Counter(row.status for row in rows)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def _figures(row: Row) -> tuple[str, ...]:
    if not row.is_right or not row.candidate:
        return ("-",) * 4
    baseline, speed_up = (f"{row.baseline * 1e3:.4f}", f"{row.speed_up:.2f}x") if row.baseline else ("-", "-")
    return baseline, f"{row.candidate * 1e3:.4f}", speed_up, f"{row.nbytes / row.candidate / 1e9:.3f}"


def _mean(rows: Sequence[Row]) -> str:
    """Geometric, so that half the speed cancels twice the speed. A kernel that is wrong anywhere has none."""
    if any(row.status in _WRONG for row in rows):
        return "-"
    speed_ups = [row.speed_up for row in rows if row.speed_up]
    return f"{statistics.geometric_mean(speed_ups):.2f}x" if speed_ups else "-"


def _markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Padded, so that it reads as well in a terminal as in a pull request."""
    cells = [[_cell(text) for text in line] for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[-1] = len(header[-1]) if header[-1] == "note" else widths[-1]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _cell(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).replace("|", "\\|")
