"""Reduces a run's coverage to a map of modules by steps, whose size does not grow with the run."""

import math
from collections import Counter, defaultdict
from itertools import groupby
from typing import NamedTuple

from msprobe_lite.report.coverage import Coverage, ModuleChecks, worst_status

OUTSIDE = "(outside any module)"
_MAX_COLUMNS = 150
# Modules are merged into their parents as long as this many rows remain, and then into their neighbours.
_MIN_ROWS, _MAX_ROWS = 16, 64
_MAX_DEPTH = 12
# The CSS class of a cell whose calls all passed, by the least number of its calls.
SHADES = {1: "few", 10: "some", 100: "many"}
_MAX_LISTED_MODULES = 200


class Row(NamedTuple):
    """One module, or several, with its cells and its figures."""

    label: str
    # By CSS class: an SVG path with a line for each run of such cells. A cell is one unit wide.
    lines: dict[str, str]
    captured_call_sites: int
    call_sites: int
    calls: int
    last_checked_step: int | None
    # That of the module which waited longest.
    longest_unchecked: int


class CoverageMap(NamedTuple):
    """The rows of the map, and those of the single modules that went unchecked for longest."""

    rows: list[Row]
    longest_unchecked: list[Row]
    columns: int
    steps_per_column: int


def coverage_map(coverage: Coverage) -> CoverageMap:
    """Return the map. It lists single modules too if its rows merge some."""
    start, steps = coverage.steps.start, coverage.steps.stop - coverage.steps.start
    width = max(1, -(-steps // _MAX_COLUMNS))
    groups = _groups(coverage.modules)
    waiting = [each for each in coverage.modules if each.longest_unchecked and len(groups) < len(coverage.modules)]
    waiting.sort(key=lambda each: -each.longest_unchecked)
    return CoverageMap(
        [_row(label, members, _lines(members, start, width)) for label, members in groups],
        [_row(_label(each), [each], {}) for each in waiting[:_MAX_LISTED_MODULES]],
        -(-steps // width),
        width,
    )


def _label(checks: ModuleChecks, depth: int | None = None) -> str:
    path = ".".join(checks.module.split(".")[:depth]) or OUTSIDE
    return f"{checks.role}: {path}" if checks.role else path


def _groups(modules: list[ModuleChecks]) -> list[tuple[str, list[ModuleChecks]]]:
    """Return the modules of each row, with its label."""
    if len(modules) <= _MAX_ROWS:
        return [(_label(each), [each]) for each in modules]
    for depth in range(1, _MAX_DEPTH + 1):
        by_parent = defaultdict(list)
        for each in modules:
            by_parent[_label(each, depth)].append(each)
        if len(by_parent) >= _MIN_ROWS:
            break
    labels, size = list(by_parent), math.ceil(len(by_parent) / _MAX_ROWS)
    batches = [labels[start : start + size] for start in range(0, len(labels), size)]
    return [
        (" to ".join(dict.fromkeys((batch[0], batch[-1]))), [each for label in batch for each in by_parent[label]])
        for batch in batches
    ]


def _row(label: str, members: list[ModuleChecks], lines: dict[str, str]) -> Row:
    return Row(
        label,
        lines,
        sum(each.captured_call_sites for each in members),
        sum(each.call_sites for each in members),
        sum(each.calls_by_step.total() for each in members),
        max((step for each in members if (step := each.last_checked_step) is not None), default=None),
        max(each.longest_unchecked for each in members),
    )


def _lines(members: list[ModuleChecks], start: int, width: int) -> dict[str, str]:
    calls, findings = Counter[int](), defaultdict(set)
    for each in members:
        for step, count in each.calls_by_step.items():
            calls[(step - start) // width] += count
        for step, status in each.findings_by_step.items():
            findings[(step - start) // width].add(status)

    def kind(column: int) -> str:
        if column in findings:
            return worst_status(findings[column])
        return next((shade for least, shade in reversed(SHADES.items()) if calls[column] >= least), "")

    lines: defaultdict[str, str] = defaultdict(str)
    for name, run in groupby(range(max(calls, default=-1) + 1), kind):
        if name:
            first, *rest = run
            lines[name] += f"M{first} 0h{len(rest) + 1}"
    return lines
