"""Describes a model's forward pass by what can select its kernels, and follows those that are of a new kind."""

import threading
import time
from collections.abc import Hashable
from types import FrameType
from typing import Any

import torch
from torch import nn

from msprobe_lite.capture.context.modules import RunningModule
from msprobe_lite.capture.sampling.kinds import Shapes
from msprobe_lite.capture.torch_compat.versions import autocast_dtype
from msprobe_lite.records.tree import tensors_in

_MAX_INPUTS = 8
# A pass that waits for something must not keep every step of the other threads checked in full.
_MAX_PASS_SECONDS = 30.0


class RunningPasses:
    """Remembers forward passes until they end, so that their check outlasts a step that another thread ends."""

    def __init__(self) -> None:
        # By thread: its stack of running modules, the entry of the pass in it, and when the pass began.
        self._passes: dict[threading.Thread, tuple[list[RunningModule], RunningModule, float]] = {}

    def add(self, running: list[RunningModule]) -> None:
        """Remember the pass of the innermost module on the calling thread's stack."""
        self._passes[threading.current_thread()] = running, running[-1], time.monotonic()

    def are_running_elsewhere(self) -> bool:
        """Return whether one of the passes is still running on another thread."""
        since = time.monotonic() - _MAX_PASS_SECONDS
        self._passes = {
            thread: (running, entry, began)
            for thread, (running, entry, began) in self._passes.items()
            if began > since and thread.is_alive() and any(each is entry for each in running)
        }
        return bool(self._passes.keys() - {threading.current_thread()})


def inputs_of(args: Any, frame: FrameType) -> list[torch.Tensor]:
    """Return the first tensors among the arguments of a forward pass that starts now.

    Args:
        args: Its positional arguments.
        frame: The frame that calls its hooks. It has the keyword arguments, which torch passes to no global hook.
    """
    with torch._C.DisableTorchFunction():
        return [each for each in tensors_in([args, frame.f_locals.get("kwargs")])[:_MAX_INPUTS] if not each.is_nested]


def describe_pass(model: nn.Module, args: Any, frame: FrameType) -> tuple[Hashable, Shapes]:
    """Return the mode of a forward pass that starts now, and the shapes of its first inputs."""
    inputs = inputs_of(args, frame)
    with torch._C.DisableTorchFunction():
        dtypes = tuple(tensor.dtype for tensor in inputs)
        # Under a tracer, a length may be symbolic.
        shapes = tuple(tuple(length for length in tensor.shape if type(length) is int) for tensor in inputs)
        device_types = {tensor.device.type for tensor in inputs} - {"meta"}
    switches = (model.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
    return (id(model), switches, frozenset(map(autocast_dtype, device_types)), dtypes), shapes
