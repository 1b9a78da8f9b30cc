"""Reads a run once, and groups its calls in all the ways that the page, the exports and `diff` need."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.records.findings import WORST_FIRST, Finding, status_label
from msprobe_lite.records.metadata import Origin, RoleRank
from msprobe_lite.records.result import OutputResult, Result, api_name
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.counts.verdicts import VerdictCounts
from msprobe_lite.report.coverage import Coverage, CoverageCounts
from msprobe_lite.report.formatting import format_ranks
from msprobe_lite.report.store.reader import open_run
from msprobe_lite.report.store.rows import CallRow, ClientRow


def worst_output(result: Result) -> OutputResult:
    """Return the output that reports show for a call. A call without outputs gets an empty one."""
    if len(result.outputs) == 1:
        return result.outputs[0]
    return max(result.outputs, key=output_sort_key, default=OutputResult("", result.status, ""))


def output_sort_key(output: OutputResult) -> tuple[int, bool, float, float, int]:
    """Return a key that orders outputs by status, then by whether they have plot data, then by error."""
    plot = output.plot_data
    return output.status, bool(plot), plot.severity if plot else 0, output.bound_used or 0, output.outside


class CallSite(NamedTuple):
    """A place in the model where an operator is called. The field names are keys of the JSON report."""

    module: str
    source: str
    phase: str


@dataclass
class Occurrences:
    """How many calls there were, on which processes and in which steps."""

    calls: int = 0
    processes: set[RoleRank] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)

    def add(self, result: Result) -> None:
        """Count one call."""
        self.calls += 1
        self.processes.add(result.origin.role_rank)
        self.steps.add(result.origin.step)


@dataclass
class CallGroup:
    """The calls of one operator that have the same status: a `Finding`, with all its call sites and its worst call."""

    status: str
    operator: str
    worst: CallRow
    # The worst output of the worst call.
    output: OutputResult
    occurrences: Occurrences = field(default_factory=Occurrences)
    sites: defaultdict[CallSite, Occurrences] = field(default_factory=lambda: defaultdict(Occurrences))
    dtypes: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.first = self.worst

    def add(self, row: CallRow, output: OutputResult) -> None:
        """Count a call, whose worst output is `output`."""
        origin = row.result.origin
        self.occurrences.add(row.result)
        self.sites[CallSite(origin.module, origin.source, origin.phase)].add(row.result)
        if output.dtype:
            self.dtypes.add(output.dtype)
        if output_sort_key(output) > output_sort_key(self.output):
            self.worst, self.output = row, output

    @property
    def severity(self) -> float:
        """The largest error, relative to its tensor. It is infinite for a wrong shape, index or distribution."""
        if self.output.plot_data:
            return self.output.plot_data.severity
        return math.inf if self.status == "error" else 0.0

    @property
    def busiest_sites(self) -> list[tuple[CallSite, Occurrences]]:
        """The call sites, those with the most calls first."""
        return sorted(self.sites.items(), key=lambda item: -item[1].calls)


@dataclass
class RunAggregate:
    """A whole run, grouped for the reports. `aggregate_run` makes it."""

    path: Path
    name: str | None
    timestamp: str
    summary: Summary = field(default_factory=Summary)
    # The calls that did not pass, worst first.
    groups: list[CallGroup] = field(default_factory=list)
    processes: set[RoleRank] = field(default_factory=set)
    # Those of the calls' worst outputs.
    dtypes: set[str] = field(default_factory=set)
    # These three count calls by status label. A module's key is its role and its name.
    operators: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    modules: defaultdict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    steps: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def title(self) -> str:
        """The run's name, or else its start time, as a title."""
        return f"run {self.name or self.timestamp}"

    def checked_calls(self, operator: str) -> int:
        """Return how many calls of an operator have a verdict."""
        return self.operators[operator].total() - self.operators[operator]["SKIP"]

    def finding(self, group: CallGroup) -> Finding:
        """Return the summary's finding for the same calls as `group`."""
        key = (group.status, group.operator)
        return next(finding for finding in self.summary.findings if (finding.status, finding.operator) == key)


