"""Runs callbacks once the device has made their copies, so that the training thread never waits for it.

Only training threads query the device: from another thread, even a query would break a graph that they are capturing.
A signal handler can raise between any two lines here, so an entry leaves one queue only after it has joined the next.
"""

import math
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

# How long `finish` waits for a device.
_DEVICE_TIMEOUT_SECONDS = 60.0
# How long a callback that may wait does so, if the device never gets behind the host.
_MAX_HELD_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class _PendingCopy:
    events: list[Any]
    callback: Callable[[], None] | None
    nbytes: int
    # The bytes of this entry and of all earlier ones.
    bytes_so_far: int
    may_wait: bool
    # Whether its callback has run, or has been abandoned.
    is_done: bool = False


class CopyQueue:
    """Holds callbacks until the device's events say that their copies are complete.

    They start in the order in which they were added, except that a quick one does not wait for one that is held.

    Args:
        on_error: Receives an exception from a callback. It may raise it again, if the user has to see it.

    Example:
        copy = HostCopy(loss, blocking=False)
        copy_queue.on_complete([loss.device], lambda: print(copy.tolist()))
        ...
        copy_queue.poll()
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._poll_lock = threading.RLock()
        self._waiting: deque[_PendingCopy] = deque()
        # Those whose copies are complete and that wait for a better time, and when the first of them began to.
        self._held: deque[_PendingCopy] = deque()
        self._held_since = 0.0
        # Those given to the background thread. A training thread frees them: freeing pinned memory calls the device.
        self._submitted: deque[_PendingCopy] = deque()
        self._thread_queue: queue.SimpleQueue[_PendingCopy | None] | None = None
        # An error that `on_error` raised again on the background thread. A training thread raises it.
        self._errors: deque[Exception] = deque(maxlen=1)
        self._devices: frozenset[torch.device] = frozenset()
        self._bytes_in = self._bytes_out = self._lost_calls = 0

    @property
    def backlog(self) -> int:
        """The bytes of the calls whose callbacks have not run yet."""
        return self._bytes_in - self._bytes_out

    def on_complete(
        self, sources: Iterable[torch.device], callback: Callable[[], None], nbytes: int = 0, *, may_wait: bool = False
    ) -> None:
        """Run a callback once the devices have finished all that this thread has launched on them so far.

        Args:
            sources: The devices that are making the copies.
            callback: Reads the copies.
            nbytes: The size of the call that the callback sends; it then runs on a background thread. With 0 it must be
                quick, and runs on the thread that calls `poll`.
            may_wait: The callback may start after later ones, at a time when the device has work queued. Our thread
                competes for the GIL, and that delays the program only while the device waits for the host.
        """
        asynchronous = [device for device in sources if devices.has_events(device)]
        self._devices = self._devices.union(asynchronous)
        events = [*map(devices.record_event, asynchronous)]
        total = self._bytes_in + nbytes
        self._waiting.append(_PendingCopy(events, callback, nbytes, total, may_wait and bool(events)))
        self._bytes_in = max(self._bytes_in, total)

    def poll(self) -> None:
        """Start the callbacks whose copies are complete. Raises the error of a kernel that has failed meanwhile."""
        if self._errors:
            raise self._errors.pop()
        if self._waiting or self._held or self._submitted:
            with self._poll_lock:
                self._start_ready()

    def finish(self, timeout: float | None = None) -> int:
        """Wait for every callback, at most `timeout` seconds, and return how many calls were not sent.

        If it raises, the entries are kept, and `abandon` counts them.
        """
        began = time.monotonic()
        device_seconds = _DEVICE_TIMEOUT_SECONDS if timeout is None else min(timeout, _DEVICE_TIMEOUT_SECONDS)
        try:
            self.poll()
            while (self._waiting or self._held) and time.monotonic() - began < device_seconds:
                time.sleep(0.001)
                self._held_since = -math.inf
                self.poll()
        except Exception as error:
            self._on_error(error)
        thread_queue, self._thread_queue = self._thread_queue, None
        if thread_queue is not None:
            thread_queue.put(None)
        # Not `Thread.join`: after an exception from a signal handler it can report a running thread as ended.
        while not all(pending.is_done for pending in self._submitted.copy()):
            if timeout is not None and time.monotonic() - began >= timeout:
                break
            time.sleep(0.001)
        if self._errors:
            raise self._errors.pop()
        return self.abandon()

    def abandon(self) -> int:
        """Drop the callbacks that have not run, and return how many calls were not sent."""
        self._drop_all(self._submitted)
        self._drop_all(self._held)
        self._drop_all(self._waiting)
        lost, self._lost_calls = self._lost_calls, 0
        return lost

    def _drop_all(self, entries: deque[_PendingCopy]) -> None:
        for pending in entries.copy():
            self._lost_calls += bool(pending.nbytes and not pending.is_done)
            self._mark_done(pending)
        entries.clear()

    def _start_ready(self) -> None:
        waiting, submitted = self._waiting, self._submitted
        if any(map(devices.is_capturing_graph, self._devices)):
            return
        while submitted and submitted[0].is_done:
            submitted.popleft()
        while waiting and self._is_copied(pending := waiting[0]):
            if pending.may_wait:
                self._held_since = self._held_since if self._held else time.monotonic()
                self._held.append(pending)
            else:
                self._start_held(bool(pending.nbytes))
                self._start(pending)
            if waiting and waiting[0] is pending:
                waiting.popleft()
        self._start_held(bool(waiting) or time.monotonic() - self._held_since > _MAX_HELD_SECONDS)

    def _start_held(self, is_time: bool) -> None:
        while is_time and self._held:
            self._start(pending := self._held[0])
            if self._held and self._held[0] is pending:
                self._held.popleft()

    def _start(self, pending: _PendingCopy) -> None:
        if pending.nbytes and (thread_queue := self._start_thread()) is not None:
            thread_queue.put(pending)
            self._submitted.append(pending)
        else:
            self._run(pending)

    def _is_copied(self, pending: _PendingCopy) -> bool:
        try:
            return all(event.query() for event in pending.events)
        except RuntimeError as error:
            # A device that has failed skips its copies, so their memory must not be checked.
            if devices.is_earlier_failure(error):
                self._drop_all(self._waiting)
            raise

    def _start_thread(self) -> queue.SimpleQueue[_PendingCopy | None] | None:
        """Start the background thread if it is not running, and return its queue. None while Python is exiting."""
        if self._thread_queue is None:
            entries: queue.SimpleQueue[_PendingCopy | None] = queue.SimpleQueue()
            thread = threading.Thread(target=self._run_thread, args=(entries,), name="msprobe-copy-queue", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                if interrupts.is_from_signal_handler(error):
                    raise
                return None
            self._thread_queue = entries
        return self._thread_queue

    def _run_thread(self, entries: queue.SimpleQueue[_PendingCopy | None]) -> None:
        widen_affinity()
        while (pending := entries.get()) is not None:
            try:
                self._run(pending)
            except Exception as error:
                self._errors.append(error)
                self._mark_done(pending)
            del pending

    def _run(self, pending: _PendingCopy) -> None:
        """Run one callback. If an exception of the user's interrupts it, it is not done, and runs again."""
        try:
            if not pending.is_done and (callback := pending.callback) is not None:
                callback()
        except Exception as error:
            self._on_error(error)
        self._mark_done(pending)

    def _mark_done(self, pending: _PendingCopy) -> None:
        if pending.nbytes:
            self._bytes_out = max(self._bytes_out, pending.bytes_so_far)
        if not pending.events:  # it holds no pinned memory, so any thread may free it
            pending.callback = None
        pending.is_done = True
