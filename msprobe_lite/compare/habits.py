"""Where an NPU knowingly computes something else than it was asked to."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from msprobe_lite.compare.numbers import is_narrow
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Call, Snapshot, short_name


class Habit(NamedTuple):
    # The call that the device really made.
    call: Call
    words: str
    # Whether it makes the error a Warning, or only names its cause.
    excuses: bool = True


def _with(call: Call, **arguments: Any) -> Call:
    return replace(call, arguments=call.arguments | arguments)


def _always_tanh(call: Call) -> Habit | None:
    switch = call.device.modes.get("tanh gelu")
    if not switch or call.arguments.get("approximate") == "tanh":
        return None
    return Habit(_with(call, approximate="tanh"), f"explained by {switch}")


def _no_double(call: Call) -> Habit | None:
    if call.arguments.get("dtype") != torch.float64:
        return None
    return Habit(_with(call, dtype=torch.float32), "explained: an NPU casts to fp32 for fp64")


def _narrow_scalars(call: Call) -> Habit | None:
    """As a 950 does. It matters: in bf16 a `beta2` of 0.999 is 1."""
    grad: Snapshot = call.arguments["grad"]
    if not is_narrow(grad.dtype):
        return None
    scalars = {name: value for name, value in call.arguments.items() if isinstance(value, float)}
    rounded = {name: torch.tensor(value).to(grad.dtype).item() for name, value in scalars.items()}
    words = f"explained: the NPU rounds the scalars to {short_name(grad.dtype)}, where `beta2` is {rounded['beta2']:g}"
    return Habit(_with(call, **rounded), words)


def _scaler_ignored(call: Call) -> Habit | None:
    if call.arguments.get("grad_scale") is None and call.arguments.get("found_inf") is None:
        return None
    words = "torch_npu's fused AdamW ignores `grad_scale` and `found_inf`, so use `fused=False` with a GradScaler"
    return Habit(_with(call, grad_scale=None, found_inf=None), words, excuses=False)


_HABITS: dict[str, Callable[[Call], Habit | None]] = {
    "gelu": _always_tanh,
    "gelu_backward": _always_tanh,
    "_to_copy": _no_double,
    "to": _no_double,
    "npu::npu_apply_adam_w": _narrow_scalars,
    "_fused_adamw": _scaler_ignored,
}


def habit_in(call: Call) -> Habit | None:
    """A guess, which counts only if the result then fits."""
    habit = _HABITS.get(family(call.op)) if call.device.type == "npu" else None
    return habit(call) if habit else None
