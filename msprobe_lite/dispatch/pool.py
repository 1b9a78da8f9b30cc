"""One bounded queue and one process per device. The emptiest queue gets the next call."""

import logging
import multiprocessing
import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.queues import Queue

from msprobe_lite.dispatch.spool import Ticket
from msprobe_lite.dispatch.worker import JudgeFactory, Started, Stop, work
from msprobe_lite.records.result import Result

log = logging.getLogger(__name__)

QUEUE_SLOTS = 8
ATTEMPTS = 2
_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


class WorkerError(Exception):
    """A worker cannot start on its device."""


@dataclass(eq=False)
class Job:
    ticket: Ticket
    # Given the result, or the reason why there is none. Called on one of the pool's threads.
    done: Callable[[Result | str], None]
    attempts: int = 0


class _Worker:
    def __init__(self, new_judge: JudgeFactory, device: str) -> None:
        self.device = device
        self.jobs: deque[Job] = deque()
        self.inbox: Queue[Ticket | Stop] = _SPAWN.Queue(QUEUE_SLOTS + 1)  # the spare slot is for Stop
        self.results, outbox = _SPAWN.Pipe(duplex=False)
        self.process = _SPAWN.Process(target=work, args=(new_judge, device, self.inbox, outbox), daemon=True)
        # The child inherits the mask, so a signal cannot end it before it has set itself to ignore them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        outbox.close()

    def receive(self) -> Result | Started | None:
        try:
            message: Result | Started = self.results.recv()
        except (EOFError, OSError):
            return None
        return message

    def wait_until_started(self) -> None:
        started = self.receive()
        if not isinstance(started, Started) or started.failure:
            ending = self.bury()
            failure = started.failure if isinstance(started, Started) else ending
            raise WorkerError(f"the worker for {self.device} cannot start: {failure}")

    def bury(self) -> str:
        self.process.join(5)
        self.process.kill()
        self.process.join()
        self.inbox.cancel_join_thread()
        self.inbox.close()
        code = self.process.exitcode or 0
        return signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit status {code}"


class Pool:
    def __init__(self, devices: Sequence[str], new_judge: JudgeFactory) -> None:
        self._new_judge = new_judge
        self._lock = threading.Lock()
        self._backlog: deque[Job] = deque()
        self._closing = False
        self._workers = [_Worker(new_judge, device) for device in devices]
        self._alive = len(self._workers)
        try:
            for worker in self._workers:
                worker.wait_until_started()
        except BaseException:
            for worker in self._workers:
                worker.process.kill()
            raise
        self._threads = [threading.Thread(target=self._supervise, args=(w,), daemon=True) for w in self._workers]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job) -> None:
        """Never blocks: when every queue is full, the job waits its turn here."""
        with self._lock:
            self._backlog.append(job)
            self._distribute()

    def depths(self) -> list[int]:
        with self._lock:
            return [len(worker.jobs) for worker in self._workers]

    def close(self) -> None:
        """Ends the workers. Jobs that are not done by now never will be."""
        with self._lock:
            self._closing = True
            for worker in self._workers:
                if worker.jobs:
                    worker.process.kill()
                else:
                    worker.inbox.put(Stop())
        for thread in self._threads:
            thread.join()

    def _distribute(self) -> None:
        while self._backlog and not self._alive:
            self._backlog.popleft().done("the server has no worker left")
        while self._backlog and self._workers and not self._closing:
            emptiest = min(self._workers, key=lambda worker: len(worker.jobs))
            if len(emptiest.jobs) >= QUEUE_SLOTS:
                return
            job = self._backlog.popleft()
            emptiest.jobs.append(job)
            emptiest.inbox.put_nowait(job.ticket)

    def _supervise(self, worker: _Worker | None) -> None:
        while worker is not None:
            while isinstance(result := worker.receive(), Result):
                with self._lock:
                    job = worker.jobs.popleft()
                    self._distribute()
                job.done(result)
            worker = self._replace(worker)

    def _replace(self, dead: _Worker) -> _Worker | None:
        with self._lock:
            self._workers.remove(dead)
        ending = dead.bury()
        if self._closing:
            return None
        log.warning("the worker for %s died (%s); starting another", dead.device, ending)
        if dead.jobs:
            dead.jobs[0].attempts += 1
            if dead.jobs[0].attempts >= ATTEMPTS:
                dead.jobs.popleft().done(f"replaying this call ended the worker twice ({ending})")
        with self._lock:
            self._backlog.extendleft(reversed(dead.jobs))
            self._distribute()
        worker = _Worker(self._new_judge, dead.device)
        try:
            worker.wait_until_started()
        except WorkerError as error:
            log.error("%s", error)
            with self._lock:
                self._alive -= 1
                self._distribute()
            return None
        with self._lock:
            self._workers.append(worker)
            if self._closing:
                worker.inbox.put(Stop())
            self._distribute()
        return worker
