"""Finds what a run left without a verdict. A gap that the user has not accepted makes the run incomplete."""

from collections.abc import Iterator
from enum import Enum
from typing import TYPE_CHECKING

import msgspec

from msprobe_lite.records.result import SkipCause, api_name
from msprobe_lite.util.text import counted

if TYPE_CHECKING:
    from msprobe_lite.records.summary import Summary, Unjudged

GRADIENT_CHECK = "step.gradients.default"
_LISTED_NAMES = 5


class Gap(msgspec.Struct, frozen=True):
    """Something that has no verdict, and the action that gives it one."""

    # What `exclude` and `[[known_issue]]` call it. Empty for a gap that they cannot accept.
    name: str
    description: str
    action: str
    accepted: bool = False


class Unseen(Enum):
    """Work that does not pass our dispatch mode. The values are stored in `Tally.unseen`."""

    THREAD = "another thread"
    PROCESS = "another process"
    COMPILED_CODE = "compiled code"
    GRAPH_REPLAY = "graph replays"

    @property
    def op(self) -> str:
        """The operator of the SKIP row that reports it."""
        return f"unseen.{self.name.lower()}.default"


_UNSEEN_ACTIONS = {
    Unseen.THREAD: "call attach on the thread that computes",
    Unseen.PROCESS: "call attach in that process, or start it through msprobe-lite run",
    Unseen.COMPILED_CODE: "run without the compiler, with TORCHDYNAMO_DISABLE=1",
    Unseen.GRAPH_REPLAY: "run without graph capture (eager mode)",
}
_REPORT_IT = "report this fault to the authors of msprobe_lite"
_SKIP_ACTIONS = {
    SkipCause.NO_REFERENCE: "register a reference for it with @msprobe.bench",
    SkipCause.REFERENCE_FAILED: "fix the reference, so that it does not raise",
    SkipCause.DROPOUT: "set its dropout to 0 for the check",
    SkipCause.TOO_LARGE: 'raise step_bytes=, or use sample="all" with a smaller batch',
    SkipCause.NOT_SAMPLED_BY_ALL: "give every rank the same steps=",
    SkipCause.INTERNAL_ERROR: _REPORT_IT,
    SkipCause.EXCLUDED: "take it off that list",
    SkipCause.OTHER: "remove that cause, or check the function that calls it with msprobe.watch",
}
# In place of the last, by a part of the operator's namespace.
_OTHER_ACTIONS = {
    "c10d": "attach on every rank, if one did not send it",
    "watch": "remove that cause",
    "sweep": "remove that cause, or leave the case out",
}


def gaps_in(summary: "Summary") -> tuple[Gap, ...]:
    """Returns the open gaps first, and then the accepted ones."""
    finders = (_non_finite, _unseen, _unmatched_patterns, _unjudged, _lost, _left_out)
    gaps = [gap for find in finders for gap in find(summary)]
    if not summary.checked and all(gap.accepted for gap in gaps):
        action = "attach before the model runs, and check steps=, ranks=, include= and exclude="
        gaps.append(Gap("", "nothing was checked", action))
    return tuple(sorted(gaps, key=lambda gap: gap.accepted))


def _non_finite(summary: "Summary") -> Iterator[Gap]:
    """A wrong operator explains it. Otherwise the call that began it has no verdict."""
    for finding in () if summary.errors else summary.findings:
        if finding.operator == api_name(GRADIENT_CHECK):
            what = f"{finding.message.rpartition('; ')[0]}, and no operator is blamed"
            action = f'run again with steps="{finding.step}" and sample="all"'
            action += "; if no call is named then, the cause is in the batch, the weights or an earlier step"
            yield Gap(finding.operator, what, action, finding.status == "accepted")


def _unseen(summary: "Summary") -> Iterator[Gap]:
    """The rows have the details. A launcher and a store of an earlier release have only the tally."""
    kinds = {kind.value: kind for kind in Unseen}
    for what in summary.tally.unseen:
        kind = kinds.get(what, Unseen.COMPILED_CODE)
        name, action = api_name(kind.op), _UNSEEN_ACTIONS[kind]
        rows = [row for row in summary.unjudged if row.operator == name]
        for row in rows:
            yield Gap(name, row.message, action, row.accepted)
        if not rows:
            yield Gap(name, f"not seen: {what}", action, name in summary.tally.excluded_gaps)


def _unmatched_patterns(summary: "Summary") -> Iterator[Gap]:
    for pattern, nearest in summary.tally.unmatched_includes.items():
        action = f"correct it; the nearest name is {nearest!r}" if nearest else "correct it, or remove it"
        yield Gap("", f"the include pattern {pattern!r} matches no operator or module that ran", action)


def _unjudged(summary: "Summary") -> Iterator[Gap]:
    unseen = {api_name(kind.op) for kind in Unseen if kind.value in summary.tally.unseen}
    for row in summary.unjudged:
        if row.operator not in unseen:
            where = f" in {row.module}" if row.module else ""
            what = f"{row.operator}{where} has no verdict in {counted(row.calls, 'call')}: {row.message}"
            yield Gap(row.operator, what, _action_for(row), row.accepted)


def _action_for(row: "Unjudged") -> str:
    namespace = row.operator.partition(".")[0].lower()
    special = (action for part, action in _OTHER_ACTIONS.items() if part in namespace and row.cause is SkipCause.OTHER)
    return next(special, _SKIP_ACTIONS[row.cause])


def _lost(summary: "Summary") -> Iterator[Gap]:
    tally, again = summary.tally, "run again while the server is up and has room"
    rules = (
        (summary.incomplete, summary.incomplete, "let the run end, and the server judge all its calls"),
        *((True, problem, "remove that cause, and run again") for problem in tally.problems),
        (tally.lost, f"the server was slow or gone, so these were never checked: {_listed(tally.lost)}", again),
        (
            tally.over_budget,
            f"a step had no bytes left, so these were never checked: {_listed(tally.over_budget)}",
            "raise step_bytes=",
        ),
        (tally.dropped, f"{counted(tally.dropped, 'sampled call')} could not be sent", again),
        (summary.unanswered, f"{counted(summary.unanswered, 'sent call')} got no verdict", again),
        (
            tally.capture_faults,
            f"{counted(tally.capture_faults, 'fault')} in msprobe_lite itself; the first is in the training log",
            _REPORT_IT,
        ),
    )
    return (Gap("", description, action) for applies, description, action in rules if applies)


def _left_out(summary: "Summary") -> Iterator[Gap]:
    tally = summary.tally
    for pattern, calls in tally.excluded.items():
        yield Gap("", f"the exclude pattern {pattern!r} left out {counted(calls, 'call')}", "remove it", True)
    if (name := api_name(GRADIENT_CHECK)) in tally.excluded_gaps:
        yield Gap(name, "exclude= turns off the check that the loss and gradients are finite", "remove it", True)
    if tally.not_included:
        yield Gap("", f"include= left out {counted(tally.not_included, 'call')}", "remove it", True)


def _listed(names: tuple[str, ...]) -> str:
    more = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {more:,} more" if more > 0 else "")
