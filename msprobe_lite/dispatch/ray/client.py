"""Talks to one actor from the server. Bodies are sent to it as bytes, since it cannot read the spool."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from msprobe_lite.dispatch.queues import POLL_SECONDS, SLOW_SECONDS, START_SECONDS, Job, WorkerError
from msprobe_lite.dispatch.ray.actor import MsprobeWorker
from msprobe_lite.dispatch.ray.cluster import ActorSlot
from msprobe_lite.dispatch.worker import CheckerFactory, JobFailure, WorkerReply, decode_reply

# Limits on the bodies that have been sent and have no reply yet: for all actors together, and for one.
MAX_BYTES_IN_FLIGHT = 1 << 30
_MAX_BYTES_PER_ACTOR = 32 << 20
# An actor that has no process after this time is waiting for a GPU or for CPUs that another job holds.
_SCHEDULING_SECONDS = 15.0

_REMOTE_WORKER: Any = ray.remote(MsprobeWorker)


def node_affinity(slot: ActorSlot) -> NodeAffinitySchedulingStrategy:
    """Return the scheduling strategy that runs a task or an actor on the slot's node and nowhere else."""
    return NodeAffinitySchedulingStrategy(slot.node, soft=False)


def wait_for_object(reference: Any, seconds: float, is_cancelled: Callable[[], bool]) -> bool:
    """Wait for a Ray object. Return False if the time runs out or `is_cancelled` becomes true first."""
    while not ray.wait([reference], timeout=POLL_SECONDS, fetch_local=True)[0]:
        seconds -= POLL_SECONDS
        if seconds <= 0 or is_cancelled():
            return False
    return True


class ByteSemaphore:
    """Limits the bytes in flight to all actors. One body may exceed the limit, so a large one is never starved."""

    def __init__(self, limit: int = MAX_BYTES_IN_FLIGHT) -> None:
        self._changed = threading.Condition()
        self.limit, self.used = limit, 0

    def acquire(self, nbytes: int, seconds: float) -> bool:
        """Wait at most that long for the use to fall below the limit, then add `nbytes`. Return whether it did."""
        with self._changed:
            if has_room := self._changed.wait_for(lambda: self.used < self.limit, seconds):
                self.used += nbytes
            return has_room

    def release(self, nbytes: int) -> None:
        """Subtract bytes that were acquired."""
        with self._changed:
            self.used -= nbytes
            self._changed.notify_all()


class _SentJob(NamedTuple):
    job: Job
    # Ray's reference to the reply, or a `WorkerReply` if the body could not be sent.
    reply: Any


class ActorClient:
    """Creates an actor in a slot, and acts as its `Worker`.

    `is_cancelled` says whether the server is closing or the node is gone, which ends every wait.
    """

    is_spare = False

    def __init__(self, slot: ActorSlot, in_flight: ByteSemaphore, is_cancelled: Callable[[], bool]) -> None:
        self._slot, self._in_flight, self._is_cancelled = slot, in_flight, is_cancelled
        self.jobs: deque[Job] = deque()
        # The first few of `jobs`.
        self._sent: deque[_SentJob] = deque()
        self._wakeup = threading.Event()
        self._handle = _REMOTE_WORKER.options(
            num_gpus=int(slot.gpu is not None),
            num_cpus=slot.cpus,
            max_restarts=0,
            scheduling_strategy=node_affinity(slot),
        ).remote()

    @property
    def is_busy(self) -> bool:
        """Whether the actor has been sent a job that it has not finished."""
        return bool(self._sent)

    def start(self, make_checker: CheckerFactory, on_waiting: Callable[[], None]) -> None:
        """Wait until the actor can take jobs, or raise `WorkerError`. Call `on_waiting` if its slot is occupied."""
        scheduled = self._handle.__ray_ready__.remote()
        if not wait_for_object(scheduled, _SCHEDULING_SECONDS, self._is_cancelled) and not self._is_cancelled():
            on_waiting()
            wait_for_object(scheduled, float("inf"), self._is_cancelled)
        started = self._handle.start.remote(make_checker, self._slot.gpu is not None)
        if exit_reason := self._fetch_reply(started, START_SECONDS).exit_reason:
            raise WorkerError(exit_reason)

    def enqueue(self, job: Job) -> None:
        """Append a job. The thread in `receive` reads and sends its body."""
        self.jobs.append(job)
        self._wakeup.set()

    def withdraw(self) -> None:
        """Do nothing. A withdrawn job is not sent, and the actor checks one that it has already."""

    def interrupt(self) -> None:
        """Make an idle `receive` look at `is_cancelled`."""
        self._wakeup.set()

    def receive(self, on_slow: Callable[[], bool]) -> WorkerReply:
        """Send as many jobs as the limits allow, and wait for the reply to the first."""
        self._send_jobs()
        while not self._sent:
            if self._is_cancelled():
                return WorkerReply(exit_reason="its node is gone")
            if not self.jobs:
                self._wakeup.wait()
                self._wakeup.clear()
            self._send_jobs()
        job, pending = self._sent[0]
        reply = pending if isinstance(pending, WorkerReply) else self._fetch_reply(pending, job.time_limit, on_slow)
        if not reply.exit_reason:
            self._in_flight.release(self._sent.popleft().job.entry.size)
        return reply

    def kill(self) -> None:
        """End the actor. Its unfinished jobs stay in `jobs`."""
        with contextlib.suppress(RayError, ValueError):  # Ray may have forgotten it already
            ray.kill(self._handle)
        self._in_flight.release(self._sent_bytes())
        self._sent.clear()

    def _sent_bytes(self) -> int:
        return sum(sent.job.entry.size for sent in self._sent)

    def _send_jobs(self) -> None:
        while len(self._sent) < len(self.jobs) and self._may_send(job := self.jobs[len(self._sent)]):
            if not self._in_flight.acquire(job.entry.size, 0 if self._sent else POLL_SECONDS):
                return
            self._sent.append(_SentJob(job, self._send(job)))

    def _may_send(self, job: Job) -> bool:
        if not self._sent:
            return True
        # A crash can lose the reply to the previous job too, so nothing is sent behind a job on its last attempt.
        return self._sent_bytes() + job.entry.size <= _MAX_BYTES_PER_ACTOR and not self._sent[-1].job.failed_attempts

    def _send(self, job: Job) -> Any:
        if job.is_withdrawn:
            return WorkerReply()
        try:
            body = bytes(job.entry.read())  # Ray passes bytes on without pickling them
        except OSError as error:
            return WorkerReply(JobFailure.spool_loss(error))
        except MemoryError as error:
            return WorkerReply.exiting(error)
        try:
            return self._handle.check.remote(body)
        except RayError as error:
            return WorkerReply.exiting(error)

    def _fetch_reply(self, reference: Any, seconds: float, on_slow: Callable[[], object] = lambda: None) -> WorkerReply:
        try:
            if not wait_for_object(reference, min(seconds, SLOW_SECONDS), self._is_cancelled):
                on_slow()  # a cluster has no spares, so any number of its actors may have slow calls
                if not wait_for_object(reference, seconds - SLOW_SECONDS, self._is_cancelled):
                    return WorkerReply(exit_reason=f"no answer in {seconds:.0f} s")
            return decode_reply(ray.get(reference))
        except OutOfMemoryError:
            return WorkerReply(exit_reason="out of memory")
        except RayActorError:
            return WorkerReply(exit_reason="its process died")
        except RayError as error:
            return WorkerReply.exiting(getattr(error, "cause", None) or error)
