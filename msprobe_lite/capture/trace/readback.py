"""Collects small results on the device, and copies those of many steps to the host at once."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.host_copy import HostCopy
from msprobe_lite.capture.torch_compat.state import no_modes, plain_torch
from msprobe_lite.capture.torch_compat.versions import device_module

# A copy costs the host about 0.2 ms, and a NaN is noticed this much later at most.
_COPY_SECONDS = 0.2
_MAX_CALLBACKS = 256


class Pending:
    """The values of a small tensor. `value` is a number or a list, once the callback that follows it runs."""

    __slots__ = ("value",)
    value: Any


# By the device, the stream, the dtype and the shape, so that one kernel stacks them.
_Stacks = dict[tuple[torch.device, int | None, torch.dtype, torch.Size], list[tuple[Tensor, Pending]]]


class Readback:
    """Brings numbers to the host without waiting for the device, and runs callbacks in order once they are there.

    Example:
        norm = readback.read(torch.linalg.vector_norm(output))
        readback.then(lambda: print(norm.value))
        readback.flush_if_due()
    """

    def __init__(self, copy_queue: CopyQueue) -> None:
        self._copy_queue = copy_queue
        self._stacks: _Stacks = {}
        self._streams: dict[tuple[torch.device, int | None], Any] = {}
        self._callbacks: list[Callable[[], None]] = []
        self._copied_at = time.monotonic()

    def read(self, *results: Tensor) -> list[Pending]:
        """Take tensors of one device that the current stream has just computed. Nothing else may write to them."""
        device, found = results[0].device, [Pending() for _ in results]
        if not devices.has_events(device):
            for tensor, pending in zip(results, found, strict=True):
                pending.value = tensor.tolist()
            return found
        if (stream := (device, stream_id(device))) not in self._streams:
            self._streams[stream] = device_module(device.type).current_stream(device)
        for tensor, pending in zip(results, found, strict=True):
            self._stacks.setdefault((*stream, tensor.dtype, tensor.shape), []).append((tensor, pending))
        return found

    def then(self, callback: Callable[[], None]) -> None:
        """Have a callback run on a training thread, once all that was read so far has its value."""
        self._callbacks.append(callback)
        if len(self._callbacks) >= _MAX_CALLBACKS:  # no step may ever end
            self.flush()
            self._copy_queue.poll()

    def flush_if_due(self) -> None:
        """Start the copies if it is time to."""
        if not self._stacks or time.monotonic() - self._copied_at >= _COPY_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Start the copies now, unless a graph is being captured."""
        if not self._callbacks or any(devices.is_capturing_graph(device) for device, _ in self._streams):
            return
        stacks, streams, callbacks = self._stacks, self._streams, deque(self._callbacks)
        self._stacks, self._streams, self._callbacks, self._copied_at = {}, {}, [], time.monotonic()
        copies: list[tuple[HostCopy, list[Pending]]] = []
        for (device, number), stream in streams.items():
            # Only the stream that has computed a result can read it without waiting.
            with plain_torch(), device_module(device.type).stream(stream):
                for key, entries in stacks.items():
                    if key[:2] == (device, number):
                        copies += _start_copies(device, entries)
                self._copy_queue.on_complete([device], lambda: None)

        def deliver() -> None:
            with no_modes():
                for copy, targets in copies:
                    for pending, value in zip(targets, copy.tolist(), strict=True):
                        pending.value = value
            while callbacks:  # after an interruption this runs again, and no reading may count twice
                callbacks.popleft()()

        self._copy_queue.on_complete((), deliver)


def stream_id(device: torch.device) -> int | None:
    """Work like `devices.stream_id`, but on a GPU without making a `Stream`, which takes several microseconds."""
    return torch._C._cuda_getCurrentStream(device.index)[0] if device.type == "cuda" else devices.stream_id(device)


def _start_copies(device: torch.device, entries: list[tuple[Tensor, Pending]]) -> list[tuple[HostCopy, list[Pending]]]:
    if len(entries) == 1 or devices.compiles_each_shape(device):
        return [(HostCopy(tensor[None], blocking=False), [pending]) for tensor, pending in entries]
    tensors, targets = zip(*entries, strict=True)
    return [(HostCopy(torch.stack(tensors), blocking=False), list(targets))]
