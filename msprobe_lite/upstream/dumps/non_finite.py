"""Checks a NaN or an infinity that a statistics dump recorded from finite inputs.

The dump has only the range of each input. So the call is run on the CPU with several sets of inputs in those ranges,
and it is an error only if all of them give finite results.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import PartialOutput
from msprobe_lite.compare.replay.operator import output_label
from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.names import bare_name, namespace
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.upstream.api import resolve
from msprobe_lite.upstream.dumps.files import tensor_records
from msprobe_lite.upstream.dumps.synthesize import DumpRunner
from msprobe_lite.util.precision import MASK_LEVEL

# Special inputs that random values miss. Each is made from the random values, their minimum and their maximum.
_FILLS: tuple[Callable[[Tensor, Tensor, Tensor], Tensor], ...] = (
    lambda values, low, high: torch.zeros_like(values).clamp(low, high),  # division by zero
    lambda values, low, high: low.expand_as(values),  # overflow, and rows that are fully masked
    lambda values, low, high: high.expand_as(values),
    lambda values, low, high: torch.where(values < low / 2 + high / 2, low, high),  # the largest variance
    lambda values, low, high: values.round().clamp(low, high),  # poles at whole numbers
)
_MAX_VARIED_TENSORS = 6


class _ReferenceRunner(DumpRunner):
    """Runs API calls on the CPU, with our references in place of torch_npu's operators."""

    def _functions(self, op: str) -> list[resolve.Function]:
        if (fused := resolve.find_fused_operator(op)) is None:
            return resolve.find_functions(op)

        def function(*args: Any, **kwargs: Any) -> list[Any]:
            outputs = fused[1](resolve.bind_reference_arguments(*fused, list(args), kwargs))
            values = (each.value if isinstance(each, PartialOutput) else each for _, each in leaves(outputs))
            return [value for value in values if isinstance(value, Tensor)]

        return [function]


_REFERENCE = _ReferenceRunner(torch.device("cpu"), DeviceInfo())


def check_recorded_non_finite(call: Call, inputs: Any, outputs: Any) -> Result | None:
    """Return an error, or a Warning if the ranges cannot decide, or None if the outputs are finite or explained.

    `call` has the random inputs. `inputs` and `outputs` are the dump's records.
    """
    records = outputs if isinstance(outputs, list) else [outputs]
    if call.origin.phase == "forward" and namespace(call.op) in ("npu", "aten"):
        records = records[:1]  # the others may be workspaces, or padded statistics
    found = [
        (index, each)
        for index, record in enumerate(records)
        for each in tensor_records(record)
        if _non_finite_kinds(each)
    ]
    if not found or any(map(_non_finite_kinds, tensor_records(inputs))):
        return None
    recorded = set().union(*(_non_finite_kinds(each) for _, each in found))
    # Masks are made by taking the log of zeros, or by adding the lowest finite values.
    may_be_mask = recorded == {"-inf"} and (
        bare_name(call.op).startswith("log")
        or any(_statistic(each, "Min") <= MASK_LEVEL for each in tensor_records(inputs))
    )
    is_possible = False
    for number, attempt in enumerate(_attempts(call)):
        try:
            given = _non_finite_kinds_of_reference(attempt)
        except CannotCheck:  # as for a singular matrix
            is_possible = True
            continue
        if recorded <= given and (number == 0 or may_be_mask):
            return None
        is_possible |= bool(given)
    index, record = found[0]
    message = f"the dump recorded {' and '.join(sorted(_non_finite_kinds(record)))} from finite inputs"
    if is_possible:
        status = Status.WARNING
        message += "; their ranges do not tell whether the kernel or the model is at fault, so dump this call's tensors"
    else:
        status = Status.ERROR
        message += ", and the reference is finite for inputs in the same ranges"
    dtype, shape = str(record["dtype"]).removeprefix("torch."), tuple(map(int, record["shape"]))
    output = OutputResult(output_label(index), status, "statistics", message, dtype, shape)
    return Result(call.op, call.origin, status, message, (output,))


def _statistic(record: dict[str, Any], name: str) -> float:
    """Return one of a tensor's statistics, or 0 if the dump lacks it."""
    return float(record.get(name) or 0)


def _non_finite_kinds(record: dict[str, Any]) -> set[str]:
    """Return which of nan, inf and -inf a tensor held."""
    ends = [_statistic(record, "Min"), _statistic(record, "Max")]
    if kinds := {str(end) for end in ends if not math.isfinite(end)}:
        return kinds
    # A device's min and max may ignore a NaN. The norm of finite values may overflow, but is never NaN.
    return {"nan"} if math.isnan(_statistic(record, "Norm")) else set()


def _attempts(call: Call) -> Iterator[Call]:
    """Yield the call with its random inputs, and then with each fill in all of its tensors and in one at a time."""
    yield call
    tensors = [each for _, each in leaves(call.arguments) if isinstance(each, TensorSnapshot) and each.values.numel()]
    groups = [tensors, *([each] for each in tensors[:_MAX_VARIED_TENSORS] if len(tensors) > 1)]
    for fill in _FILLS:
        for group in groups:
            yield _with_fill(call, fill, group)


def _with_fill(call: Call, fill: Callable[[Tensor, Tensor, Tensor], Tensor], tensors: list[TensorSnapshot]) -> Call:
    def filled(value: Any) -> Any:
        if not isinstance(value, TensorSnapshot) or value not in tensors:
            return value
        values = (value.values.real if value.dtype.is_complex else value.values).double()
        return replace(value, values=fill(values, values.min(), values.max()).to(value.dtype).contiguous())

    return replace(call, arguments=map_leaves(filled, call.arguments))


def _non_finite_kinds_of_reference(call: Call) -> set[str]:
    """Return which of nan, inf and -inf the reference gives."""
    given = set()
    for _, output in leaves(_REFERENCE.run(call).result):
        if isinstance(output, TensorSnapshot):
            # Upstream takes the statistics of fp64 in fp32, and those of complex values from their magnitudes.
            values = (output.values.abs() if output.dtype.is_complex else output.values).float()
            tests = {"nan": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
            given |= {name for name, found in tests.items() if found.any()}
    return given
