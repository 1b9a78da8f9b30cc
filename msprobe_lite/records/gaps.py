"""Finds the gaps of a run: the work that has no verdict.

A gap that the user has not accepted makes the run incomplete. docs/troubleshooting.md lists them all.
"""

from collections.abc import Iterator, Sequence
from enum import Enum

import msgspec

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.findings import Finding, UncheckedCalls
from msprobe_lite.records.result import api_name
from msprobe_lite.records.tally import Tally
from msprobe_lite.util.text import pluralize

# The `op` of the Warning that a step's loss or gradients are not finite.
GRADIENT_CHECK_OP = CallKind.STEP_CHECK.op("gradients")
_MAX_LISTED_NAMES = 5


class Gap(msgspec.Struct, frozen=True):
    """Something that has no verdict, and the action that would give it one."""

    # The name by which `exclude` and `[[known_issue]]` accept it. Empty if it cannot be accepted.
    name: str
    description: str
    action: str
    accepted: bool = False


class UnseenWork(Enum):
    """A kind of work that does not pass through our dispatch mode. Both the names and the values are stored."""

    THREAD = "another thread"
    PROCESS = "another process"
    COMPILED_CODE = "compiled code"
    GRAPH_REPLAY = "graph replays"

    @property
    def op(self) -> str:
        """The `op` of the SKIP row that reports this work."""
        return CallKind.UNSEEN_WORK.op(self.name.lower())


_UNSEEN_WORK_ACTIONS = {
    UnseenWork.THREAD: "run it again with this release, which checks every thread",
    UnseenWork.PROCESS: "call attach in that process, or start it through msprobe-lite run",
    UnseenWork.COMPILED_CODE: "attach before the code is compiled, or run with TORCHDYNAMO_DISABLE=1",
    UnseenWork.GRAPH_REPLAY: "attach before the graph is captured, or run in eager mode",
}
_REPORT_THE_BUG = "report this bug to the authors of msprobe_lite"
_RUN_AGAIN = "run again while the server is up and has room"
_SKIP_ACTIONS = {
    SkipCause.NO_REFERENCE: "register a reference for it with @msprobe_lite.bench",
    SkipCause.REFERENCE_FAILED: "fix the reference, so that it does not raise",
    SkipCause.DROPOUT: "set its dropout to 0 for the check",
    SkipCause.TOO_LARGE: 'raise step_bytes=, or use sample="all" with a smaller batch',
    SkipCause.NOT_SAMPLED_BY_ALL: "give every rank the same steps=",
    SkipCause.INTERNAL_ERROR: _REPORT_THE_BUG,
    SkipCause.EXCLUDED: "take it off that list",
    SkipCause.OTHER: "remove that cause, or check the function that calls it with msprobe_lite.watch",
}
# Where `SkipCause.OTHER` needs other advice.
_OTHER_SKIP_ACTIONS = {
    CallKind.COLLECTIVE: "attach on every rank, if one did not send it",
    CallKind.FUNCTION: "remove that cause",
    CallKind.COMPILED_GRAPH: "remove that cause, or check it in a run with TORCHDYNAMO_DISABLE=1",
    CallKind.GRAPH_REPLAY: "remove that cause, or check it in a run in eager mode",
    CallKind.TRITON_LAUNCH: 'give it a reference with @msprobe_lite.bench("triton::NAME"), or watch its caller',
    CallKind.EXTENSION: "do as that says; a reference is the same computation in plain torch",
    CallKind.SWEEP_CASE: "remove that cause, or leave the case out",
}


def find_gaps(
    tally: Tally,
    findings: Sequence[Finding],
    unchecked: Sequence[UncheckedCalls],
    *,
    checked: int,
    unanswered: int,
    incomplete: str,
) -> tuple[Gap, ...]:
    """Return the open gaps, followed by the accepted ones. The arguments are the fields of a `Summary`."""
    gaps = [
        *_nonfinite_steps(findings),
        *_unseen_work(tally, unchecked),
        *_unmatched_patterns(tally),
        *_skipped_calls(tally, unchecked),
        *_lost_calls(tally, unanswered, incomplete),
        *_excluded_calls(tally),
    ]
    if not (checked or tally.has_only_values) and all(gap.accepted for gap in gaps):
        action = "attach before the model runs, and check steps=, ranks=, include= and exclude="
        gaps.append(Gap("", "nothing was checked", action))
    return tuple(sorted(gaps, key=lambda gap: gap.accepted))


