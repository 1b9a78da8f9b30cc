"""Describes where an NPU by design computes something other than what it was asked for.

Each public function is the `deviation` of some operators' `NpuBehavior`, and returns None if it does not apply.
"""

from dataclasses import replace
from typing import Any

import torch

from msprobe_lite.operators.npu.behavior import Deviation
from msprobe_lite.records.call import Call, TensorSnapshot, torch_name


def _with_arguments(call: Call, **arguments: Any) -> Call:
    return replace(call, arguments=call.arguments | arguments)


def tanh_gelu(call: Call) -> Deviation | None:
    """Return the call with the tanh approximation, if the device has declared that it always uses that."""
    switch = call.device.modes.get("tanh gelu")
    if not switch or call.arguments.get("approximate") == "tanh":
        return None
    return Deviation(_with_arguments(call, approximate="tanh"), f"explained by {switch}")


def fp32_for_fp64(call: Call) -> Deviation | None:
    """Return a cast to fp64 as the cast to fp32 that an NPU makes in its place."""
    if call.arguments.get("dtype") != torch.float64:
        return None
    return Deviation(_with_arguments(call, dtype=torch.float32), "explained: an NPU casts to fp32 for fp64")


def scalars_rounded_to_grad_dtype(call: Call) -> Deviation | None:
    """Return the call as an Ascend 950 runs it, with float arguments rounded to the gradient's 16-bit dtype.

    This matters, because a `beta2` of 0.999 rounds to 1 in bf16.
    """
    grad: TensorSnapshot = call.arguments["grad"]
    if not grad.dtype.is_floating_point or grad.dtype.itemsize >= 4:
        return None
    scalars = {name: value for name, value in call.arguments.items() if isinstance(value, float)}
    rounded = {name: torch.tensor(value).to(grad.dtype).item() for name, value in scalars.items()}
    dtype = torch_name(grad.dtype)
    message = f"explained: the NPU rounds the scalars to {dtype}, where `beta2` is {rounded['beta2']:g}"
    return Deviation(_with_arguments(call, **rounded), message)


def grad_scaler_ignored(call: Call) -> Deviation | None:
    """Return a fused AdamW step without the loss scaler's arguments, which torch_npu ignores. It stays an error."""
    if call.arguments.get("grad_scale") is None and call.arguments.get("found_inf") is None:
        return None
    message = "torch_npu's fused AdamW ignores `grad_scale` and `found_inf`, so use `fused=False` with a GradScaler"
    return Deviation(_with_arguments(call, grad_scale=None, found_inf=None), message, downgrades_error=False)
