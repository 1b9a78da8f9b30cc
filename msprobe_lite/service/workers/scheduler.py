"""Feeds the worker pool from the fair queue, and brings the outcomes back to the event loop's thread."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msprobe_lite.dispatch.pool import SMALL_CALL_BYTES, WorkerPool
from msprobe_lite.dispatch.queues import Job
from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.dispatch.worker import JobOutcome
from msprobe_lite.service.runs.run import QueuedCall
from msprobe_lite.service.workers.fair_queue import FairQueue

# Waking the loop costs more than recording a small call's verdict. So while more outcomes are coming, they are batched.
_OUTCOME_BATCH = 8


class CheckTask(NamedTuple):
    """One body for a worker, and the calls in it: a single call, or one for each member of a collective."""

    entry: SpoolEntry
    calls: Sequence[QueuedCall]

    @property
    def run(self) -> Hashable:
        """The run to whose share of the workers it counts."""
        return self.calls[0].client.run

    @property
    def kind(self) -> Hashable:
        """What it has in common with the tasks that probably take as long: the operator, and roughly the size."""
        return self.calls[0].header.op, self.entry.size.bit_length()


class Scheduler:
    """Tracks each task from its submission to its outcome. Only `wait_until_empty` may be called off the loop's thread.

    Args:
        pool: The workers.
        wake_loop: Makes the event loop call `pop_outcomes` soon. It is called from the pool's threads.
    """

    def __init__(self, pool: WorkerPool, wake_loop: Callable[[], None]) -> None:
        self._pool, self._wake_loop = pool, wake_loop
        self._fair_queue = FairQueue()
        self._outcomes: deque[tuple[CheckTask, JobOutcome | None]] = deque()
        self._slow_entries: set[SpoolEntry] = set()
        # The tasks that were submitted and not yet popped.
        self.queued = 0
        self._is_empty = threading.Event()
        self._is_empty.set()

    @property
    def worker_count(self) -> int:
        """The number of workers that are running."""
        return len(self._pool.depths())

    def submit(self, task: CheckTask) -> None:
        """Queue a task. A later `feed_workers` starts it."""
        on_done = partial(self._on_outcome, task)
        self._fair_queue.add(task.run, Job(task.entry, on_done, partial(on_done, None), task.kind))
        self.queued += 1
        self._is_empty.clear()

    def feed_workers(self) -> None:
        """Give the pool as many of the waiting tasks as it should have."""
        if self.queued > self._fair_queue.jobs_in_pool and (jobs := self._fair_queue.pop_ready(self.worker_count)):
            self._pool.submit(jobs)

    def pop_outcomes(self) -> Iterator[tuple[CheckTask, JobOutcome | None]]:
        """Yield each task that has been finished since the last call. A slow task comes once before, with None."""
        while self._outcomes:
            task, outcome = self._outcomes.popleft()
            if task.entry not in self._slow_entries:
                self._fair_queue.make_room(task.entry.size)
            if outcome is None:
                self._slow_entries.add(task.entry)
            else:
                self._slow_entries.discard(task.entry)
                self._fair_queue.complete(task.run, task.entry.size)
                self.queued -= 1
                if not self.queued:
                    self._is_empty.set()
            yield task, outcome

    def runs_over_share(self) -> frozenset[Hashable]:
        """Return the runs to pause when the spool is full: those with more than half of an equal share of the tasks."""
        return self._fair_queue.over_share()

    def wait_until_empty(self, seconds: float) -> None:
        """Wait at most that long for `queued` to reach 0."""
        self._is_empty.wait(seconds)

    def _on_outcome(self, task: CheckTask, outcome: JobOutcome | None) -> None:
        """Hand an outcome over to the loop. It runs on one of the pool's threads."""
        self._outcomes.append((task, outcome))
        is_batch_full = len(self._outcomes) >= min(_OUTCOME_BATCH, self._fair_queue.jobs_in_pool // 2)
        if is_batch_full or task.entry.size > SMALL_CALL_BYTES:
            self._wake_loop()
