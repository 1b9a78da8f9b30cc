"""Simulates the arguments that NPU kernels reject, and the task queue through which a rejection can end the job."""

import os
import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.schema import Overload

_NOT_INDEXED = (torch.complex32, torch.complex64, torch.complex128, torch.uint16, torch.uint32, torch.uint64)
_ACCEPT_SWAPPED = ("aten::fill_", "aten::zero_", "aten::mul_", "aten::mul", "npu::npu_apply_adam_w")


class _Thread(threading.local):
    # Launches run later or never, as in a graph's capture.
    drops_launches = False
    # Whether a kernel is running, and the task of a graph that the next launch rewrites.
    is_in_kernel = False
    updated: Any = None


class TaskQueue:
    """Simulates the thread that launches kernels. After a failure, one call raises and later launches are dropped."""

    def __init__(self) -> None:
        self.jit_compile, self.thread = False, _Thread()
        # Storages that lie in the host's memory.
        self.swapped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._unreported = ""
        self.is_stopped = False
        # The steps of the graph that is being captured, and those that an external event holds up.
        self.capturing: list[Any] | None = None
        self.held_up: deque[Any] = deque()

    def fail(self, kernel: str) -> None:
        """Make a kernel fail after its call has returned."""
        self._unreported, self.is_stopped = kernel, True

    def restart(self) -> None:
        """Clear a failure, for tests. A real queue stays stopped until its process ends."""
        self._unreported, self.is_stopped = "", False

    def check(self) -> None:
        """Raise the failure, unless an earlier call has raised it."""
        kernel, self._unreported = self._unreported, ""
        if kernel:
            raise RuntimeError(
                f"The simulated task queue has stopped, because {kernel} failed. "
                "That kernel ran asynchronously, so this call may not be the cause."
            )

    def wait(self) -> None:
        """Raise the failure, or an error if waiting for a real device would fail here or never end."""
        if self.capturing is not None or self.thread.updated is not None:
            raise RuntimeError("the simulated NPU cannot be waited for during a capture or a task update")
        if self.held_up and not self.thread.is_in_kernel:
            raise RuntimeError("deadlock: the simulated NPU is waited for, while a replay waits for an external event")
        self.check()

    def launches(self, op: Overload, args: tuple[Any, ...], is_tiled: bool = False) -> bool:
        """Return whether the kernel runs. `is_tiled` says that an argument has a private format."""
        self.check()
        if self.is_stopped or self.thread.drops_launches:
            return False
        name, mode = op._schema.name, os.environ.get("TASK_QUEUE_ENABLE", "1")
        # The queue's thread runs all of a legacy kernel, and under mode 2 also the checks of the others.
        is_legacy = self.jit_compile or is_tiled
        if reason := self._refusal(name, args, is_legacy):
            if mode == "0" or (mode == "1" and not is_legacy):
                raise RuntimeError(f"the simulated {name} refuses {reason}")
            self.fail(name)
        return not self.is_stopped

    def _refusal(self, name: str, args: tuple[Any, ...], is_legacy: bool) -> str:
        if name == "aten::index" and args[0].dtype in _NOT_INDEXED:
            return str(args[0].dtype)
        if name in ("aten::amax", "aten::amin") and is_legacy and args[0].dim() and not any(map(len, args[1:2])):
            return "an empty list of axes"
        if self.swapped and name not in _ACCEPT_SWAPPED:
            tensors = (each for value in args for each in (value if isinstance(value, list | tuple) else [value]))
            if any(isinstance(each, Tensor) and each.untyped_storage() in self.swapped for each in tensors):
                return "swapped memory"
        return ""


QUEUE = TaskQueue()
