"""One pass over a store, which leaves what every view of the whole run needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.records.result import OutputResult, Result, api_name
from msprobe_lite.records.summary import Finding, Summary, Tally
from msprobe_lite.report.reading import reading
from msprobe_lite.report.scoreboard import Scoreboard, status_of
from msprobe_lite.report.store import Row

WORST_FIRST = ("error", "accepted", "Warning", "SKIP", "pass")

# A role, which may be empty, and a rank.
Process = tuple[str, int]


def badness(output: OutputResult) -> tuple[int, bool, float, float, int]:
    """An output with a picture comes first, since it has more to show."""
    picture = output.picture
    return output.status, bool(picture), picture.severity if picture else 0, output.bound_used or 0, output.outside


def worst_output(result: Result) -> OutputResult:
    if len(result.outputs) == 1:
        return result.outputs[0]
    return max(result.outputs, key=badness, default=OutputResult("", result.status, ""))


def spans(numbers: Iterable[int], most: int = 8) -> str:
    """As in `0-3, 10`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(words if len(words) <= most else [*words[: most - 1], "...", words[-1]])


def rank_words(processes: Iterable[Process]) -> str:
    roles = defaultdict(list)
    for role, rank in processes:
        roles[role].append(rank)
    return "; ".join(f"{role} {spans(ranks)}".strip() for role, ranks in sorted(roles.items()))


class Place(NamedTuple):
    module: str
    source: str
    phase: str


@dataclass
class Extent:
    calls: int = 0
    processes: set[Process] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)

    def add(self, result: Result) -> None:
        self.calls += 1
        self.processes.add((result.origin.role, result.origin.rank))
        self.steps.add(result.origin.step)


@dataclass
class Group:
    """The calls of one operator that share a status."""

    status: str
    operator: str
    # The call that is shown, and its output: the worst that has a picture, or else the worst.
    worst: Row
    output: OutputResult
    extent: Extent = field(default_factory=Extent)
    places: defaultdict[Place, Extent] = field(default_factory=lambda: defaultdict(Extent))
    dtypes: set[str] = field(default_factory=set)

    def add(self, row: Row, output: OutputResult) -> None:
        origin = row.result.origin
        self.extent.add(row.result)
        self.places[Place(origin.module, origin.source, origin.phase)].add(row.result)
        self.dtypes.update(filter(None, [output.dtype]))
        if badness(output) > badness(self.output):
            self.worst, self.output = row, output

    @property
    def severity(self) -> float:
        """A wrong shape, index or distribution has no picture, and is as wrong as can be."""
        unmeasured = math.inf if self.status == "error" else 0.0
        return self.output.picture.severity if self.output.picture else unmeasured

    @property
    def busiest_places(self) -> list[tuple[Place, Extent]]:
        return sorted(self.places.items(), key=lambda item: -item[1].calls)


@dataclass
class Digest:
    path: Path
    name: str | None
    stamp: str
    summary: Summary = field(default_factory=Summary)
    # Worst first.
    groups: list[Group] = field(default_factory=list)
    processes: set[Process] = field(default_factory=set)
    # Each counts calls by status.
    operators: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    modules: defaultdict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    steps: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def title(self) -> str:
        return f"run {self.name or self.stamp}"

    def checked(self, operator: str) -> int:
        return self.operators[operator].total() - self.operators[operator]["SKIP"]

    def finding(self, group: Group) -> Finding:
        return next(f for f in self.summary.findings if (f.status, f.operator) == (group.status, group.operator))


def digest_of(path: Path, incomplete: str = "", each: Callable[[Row], None] = lambda row: None) -> Digest:
    """`incomplete` is the server's word on that, which knows of clients that left nothing in the store."""
    board, groups = Scoreboard(), dict[tuple[str, str], Group]()
    calls = Counter[tuple[str, Process]]()
    with reading(path) as store:
        digest = Digest(path, store.name, store.stamp)
        # Before the rows, so that a run which ends meanwhile is not taken for whole.
        finished, tallies, ranks = store.finished_clients(), store.tallies(), store.ranks()
        for row in store.rows():
            result, origin = row.result, row.result.origin
            status, operator = status_of(result), api_name(result.op)
            board.add(row.name, result, row.client)
            calls[row.client, (origin.role, origin.rank)] += 1
            digest.operators[operator][status] += 1
            digest.modules[origin.role, origin.module][status] += 1
            digest.steps[origin.step][status] += 1
            if status != "pass":
                output = worst_output(result)
                if (status, operator) not in groups:
                    groups[status, operator] = Group(status, operator, row, output)
                groups[status, operator].add(row, output)
            each(row)
    digest.processes = {process for _, process in calls}
    stored = {client: (("", rank), 0) for client, rank in ranks.items()}
    stored |= {client: (process, count) for (client, process), count in calls.items()}
    unfinished = {
        process
        for client, (process, count) in stored.items()
        if client not in finished and not _rests(tallies.get(client), count)
    }
    if unfinished and not incomplete:
        incomplete = f"rank {rank_words(unfinished)} is still running, or went away without closing its session"
    digest.summary = board.summary(Tally.total(tallies.values()), (), incomplete, tallies)
    digest.groups = sorted(
        groups.values(), key=lambda group: (WORST_FIRST.index(group.status), -group.severity, -group.extent.calls)
    )
    return digest


def _rests(tally: Tally | None, stored: int) -> bool:
    """A call after its last tally shows that it woke again."""
    return tally is not None and tally.at_rest and stored <= tally.sent


def unchecked_counts(summary: Summary) -> list[tuple[str, str]]:
    """Returns how much was not checked, and of what. Sampling explains most of it, so these are not gaps."""
    tally = summary.tally
    counts = [
        (tally.steps - tally.watched_steps, f"of {tally.steps:,} steps not watched"),
        (tally.not_sampled, "not sampled, of the calls in watched steps"),
        (summary.skipped, "skipped"),
        *((calls, f"too large, and cannot be cut: {op}") for op, calls in tally.too_large.items()),
        (tally.coverage[1] - tally.coverage[0], f"of the {tally.coverage[1]:,} signatures in watched steps"),
        (tally.coverage[3] - tally.coverage[2], f"of the {tally.coverage[3]:,} call sites in watched steps"),
        (tally.held_back, "times less was sampled, because the server was slow or gone"),
        *((calls, f"with nothing to check: {why}") for why, calls in sorted(tally.passed_over.items())),
    ]
    return [(f"{count:,}", what) for count, what in counts if count > 0]
