"""Restates an API's call as the call of the one operator that does its work, to which all our rules apply."""

from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from msprobe_lite.compare.checking import check, rolled_up
from msprobe_lite.compare.replay import output_label
from msprobe_lite.operators import schemas
from msprobe_lite.operators.unspecified import unspecified_outputs
from msprobe_lite.records.call import Call, DeviceName, Snapshot, leaves, map_leaves
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result, Status
from msprobe_lite.upstream.tracing import Step, Trace, shares
from msprobe_lite.upstream.values import snapshot

# In training they are only written, and upstream records them either before or after that.
_RUNNING_STATISTICS = ("running_mean", "running_var")


def judge_kernel(trace: Trace, device: torch.device, policy: Policy) -> Result | None:
    """None if the API is more than one operator."""
    if trace.last is None or not trace.is_one_kernel or (places := _places(trace, trace.last)) is None:
        return None
    if (call := _restated(trace, trace.last, places)) is None:
        return None
    result = check(call, device, policy)
    if result.status is Status.SKIP:
        return result
    outputs = {output.label: output for output in result.outputs}
    own = []
    for position, (place, got) in enumerate(zip(places, trace.api.results, strict=True)):
        if (output := outputs.get(output_label(place))) is not None:
            folded = output.status > Status.PASS and output.shape != got.shape
            message = output.message + f"; the indices count in the shape {output.shape}" * folded
            own.append(structs.replace(output, label=output_label(position), shape=got.shape, message=message))
    if tuple(own) == result.outputs:
        return result
    if len(own) == len(result.outputs) == 1 and result.message != result.outputs[0].message:
        return structs.replace(result, outputs=tuple(own))  # a habit or a trap has added its words
    return rolled_up(call, own)


def _places(trace: Trace, step: Step) -> list[int] | None:
    """For each of the API's results, the output of the operator that it is a whole view of."""
    places, free = [], unspecified_outputs(str(step.op), schemas.with_defaults(step.op, step.arguments))
    for own, got in zip(trace.results, trace.api.results, strict=True):
        if not (isinstance(own, Tensor) and isinstance(got, Snapshot)) or own.is_conj():
            return None
        fits = [isinstance(each, Tensor) and shares(own, each) and own.numel() == each.numel() for each in step.outputs]
        if True not in fits or (own.shape != got.shape and fits.index(True) not in free):
            return None
        places.append(fits.index(True))
    return places if len(set(places)) == len(places) else None


def _restated(trace: Trace, step: Step, places: list[int]) -> Call | None:
    call, arguments = trace.api.call, dict(step.arguments)
    if arguments.get("training") and "batch_norm" in str(step.op) and not schemas.written_arguments(step.op):
        arguments |= {name: None for name in _RUNNING_STATISTICS if name in arguments}
    recorded = {id(own): each for each, own in trace.inputs.items()}
    given = [value for _, value in leaves(arguments) if isinstance(value, Tensor)]
    # The trace has overwritten them, so only an input's own record can say what they were.
    targets = [
        v for _, v in leaves([arguments.get(name) for name in schemas.written_arguments(step.op)]) if v is not None
    ]
    if any(id(target) not in recorded for target in targets):
        return None
    inputs = [recorded[id(tensor)] for tensor in given if id(tensor) in recorded]
    if any(each not in trace.written and trace.has_changed(each) for each in inputs):
        return None
    if trace.widened and not all(id(tensor) in recorded for tensor in given):
        return None

    def restate(value: Any) -> Any:
        if isinstance(value, Tensor):
            return recorded.get(id(value)) or snapshot(value, call.device.type)
        return DeviceName(call.device.type) if isinstance(value, torch.device) else value

    # What the API does not return, such as a norm's statistics, is filled in with ours and then not reported.
    outputs: list[Any] = [None if place in places else _copied(each, call) for place, each in enumerate(step.outputs)]
    for place, own, got in zip(places, trace.results, trace.api.results, strict=True):
        outputs[place] = _unviewed(got, own, step.outputs[place])
    written = {id(output): result for output, result in zip(step.outputs, outputs, strict=True)}
    changed = {label: written[id(v)] for label, v in leaves(arguments) if isinstance(v, Tensor) and id(v) in written}
    result = outputs if len(outputs) > 1 or "[]" in str(step.op._schema.returns[0].type) else outputs[0]
    return replace(call, op=str(step.op), arguments=map_leaves(restate, arguments), result=result, changed=changed)


def _copied(value: Any, call: Call) -> Any:
    return snapshot(value, call.device.type) if isinstance(value, Tensor) else value


def _unviewed(got: Snapshot, view: Tensor, base: Tensor) -> Snapshot:
    """`got` stands where `view` does. Returns what then stands where `base` does."""
    if (view.shape, view.stride()) == (base.shape, base.stride()):
        return got
    memory = torch.empty_strided(base.shape, base.stride(), dtype=got.dtype)
    memory.as_strided(view.shape, view.stride()).copy_(got.tensor())
    return snapshot(memory, got.device)
