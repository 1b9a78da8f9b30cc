"""Running counts of verdicts, from which a summary can be made at any time."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from msprobe_lite.records.result import Result, Status, api_name
from msprobe_lite.records.summary import Finding, Summary, Tally


class Scoreboard:
    def __init__(self) -> None:
        self._counts: Counter[Status] = Counter()
        self._findings: dict[tuple[Status, str], Finding] = {}
        self.ranks: set[int] = set()

    def add(self, name: str, result: Result) -> None:
        self._counts[result.status] += 1
        self.ranks.add(result.origin.rank)
        if result.status is Status.PASS:
            return
        operator, origin = api_name(result.op), result.origin
        place = (origin.rank, origin.step, origin.module, origin.source)
        first = self._findings.get((result.status, operator))
        first = first or Finding(operator, result.status.word, 0, name, *place, result.message)
        self._findings[result.status, operator] = msgspec.structs.replace(first, calls=first.calls + 1)

    def summary(self, tally: Tally, files: Iterable[str], incomplete: str = "") -> Summary:
        counts = self._counts
        worst_first = sorted(self._findings, key=lambda key: -key[0])
        return Summary(
            checked=counts.total() - counts[Status.SKIP],
            errors=counts[Status.ERROR],
            warnings=counts[Status.WARNING],
            skipped=counts[Status.SKIP],
            findings=tuple(self._findings[key] for key in worst_first),
            tally=tally,
            files=tuple(files),
            incomplete=incomplete,
        )
