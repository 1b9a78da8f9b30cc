"""Judges a NaN or an infinity that a statistics dump recorded from finite inputs.

The dump has only the range of each input. So the call is made on the CPU with several sets of inputs in those ranges,
and it is an error only if all of them give finite results.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.numbers import MASK_LEVEL
from msprobe_lite.compare.replay import CannotJudge, output_label
from msprobe_lite.operators.names import bare_name, namespace
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves
from msprobe_lite.records.origin import Device
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.upstream import apis
from msprobe_lite.upstream.drawing import Bench
from msprobe_lite.upstream.dump_files import tensor_records

# Values that drawn inputs miss. Each is made from the drawn values, and from the least and the greatest of them.
_FILLS: tuple[Callable[[Tensor, Tensor, Tensor], Tensor], ...] = (
    lambda values, low, high: torch.zeros_like(values).clamp(low, high),  # division by zero
    lambda values, low, high: low.expand_as(values),  # overflow, and rows that are masked whole
    lambda values, low, high: high.expand_as(values),
    lambda values, low, high: torch.where(values < low / 2 + high / 2, low, high),  # the largest variance
    lambda values, low, high: values.round().clamp(low, high),  # poles at whole numbers
)
_MOST_VARIED_TENSORS = 6


class _Reference(Bench):
    """The CPU, with our references in place of torch_npu's operators."""

    def _functions(self, op: str) -> list[apis.Function]:
        if (fused := apis.fused_operator(op)) is None:
            return apis.functions_named(op)

        def function(*args: Any, **kwargs: Any) -> list[Any]:
            outputs = fused[1](apis.by_name(*fused, list(args), kwargs))
            values = (getattr(output, "value", output) for _, output in leaves(outputs))  # of a `Partly`
            return [value for value in values if isinstance(value, Tensor)]

        return [function]


_REFERENCE = _Reference(torch.device("cpu"), Device())


def verdict_on_statistics(call: Call, inputs: Any, outputs: Any) -> Result | None:
    """Return an error, or a Warning if the ranges cannot decide, or None if the outputs are finite or explained.

    `call` has the drawn inputs. `inputs` and `outputs` are the dump's records.
    """
    records = outputs if isinstance(outputs, list) else [outputs]
    if call.origin.phase == "forward" and namespace(call.op) in ("npu", "aten"):
        records = records[:1]  # the others may be workspaces, or padded statistics
    found = [(place, each) for place, record in enumerate(records) for each in tensor_records(record) if _held(each)]
    if not found or any(map(_held, tensor_records(inputs))):
        return None
    recorded = set().union(*(_held(each) for _, each in found))
    # Masks are made by taking the log of zeros, or by adding the lowest finite values.
    may_be_mask = recorded == {"-inf"} and (
        bare_name(call.op).startswith("log")
        or any(_figure(each, "Min") <= MASK_LEVEL for each in tensor_records(inputs))
    )
    is_possible = False
    for number, attempt in enumerate(_attempts(call)):
        try:
            given = _given_by_reference(attempt)
        except CannotJudge:  # as for a singular matrix
            is_possible = True
            continue
        if recorded <= given and (number == 0 or may_be_mask):
            return None
        is_possible |= bool(given)
    place, record = found[0]
    message = f"the dump recorded {' and '.join(sorted(_held(record)))} from finite inputs"
    if is_possible:
        status = Status.WARNING
        message += "; their ranges do not tell whether the kernel or the model is at fault, so dump this call's tensors"
    else:
        status = Status.ERROR
        message += ", and the reference is finite for inputs in the same ranges"
    dtype, shape = str(record["dtype"]).removeprefix("torch."), tuple(map(int, record["shape"]))
    output = OutputResult(output_label(place), status, "statistics", message, dtype, shape)
    return Result(call.op, call.origin, status, message, (output,))


def _figure(record: dict[str, Any], name: str) -> float:
    """Return one of a tensor's statistics, or 0 if the dump lacks it."""
    return float(record.get(name) or 0)


def _held(record: dict[str, Any]) -> set[str]:
    """Return which of nan, inf and -inf a tensor held."""
    ends = [_figure(record, "Min"), _figure(record, "Max")]
    if held := {str(end) for end in ends if not math.isfinite(end)}:
        return held
    # A device's min and max may pass over a NaN. The norm of finite values may overflow, but is never NaN.
    return {"nan"} if math.isnan(_figure(record, "Norm")) else set()


def _attempts(call: Call) -> Iterator[Call]:
    """Yield the call as drawn, and then with each fill in all of its tensors and in one at a time."""
    yield call
    tensors = [each for _, each in leaves(call.arguments) if isinstance(each, Snapshot) and each.values.numel()]
    groups = [tensors, *([each] for each in tensors[:_MOST_VARIED_TENSORS] if len(tensors) > 1)]
    for fill in _FILLS:
        for group in groups:
            yield _with_fill(call, fill, group)


def _with_fill(call: Call, fill: Callable[[Tensor, Tensor, Tensor], Tensor], tensors: list[Snapshot]) -> Call:
    def filled(value: Any) -> Any:
        if not isinstance(value, Snapshot) or value not in tensors:
            return value
        values = (value.values.real if value.dtype.is_complex else value.values).double()
        return replace(value, values=fill(values, values.min(), values.max()).to(value.dtype).contiguous())

    return replace(call, arguments=map_leaves(filled, call.arguments))


def _given_by_reference(call: Call) -> set[str]:
    """Return which of nan, inf and -inf the reference gives."""
    given = set()
    for _, output in leaves(_REFERENCE.run(call).result):
        if isinstance(output, Snapshot):
            # Upstream takes the statistics of fp64 in fp32, and those of complex values from their magnitudes.
            values = (output.values.abs() if output.dtype.is_complex else output.values).float()
            tests = {"nan": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
            given |= {name for name, found in tests.items() if found.any()}
    return given
