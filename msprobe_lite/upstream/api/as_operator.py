"""Rewrites an API call as the call of the one operator that does its work, so that all our rules apply to it."""

from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from msprobe_lite.compare.checking import check
from msprobe_lite.compare.merging import merge_again
from msprobe_lite.compare.replay.operator import output_label
from msprobe_lite.operators import schema
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import Call, DeviceName, TensorSnapshot
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.upstream.api.tensors import to_snapshot
from msprobe_lite.upstream.api.trace import ApiTrace, TracedCall, shares_memory

# In training they are only written, and upstream records them either before or after that.
_RUNNING_STATISTICS = ("running_mean", "running_var")


def check_as_operator(trace: ApiTrace, device: torch.device, policy: Policy) -> Result | None:
    """Return the verdict on the API's only operator, or None if it needs more than one."""
    if trace.last is None or not trace.is_one_kernel or (positions := _output_positions(trace, trace.last)) is None:
        return None
    if (call := _to_operator_call(trace, trace.last, positions)) is None:
        return None
    result = check(call, device, policy)
    if result.status is Status.SKIP:
        return result
    outputs = {output.label: output for output in result.outputs}
    own = []
    for position, (index, got) in enumerate(zip(positions, trace.api.results, strict=True)):
        if (output := outputs.get(output_label(index))) is not None:
            is_reshaped = output.status > Status.PASS and output.shape != got.shape
            message = output.message + f"; the indices count in the shape {output.shape}" * is_reshaped
            own.append(structs.replace(output, label=output_label(position), shape=got.shape, message=message))
    if tuple(own) == result.outputs:
        return result
    if len(own) == len(result.outputs) == 1 and result.message != result.outputs[0].message:
        return structs.replace(result, outputs=tuple(own))  # the message has a note on the NPU or an argument
    return merge_again(call, result, own)


def _output_positions(trace: ApiTrace, traced: TracedCall) -> list[int] | None:
    """Return, for each result of the API, the position of the operator output that it is a full view of."""
    positions = []
    unspecified = lookup(traced.op).unspecified_outputs(schema.with_defaults(traced.op, traced.arguments))
    for own, got in zip(trace.results, trace.api.results, strict=True):
        if not (isinstance(own, Tensor) and isinstance(got, TensorSnapshot)) or own.is_conj():
            return None
        fits = [
            isinstance(each, Tensor) and shares_memory(own, each) and own.numel() == each.numel()
            for each in traced.outputs
        ]
        if True not in fits or (own.shape != got.shape and fits.index(True) not in unspecified):
            return None
        positions.append(fits.index(True))
    return positions if len(set(positions)) == len(positions) else None


def _to_operator_call(trace: ApiTrace, traced: TracedCall, positions: list[int]) -> Call | None:
    """Build the operator's `Call`, or return None if the record lacks one of its inputs."""
    call, arguments = trace.api.call, dict(traced.arguments)
    if arguments.get("training") and "batch_norm" in str(traced.op) and not schema.written_arguments(traced.op):
        arguments |= {name: None for name in _RUNNING_STATISTICS if name in arguments}
    recorded = {id(own): each for each, own in trace.inputs.items()}
    given = [value for _, value in leaves(arguments) if isinstance(value, Tensor)]
    # The trace has overwritten them, so their old values are known only if they are recorded inputs.
    targets = [
        v for _, v in leaves([arguments.get(name) for name in schema.written_arguments(traced.op)]) if v is not None
    ]
    if any(id(target) not in recorded for target in targets):
        return None
    inputs = [recorded[id(tensor)] for tensor in given if id(tensor) in recorded]
    if any(each not in trace.written and trace.has_changed(each) for each in inputs):
        return None
    if trace.in_fp32 and not all(id(tensor) in recorded for tensor in given):
        return None

    def to_record(value: Any) -> Any:
        if isinstance(value, Tensor):
            return recorded.get(id(value)) or to_snapshot(value, call.device.type)
        return DeviceName(call.device.type) if isinstance(value, torch.device) else value

    # What the API does not return, such as a norm's statistics, is filled in from the trace and not reported.
    outputs: list[Any] = [
        None if index in positions else _to_record(each, call) for index, each in enumerate(traced.outputs)
    ]
    for index, own, got in zip(positions, trace.results, trace.api.results, strict=True):
        outputs[index] = _undo_view(got, own, traced.outputs[index])
    written = {id(output): result for output, result in zip(traced.outputs, outputs, strict=True)}
    mutated = {label: written[id(v)] for label, v in leaves(arguments) if isinstance(v, Tensor) and id(v) in written}
    result = outputs if len(outputs) > 1 or "[]" in str(traced.op._schema.returns[0].type) else outputs[0]
    return replace(call, op=str(traced.op), arguments=map_leaves(to_record, arguments), result=result, mutated=mutated)


def _to_record(value: Any, call: Call) -> Any:
    return to_snapshot(value, call.device.type) if isinstance(value, Tensor) else value


def _undo_view(got: TensorSnapshot, view: Tensor, base: Tensor) -> TensorSnapshot:
    """Return the recorded values `got`, which have the layout of `view`, in the layout of `base`."""
    if (view.shape, view.stride()) == (base.shape, base.stride()):
        return got
    memory = torch.empty_strided(base.shape, base.stride(), dtype=got.dtype)
    memory.as_strided(view.shape, view.stride()).copy_(got.tensor())
    return to_snapshot(memory, got.device)
