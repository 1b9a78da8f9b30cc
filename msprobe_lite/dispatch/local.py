"""Runs the workers as child processes of the server, replaces lost ones, and adds spares beside slow calls."""

import contextlib
import logging
import multiprocessing
import multiprocessing.resource_tracker
import select
import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from msprobe_lite.dispatch.queues import (
    DISMISSED,
    POLL_SECONDS,
    RESTART_DELAYS,
    SLOW_SECONDS,
    START_SECONDS,
    Job,
    JobQueues,
    WorkerError,
)
from msprobe_lite.dispatch.worker import WITHDRAW, CheckerFactory, WorkerReply, decode_reply, run_worker

log = logging.getLogger(__name__)

_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
# Slow calls may take all the workers but one, spares included.
MAX_SPARES = 2
# A spare ends when it has had no job for this long.
SPARE_IDLE_SECONDS = 60.0


class _WorkerProcess:
    """A `Worker` in a child process. Linux kills that process when the thread that created it ends."""

    def __init__(
        self, make_checker: CheckerFactory, device: str, closing: threading.Event, *, is_spare: bool = False
    ) -> None:
        self._closing, self._has_started, self.is_spare = closing, False, is_spare
        self.jobs: deque[Job] = deque()
        self._pipe, child_pipe = _SPAWN.Pipe()
        self._process = _SPAWN.Process(target=run_worker, args=(make_checker, device, child_pipe), daemon=True)
        with child_pipe:
            self._process.start()
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLIN)
        if exit_reason := self.receive(lambda: True).exit_reason:
            self.kill_and_join()
            raise WorkerError(exit_reason)
        self._has_started = True

    def enqueue(self, job: Job) -> None:
        self.jobs.append(job)
        self._send(job.entry.pack())

    def withdraw(self) -> None:
        self._send(WITHDRAW)

    def receive(self, on_slow: Callable[[], bool]) -> WorkerReply:
        waited = idle = 0.0
        while not self._poll.poll(POLL_SECONDS * 1000):
            if self.jobs or not self._has_started:
                waited += POLL_SECONDS
            elif self.is_spare:
                idle += POLL_SECONDS
            has_become_slow = waited - POLL_SECONDS < SLOW_SECONDS <= waited
            if self._closing.is_set() or idle >= SPARE_IDLE_SECONDS or (has_become_slow and not on_slow()):
                return WorkerReply(exit_reason=DISMISSED)
            if waited >= (limit := self.jobs[0].time_limit if self.jobs else START_SECONDS):
                return WorkerReply(exit_reason=f"no answer in {limit:.0f} s")
        try:
            return decode_reply(self._pipe.recv_bytes())
        except (EOFError, OSError):
            self._process.join(5)
            return WorkerReply(exit_reason=_describe_exit(self._process.exitcode or 0))

    def interrupt(self) -> None:
        self._process.kill()

    def kill_and_join(self) -> None:
        self._process.kill()
        self._process.join(10)  # a process that is stuck in a driver cannot be killed
        self._pipe.close()

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # if it has died, its jobs are about to be given to others
            self._pipe.send_bytes(message)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit status {code}"
    return signal.strsignal(-code) or f"signal {-code}"


