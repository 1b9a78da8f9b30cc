"""One bounded queue and one process per device. The emptiest queue gets the next call."""

import contextlib
import logging
import multiprocessing
import multiprocessing.resource_tracker
import select
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import msgspec

from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.dispatch.worker import JudgeFactory, Report, work
from msprobe_lite.records.result import Result

log = logging.getLogger(__name__)

QUEUE_SLOTS = 8
ATTEMPTS = 2
# A worker that is silent for this long hangs. Two attempts at a small call fit into the time that a client waits.
CALL_SECONDS = 240.0
CALL_SECONDS_PER_MIB = 0.25
START_SECONDS = 600.0
# The waits before each try at a replacement, which may be killed as well, or find its GPU still busy.
RESTART_DELAYS = (0.0, 0.5, 2.0, 5.0, 15.0)
_POLL_SECONDS = 0.5
_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_decode_report = msgspec.msgpack.Decoder(Report).decode


class WorkerError(Exception):
    """A worker cannot start on its device."""


@dataclass(eq=False, slots=True)
class Job:
    ticket: Ticket
    # Given the result, or the reason why there is none. Called on one of the pool's threads.
    done: Callable[[Result | str], None]
    attempts: int = 0


class _Worker:
    """The process ends with the thread that made it."""

    def __init__(self, new_judge: JudgeFactory, device: str, closing: threading.Event) -> None:
        self._closing, self._started = closing, False
        self.jobs: deque[Job] = deque()
        self._line, far_end = _SPAWN.Pipe()
        self.process = _SPAWN.Process(target=work, args=(new_judge, device, far_end), daemon=True)
        with far_end:
            self.process.start()
        self._poll = select.poll()
        self._poll.register(self._line, select.POLLIN)
        if failure := self.receive().failure:
            self.bury()
            raise WorkerError(failure)
        self._started = True

    def give(self, job: Job) -> None:
        self.jobs.append(job)
        with contextlib.suppress(OSError):  # if it has died, its jobs are about to be given to others
            self._line.send_bytes(msgspec.msgpack.encode(job.ticket))

    def receive(self) -> Report:
        # Polls are counted, not seconds, so that no worker is blamed for the time that the server was suspended.
        waited = 0.0
        while not self._poll.poll(_POLL_SECONDS * 1000):
            waited += _POLL_SECONDS if self.jobs or not self._started else 0
            if waited >= (limit := self._time_limit()) or self._closing.is_set():
                return Report(failure=f"no answer in {limit:.0f} s")
        try:
            return _decode_report(self._line.recv_bytes())
        except msgspec.DecodeError as error:
            return Report(f"its result cannot be stored: {error}")
        except (EOFError, OSError):
            self.process.join(5)
            code = self.process.exitcode or 0
            return Report(failure=signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit status {code}")

    def bury(self) -> None:
        self.process.kill()
        self.process.join(10)  # one that is stuck in a driver cannot be killed
        self._line.close()

    def _time_limit(self) -> float:
        if not self._started:
            return START_SECONDS
        return CALL_SECONDS + (CALL_SECONDS_PER_MIB * (self.jobs[0].ticket.size >> 20) if self.jobs else 0)


class Pool:
    def __init__(self, devices: Sequence[str], new_judge: JudgeFactory) -> None:
        self._new_judge = new_judge
        self._lock = threading.Lock()
        self._backlog: deque[Job] = deque()
        self._closing = threading.Event()
        self._workers: dict[int, _Worker] = {}
        self._alive = len(devices)
        multiprocessing.resource_tracker.ensure_running()  # starting it undoes the signal mask of its thread
        starts: list[Future[None]] = [Future() for _ in devices]
        self._threads = [
            threading.Thread(target=self._supervise, args=(place, device, starts[place]), daemon=True)
            for place, device in enumerate(devices)
        ]
        for thread in self._threads:
            thread.start()
        try:
            for start in starts:
                start.result()
        except BaseException:
            self.close()
            raise

    def submit(self, jobs: Iterable[Job]) -> None:
        """Never blocks: when every queue is full, the jobs wait their turn here."""
        with self._lock:
            self._backlog.extend(jobs)
            self._distribute()

    def depths(self) -> list[int]:
        with self._lock:
            return [len(self._workers[place].jobs) for place in sorted(self._workers)]

    def close(self) -> None:
        """Ends the workers. Jobs that are not done by now never will be."""
        with self._lock:
            self._closing.set()
            for worker in self._workers.values():
                worker.process.kill()
        for thread in self._threads:
            thread.join()

    def _distribute(self) -> None:
        while self._backlog and not self._alive:
            self._backlog.popleft().done("the server has no worker left")
        while self._backlog and self._workers and not self._closing.is_set():
            depth, place = min((len(worker.jobs), place) for place, worker in self._workers.items())
            if depth >= QUEUE_SLOTS:
                return
            self._workers[place].give(self._backlog.popleft())

    def _supervise(self, place: int, device: str, start: Future[None]) -> None:
        # Workers inherit the mask, so a signal cannot end one before it has set itself to ignore them.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            worker: _Worker | None = _Worker(self._new_judge, device, self._closing)
        except Exception as error:
            start.set_exception(WorkerError(f"the worker for {device} cannot start: {error}"))
            return
        while worker is not None:
            with self._lock:
                self._workers[place] = worker
                self._distribute()
            if not start.done():
                start.set_result(None)
            ending = self._collect(worker)
            with self._lock:
                del self._workers[place]
            worker.bury()
            if self._closing.is_set():
                return
            log.warning("the worker for %s is lost (%s); starting another", device, ending)
            self._retry(worker.jobs, ending)
            worker = self._replacement(device)

    def _collect(self, worker: _Worker) -> str:
        """Passes the answers on for as long as the worker lasts, and returns how it ended."""
        while not (report := worker.receive()).failure:
            with self._lock:
                job = worker.jobs.popleft()
                self._distribute()
            job.done(report.answer)
        return report.failure

    def _retry(self, jobs: deque[Job], ending: str) -> None:
        if jobs:
            jobs[0].attempts += 1
            if jobs[0].attempts >= ATTEMPTS:
                jobs.popleft().done(f"replaying this call ended the worker twice ({ending})")
        with self._lock:
            self._backlog.extendleft(reversed(jobs))
            self._distribute()

    def _replacement(self, device: str) -> _Worker | None:
        for delay in RESTART_DELAYS:
            if self._closing.wait(delay):
                return None
            try:
                return _Worker(self._new_judge, device, self._closing)
            except (WorkerError, OSError) as error:
                if not self._closing.is_set():
                    log.warning("the worker for %s cannot start: %s", device, error)
        log.error("going on without a worker for %s", device)
        with self._lock:
            self._alive -= 1
            self._distribute()
        return None