def _nonfinite_steps(findings: Sequence[Finding]) -> Iterator[Gap]:
    """Yield a gap for a non-finite loss or gradient, since the call that caused it has no verdict."""
    for finding in findings:
        if finding.operator == api_name(GRADIENT_CHECK_OP):
            action = (
                f'run again with steps="{finding.step}" and sample="all"; '
                "if no call is named then, the cause is in the batch, the weights or an earlier step"
            )
            description = f"{finding.message}, and no wrong operator explains it"
            yield Gap(finding.operator, description, action, finding.status == "accepted")


def _unseen_work(tally: Tally, unchecked: Sequence[UncheckedCalls]) -> Iterator[Gap]:
    """Yield a gap for each kind of unseen work.

    Its SKIP rows have the details. A launcher, and a store of an earlier release, have only the tally.
    """
    kinds = {kind.value: kind for kind in UnseenWork}
    for work in tally.unseen:
        kind = kinds.get(work, UnseenWork.COMPILED_CODE)
        name, action = api_name(kind.op), _UNSEEN_WORK_ACTIONS[kind]
        rows = [row for row in unchecked if row.operator == name]
        for row in rows:
            yield Gap(name, row.message, action, row.accepted)
        if not rows:
            yield Gap(name, f"not seen: {work}", action, name in tally.excluded_gaps)


def _unmatched_patterns(tally: Tally) -> Iterator[Gap]:
    for option, patterns in (("include", tally.unmatched_includes), ("replace", tally.replaced)):
        for pattern, nearest in patterns.items():
            if nearest is not None:
                action = f"correct it; the nearest name is {nearest!r}" if nearest else "correct it, or remove it"
                yield Gap("", f"the {option} pattern {pattern!r} matches no operator or module that ran", action)


def _skipped_calls(tally: Tally, unchecked: Sequence[UncheckedCalls]) -> Iterator[Gap]:
    reported_as_unseen = {api_name(kind.op) for kind in UnseenWork if kind.value in tally.unseen}
    for row in unchecked:
        if row.operator not in reported_as_unseen:
            where = f" in {row.module}" if row.module else ""
            description = f"{row.operator}{where} has no verdict in {pluralize(row.calls, 'call')}: {row.message}"
            action = _SKIP_ACTIONS[row.cause]
            if row.cause is SkipCause.OTHER:
                action = _OTHER_SKIP_ACTIONS.get(CallKind.of(row.operator), action)
            yield Gap(row.operator, description, action, row.accepted)


def _lost_calls(tally: Tally, unanswered: int, incomplete: str) -> Iterator[Gap]:
    """Yield the gaps that come from failures and limits. None of them can be accepted."""
    if incomplete:
        yield Gap("", incomplete, "let the run end, and let the server check all its calls")
    for problem in tally.problems:
        yield Gap("", problem, "remove that cause, and run again")
    if tally.lost:
        yield Gap("", f"the server was slow or gone, so these were never checked: {_join(tally.lost)}", _RUN_AGAIN)
    if tally.over_budget:
        description = f"a step had no bytes left, so these were never checked: {_join(tally.over_budget)}"
        yield Gap("", description, "raise step_bytes=")
    if tally.dropped:
        yield Gap("", f"{pluralize(tally.dropped, 'sampled call')} could not be sent", _RUN_AGAIN)
    if unanswered:
        yield Gap("", f"{pluralize(unanswered, 'sent call')} got no verdict", _RUN_AGAIN)
    if tally.capture_faults:
        errors = pluralize(tally.capture_faults, "internal error")
        yield Gap("", f"msprobe_lite had {errors}; the first is in the training log", _REPORT_THE_BUG)


def _excluded_calls(tally: Tally) -> Iterator[Gap]:
    """Yield an accepted gap for everything that the user's `include` and `exclude` left out."""
    for pattern, calls in tally.excluded.items():
        yield Gap("", f"the exclude pattern {pattern!r} left out {pluralize(calls, 'call')}", "remove it", True)
    if (name := api_name(GRADIENT_CHECK_OP)) in tally.excluded_gaps:
        yield Gap(name, "exclude= turns off the check that the loss and gradients are finite", "remove it", True)
    if tally.not_included:
        yield Gap("", f"include= left out {pluralize(tally.not_included, 'call')}", "remove it", True)


def _join(names: tuple[str, ...]) -> str:
    """Join the first few names, and count the rest."""
    more = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {more:,} more" if more > 0 else "")
