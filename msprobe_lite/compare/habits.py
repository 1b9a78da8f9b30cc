"""Where an NPU knowingly computes something else than it was asked to."""

from collections.abc import Callable
from dataclasses import replace

import torch

from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Call, Snapshot

# The call that the device really made, and the words for that.
Habit = tuple[Call, str]


def _always_tanh(call: Call) -> Habit | None:
    switch = call.device.modes.get("tanh gelu")
    if not switch or family(call.op) not in ("gelu", "gelu_backward") or call.arguments.get("approximate") == "tanh":
        return None
    return replace(call, arguments=call.arguments | {"approximate": "tanh"}), f"explained by {switch}"


def _no_double(call: Call) -> Habit | None:
    asked = call.device.type == "npu" and family(call.op) in ("_to_copy", "to") and call.arguments.get("dtype")
    if asked != torch.float64 or not isinstance(call.result, Snapshot) or call.result.dtype != torch.float32:
        return None
    return replace(
        call, arguments=call.arguments | {"dtype": torch.float32}
    ), "explained: an NPU casts to fp32 for fp64"


_HABITS: tuple[Callable[[Call], Habit | None], ...] = (_always_tanh, _no_double)


def habit_in(call: Call) -> Habit | None:
    return next(filter(None, (habit(call) for habit in _HABITS)), None)
