"""Holds work until the device has made its copies, so that the training thread never waits for them.

Only training threads ask the device. From a thread of ours, even a query would spoil a graph that they are capturing.
A signal handler can raise between any two lines here, so an errand leaves one queue only after it has joined the next.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from msprobe_lite.capture import devices
from msprobe_lite.util import interrupts
from msprobe_lite.util.affinity import widen_affinity

# At the end, how long a device is given to finish.
_DEVICE_SECONDS = 60.0


@dataclass(eq=False, slots=True)
class _Errand:
    events: list[Any]
    action: Callable[[], None] | None
    # Zero for one that is quick, and runs on the thread that finds it ready.
    nbytes: int
    # The bytes of this errand and of all earlier ones.
    bytes_so_far: int
    # Whether it has run or has been given up.
    is_over: bool = False


class Courier:
    """Errands run in the order in which they came. `on_fault` may raise an error again if it is the user's."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self._on_fault = on_fault
        self._polling = threading.RLock()
        self._waiting: deque[_Errand] = deque()
        # A training thread frees these, because freeing pinned memory calls the device too.
        self._handed_over: deque[_Errand] = deque()
        self._worker: queue.SimpleQueue[_Errand | None] | None = None
        # Errors that `on_fault` raised again on our thread. A training thread raises them.
        self._errors: deque[Exception] = deque(maxlen=1)
        self._devices: frozenset[torch.device] = frozenset()
        self._bytes_in = self._bytes_out = self._lost = 0

    @property
    def backlog(self) -> int:
        return self._bytes_in - self._bytes_out

    def when_copied(self, places: Iterable[torch.device], action: Callable[[], None], nbytes: int = 0) -> None:
        asked = [device for device in places if devices.has_events(device)]
        self._devices = self._devices.union(asked)
        events = [*map(devices.event_on, asked)]
        total = self._bytes_in + nbytes
        self._waiting.append(_Errand(events, action, nbytes, total))
        self._bytes_in = max(self._bytes_in, total)

    def poll(self) -> None:
        """Starts the errands whose copies are done. Raises the error of a kernel that has failed meanwhile."""
        if self._errors:
            raise self._errors.pop()
        if self._waiting or self._handed_over:
            with self._polling:
                self._start_ready()

    def finish(self, timeout: float | None = None) -> int:
        """Waits for every errand, at most `timeout` seconds. Returns how many calls were not delivered.

        If it raises, the errands are kept, and `abandon` counts them.
        """
        began = time.monotonic()
        device_seconds = _DEVICE_SECONDS if timeout is None else min(timeout, _DEVICE_SECONDS)
        try:
            self.poll()
            while self._waiting and time.monotonic() - began < device_seconds:
                time.sleep(0.001)
                self.poll()
        except Exception as error:
            self._on_fault(error)
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.put(None)
        # Not `Thread.join`: after an exception from a signal handler it can report a running thread as ended.
        while not all(errand.is_over for errand in self._handed_over.copy()):
            if timeout is not None and time.monotonic() - began >= timeout:
                break
            time.sleep(0.001)
        if self._errors:
            raise self._errors.pop()
        return self.abandon()

    def abandon(self) -> int:
        """Gives up the errands that have not run. Returns how many of them held a call."""
        self._give_up(self._handed_over)
        self._give_up(self._waiting)
        lost, self._lost = self._lost, 0
        return lost

    def _give_up(self, errands: deque[_Errand]) -> None:
        for errand in errands.copy():
            self._lost += bool(errand.nbytes and not errand.is_over)
            self._end(errand)
        errands.clear()

    def _start_ready(self) -> None:
        waiting, handed_over = self._waiting, self._handed_over
        if any(map(devices.is_capturing_graph, self._devices)):
            return
        while handed_over and handed_over[0].is_over:
            handed_over.popleft()
        while waiting and self._is_copied(errand := waiting[0]):
            if errand.nbytes and (inbox := self._inbox()) is not None:
                inbox.put(errand)
                handed_over.append(errand)
            else:
                self._run(errand)
            if waiting and waiting[0] is errand:
                waiting.popleft()

    def _is_copied(self, errand: _Errand) -> bool:
        """A device that has failed drops its copies, so what lies in their memory must not be judged."""
        try:
            return all(event.query() for event in errand.events)
        except RuntimeError as error:
            if devices.is_earlier_failure(error):
                self._give_up(self._waiting)
            raise

    def _inbox(self) -> queue.SimpleQueue[_Errand | None] | None:
        """Returns the queue of our thread, and starts that if needed. None while Python is shutting down."""
        if self._worker is None:
            inbox: queue.SimpleQueue[_Errand | None] = queue.SimpleQueue()
            thread = threading.Thread(target=self._work, args=(inbox,), name="msprobe-courier", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                if interrupts.is_users(error):
                    raise
                return None
            self._worker = inbox
        return self._worker

    def _work(self, inbox: queue.SimpleQueue[_Errand | None]) -> None:
        widen_affinity()
        while (errand := inbox.get()) is not None:
            try:
                self._run(errand)
            except Exception as error:
                self._errors.append(error)
                self._end(errand)
            del errand

    def _run(self, errand: _Errand) -> None:
        """An errand that the user's exception has interrupted is not over, and runs again."""
        try:
            if not errand.is_over and (action := errand.action) is not None:
                action()
        except Exception as error:
            self._on_fault(error)
        self._end(errand)

    def _end(self, errand: _Errand) -> None:
        if errand.nbytes:
            self._bytes_out = max(self._bytes_out, errand.bytes_so_far)
        if not errand.events:
            errand.action = None
        errand.is_over = True
