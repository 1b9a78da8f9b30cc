"""Applies the user's choices to our verdicts: the scope, upstream's standards, tolerances, and known issues."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace
from torch import Tensor

from msprobe_lite.compare.limits import OutOfMemory
from msprobe_lite.compare.numbers import is_inexact, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.readout import Readout
from msprobe_lite.compare.replay import Replay
from msprobe_lite.compare.standards import failed_tests, queue_standard
from msprobe_lite.compare.two_way import two_way
from msprobe_lite.operators.kinds import CASTS
from msprobe_lite.operators.names import family
from msprobe_lite.operators.patterns import any_match, module_and_holders, operator_spellings
from msprobe_lite.operators.standards import standard_for
from msprobe_lite.records.call import Blank, Call, Snapshot, leaves, short_name
from msprobe_lite.records.policy import KnownIssue, Policy, Scope, Tolerance
from msprobe_lite.records.result import OutputResult, Result, SkipCause, StandardResult, Status

_GRADIENT_CHECK = "step.gradients.default"


def left_out(call: Call, scope: Scope) -> Result | None:
    names = operator_spellings(call.op)
    if scope.ranks and not any(first <= call.origin.rank <= last for first, last in scope.ranks):
        key = "rank_list"
    elif any_match(names, scope.exclude):
        key = "black_list"
    elif scope.include and not any_match(names, scope.include):
        key = "white_list"
    else:
        return None
    return Result.skipped(call.op, call.origin, f"the config's {key} leaves it out", SkipCause.EXCLUDED)


def names_operator(entry: Tolerance | KnownIssue, op: str) -> bool:
    return any_match(map(str.lower, operator_spellings(op)), [pattern.lower() for pattern in entry.operator])


def _covers(entry: Tolerance | KnownIssue, op: str, dtype: str) -> bool:
    return names_operator(entry, op) and (not entry.dtype or dtype in entry.dtype)


def tolerance_for(policy: Policy, op: str, got: Tensor) -> Tolerance | None:
    """The first entry that fits."""
    fitting = (entry for entry in policy.tolerances if _covers(entry, op, short_name(got.dtype)))
    return next(fitting, None) if is_inexact(got.dtype) else None


def _counted(output: Output, tensor: Tensor) -> Tensor:
    return tensor.flatten() if output.free is None else tensor[~output.free]


def _sides(replay: Replay, output: Output, exact: bool) -> tuple[Tensor, Tensor] | None:
    """The device's values and the reference's, flat, if there are any."""
    got = output.got
    moves = exact and family(replay.call.op) not in CASTS
    reference = widen(replay.value(replay.peer if moves or not is_inexact(got.dtype) else replay.wide, output.label))
    if reference.shape != got.shape or not len(own := _counted(output, got)):
        return None
    return own, _counted(output, reference)


def standard_of(replay: Replay, output: Output, exact: bool, readout: Readout) -> Callable[[], StandardResult | None]:
    def peer() -> Tensor:
        return _counted(output, replay.value(replay.peer, output.label).to(output.got.dtype))

    sides = _sides(replay, output, exact)
    return queue_standard(standard_for(replay.call.op), *sides, peer, readout) if sides else lambda: None


def with_standard(verdict: OutputResult, policy: Policy, replay: Replay, output: Output, exact: bool) -> OutputResult:
    """Adds the figures of upstream's standard, and lets it decide if the user said so."""
    try:
        got, standard = output.got, standard_of(replay, output, exact, Readout())()
        verdict = replace(verdict, standard=standard)
        if policy.two_way and (sides := _sides(replay, output, exact)):
            verdict = replace(verdict, two_way=two_way(standard_for(replay.call.op), *sides))
    except (Exception, OutOfMemory):
        if verdict.status <= Status.PASS:
            raise
        return verdict  # a known fault matters more than its figures
    if policy.standard != "msprobe":
        return verdict
    if standard is None:
        return replace(verdict, status=Status.SKIP, message=f"upstream has no standard for {short_name(got.dtype)}")
    if standard.passed:
        return replace(verdict, status=Status.PASS, rule=standard.name, message="")
    failed = ", ".join(failed_tests(standard.name, standard.tests))
    message = "; ".join(filter(None, [f"fails upstream's {standard.name} standard ({failed})", verdict.message]))
    return replace(verdict, status=Status.ERROR, rule=standard.name, message=message)


def _known_issue(result: Result, policy: Policy, dtypes: Iterable[str]) -> KnownIssue | None:
    """Return the first entry that covers the result's operator and module, in one of these dtypes."""
    places, dtypes = module_and_holders(result.origin.module), {"", *dtypes}
    covering = (issue for issue in policy.known_issues if any(_covers(issue, result.op, dtype) for dtype in dtypes))
    return next((issue for issue in covering if not issue.module or any_match(places, issue.module)), None)


def _is_gap(result: Result) -> bool:
    if result.status is Status.SKIP:
        return result.skip_cause not in (SkipCause.EXCLUDED, SkipCause.NO_VALUES)
    return result.status is Status.WARNING and result.op == _GRADIENT_CHECK


def _accepting_gap(result: Result, policy: Policy, call: Call) -> Result:
    values = [call.arguments, call.outline, call.result, [piece.arguments for piece in call.pieces]]
    dtypes = {short_name(value.dtype) for _, value in leaves(values) if isinstance(value, Snapshot | Blank)}
    if (issue := _known_issue(result, policy, dtypes)) is None:
        return result
    return replace(result, message=f"accepted ({issue.reason}): {result.message}", accepted=True)


def accepting_known_issues(result: Result, policy: Policy, call: Call) -> Result:
    """Mark an error or a gap that a known issue covers, and give the reason.

    An error becomes a Warning if every wrong output is covered. A gap keeps its status.
    """
    if policy.known_issues and _is_gap(result):
        return _accepting_gap(result, policy, call)
    if result.status is not Status.ERROR:
        return result
    reasons = {}
    for output in result.outputs:
        if output.status is Status.ERROR:
            if (issue := _known_issue(result, policy, [output.dtype])) is None:
                return result
            reasons[output.label] = issue.reason
    outputs = tuple(
        replace(output, status=Status.WARNING, message=f"accepted ({reasons[output.label]}): {output.message}")
        if output.label in reasons
        else output
        for output in result.outputs
    )
    message = f"accepted ({next(iter(reasons.values()))}): {result.message}"
    return replace(result, status=Status.WARNING, message=message, outputs=outputs, accepted=True)
