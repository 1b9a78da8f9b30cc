"""`torch.npu`. Every kernel has ended when its call returns, so a wait only reports a failure of the task queue."""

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
# As in torch_npu, this is settled before the first operator is registered.
COMPATIBLE = os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"


def saturates() -> bool:
    return os.environ.get("INF_NAN_MODE_FORCE_DISABLE") == "1"


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._recorded_at = 0.0
        self._was_dropped = False

    def record(self, stream: "Stream | None" = None) -> None:
        QUEUE.check()
        self._recorded_at, self._was_dropped = time.perf_counter(), QUEUE.is_dead

    def query(self) -> bool:
        QUEUE.check()
        return not self._was_dropped

    def synchronize(self) -> None:
        QUEUE.check()

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._recorded_at - self._recorded_at)


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device, self.stream_id = torch.device("npu", 0), id(self)

    def __hash__(self) -> int:
        self.synchronize()  # torch_npu drains the task queue to get the stream's handle
        return self.stream_id

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        QUEUE.check()

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass


def _set_rng_state(state: Tensor, device: Any = None) -> None:
    generator.set_state(state)


def _set_compile_mode(jit_compile: bool = False) -> None:
    QUEUE.jit_compile = jit_compile


def _memory_snapshot() -> list[dict[str, int]]:
    """The allocator's segments cover every address but those of swapped memory."""
    holes = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in QUEUE.swapped)
    starts, ends = [0, *(end for _, end in holes)], [*(start for start, _ in holes), 1 << 64]
    return [{"address": start, "total_size": end - start} for start, end in zip(starts, ends, strict=True)]


def register() -> None:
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
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: QUEUE.check(),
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
