"""Running counts of verdicts, from which a summary can be made at any time."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from msprobe_lite.records.result import Result, Status, api_name
from msprobe_lite.records.summary import Finding, Summary, Tally

_WORST_FIRST = ("error", "accepted", "Warning", "SKIP")


def rerun_words(result: Result) -> str:
    if result.rerun is None:
        return ""
    if result.rerun.differing:
        return (
            f"the device does not repeat itself: two runs on the same inputs differ in {result.rerun.differing:,} "
            f"elements, by up to {result.rerun.largest_gap:.2g}; if that is like the error, suspect a race or the chip"
        )
    if result.status is Status.ERROR:
        return "the device repeats itself, wrong in the same way each time: suspect the kernel"
    return "the device repeats itself on a later call, which is right: the fault needs certain values, or is rare"


class Scoreboard:
    def __init__(self) -> None:
        self._counts: Counter[Status] = Counter()
        self._findings: dict[tuple[str, str], Finding] = {}
        self._judged: set[str] = set()
        self._heavy: set[str] = set()
        self.ranks: set[int] = set()

    def add(self, name: str, result: Result) -> None:
        self._counts[result.status] += 1
        self.ranks.add(result.origin.rank)
        operator, origin = api_name(result.op), result.origin
        if result.heavy or result.status is not Status.SKIP:
            (self._heavy if result.heavy else self._judged).add(operator)
        if result.status is not Status.PASS:
            key = ("accepted" if result.accepted else result.status.word, operator)
            place = (origin.rank, origin.step, origin.module, origin.source)
            first = self._findings.get(key) or Finding(operator, key[0], 0, name, *place, result.message)
            self._findings[key] = replace(first, calls=first.calls + 1)
        wrong = self._findings.get(("error", operator))
        if result.rerun is None or wrong is None or wrong.repeats is False:
            return
        # The most telling rerun stands: one that differs, then one that is wrong twice, then one that is right twice.
        if result.rerun.differing or result.status is Status.ERROR or wrong.repeats is None:
            self._findings["error", operator] = replace(
                wrong, repeats=not result.rerun.differing, rerun=rerun_words(result)
            )

    def summary(self, tally: Tally, files: Iterable[str], incomplete: str = "") -> Summary:
        counts = self._counts
        worst_first = sorted(self._findings, key=lambda key: _WORST_FIRST.index(key[0]))
        return Summary(
            checked=counts.total() - counts[Status.SKIP],
            errors=counts[Status.ERROR],
            warnings=counts[Status.WARNING],
            skipped=counts[Status.SKIP],
            findings=tuple(self._findings[key] for key in worst_first),
            tally=tally,
            files=tuple(files),
            incomplete=incomplete,
            never_judged=tuple(sorted(self._heavy - self._judged)),
        )
