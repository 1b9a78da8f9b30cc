"""Tests that each run gets an equal share of the workers."""

import pytest

from msprobe_lite.dispatch.queues import Job
from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.service.workers.fair_queue import CALL_COST, FairQueue


def add_jobs(queue, run, count, size=0):
    """Add jobs whose path is the name of their run."""
    for number in range(count):
        queue.add(run, Job(SpoolEntry(run, number, size), print))


def order_of_runs(queue, count):
    """Return the runs of the first jobs that a single worker would finish."""
    in_pool, order = [], []
    while len(order) < count:
        in_pool += queue.pop_ready(workers=1)
        entry = in_pool.pop(0).entry
        queue.make_room(entry.size)
        queue.complete(entry.path, entry.size)
        order.append(entry.path)
    return "".join(order)


def test_runs_take_turns_by_the_cost_of_their_calls():
    queue = FairQueue()
    add_jobs(queue, "a", 100)
    add_jobs(queue, "B", 100, 2 * CALL_COST)
    assert order_of_runs(queue, 12) == "aBaaaBaaaBaa"


@pytest.mark.parametrize(("size", "jobs_ahead"), [(0, 16), (1 << 30, 2)])
def test_a_new_run_waits_only_for_the_jobs_in_the_pool(size, jobs_ahead):
    queue = FairQueue()
    add_jobs(queue, "busy", 1000, size)
    assert len(queue.pop_ready(workers=1)) == jobs_ahead
    add_jobs(queue, "new", 1)
    queue.make_room(size)
    queue.complete("busy", size)
    assert [job.entry.path for job in queue.pop_ready(workers=1)] == ["new"]
    assert queue.over_share() == {"busy"}
