"""Assigns jobs to workers, wherever those run. Each worker has a bounded queue, and the emptiest gets the next job.

No job waits behind a slow one. A worker that has a slow job gives back the rest of its queue, and gets no more until it
has finished. Only so many workers may have slow jobs at once, and further slow jobs wait for one of those.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.dispatch.worker import JobFailure, JobOutcome, WorkerReply
from msprobe_lite.errors import MsprobeError

QUEUE_SLOTS = 8
MAX_ATTEMPTS = 2
# A call that takes longer than this is slow. One that makes torch load its meta kernels takes about 2 s.
SLOW_SECONDS = 5.0
# The time for a call, after which its worker counts as hung.
CALL_SECONDS = 600.0
CALL_SECONDS_PER_MIB = 0.25
START_SECONDS = 600.0
# The delays before each attempt to replace a worker. The new one may be killed too, or find its GPU still busy.
RESTART_DELAYS = (0.0, 0.5, 2.0, 5.0, 15.0)
# Timeouts count polls of this length, not seconds, so that the time for which the server was suspended does not count.
POLL_SECONDS = 0.5
# The exit reason of a worker that was ended on purpose. Its job has not used up an attempt.
DISMISSED = "it was dismissed"
_MAX_SLOW_KINDS = 1024


class WorkerError(MsprobeError):
    """A worker cannot start."""


@dataclass(eq=False, slots=True)
class Job:
    """One body in the spool that a worker should check."""

    entry: SpoolEntry
    # Called once, on any thread. It must not block.
    on_done: Callable[[JobOutcome], None]
    # Called at most once and before `on_done`, when the job turns out to be slow or has to wait for slow ones.
    on_slow: Callable[[], None] | None = None
    # After a slow job, those of the same kind are expected to be slow too, until one is not. None is like no other.
    kind: Hashable = None
    # The time limit, without the part that depends on the size.
    base_seconds: float = CALL_SECONDS
    # How many workers have died or hung while they checked it.
    failed_attempts: int = 0
    # Whether it has been slow or is expected to be, so that no job may be queued behind it.
    is_slow: bool = False
    # Whether it only stands for a job that was given to another worker. Its reply is ignored.
    is_withdrawn: bool = False

    @property
    def time_limit(self) -> float:
        """The seconds that a worker may take for it."""
        return self.base_seconds + CALL_SECONDS_PER_MIB * (self.entry.size >> 20)

    def report_slow(self) -> None:
        """Call `on_slow`, unless that has been done."""
        if on_slow := self.on_slow:
            self.on_slow = None
            on_slow()


class Worker(Protocol):
    """The server's handle on one worker, which replies to its `jobs` in order."""

    jobs: deque[Job]
    # A spare gets jobs only while every other worker has a slow one.
    is_spare: bool

    def enqueue(self, job: Job) -> None:
        """Append a job to `jobs`, without blocking."""

    def withdraw(self) -> None:
        """Let the worker skip the jobs that it has not begun, without blocking. It must still reply to them."""

    def receive(self, on_slow: Callable[[], bool]) -> WorkerReply:
        """Wait for the reply to the first job, or for the worker to die or hang.

        `on_slow` is called once if the job takes `SLOW_SECONDS`. If it returns False, the exit reason is `DISMISSED`.
        """

    def interrupt(self) -> None:
        """Make `receive` return, from another thread."""


