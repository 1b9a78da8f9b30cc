"""One bounded queue and one worker per device. The emptiest queue gets the next call."""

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
from typing import Protocol

from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.dispatch.worker import JudgeFactory, Report, decode_report, work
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
POLL_SECONDS = 0.5
# A lone device `ray:ADDRESS` stands for a cluster's GPUs, and `ray-cpu:ADDRESS` for its CPUs.
RAY, RAY_CPU = "ray", "ray-cpu"
_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


class WorkerError(Exception):
    """A worker cannot start on its device."""


@dataclass(eq=False, slots=True)
class Job:
    ticket: Ticket
    # Given the result, or the reason why there is none. Called on one of the pool's threads.
    done: Callable[[Result | str], None]
    attempts: int = 0


def seconds_for(job: Job) -> float:
    return CALL_SECONDS + CALL_SECONDS_PER_MIB * (job.ticket.size >> 20)


class Worker(Protocol):
    jobs: deque[Job]

    def give(self, job: Job) -> None:
        """Adds it to `jobs`, without blocking."""

    def receive(self) -> Report:
        """Waits for the answer to the first job, or for the worker's end."""

    def interrupt(self) -> None:
        """From another thread: makes `receive` return."""


class _Process:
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
            self._line.send_bytes(job.ticket.packed())

    def receive(self) -> Report:
        # Polls are counted, not seconds, so that no worker is blamed for the time that the server was suspended.
        waited = 0.0
        while not self._poll.poll(POLL_SECONDS * 1000):
            waited += POLL_SECONDS if self.jobs or not self._started else 0
            if waited >= (limit := self._time_limit()) or self._closing.is_set():
                return Report(failure=f"no answer in {limit:.0f} s")
        try:
            return decode_report(self._line.recv_bytes())
        except (EOFError, OSError):
            self.process.join(5)
            code = self.process.exitcode or 0
            return Report(failure=signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit status {code}")

    def interrupt(self) -> None:
        self.process.kill()

    def bury(self) -> None:
        self.process.kill()
        self.process.join(10)  # one that is stuck in a driver cannot be killed
        self._line.close()

    def _time_limit(self) -> float:
        if not self._started:
            return START_SECONDS
        return seconds_for(self.jobs[0]) if self.jobs else CALL_SECONDS


class Queues:
    """Which worker has which job, wherever the workers run."""

    def __init__(self) -> None:
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self._backlog: deque[Job] = deque()
        self._workers: dict[int, Worker] = {}
        self._given_up = False

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._backlog.extend(jobs)
            self._distribute()

    def depths(self) -> list[int]:
        with self._lock:
            return [len(self._workers[place].jobs) for place in sorted(self._workers)]

    def close(self) -> None:
        with self._lock:
            self.closing.set()
            for worker in self._workers.values():
                worker.interrupt()

    def serve(self, place: int, worker: Worker, on_serving: Callable[[], None]) -> str:
        """Feeds the worker for as long as it lasts, and returns how it ended. It keeps the jobs that it had."""
        with self._lock:
            self._workers[place] = worker
            self._distribute()
        on_serving()
        while not (report := worker.receive()).failure:
            with self._lock:
                job = worker.jobs.popleft()
                self._distribute()
            job.done(report.answer)
        with self._lock:
            del self._workers[place]
        return report.failure

    def take_back(self, jobs: Sequence[Job], ending: str = "") -> None:
        """With an `ending`, the first of them is blamed for it."""
        if jobs and ending:
            jobs[0].attempts += 1
            if jobs[0].attempts >= ATTEMPTS:
                jobs[0].done(f"replaying this call ended the worker twice ({ending})")
                jobs = jobs[1:]
        with self._lock:
            self._backlog.extendleft(reversed(jobs))
            self._distribute()

    def give_up(self) -> None:
        """No worker will ever come."""
        with self._lock:
            self._given_up = True
            self._distribute()

    def _distribute(self) -> None:
        while self._backlog and self._given_up:
            self._backlog.popleft().done("the server has no worker left")
        while self._backlog and self._workers and not self.closing.is_set():
            depth, place = min((len(worker.jobs), place) for place, worker in self._workers.items())
            if depth >= QUEUE_SLOTS:
                return
            self._workers[place].give(self._backlog.popleft())


class Crew(Protocol):
    """Keeps workers at the queues until those close."""

    def start(self) -> None:
        """Returns when the first workers take calls, or raises `WorkerError`."""

    def join(self) -> None: ...


class _LocalCrew:
    def __init__(self, queues: Queues, devices: Sequence[str], new_judge: JudgeFactory) -> None:
        self._queues, self._closing, self._new_judge = queues, queues.closing, new_judge
        self._devices, self._abandoned = devices, set[int]()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        multiprocessing.resource_tracker.ensure_running()  # starting it undoes the signal mask of its thread
        starts: list[Future[None]] = [Future() for _ in self._devices]
        for place, device in enumerate(self._devices):
            thread = threading.Thread(target=self._supervise, args=(place, device, starts[place]), daemon=True)
            thread.start()
            self._threads.append(thread)
        for start in starts:
            start.result()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _supervise(self, place: int, device: str, start: Future[None]) -> None:
        # Workers inherit the mask, so a signal cannot end one before it has set itself to ignore them.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            worker: _Process | None = _Process(self._new_judge, device, self._closing)
        except Exception as error:
            start.set_exception(WorkerError(f"the worker for {device} cannot start: {error}"))
            return
        while worker is not None:
            ending = self._queues.serve(place, worker, lambda: None if start.done() else start.set_result(None))
            worker.bury()
            if self._closing.is_set():
                return
            log.warning("the worker for %s is lost (%s); starting another", device, ending)
            self._queues.take_back(list(worker.jobs), ending)
            worker = self._replacement(place, device)

    def _replacement(self, place: int, device: str) -> _Process | None:
        for delay in RESTART_DELAYS:
            if self._closing.wait(delay):
                return None
            try:
                return _Process(self._new_judge, device, self._closing)
            except (WorkerError, OSError) as error:
                if not self._closing.is_set():
                    log.warning("the worker for %s cannot start: %s", device, error)
        log.error("going on without a worker for %s", device)
        self._abandoned.add(place)
        if len(self._abandoned) == len(self._devices):
            self._queues.give_up()
        return None


class Pool:
    def __init__(self, devices: Sequence[str], new_judge: JudgeFactory, modules: Sequence[str] = ()) -> None:
        """`modules` are the names or files of those that the judge loads; other hosts must have the same."""
        self._queues = Queues()
        scheme, _, address = devices[0].partition(":")
        self._crew: Crew
        if scheme in (RAY, RAY_CPU):
            from msprobe_lite.dispatch.ray_cluster import join_cluster

            join_cluster(address)  # first, for it says when Ray is missing
            from msprobe_lite.dispatch.ray_crew import RayCrew

            self._crew = RayCrew(self._queues, scheme == RAY_CPU, new_judge, modules)
        else:
            self._crew = _LocalCrew(self._queues, devices, new_judge)
        try:
            self._crew.start()
        except BaseException:
            self.close()
            raise

    def submit(self, jobs: Iterable[Job]) -> None:
        """Never blocks: when every queue is full, the jobs wait their turn here."""
        self._queues.submit(jobs)

    def depths(self) -> list[int]:
        return self._queues.depths()

    def close(self) -> None:
        """Ends the workers. Jobs that are not done by now never will be."""
        self._queues.close()
        self._crew.join()
