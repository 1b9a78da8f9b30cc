"""Holds work until the device has made its copies, so that the training thread never waits for them.

Only training threads ask the device. From a thread of ours, even a query would spoil a graph that they are capturing.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from msprobe_lite.capture import devices

# At the end, how long a device is given to finish.
_DEVICE_SECONDS = 60.0


class _Errand(NamedTuple):
    events: list[tuple[torch.device, Any]]
    action: Callable[[], None]
    # Zero for one that is quick, and runs on the thread that finds it ready.
    nbytes: int


class Courier:
    """Errands run in the order in which they came."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self._on_fault = on_fault
        self._polling = threading.RLock()
        self._waiting: deque[_Errand] = deque()
        self._ready: queue.SimpleQueue[_Errand | None] = queue.SimpleQueue()
        # Freeing pinned memory speaks to the device too.
        self._done: deque[_Errand] = deque()
        self._thread: threading.Thread | None = None
        self._bytes_in = self._bytes_out = 0

    @property
    def backlog(self) -> int:
        return self._bytes_in - self._bytes_out

    def when_copied(self, places: Iterable[torch.device], action: Callable[[], None], nbytes: int = 0) -> None:
        events = [(device, devices.event_on(device)) for device in places if devices.has_events(device)]
        self._bytes_in += nbytes
        self._waiting.append(_Errand(events, action, nbytes))

    def poll(self) -> None:
        if not (self._waiting or self._done) or not self._polling.acquire(blocking=False):
            return
        try:
            errands = self._waiting or self._done
            if any(devices.is_capturing_graph(device) for device, _ in errands[0].events):
                return
            self._done.clear()
            while self._waiting and all(event.query() for _, event in self._waiting[0].events):
                errand = self._waiting.popleft()
                if errand.nbytes and self._has_thread():
                    self._ready.put(errand)
                else:
                    self._run(errand)
        finally:
            self._polling.release()

    def finish(self, timeout: float | None = None) -> int:
        """Waits for every errand. Returns how many calls the device never delivered."""
        deadline = time.monotonic() + (_DEVICE_SECONDS if timeout is None else min(timeout, _DEVICE_SECONDS))
        try:
            self.poll()
            while self._waiting and time.monotonic() < deadline:
                self.poll()
                time.sleep(0.001 if self._waiting else 0)
        except RuntimeError:
            pass  # the device has failed, which the user's own next call reports
        thread, self._thread = self._thread, None
        if thread is not None:
            self._ready.put(None)
            thread.join()
        lost = sum(1 for errand in self._waiting if errand.nbytes)
        self._waiting.clear()
        self._done.clear()
        return lost

    def _has_thread(self) -> bool:
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="msprobe-courier", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python is shutting down
                return False
            self._thread = thread
        return True

    def _work(self) -> None:
        while (errand := self._ready.get()) is not None:
            self._run(errand)
            if errand.events:
                self._done.append(errand)
            del errand

    def _run(self, errand: _Errand) -> None:
        try:
            errand.action()
        except Exception as error:
            self._on_fault(error)
        self._bytes_out += errand.nbytes
