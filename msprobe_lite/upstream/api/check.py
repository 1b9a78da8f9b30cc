"""Checks a call of one of upstream's APIs."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec import structs

from msprobe_lite.compare.checking import check
from msprobe_lite.compare.floats import equal_nan
from msprobe_lite.compare.policy import apply_known_issues, matches_operator, skip_if_out_of_scope
from msprobe_lite.compare.skips import skip_on_error
from msprobe_lite.errors import CannotCheck, FormatError, SkipCause
from msprobe_lite.operators import schema
from msprobe_lite.operators.names import namespace
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.policy import Policy, Scope
from msprobe_lite.records.result import Result, RuleName, Status
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.upstream.api import resolve
from msprobe_lite.upstream.api.as_function import check_as_function
from msprobe_lite.upstream.api.as_operator import check_as_operator
from msprobe_lite.upstream.api.call import ApiCall, parse_api_call
from msprobe_lite.upstream.api.gradients import check_gradients
from msprobe_lite.upstream.api.trace import ApiTrace, ArgumentMismatch, trace_api

_OVERWRITTEN = "it works in place, and upstream copies its inputs only after the call, when they are overwritten"
_NOT_RETURNED = "what it writes is not among its results, which are all that upstream records"
_DEFAULT_POLICY = Policy()


def check_api(call: Call, device: torch.device | str = "cpu", policy: Policy = _DEFAULT_POLICY) -> Result:
    """Return the verdict on an API call. Like `check`, it never raises."""
    if skipped := skip_if_out_of_scope(call, policy.scope):
        return skipped
    result = skip_on_error(
        call, partial(_check_variants, call, torch.device(device), _operator_policy(policy, call.op))
    )
    if call.verdict and call.verdict.status >= result.status:  # the verdict on a statistics dump's own values
        result = call.verdict
    return apply_known_issues(structs.replace(result, op=call.op), policy, call)


def _operator_policy(policy: Policy, op: str) -> Policy:
    """Return the policy for the operator beneath the API. Users name the API, and the operator has another name."""
    matching = (each for each in policy.tolerances if matches_operator(each, op))
    tolerances = tuple(structs.replace(each, operator=("*",)) for each in matching)
    return structs.replace(policy, tolerances=tolerances, known_issues=(), scope=Scope())


def _check_variants(call: Call, device: torch.device, policy: Policy) -> Result:
    try:
        variants = parse_api_call(call)
    except FormatError as error:
        raise CannotCheck(f"the server cannot read it: {error}") from None
    if fused := resolve.find_fused_operator(call.op):
        return _check_fused(*fused, variants[0], device, policy)
    if variants[0].gradients is None and (kernel := resolve.find_backward_operator(call.op)):
        arguments = schema.bind_arguments(kernel, variants[0].args, variants[0].kwargs)
        return _check_operator(str(kernel), arguments, variants[0], device, policy)
    results, mismatches = [], []
    for api in variants:
        for function in resolve.find_functions(call.op):
            try:
                trace = trace_api(function, api)
            except ArgumentMismatch as mismatch:
                mismatches.append(mismatch)
                continue
            results.append(_check_trace(trace, device, policy))
            # The call used the first overload that accepts the arguments.
            if results[-1].status is Status.PASS or namespace(call.op) == "aten":
                return results[-1]
    if not results:
        raise mismatches[0]
    return min(results, key=_rank_result)


def _rank_result(result: Result) -> tuple[bool, Status, bool]:
    """Return a sort key by which the most plausible result comes first. A variant with correct shapes is likelier."""
    return result.status is Status.SKIP, result.status, any(output.rule == RuleName.LAYOUT for output in result.outputs)


def _check_trace(trace: ApiTrace, device: torch.device, policy: Policy) -> Result:
    api = trace.api
    if api.copied_after_call and _has_lost_inputs(trace):
        raise CannotCheck(_OVERWRITTEN)
    if api.gradients is not None:
        return check_gradients(trace.function, api, trace, policy)
    if all(result is None for result in api.results):
        raise CannotCheck(_NOT_RETURNED)
    kernel = check_as_operator(trace, device, policy) if len(trace.results) == len(api.results) else None
    # Attention is one kernel on this CPU, but may be several on the device.
    is_attention = any(lookup(op).has(OpFlag.ATTENTION) for op in trace.ops)
    if kernel and (kernel.status is Status.PASS or (kernel.status is not Status.SKIP and not is_attention)):
        return kernel
    return min(filter(None, (kernel, check_as_function(trace, policy))), key=_rank_result)


def _has_lost_inputs(trace: ApiTrace) -> bool:
    """Return whether the API overwrote an input. Writing to `out` does not count, unless `out` is an input too."""
    outs = {value for _, value in leaves(trace.api.kwargs.get("out")) if isinstance(value, TensorSnapshot)}
    if trace.written - outs:
        return True
    others = replace(trace.api, kwargs=trace.api.kwargs | {"out": None}).tensors
    return any(_are_equal(out, other) for out in outs for other in others)


def _are_equal(one: TensorSnapshot, other: TensorSnapshot) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype) and bool(equal_nan(one.tensor(), other.tensor()).all())


def _check_fused(op: str, reference: Reference, api: ApiCall, device: torch.device, policy: Policy) -> Result:
    arguments = resolve.bind_reference_arguments(op, reference, api.args, api.kwargs)
    if any(arguments.get(name) is not None for name in reference.writes):
        raise CannotCheck(_OVERWRITTEN if api.copied_after_call else _NOT_RETURNED)
    if api.gradients is None:
        return _check_operator(op, arguments, api, device, policy)
    if lookup(op).is_random(arguments):
        raise CannotCheck("it draws random numbers, which cannot be drawn again", SkipCause.NO_REFERENCE)

    def function(**named: Any) -> Any:
        return reference(named)

    return check_gradients(function, replace(api, args=[], kwargs=arguments), None, policy)


def _check_operator(op: str, arguments: dict[str, Any], api: ApiCall, device: torch.device, policy: Policy) -> Result:
    result = api.results if len(api.results) > 1 else api.results[0]
    as_lists = map_leaves(lambda value: value, arguments)
    return check(replace(api.call, op=op, arguments=as_lists, result=result), device, policy)
