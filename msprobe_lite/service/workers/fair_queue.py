"""Decides whose job a worker gets next, so that each run gets an equal share of the workers."""

import heapq
import itertools
from collections.abc import Hashable
from dataclasses import dataclass

from msprobe_lite.dispatch.queues import QUEUE_SLOTS, Job

# The cost of a job is its size in bytes plus this, which stands for the work that every call needs.
CALL_COST = 64 << 10
# What the pool may hold for each worker: enough that no worker runs out, and so little that a new run starts soon.
_MIN_JOBS_PER_WORKER, _MAX_JOBS_PER_WORKER, _MAX_COST_PER_WORKER = 2, 2 * QUEUE_SLOTS, 32 << 20


@dataclass(slots=True)
class _RunLoad:
    # Of the run's jobs that are not complete.
    cost: int = 0
    # The virtual time at which its next job may start.
    next_start: int = 0


class FairQueue:
    """Orders jobs by start-time fair queueing, on a virtual clock that counts cost. A run's jobs keep their order."""

    def __init__(self) -> None:
        self._loads: dict[Hashable, _RunLoad] = {}
        # A heap by start time, then by order of arrival.
        self._waiting: list[tuple[int, int, Job]] = []
        self._arrival_numbers = itertools.count()
        self._virtual_time = 0
        # The jobs that were popped, and are neither done nor slow.
        self.jobs_in_pool = self._cost_in_pool = 0

    def add(self, run: Hashable, job: Job) -> None:
        """Queue a job behind the earlier ones of its run."""
        load = self._loads.get(run) or self._loads.setdefault(run, _RunLoad())
        start, cost = max(self._virtual_time, load.next_start), job.entry.size + CALL_COST
        load.cost, load.next_start = load.cost + cost, start + cost
        heapq.heappush(self._waiting, (start, next(self._arrival_numbers), job))

    def pop_ready(self, workers: int) -> list[Job]:
        """Return the next jobs, as many as a pool with that many workers should be given now."""
        jobs = []
        while self._waiting and self._pool_has_room(max(workers, 1)):
            self._virtual_time, _, job = heapq.heappop(self._waiting)
            self.jobs_in_pool += 1
            self._cost_in_pool += job.entry.size + CALL_COST
            jobs.append(job)
        return jobs

    def make_room(self, size: int) -> None:
        """Note that a popped job, whose body has `size` bytes, is done or slow. Another may then take its place."""
        self.jobs_in_pool -= 1
        self._cost_in_pool -= size + CALL_COST

    def complete(self, run: Hashable, size: int) -> None:
        """Take a job that is done off its run's load."""
        self._loads[run].cost -= size + CALL_COST
        if not self._loads[run].cost:
            del self._loads[run]

    def over_share(self) -> frozenset[Hashable]:
        """Return the runs whose load is more than half of an equal share. While any job is open, there is one."""
        total = sum(load.cost for load in self._loads.values())
        return frozenset(run for run, load in self._loads.items() if 2 * load.cost * len(self._loads) > total)

    def _pool_has_room(self, workers: int) -> bool:
        if self.jobs_in_pool < _MIN_JOBS_PER_WORKER * workers:
            return True
        return (
            self.jobs_in_pool < _MAX_JOBS_PER_WORKER * workers and self._cost_in_pool < _MAX_COST_PER_WORKER * workers
        )
