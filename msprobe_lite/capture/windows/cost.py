"""Measures what the captures of a window cost the host and the device, without waiting for the device."""

import itertools
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.windows.window import Window

Returned = TypeVar("Returned")

# Our threads encode and send each call later, and hold the GIL meanwhile. That adds about this share of host time.
_BACKGROUND_SHARE = 0.3
# Odd, so that the inputs and the outputs of a call, which alternate, both have their turn.
_TIMED_EVERY = 3
_turns = itertools.count()


class CostMeter:
    """Adds the time of each capture to a window.

    If the device has not even reached a capture's first kernel when the host has launched its last, the device was
    never idle. The host's time was then hidden, and the cost is the device's time for those kernels.

    Args:
        window: Receives the host's time.
        copy_queue: Has the device's time read once it is known.
        charge_device: Receives that time.
    """

    def __init__(self, window: Window, copy_queue: CopyQueue, charge_device: Callable[[float], None]) -> None:
        self.window, self._copy_queue, self._charge_device = window, copy_queue, charge_device

    def measure(self, device: torch.device, work: Callable[..., Returned], *arguments: Any) -> Returned:
        """Return `work(*arguments)`, which launches kernels on `device`."""
        began = perf_counter()
        # Events take time themselves, so only some of the work is timed on the device.
        is_timed = next(_turns) % _TIMED_EVERY == 0
        start = devices.record_event(device, timed=is_timed) if devices.has_events(device) else None
        result = work(*arguments)
        is_hidden = start is not None and not start.query()
        if is_hidden and is_timed:
            end = devices.record_event(device, timed=True)
            self._copy_queue.on_complete([device], partial(self._read_device_time, start, end))
        seconds = (perf_counter() - began) * (1 + _BACKGROUND_SHARE)
        self.window.host_seconds += seconds
        self.window.hidden_seconds += seconds * is_hidden
        return result

    def _read_device_time(self, start: Any, end: Any) -> None:
        self._charge_device(_TIMED_EVERY * start.elapsed_time(end) / 1000)
