"""Applies the user's scope, tolerances and known issues."""

from collections.abc import Iterable

from msgspec.structs import replace
from torch import Tensor

from msprobe_lite.compare.floats import is_float_or_complex
from msprobe_lite.errors import SkipCause
from msprobe_lite.operators.patterns import any_match, module_and_parents, operator_spellings
from msprobe_lite.records.call import Call, TensorLayout, TensorSnapshot, torch_name
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.policy import KnownIssue, Policy, Scope, Tolerance
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tree import leaves


def skip_if_out_of_scope(call: Call, scope: Scope) -> Result | None:
    """Return a SKIP that names the config key which excludes the call, or None if the call is in scope."""
    if not (scope.ranks or scope.include or scope.exclude):
        return None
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


def matches_operator(entry: Tolerance | KnownIssue, op: str) -> bool:
    """Return whether one of the entry's patterns matches the operator, ignoring case."""
    return any_match(map(str.lower, operator_spellings(op)), [pattern.lower() for pattern in entry.operator])


def tolerance_for(policy: Policy, op: str, got: Tensor) -> Tolerance | None:
    """Return the first tolerance that matches the operator and the output's dtype. Integers have none."""
    if not policy.tolerances or not is_float_or_complex(got.dtype):
        return None
    return next((entry for entry in policy.tolerances if _matches(entry, op, torch_name(got.dtype))), None)


def apply_known_issues(result: Result, policy: Policy, call: Call) -> Result:
    """Mark an error or a gap as accepted if a known issue covers it, and give the reason.

    An error becomes a Warning if every wrong output is covered. A gap keeps its status.
    """
    if not policy.known_issues:
        return result
    if _is_gap(result):
        return _accept_gap(result, policy, call)
    return _accept_error(result, policy) if result.status is Status.ERROR else result


def _matches(entry: Tolerance | KnownIssue, op: str, dtype: str) -> bool:
    return matches_operator(entry, op) and (not entry.dtype or dtype in entry.dtype)


def _known_issue(result: Result, policy: Policy, dtypes: Iterable[str]) -> KnownIssue | None:
    """Return the first entry that matches the result's operator and module, in one of these dtypes."""
    modules, dtypes = module_and_parents(result.origin.module), {"", *dtypes}
    matching = (issue for issue in policy.known_issues if any(_matches(issue, result.op, dtype) for dtype in dtypes))
    return next((issue for issue in matching if not issue.module or any_match(modules, issue.module)), None)


def _is_gap(result: Result) -> bool:
    if result.status is Status.SKIP:
        return result.skip_cause not in (SkipCause.EXCLUDED, SkipCause.NO_VALUES)
    return result.status is Status.WARNING and CallKind.of(result.op) is CallKind.STEP_CHECK


def _accept_gap(result: Result, policy: Policy, call: Call) -> Result:
    values = leaves([call.arguments, call.full_arguments, call.result, [each.arguments for each in call.slices]])
    dtypes = {torch_name(value.dtype) for _, value in values if isinstance(value, TensorSnapshot | TensorLayout)}
    if (issue := _known_issue(result, policy, dtypes)) is None:
        return result
    return replace(result, message=f"accepted ({issue.reason}): {result.message}", accepted=True)


def _accept_error(result: Result, policy: Policy) -> Result:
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
