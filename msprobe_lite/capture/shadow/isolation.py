"""Runs a shadow on a thread of its own, with the settings that the user's thread had."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.shadow.generators import generator_states
from msprobe_lite.capture.shadow.memory import NoMemory
from msprobe_lite.capture.shadow.reference_thread import run_on_reference_thread
from msprobe_lite.capture.torch_compat.versions import autocast_dtype, device_module
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Result
from msprobe_lite.records.shadow import Outputs, ShadowRuns

T = TypeVar("T")

_MAX_CACHED_BYTES = 256 << 20
# The getters and setters, in `torch._C`, of the flags that `sdpa_kernel` changes for the whole process.
_FLAGS = {
    "_get_flash_sdp_enabled": "_set_sdp_use_flash",
    "_get_mem_efficient_sdp_enabled": "_set_sdp_use_mem_efficient",
    "_get_math_sdp_enabled": "_set_sdp_use_math",
    "_get_cudnn_sdp_enabled": "_set_sdp_use_cudnn",
    "_get_overrideable_sdp_enabled": "_set_sdp_use_overrideable",
    "_get_sdp_priority_order": "_set_sdp_priority_order",
}


class ShadowChecker(Protocol):
    """Compares outputs with shadow runs. It is passed in, because capture does not import the comparison."""

    def compare(self, call: Call, got: Outputs, runs: ShadowRuns) -> Result:
        """Return the verdict on the outputs `got`."""


def run_isolated(device: torch.device, work: Callable[[], T]) -> T:
    """Return `work()`, run on the calling thread's stream but without its modes, hooks, autocast and grad mode.

    The user's thread then makes the same autograd nodes as without the check, which keeps the order of its sums.

    Raises:
        NoMemory: The device has run out of memory.
    """
    backend = device_module(device.type) if devices.has_events(device) else None
    stream = backend.current_stream(device) if backend else None

    def run() -> T:
        with contextlib.ExitStack() as stack:
            if backend:
                stack.enter_context(backend.device(device))
                stack.enter_context(backend.stream(stream))
            # The device's backward thread may be the one that is waiting for this.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.no_grad())
            with out_of_memory_as_gap():
                return work()

    reserved = _reserved_bytes(backend, device)
    try:
        return run_on_reference_thread(run)
    finally:
        # Another process may share the device, and cannot use what torch keeps cached.
        if backend and _reserved_bytes(backend, device) > reserved + _MAX_CACHED_BYTES:
            backend.empty_cache()


def _reserved_bytes(backend: Any, device: torch.device) -> int:
    return devices.query_or_none(lambda: backend.memory_reserved(device)) or 0


@contextlib.contextmanager
def out_of_memory_as_gap() -> Iterator[None]:
    """Raise `NoMemory` in place of a device's out-of-memory error."""
    try:
        yield
    except torch.cuda.OutOfMemoryError:  # torch_npu raises the same class
        raise NoMemory from None


class Settings:
    """The autocast, the grad mode, the choice of kernels and the generator states that the calling thread has now.

    Args:
        device: The device on which the work runs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_grad_enabled = device, torch.is_grad_enabled()
        self._autocasts = {kind: autocast_dtype(kind) for kind in {"cpu", device.type}}
        self.autocast_dtype = self._autocasts[device.type]
        self._flags = _read_flags()
        self.generator_states = generator_states(device)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Set autocast as the thread had it."""
        with contextlib.ExitStack() as stack:
            for kind, dtype in self._autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
            yield

    @contextlib.contextmanager
    def choice_of_kernels(self) -> Iterator[None]:
        """Set the flags that choose kernels as they were. A graph has nodes that set them, and a run may end early."""
        users = _read_flags()
        try:
            _write_flags(self._flags)
            yield
        finally:
            _write_flags(users)


def _read_flags() -> dict[str, Any]:
    return {name: getattr(torch._C, name)() for name in _FLAGS if hasattr(torch._C, name)}


def _write_flags(flags: dict[str, Any]) -> None:
    for name, current in _read_flags().items():
        if flags[name] != current:
            getattr(torch._C, _FLAGS[name])(flags[name])
