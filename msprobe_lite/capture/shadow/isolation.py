"""Runs a shadow on a thread of its own, with the settings that the user's thread had, and restores the generators."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.shadow.memory import NoMemory
from msprobe_lite.capture.shadow.reference_thread import run_on_reference_thread
from msprobe_lite.capture.torch_compat.versions import autocast_dtype, device_module
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Result
from msprobe_lite.records.shadow import Outputs, ShadowRuns

T = TypeVar("T")

_MAX_CACHED_BYTES = 256 << 20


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
    """The autocast, the grad mode and the generator states that the calling thread has now.

    Args:
        device: The device on which the work runs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_grad_enabled = device, torch.is_grad_enabled()
        self._autocasts = {kind: autocast_dtype(kind) for kind in {"cpu", device.type}}
        self.autocast_dtype = self._autocasts[device.type]
        self._generator_states = _generator_states(device)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Turn on the autocast that the thread had."""
        with contextlib.ExitStack() as stack:
            for kind, dtype in self._autocasts.items():
                if dtype is not None:
                    stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield

    def rewind_generators(self) -> Callable[[], None]:
        """Set the generators to the states that they had, and return the function that undoes this."""
        states = _generator_states(self.device)
        _set_generator_states(self.device, self._generator_states)
        return lambda: _set_generator_states(self.device, states)


def _generator_states(device: torch.device) -> list[Any]:
    return [
        torch.get_rng_state(),
        *([] if device.type == "cpu" else [device_module(device.type).get_rng_state(device)]),
    ]


def _set_generator_states(device: torch.device, states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        device_module(device.type).set_rng_state(states[1], device)
