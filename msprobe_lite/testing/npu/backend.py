"""Simulates the module `torch.npu`.

Unless a replay holds it up, every kernel has finished when its call returns. So a wait only reports a failure.
"""

import contextlib
import os
import time
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

from msprobe_lite.testing.npu.amp import GradScaler
from msprobe_lite.testing.npu.task_queue import QUEUE

generator = torch.Generator()
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)
conv = SimpleNamespace(allow_hf32=True)
# As in torch_npu, this is read before the first operator is registered.
COMPATIBLE = os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"


def saturates() -> bool:
    """Return whether the device gives its largest finite value in place of an infinity."""
    return os.environ.get("INF_NAN_MODE_FORCE_DISABLE") == "1"


class Event:
    """Simulates `torch.npu.Event`."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._recorded_at = 0.0
        self._was_dropped = False

    def record(self, stream: "Stream | None" = None) -> None:
        """Note the time. An event that is recorded after the task queue has stopped never completes."""
        QUEUE.check()
        self._recorded_at, self._was_dropped = time.perf_counter(), QUEUE.is_stopped

    def query(self) -> bool:
        """Return whether the event has completed."""
        QUEUE.check()
        return not (self._was_dropped or QUEUE.held_up)

    def synchronize(self) -> None:
        """Raise the task queue's failure, if there is one."""
        QUEUE.wait()

    def wait(self, stream: "Stream | None" = None) -> None:
        """Do nothing, because all earlier work has finished."""

    def elapsed_time(self, end: "Event") -> float:
        """Return the milliseconds between the two recordings."""
        return 1000 * (end._recorded_at - self._recorded_at)


class Stream:
    """Simulates `torch.npu.Stream`."""

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device, self.stream_id = torch.device("npu", 0), id(self)

    def __hash__(self) -> int:
        self.synchronize()  # torch_npu drains the task queue to get the stream's handle
        return self.stream_id

    def record_event(self, event: Event | None = None) -> Event:
        """Record the event, or a new one, and return it."""
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        """Return True, because all earlier work has finished."""
        return True

    def synchronize(self) -> None:
        """Raise the task queue's failure, if there is one."""
        QUEUE.wait()

    def wait_event(self, event: Event) -> None:
        """Do nothing, because all earlier work has finished."""

    def wait_stream(self, stream: "Stream") -> None:
        """Do nothing, because all earlier work has finished."""


def _set_rng_state(state: Tensor, device: Any = None) -> None:
    generator.set_state(state)


def _set_compile_mode(jit_compile: bool = False) -> None:
    QUEUE.jit_compile = jit_compile


def _memory_snapshot() -> list[dict[str, int]]:
    """Return allocator segments that cover every address except those of swapped memory."""
    holes = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in QUEUE.swapped)
    starts, ends = [0, *(end for _, end in holes)], [*(start for start, _ in holes), 1 << 64]
    return [{"address": start, "total_size": end - start} for start, end in zip(starts, ends, strict=True)]


def register() -> None:
    """Name torch's spare device type `npu`, and fill the module `torch.npu`."""
    module = ModuleType("torch.npu", "A simulated NPU.")
    backend_registration._setup_privateuseone_for_python_backend("npu", module)  # type: ignore[attr-defined,unused-ignore]
    stream = Stream()
    vars(module).update(
        Event=Event,
        Stream=Stream,
        matmul=matmul,
        conv=conv,
        utils=SimpleNamespace(is_support_inf_nan=lambda: not saturates()),
        are_compatible_impl_enabled=lambda: COMPATIBLE,
        get_device_name=lambda device=None: "Ascend910B2 (simulated)",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _initialized=True,
        is_initialized=lambda: True,
        is_available=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=contextlib.nullcontext,
        stream=contextlib.nullcontext,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        is_current_stream_capturing=lambda: QUEUE.capturing is not None,
        synchronize=lambda device=None: QUEUE.wait(),
        set_compile_mode=_set_compile_mode,
        is_jit_compile_false=lambda: not QUEUE.jit_compile,
        memory_snapshot=_memory_snapshot,
        memory_reserved=lambda device=None: sum(segment["total_size"] for segment in _memory_snapshot()),
        amp=SimpleNamespace(GradScaler=GradScaler),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=_set_rng_state,
    )