def _block_signals() -> None:
    """Block signals in this thread. Its workers inherit the mask, so none is ended before it ignores them."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})


class LocalBackend:
    """Keeps one worker process running for each entry of `devices`, each supervised by its own thread.

    While all of them have slow calls, it adds spares on the same devices.
    """

    def __init__(self, queues: JobQueues, devices: Sequence[str], make_checker: CheckerFactory) -> None:
        self._queues, self._devices, self._make_checker = queues, devices, make_checker
        # The indices of the devices whose worker could not be replaced.
        self._given_up: set[int] = set()
        self._threads: list[threading.Thread] = []
        self._first_starts: list[Future[None]] = [Future() for _ in devices]
        # The latest thread of each spare, by its index. The indices follow those of the devices.
        self._spares: dict[int, threading.Thread] = {}
        self._running_spares: set[int] = set()
        self._is_spare_starting = False
        queues.max_slow_workers, queues.start_spare = len(devices) + MAX_SPARES - 1, self._start_spare

    def start(self) -> None:
        """Begin to start all the workers."""
        multiprocessing.resource_tracker.ensure_running()  # starting it later would undo its thread's signal mask
        for index, first_start in enumerate(self._first_starts):
            thread = threading.Thread(target=self._supervise, args=(index, first_start), daemon=True)
            thread.start()
            self._threads.append(thread)

    def wait_until_ready(self) -> None:
        """Wait for all the workers. Raise `WorkerError` if one cannot start."""
        for first_start in self._first_starts:
            first_start.result()

    def join(self) -> None:
        """Wait until every worker has ended, after the queues were closed."""
        for thread in (*self._threads, *self._spares.values()):
            thread.join()

    def _supervise(self, index: int, first_start: Future[None]) -> None:
        def on_ready() -> None:
            if not first_start.done():
                first_start.set_result(None)

        _block_signals()
        device = self._devices[index]
        try:
            worker: _WorkerProcess | None = _WorkerProcess(self._make_checker, device, self._queues.closing)
        except Exception as error:
            first_start.set_exception(WorkerError(f"the worker for {device} cannot start: {error}"))
            return
        while worker is not None:
            self._serve(index, worker, on_ready)
            worker = self._start_replacement(index)

    def _serve(self, index: int, worker: _WorkerProcess, on_ready: Callable[[], None]) -> None:
        """Give a worker jobs until it ends, and requeue those that it had."""
        exit_reason = self._queues.serve(index, worker, on_ready)
        worker.kill_and_join()
        if self._queues.closing.is_set():
            return
        if exit_reason != DISMISSED:
            log.warning("the worker for %s is lost (%s); starting another", self._device_of(index), exit_reason)
        self._queues.requeue(list(worker.jobs), exit_reason)

    def _device_of(self, index: int) -> str:
        return self._devices[index % len(self._devices)]

    def _start_spare(self) -> None:
        """Start a spare, unless one is starting or there are enough. The queues hold their lock meanwhile."""
        for index in range(len(self._devices), len(self._devices) + MAX_SPARES):
            if not self._is_spare_starting and index not in self._running_spares:
                self._is_spare_starting = True
                self._running_spares.add(index)
                self._spares[index] = threading.Thread(target=self._supervise_spare, args=(index,), daemon=True)
                self._spares[index].start()

    def _supervise_spare(self, index: int) -> None:
        def on_ready() -> None:
            self._is_spare_starting = False
            self._queues.submit(())  # its first job may be slow too, and then the next spare is needed

        _block_signals()
        device, closing = self._device_of(index), self._queues.closing
        try:
            worker = _WorkerProcess(self._make_checker, device, closing, is_spare=True)
        except (WorkerError, OSError) as error:
            if not closing.is_set():
                log.warning("a spare worker for %s cannot start: %s", device, error)
            closing.wait(RESTART_DELAYS[-1])
            self._is_spare_starting = False
        else:
            self._serve(index, worker, on_ready)
        self._running_spares.remove(index)
        self._queues.submit(())  # jobs may be waiting for a spare

    def _start_replacement(self, index: int) -> _WorkerProcess | None:
        """Return a new worker for a device, or None if the pool is closing or every attempt has failed."""
        device, closing = self._devices[index], self._queues.closing
        for delay in RESTART_DELAYS:
            if closing.wait(delay):
                return None
            try:
                return _WorkerProcess(self._make_checker, device, closing)
            except (WorkerError, OSError) as error:
                if not closing.is_set():
                    log.warning("the worker for %s cannot start: %s", device, error)
        log.error("going on without a worker for %s", device)
        self._given_up.add(index)
        if len(self._given_up) == len(self._devices):
            self._queues.give_up()
        return None
