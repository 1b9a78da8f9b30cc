"""Reduces a run's modules and steps to the page's module tree and coverage map, whose size is limited."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from msprobe_lite.records.findings import WORST_FIRST
from msprobe_lite.report.aggregate import RunAggregate
from msprobe_lite.report.coverage import ModuleChecks, worst_status

MAX_MODULES = 3000
_MAX_COLUMNS = 150
_MAX_DEPTH = 16

# A role and a path. The path is None for the modules that the tree has no place for.
ModuleKey = tuple[str, str | None]


class Columns(NamedTuple):
    """Divides a run's steps into `number` columns of `width` steps."""

    first_step: int
    last_step: int
    width: int
    number: int

    @classmethod
    def of(cls, run: RunAggregate) -> "Columns":
        """Return the columns that span all steps which a run is known to have had."""
        known = run.coverage.steps
        ends = [*run.steps, *((known.start, known.stop - 1) if known.stop > known.start else ())] or [0]
        steps = max(ends) - min(ends) + 1
        round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        width = next(each for each in round_numbers if each * _MAX_COLUMNS >= steps)
        return cls(min(ends), max(ends), width, -(-steps // width))

    def column(self, step: int) -> int:
        """Return the column that a step is in."""
        return (step - self.first_step) // self.width


class ModuleTree:
    """The modules that the page shows. Beyond `MAX_MODULES`, the deepest without an error are counted in a parent."""

    def __init__(self, run: RunAggregate, columns: Columns) -> None:
        self._run, self._columns = run, columns
        self._checks = {(each.role, each.module): each for each in run.coverage.modules}
        self._modules = list(dict.fromkeys([*self._checks, *run.modules]))
        is_wrong: dict[tuple[str, str], bool] = {}
        for role, module in self._modules:
            has_error = run.modules.get((role, module), Counter())["error"] > 0
            for path in _path_and_parents(module):
                is_wrong[role, path] = has_error or is_wrong.get((role, path), False)
        self._kept = set(sorted(is_wrong, key=lambda key: (not is_wrong[key], key[1].count(".")))[:MAX_MODULES])

    def key_of(self, role: str, module: str) -> ModuleKey:
        """Return the module of the tree in which a module's calls are counted."""
        return role, next((path for path in _path_and_parents(module) if (role, path) in self._kept), None)

    def data(self) -> list[dict[str, Any]]:
        """Return the figures of each module, without those of the modules inside it that the tree also has."""
        members = defaultdict[ModuleKey, list[tuple[str, str]]](list)
        for each in self._modules:
            members[self.key_of(*each)].append(each)
        return [self._figures(*each) for each in members.items()]

    def _figures(self, key: ModuleKey, members: list[tuple[str, str]]) -> dict[str, Any]:
        checks = [self._checks[each] for each in members if each in self._checks]
        return {
            "role": key[0],
            "path": key[1],
            "is_merged": members != [key],
            "counts": sum((self._run.modules.get(each, Counter()) for each in members), Counter[str]()),
            "checked_sites": sum(each.captured_call_sites for each in checks),
            "sites": sum(each.call_sites for each in checks),
            "last_step": max((step for each in checks if (step := each.last_checked_step) is not None), default=None),
            "longest_unchecked": max((each.longest_unchecked for each in checks), default=0),
            "cells": self._cells(checks),
        }

    def _cells(self, members: Iterable[ModuleChecks]) -> list[tuple[int, int, int]]:
        """Return each column that has a checked call, its number of calls, and its worst status in `WORST_FIRST`."""
        calls, statuses = Counter[int](), defaultdict[int, set[str]](lambda: {"pass"})
        for each in members:
            for step, count in each.calls_by_step.items():
                calls[self._columns.column(step)] += count
            for step, status in each.findings_by_step.items():
                statuses[self._columns.column(step)].add(status)
        return [(at, count, WORST_FIRST.index(worst_status(statuses[at]))) for at, count in sorted(calls.items())]


def _path_and_parents(module: str) -> list[str]:
    """Return a module's path, and then those of its parents."""
    names = module.split(".", _MAX_DEPTH)
    return [".".join(names[:length]) for length in range(len(names), 0, -1)]