class JobQueues:
    """Tracks which worker has which job. Any thread may use it.

    Attributes:
        max_slow_workers: How many workers may have slow jobs at once. A backend that can start spares sets it.
        start_spare: Called, with the lock held, whenever jobs wait and every worker has a slow one. It must not block.
    """

    def __init__(self) -> None:
        self.closing = threading.Event()
        self.max_slow_workers: float = math.inf
        self.start_spare: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        # The jobs for which no worker has room yet, and those that wait for a slow job to end.
        self._backlog: deque[Job] = deque()
        self._slow_backlog: deque[Job] = deque()
        self._slow_kinds: set[Hashable] = set()
        # The running jobs that have taken `SLOW_SECONDS`.
        self._overdue: set[Job] = set()
        # In the order of their indices.
        self._workers: dict[int, Worker] = {}
        self._has_given_up = False

    def submit(self, jobs: Iterable[Job]) -> None:
        """Add jobs, without blocking."""
        with self._lock:
            self._backlog.extend(jobs)
            self._distribute()

    def depths(self) -> list[int]:
        """Return the number of jobs that each running worker has."""
        with self._lock:
            return [len(worker.jobs) for worker in self._workers.values()]

    def close(self) -> None:
        """Stop handing out jobs, and interrupt every worker."""
        with self._lock:
            self.closing.set()
            for worker in self._workers.values():
                worker.interrupt()

    def serve(self, index: int, worker: Worker, on_ready: Callable[[], None]) -> str:
        """Give a worker jobs until it ends, and return why it ended. Its unfinished jobs stay in `worker.jobs`.

        Args:
            index: A number that no other running worker has. Of two equally empty queues, the lower gets the job.
            worker: A worker that has started.
            on_ready: Called as soon as the worker can get jobs.
        """
        with self._lock:
            self._workers = dict(sorted({**self._workers, index: worker}.items()))
            self._distribute()
        on_ready()
        while not (reply := worker.receive(lambda: self._set_aside(worker))).exit_reason:
            with self._lock:
                job = worker.jobs.popleft()
                if job in self._overdue:
                    self._overdue.remove(job)
                elif job.is_slow:
                    self._slow_kinds.discard(job.kind)
                self._distribute()
            job.on_done(reply.outcome)
        with self._lock:
            del self._workers[index]
            self._overdue.difference_update(worker.jobs)
        return reply.exit_reason

    def requeue(self, jobs: Sequence[Job], exit_reason: str = "") -> None:
        """Put the jobs of a lost worker first in line. With an `exit_reason`, the first has used up an attempt."""
        if jobs and exit_reason not in ("", DISMISSED):
            jobs[0].failed_attempts += 1
            if jobs[0].failed_attempts >= MAX_ATTEMPTS:
                jobs[0].on_done(JobFailure(f"replaying this call ended the worker twice ({exit_reason})"))
                jobs = jobs[1:]
        with self._lock:
            self._backlog.extendleft(job for job in reversed(jobs) if not job.is_withdrawn)
            self._distribute()

    def give_up(self) -> None:
        """Fail every waiting and future job, because there will never be a worker again."""
        with self._lock:
            self._has_given_up = True
            self._distribute()

    def _set_aside(self, worker: Worker) -> bool:
        """Take back the jobs behind a worker's slow first one. Return whether the worker may go on with that."""
        with self._lock:
            others = sum(map(_has_slow_job, self._workers.values())) - _has_slow_job(worker)
            slow, *waiting = worker.jobs
            slow.is_slow = True
            slow.report_slow()
            self._overdue.add(slow)
            if slow.kind is not None and len(self._slow_kinds) < _MAX_SLOW_KINDS:
                self._slow_kinds.add(slow.kind)
            for position, job in enumerate(waiting, 1):
                worker.jobs[position] = Job(job.entry, lambda _: None, is_slow=True, is_withdrawn=True)
            if waiting:
                worker.withdraw()
            self._backlog.extendleft(job for job in reversed(waiting) if not job.is_withdrawn)
            self._distribute()
            return others < self.max_slow_workers

    def _distribute(self) -> None:
        if self._has_given_up:
            for backlog in (self._slow_backlog, self._backlog):
                while backlog:
                    backlog.popleft().on_done(JobFailure("the server has no worker left"))
        if self.closing.is_set() or not (self._backlog or self._slow_backlog):
            return
        while self._slow_backlog and self._may_start_slow_job() and (worker := self._emptiest_worker()):
            worker.enqueue(self._slow_backlog.popleft())
        while self._backlog:
            job = self._backlog[0]
            job.is_slow |= job.kind in self._slow_kinds
            if job.is_slow and not self._may_start_slow_job():
                job.report_slow()
                self._slow_backlog.append(job)
            elif worker := self._emptiest_worker():
                worker.enqueue(job)
            else:
                return
            self._backlog.popleft()

    def _may_start_slow_job(self) -> bool:
        return sum(map(_has_slow_job, self._workers.values())) < self.max_slow_workers

    def _emptiest_worker(self) -> Worker | None:
        """Return the worker for the next job, or None if none has room. Ask for a spare if all have slow jobs."""
        free = [worker for worker in self._workers.values() if not _has_slow_job(worker)]
        if not free:
            if self._workers:
                self.start_spare()
            return None
        emptiest = min(free, key=lambda worker: (worker.is_spare, len(worker.jobs)))
        return emptiest if len(emptiest.jobs) < QUEUE_SLOTS else None


def _has_slow_job(worker: Worker) -> bool:
    return bool(worker.jobs) and worker.jobs[-1].is_slow
