"""Works out when each module was checked, from a run's calls and the tallies of its processes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.findings import WORST_FIRST
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.tally import Tally

# Rows of these kinds are not calls of a module.
_NOT_CALLS = (CallKind.STEP_CHECK, CallKind.UNSEEN_WORK, CallKind.INVARIANT)


@dataclass
class ModuleChecks:
    """The checks of the calls that one module makes itself. Its path is empty for the code outside any module."""

    role: str
    module: str
    # Those that the steps checked in full have captured and seen, in the process that captured the fewest.
    captured_call_sites: int = 0
    call_sites: int = 0
    # The most consecutive steps in which one process checked none of its calls.
    longest_unchecked: int = 0
    # The calls with a verdict, in all processes.
    calls_by_step: Counter[int] = field(default_factory=Counter)
    # The worst status of each step in which a call did not pass.
    findings_by_step: dict[int, str] = field(default_factory=dict)

    @property
    def last_checked_step(self) -> int | None:
        """None if it was never checked."""
        return max(self.calls_by_step, default=None)


@dataclass
class Coverage:
    """The checks of every module, by role and path, and the steps that the run is known to have had."""

    steps: range = range(0)
    modules: list[ModuleChecks] = field(default_factory=list)


class CoverageCounts:
    """Collects the calls of a run, in any order.

    Example:
        counts = CoverageCounts()
        counts.add("client", "aten.mm.default", Origin(step=3, module="head"), "pass")
        (head,) = counts.coverage({"client": Tally(steps=10)}).modules
    """

    def __init__(self) -> None:
        self._modules: dict[tuple[str, str], ModuleChecks] = {}
        # By client and role, and then by module: the steps with a verdict.
        self._steps: defaultdict[tuple[str, str], defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._spans: dict[tuple[str, str], tuple[int, int]] = {}

    def add(self, client: str, op: str, origin: Origin, status: str, calls: int = 1) -> None:
        """Count rows, whose status is one of `WORST_FIRST`."""
        if CallKind.of(op) in _NOT_CALLS:
            return
        process, step = (client, origin.role), origin.step
        first, last = self._spans.get(process, (step, step))
        self._spans[process] = min(first, step), max(last, step)
        checks, steps = self._checks_of(origin.role, origin.module), self._steps[process][origin.module]
        if status == "SKIP":
            return
        checks.calls_by_step[step] += calls
        if not steps or steps[-1] != step:
            steps.append(step)
        if status != "pass":
            checks.findings_by_step[step] = worst_status([status, checks.findings_by_step.get(step, status)])

    def coverage(self, tallies: Mapping[str, Tally]) -> Coverage:
        """Return the coverage, given the tally of each client. A process counts from its first step with a call."""
        spans = []
        for checks in self._modules.values():  # a live run is asked again and again
            checks.captured_call_sites = checks.call_sites = checks.longest_unchecked = 0
        for (client, role), by_module in self._steps.items():
            tally, (first, last) = tallies.get(client, Tally()), self._spans[client, role]
            spans.append(span := range(first, max(last + 1, tally.steps)))
            never_checked: dict[str, list[int]] = {}
            for module, (captured, seen) in tally.module_coverage.items():
                checks = self._checks_of(role, module)
                if not checks.call_sites or seen - captured > checks.call_sites - checks.captured_call_sites:
                    checks.captured_call_sites, checks.call_sites = captured, seen
                # A tally merges deep modules into their parents, whose captured calls are stored under longer paths.
                if not captured:
                    never_checked[module] = []
            for module, steps in (never_checked | by_module).items():
                checks = self._checks_of(role, module)
                checks.longest_unchecked = max(checks.longest_unchecked, _longest_without(steps, span))
        start, stop = min((span.start for span in spans), default=0), max((span.stop for span in spans), default=0)
        modules = sorted(self._modules.values(), key=lambda each: (each.role, _in_natural_order(each.module)))
        return Coverage(range(start, stop), modules)

    def _checks_of(self, role: str, module: str) -> ModuleChecks:
        if (checks := self._modules.get((role, module))) is None:
            checks = self._modules[role, module] = ModuleChecks(role, module)
        return checks


def worst_status(statuses: Iterable[str]) -> str:
    """Return the status that reports list first."""
    return min(statuses, key=WORST_FIRST.index)


def _longest_without(steps: list[int], span: range) -> int:
    return max(later - earlier - 1 for earlier, later in pairwise([span.start - 1, *sorted(steps), span.stop]))


def _in_natural_order(path: str) -> list[str]:
    """Return a key that puts `layers.2` before `layers.10`, and a module before those inside it."""
    return [re.sub("[0-9]+", lambda number: number[0].zfill(12), name) for name in path.split(".")]