class RunAggregator:
    """Groups the calls of a run as they are read, so that a live run never has to be read twice."""

    def __init__(self, path: Path, name: str | None, timestamp: str) -> None:
        self._run = RunAggregate(path, name, timestamp)
        self._counts, self._coverage = VerdictCounts(), CoverageCounts()
        self._groups: dict[tuple[str, str], CallGroup] = {}
        self._calls: Counter[tuple[str, RoleRank]] = Counter()

    def add(self, row: CallRow) -> None:
        """Count a call."""
        status, operator = status_label(row.result), api_name(row.result.op)
        self.count_verdicts(row)
        self.count_places(row.client, row.result.op, row.result.origin, status)
        if status != "pass":
            output = worst_output(row.result)
            if (status, operator) not in self._groups:
                self._groups[status, operator] = CallGroup(status, operator, row, output)
            self._groups[status, operator].add(row, output)

    def count_verdicts(self, row: CallRow, calls: int = 1) -> None:
        """Count what was checked. `row` may stand for many plain passes that differ only in their place and figures."""
        result = row.result
        self._counts.add(row.name, result, row.client, calls)
        self._calls[row.client, result.origin.role_rank] += calls
        self._run.operators[api_name(result.op)][status_label(result)] += calls
        self._run.dtypes.add(worst_output(result).dtype)

    def count_places(self, client: str, op: str, origin: Origin, status: str, calls: int = 1) -> None:
        """Count in which module and step the calls were. Of `op`, only its `CallKind` matters."""
        self._run.modules[origin.role, origin.module][status] += calls
        self._run.steps[origin.step][status] += calls
        self._coverage.add(client, op, origin, status, calls)

    def run(self, clients: Mapping[str, ClientRow], incomplete: str = "") -> RunAggregate:
        """Return the run so far. It is valid until the next call is added."""
        if not incomplete and (unfinished := _unfinished_processes(clients, self._calls)):
            incomplete = f"rank {format_ranks(unfinished)} is still running, or went away without closing its session"
        run, tallies = self._run, {client: row.tally for client, row in clients.items()}
        run.summary = self._counts.summary(Tally.total(tallies.values()), (), incomplete, tallies)
        run.processes, run.coverage = self._counts.processes, self._coverage.coverage(tallies)
        run.groups = sorted(
            self._groups.values(),
            key=lambda group: (WORST_FIRST.index(group.status), -group.severity, -group.occurrences.calls),
        )
        return run


def aggregate_run(
    path: Path, incomplete: str = "", on_row: Callable[[CallRow], None] = lambda row: None
) -> RunAggregate:
    """Read a whole run, and group its calls.

    Args:
        path: One of the run's stores.
        incomplete: Why the run's end was not seen, according to its server. That also knows of clients which left
            nothing in the store. By default the reason is derived from the store.
        on_row: Called for each call, so that a report needs no second pass.
    """
    with open_run(path) as reader:
        aggregator = RunAggregator(path, reader.name, reader.timestamp)
        for row in reader.rows():
            aggregator.add(row)
            on_row(row)
    return aggregator.run(reader.clients, incomplete)


def _unfinished_processes(clients: Mapping[str, ClientRow], calls: Counter[tuple[str, RoleRank]]) -> set[RoleRank]:
    """Return the processes whose end the store has not seen. `calls` counts its calls by client and process."""
    # Only a client's calls tell its role.
    stored = {client: (("", row.rank), 0) for client, row in clients.items() if row.rank is not None}
    stored |= {client: (process, count) for (client, process), count in calls.items()}
    return {
        process
        for client, (process, count) in stored.items()
        if client not in clients or not clients[client].is_complete(count)
    }
