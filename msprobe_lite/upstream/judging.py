"""The verdict on a call of one of upstream's APIs."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec import structs

from msprobe_lite.bench_functions import Reference
from msprobe_lite.compare.checking import check, or_skipped
from msprobe_lite.compare.numbers import same
from msprobe_lite.compare.policy import accepting_known_issues, left_out, names_operator
from msprobe_lite.compare.replay import CannotJudge
from msprobe_lite.operators import kinds, schemas
from msprobe_lite.operators.names import namespace
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves
from msprobe_lite.records.policy import Policy, Scope
from msprobe_lite.records.result import Result, SkipCause, Status
from msprobe_lite.upstream import apis
from msprobe_lite.upstream.calls import ApiCall, readings_of
from msprobe_lite.upstream.gradients import judge_gradients
from msprobe_lite.upstream.kernels import judge_kernel
from msprobe_lite.upstream.tracing import Misfit, Trace, trace_of
from msprobe_lite.upstream.wholes import judge_whole

_OVERWRITTEN = "it works in place, and upstream copies its inputs only after the call, when they are overwritten"
_UNRETURNED = "what it writes is not among its results, which are all that upstream records"
_DEFAULT_POLICY = Policy()


def check_api(call: Call, device: torch.device | str = "cpu", policy: Policy = _DEFAULT_POLICY) -> Result:
    """Never raises, like `check`."""
    if skipped := left_out(call, policy.scope):
        return skipped
    result = or_skipped(call, partial(_best_reading, call, torch.device(device), _for_its_kernel(policy, call.op)))
    if call.verdict and call.verdict.status >= result.status:  # on what a statistics dump recorded
        result = call.verdict
    return accepting_known_issues(structs.replace(result, op=call.op), policy, call)


def _for_its_kernel(policy: Policy, op: str) -> Policy:
    """Users name the API, as their reports do, and the operator beneath it has another name."""
    fitting = (each for each in policy.tolerances if names_operator(each, op))
    tolerances = tuple(structs.replace(each, operator=("*",)) for each in fitting)
    return structs.replace(policy, tolerances=tolerances, known_issues=(), scope=Scope())


def _best_reading(call: Call, device: torch.device, policy: Policy) -> Result:
    try:
        readings = readings_of(call)
    except FormatError as error:
        raise CannotJudge(f"the server cannot read it: {error}") from None
    if fused := apis.fused_operator(call.op):
        return _judge_fused(*fused, readings[0], device, policy)
    if readings[0].gradients is None and (kernel := apis.device_kernel(call.op)):
        arguments = schemas.by_name(kernel, readings[0].args, readings[0].kwargs)
        return _judge_operator(str(kernel), arguments, readings[0], device, policy)
    results, misfits = [], []
    for api in readings:
        for function in apis.functions_named(call.op):
            try:
                trace = trace_of(function, api)
            except Misfit as misfit:
                misfits.append(misfit)
                continue
            results.append(_judge_trace(trace, device, policy))
            # Of an operator's overloads, the first that takes the arguments is the one.
            if results[-1].status is Status.PASS or namespace(call.op) == "aten":
                return results[-1]
    if not results:
        raise misfits[0]
    return min(results, key=_merit)


def _merit(result: Result) -> tuple[bool, Status, bool]:
    """A reading under which the shapes fit is the likelier."""
    return result.status is Status.SKIP, result.status, any(output.rule == "layout" for output in result.outputs)


def _judge_trace(trace: Trace, device: torch.device, policy: Policy) -> Result:
    api = trace.api
    if api.is_late and _has_lost_inputs(trace):
        raise CannotJudge(_OVERWRITTEN)
    if api.gradients is not None:
        return judge_gradients(trace.function, api, trace, policy)
    if all(result is None for result in api.results):
        raise CannotJudge(_UNRETURNED)
    kernel = judge_kernel(trace, device, policy) if len(trace.results) == len(api.results) else None
    # One kernel on this CPU may be several on the device.
    if kernel and (
        kernel.status is Status.PASS or (kernel.status is not Status.SKIP and "attention" not in api.call.op)
    ):
        return kernel
    return min(filter(None, (kernel, judge_whole(trace, policy))), key=_merit)


def _has_lost_inputs(trace: Trace) -> bool:
    """A result that goes to `out` overwrites nothing that matters, unless that is an input too."""
    outs = {value for _, value in leaves(trace.api.kwargs.get("out")) if isinstance(value, Snapshot)}
    if trace.written - outs:
        return True
    others = replace(trace.api, kwargs=trace.api.kwargs | {"out": None}).tensors
    return any(_are_equal(out, other) for out in outs for other in others)


def _are_equal(one: Snapshot, other: Snapshot) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype) and bool(same(one.tensor(), other.tensor()).all())


def _judge_fused(op: str, reference: Reference, api: ApiCall, device: torch.device, policy: Policy) -> Result:
    arguments = apis.by_name(op, reference, api.args, api.kwargs)
    if any(arguments.get(name) is not None for name in reference.writes):
        raise CannotJudge(_OVERWRITTEN if api.is_late else _UNRETURNED)
    if api.gradients is None:
        return _judge_operator(op, arguments, api, device, policy)
    if kinds.is_random(op, arguments):
        raise CannotJudge("it draws random numbers, which cannot be drawn again", SkipCause.NO_REFERENCE)

    def function(**named: Any) -> Any:
        return reference(named)

    return judge_gradients(function, replace(api, args=[], kwargs=arguments), None, policy)


def _judge_operator(op: str, arguments: dict[str, Any], api: ApiCall, device: torch.device, policy: Policy) -> Result:
    result = api.results if len(api.results) > 1 else api.results[0]
    as_lists = map_leaves(lambda value: value, arguments)
    return check(replace(api.call, op=op, arguments=as_lists, result=result), device, policy)
