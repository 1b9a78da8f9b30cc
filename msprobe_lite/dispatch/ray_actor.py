"""The server's end of one actor. Bodies travel to it as bytes, since it cannot read the spool."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from msprobe_lite.dispatch.pool import POLL_SECONDS, START_SECONDS, Job, WorkerError, seconds_for
from msprobe_lite.dispatch.ray_cluster import Place
from msprobe_lite.dispatch.ray_node import MsprobeJudge
from msprobe_lite.dispatch.worker import JudgeFactory, Report, decode_report, in_one_line, unreadable

# The bodies that have left the spool and have no answer yet: for all actors, and ahead of the one that an actor judges.
MOST_BYTES_UNDER_WAY = 1 << 30
_MOST_BYTES_AHEAD = 32 << 20
# An actor that has no process by then waits for a GPU or for CPUs that another job holds.
PLACING_SECONDS = 15.0

_ACTOR: Any = ray.remote(MsprobeJudge)


def on_node_of(place: Place) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(place.node, soft=False)


def has_come(reply: Any, seconds: float, is_over: Callable[[], bool]) -> bool:
    # Polls are counted, not seconds, so that no actor is blamed for the time that the server was suspended.
    while not ray.wait([reply], timeout=POLL_SECONDS, fetch_local=True)[0]:
        seconds -= POLL_SECONDS
        if seconds <= 0 or is_over():
            return False
    return True


class Allowance:
    """Shared by the actors. It is overdrawn by one body at most, so a large one needs no lull."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.taken = 0

    def take(self, nbytes: int, seconds: float) -> bool:
        with self._changed:
            if has_room := self._changed.wait_for(lambda: self.taken < MOST_BYTES_UNDER_WAY, seconds):
                self.taken += nbytes
            return has_room

    def give_back(self, nbytes: int) -> None:
        with self._changed:
            self.taken -= nbytes
            self._changed.notify_all()


class _Sent(NamedTuple):
    job: Job
    # Ray's reference to the answer, or the report on a body that could not leave.
    reply: Any


class Actor:
    """`is_over` tells that the server closes, or that the node is gone."""

    def __init__(self, place: Place, allowance: Allowance, is_over: Callable[[], bool]) -> None:
        self._place, self._allowance, self._is_over = place, allowance, is_over
        self.jobs: deque[Job] = deque()
        self._sent: deque[_Sent] = deque()
        self._woken = threading.Event()
        resources = {"num_gpus": int(place.gpu is not None), "num_cpus": place.cpus}
        self._handle = _ACTOR.options(**resources, max_restarts=0, scheduling_strategy=on_node_of(place)).remote()

    @property
    def is_at_work(self) -> bool:
        return bool(self._sent)

    def start(self, new_judge: JudgeFactory, on_waiting: Callable[[], None]) -> None:
        placed = self._handle.__ray_ready__.remote()
        if not has_come(placed, PLACING_SECONDS, self._is_over) and not self._is_over():
            on_waiting()
            has_come(placed, float("inf"), self._is_over)
        started = self._handle.start.remote(new_judge, self._place.gpu is not None)
        if failure := self._report(started, START_SECONDS).failure:
            raise WorkerError(failure)

    def give(self, job: Job) -> None:
        self.jobs.append(job)
        self._woken.set()

    def interrupt(self) -> None:
        self._woken.set()

    def receive(self) -> Report:
        self._send_ahead()
        while not self._sent:
            if self._is_over():
                return Report(failure="its node is gone")
            if not self.jobs:
                self._woken.wait()
                self._woken.clear()
            self._send_ahead()
        job, reply = self._sent[0]
        report = reply if isinstance(reply, Report) else self._report(reply, seconds_for(job))
        if not report.failure:
            self._allowance.give_back(self._sent.popleft().job.ticket.size)
        return report

    def bury(self) -> None:
        with contextlib.suppress(RayError, ValueError):  # Ray may have forgotten it already
            ray.kill(self._handle)
        self._allowance.give_back(sum(sent.job.ticket.size for sent in self._sent))
        self._sent.clear()

    def _send_ahead(self) -> None:
        while len(self._sent) < len(self.jobs) and self._may_follow(job := self.jobs[len(self._sent)]):
            if not self._allowance.take(job.ticket.size, 0 if self._sent else POLL_SECONDS):
                return
            self._sent.append(_Sent(job, self._send(job)))

    def _may_follow(self, job: Job) -> bool:
        """An answer can be lost in the crash of the call behind it, so nothing follows a call on its last attempt."""
        ahead = sum(sent.job.ticket.size for sent in self._sent) + job.ticket.size
        return not self._sent or (ahead <= _MOST_BYTES_AHEAD and not self._sent[-1].job.attempts)

    def _send(self, job: Job) -> Any:
        try:
            body = bytes(job.ticket.read())  # Ray passes bytes on as they are
        except OSError as error:
            return Report(unreadable(error))
        except MemoryError as error:
            return Report(failure=in_one_line(error))
        try:
            return self._handle.judge.remote(body)
        except RayError as error:
            return Report(failure=in_one_line(error))

    def _report(self, reply: Any, seconds: float) -> Report:
        try:
            if not has_come(reply, seconds, self._is_over):
                return Report(failure=f"no answer in {seconds:.0f} s")
            return decode_report(ray.get(reply))
        except OutOfMemoryError:
            return Report(failure="out of memory")
        except RayActorError:
            return Report(failure="its process died")
        except RayError as error:
            return Report(failure=in_one_line(getattr(error, "cause", None) or error))
