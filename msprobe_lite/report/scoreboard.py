"""Running counts of verdicts, from which a summary can be made at any time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from msprobe_lite.records.gaps import Unseen
from msprobe_lite.records.result import Result, SkipCause, Status, api_name
from msprobe_lite.records.summary import Finding, Misuse, Summary, Tally, Unjudged
from msprobe_lite.report.seats import Seat, seat_of

_WORST_FIRST = ("error", "accepted", "Warning", "SKIP")
# So many errors the other ranks should have had, at the same rate, before their having none means something.
_TELLING_ERRORS = 3
_MOST_MISUSES = 100
# Another call of the same signature can make up for these. The other causes depend on the call's own arguments.
_REPLACEABLE = (SkipCause.OTHER, SkipCause.TOO_LARGE, SkipCause.NOT_SAMPLED_BY_ALL)
_UNSEEN = {api_name(kind.op) for kind in Unseen}

# A client, an operator, that client's number for a signature, and the phase.
_Signature = tuple[str, str, int, str]


def status_of(result: Result) -> str:
    """An accepted SKIP stays a SKIP: it is the gap that is accepted, and not an error."""
    return "accepted" if result.accepted and result.status is not Status.SKIP else result.status.word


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
        self._judged: set[_Signature] = set()
        self._skipped: dict[tuple[_Signature, SkipCause, bool], Unjudged] = {}
        self._clients_with_collectives: set[str] = set()
        self._misuses: dict[tuple[str, str], Misuse] = {}
        self.seats: set[Seat] = set()
        # By operator, then by client and seat.
        self._verdicts: defaultdict[str, Counter[tuple[str, Seat]]] = defaultdict(Counter)
        self._errors: defaultdict[str, Counter[tuple[str, Seat]]] = defaultdict(Counter)

    def add(self, name: str, result: Result, client: str = "") -> None:
        self._counts[result.status] += 1
        operator, origin = api_name(result.op), result.origin
        self.seats.add(seat := seat_of(origin))
        if result.status is not Status.SKIP:
            self._verdicts[operator][client, seat] += 1
        if result.status is Status.ERROR:
            self._errors[operator][client, seat] += 1
        self._note_coverage((client, operator, result.signature, origin.phase), result)
        if result.misuse and len(self._misuses) < _MOST_MISUSES:
            misuse = Misuse(operator, origin.module, origin.source, result.misuse)
            self._misuses.setdefault((operator, origin.source), misuse)
        if result.status is not Status.PASS:
            key = (status_of(result), operator)
            place = (origin.rank, origin.step, origin.module, origin.source)
            first = self._findings.get(key) or Finding(
                operator, key[0], 0, name, *place, result.message, role=origin.role
            )
            self._findings[key] = replace(first, calls=first.calls + 1)
        wrong = self._findings.get(("error", operator))
        if result.rerun is None or wrong is None or wrong.repeats is False:
            return
        # The most telling rerun stands: one that differs, then one that is wrong twice, then one that is right twice.
        if result.rerun.differing or result.status is Status.ERROR or wrong.repeats is None:
            self._findings["error", operator] = replace(
                wrong, repeats=not result.rerun.differing, rerun=rerun_words(result)
            )

    def _note_coverage(self, signature: _Signature, result: Result) -> None:
        if result.status is not Status.SKIP:
            self._judged.add(signature)
            if result.outputs and result.outputs[0].rule == "collective":
                self._clients_with_collectives.add(signature[0])
        # Beside a Warning, a cause means that another output or slice of the call has no verdict.
        cause = result.skip_cause
        if cause is not SkipCause.NO_VALUES and (result.status is Status.SKIP or cause is not SkipCause.OTHER):
            accepted = result.accepted or cause is SkipCause.EXCLUDED
            first = self._skipped.get(key := (signature, cause, accepted))
            first = first or Unjudged(signature[1], cause, 0, result.origin.module, result.message, accepted)
            self._skipped[key] = replace(first, calls=first.calls + 1)

    def _unjudged(self) -> tuple[Unjudged, ...]:
        groups: dict[tuple[str, SkipCause, bool], Unjudged] = {}
        for (signature, cause, accepted), row in self._skipped.items():
            # Ranks choose their steps apart, so such a collective waits for its turn like any unsampled call.
            waits = cause is SkipCause.NOT_SAMPLED_BY_ALL and signature[0] in self._clients_with_collectives
            if not waits and (cause not in _REPLACEABLE or signature not in self._judged):
                first = groups.get(key := (row.operator, cause, accepted))
                groups[key] = replace(first, calls=first.calls + row.calls) if first else row
        return tuple(groups.values())

    def summary(self, tally: Tally, files: Iterable[str], incomplete: str, tallies: Mapping[str, Tally]) -> Summary:
        counts, unjudged = self._counts, self._unjudged()
        skipped = {row.operator for row in unjudged if row.cause is not SkipCause.EXCLUDED} - _UNSEEN
        worst_first = sorted(self._findings, key=lambda key: _WORST_FIRST.index(key[0]))
        return Summary(
            checked=counts.total() - counts[Status.SKIP],
            errors=counts[Status.ERROR],
            warnings=counts[Status.WARNING],
            skipped=counts[Status.SKIP],
            findings=tuple(self._with_extent(self._findings[key], tallies) for key in worst_first),
            tally=tally,
            files=tuple(files),
            incomplete=incomplete,
            never_judged=tuple(sorted(operator for operator in skipped if not self._verdicts.get(operator))),
            unjudged=unjudged,
            misuses=tuple(self._misuses.values()),
        )

    def _with_extent(self, finding: Finding, tallies: Mapping[str, Tally]) -> Finding:
        """Says so if one chip or one rank is wrong, where the others had as much chance to be."""
        if finding.status != "error":
            return finding
        errors, verdicts = self._errors[finding.operator], self._verdicts[finding.operator]
        ways: dict[str, Callable[[str, Seat], str]] = {
            "chip": lambda client, _: tallies[client].chip if client in tallies else "",
            "rank": lambda _, seat: f"rank {seat[1]}" + (f" of {seat[0]}" if seat[0] else ""),
        }
        for what, name_of in ways.items():
            (culprit, *more), judged = {name_of(*key) for key in errors}, Counter[str]()
            for key, count in verdicts.items():
                judged[name_of(*key)] += count
            rate = errors.total() / judged.pop(culprit)
            if culprit and not more and "" not in judged and rate * judged.total() >= _TELLING_ERRORS:
                others = f"{len(judged):,} other {what}{'s' * (len(judged) > 1)}"
                words = f"only {culprit} is wrong; {judged.total():,} such calls are right on {others}"
                return replace(finding, alone=f"{words}, which points at its hardware")
        return finding
