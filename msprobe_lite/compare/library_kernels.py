"""Checks a call of another library's operator against that library's CPU kernel, in the training process."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs

from msprobe_lite.compare.checking import check_function
from msprobe_lite.compare.floats import epsilon
from msprobe_lite.compare.merging import merge_slices
from msprobe_lite.compare.replay.operator import output_label
from msprobe_lite.compare.slices import relabel_to_full, split_slices
from msprobe_lite.errors import SkipCause
from msprobe_lite.operators.libraries import runs_cpu_kernel
from msprobe_lite.operators.schema import Arguments, Overload, to_args_kwargs
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tree import leaves

_SAME_KERNEL = "its reference is the kernel that ran, so this shows only that its results repeat"
# By how many roundings a value that a kernel compares with a threshold may differ between two correct kernels.
_THRESHOLD_ROUNDINGS = 4


def check_with_cpu_kernel(call: Call, op: Overload, policy: Policy) -> Result:
    """Return the verdict on a whole or sliced call. It is a SKIP if the CPU kernel cannot compute in fp64.

    The kernel may consist of any number of steps, so it gets the bound of a function under `watch`.
    """
    result = merge_slices([_check_slice(each, op, policy) for each in split_slices(call)])
    if result.status is Status.SKIP:
        message = f"its CPU kernel cannot serve as a reference ({result.message}); @msprobe_lite.bench registers one"
        return Result.skipped(call.op, call.origin, message, SkipCause.NO_REFERENCE)
    if result.status is Status.PASS and runs_cpu_kernel(op, call.device.type):
        return structs.replace(result, message=_SAME_KERNEL)
    return result


def _check_slice(call: Call, op: Overload, policy: Policy) -> Result:
    def run_kernel(arguments: Arguments, _forward_context: AbstractContextManager[Any]) -> Any:
        args, kwargs = to_args_kwargs(op, arguments)
        # Past the replay's dispatch mode, which then sees the calls inside the kernel and refuses any that draws.
        with torch.no_grad():
            return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)

    labels = [output_label(position) for position, _ in enumerate(leaves(call.result))]
    result = check_function(call, run_kernel, None, policy, labels)
    if result.status is Status.ERROR:
        others = (check_function(each, run_kernel, None, policy, labels) for each in _with_moved_thresholds(call))
        result = next((other for other in others if other.status is Status.PASS), result)
    return structs.replace(result, outputs=tuple(relabel_to_full(call, output) for output in result.outputs))


def _with_moved_thresholds(call: Call) -> Iterator[Call]:
    """Yield the call with its float arguments a little higher and lower, if it returns indices or flags.

    A value that is that close to a threshold, such as the overlap of two boxes in `nms`, may fall on either side.
    """
    inputs, outputs = (
        [value.dtype for _, value in leaves(tree) if isinstance(value, TensorSnapshot)]
        for tree in (call.arguments, call.result)
    )
    floats = {name: value for name, value in (call.defaults | call.arguments).items() if isinstance(value, float)}
    if floats and not all(dtype.is_floating_point for dtype in outputs):
        step = max((epsilon(dtype) for dtype in inputs if dtype.is_floating_point), default=0.0) * _THRESHOLD_ROUNDINGS
        for factor in (1 - step, 1 + step):
            yield replace(call, arguments=call.arguments | {name: value * factor for name, value in floats.items()})
