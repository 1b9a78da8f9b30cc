import os
import queue
import time
from pathlib import Path

import psutil
import pytest
from judges import scripted_judge

from msprobe_lite.dispatch.pool import QUEUE_SLOTS, Job, Pool, WorkerError
from msprobe_lite.dispatch.spool import Spool


@pytest.fixture
def spool(tmp_path):
    return Spool(tmp_path, limit=100)


def spooled(spool, text):
    entry = spool.begin()
    entry.write(memoryview(text.encode()))
    return spool.keep(entry)


@pytest.fixture
def submit(spool):
    pool, answers = Pool(["first", "second"], scripted_judge), queue.SimpleQueue()

    def submit(text):
        pool.submit(Job(spooled(spool, text), answers.put))

    submit.pool, submit.answer = pool, lambda: answers.get(timeout=60)
    yield submit
    pool.close()


def test_the_emptiest_queue_gets_the_call(submit, tmp_path):
    submit(f"wait {tmp_path / 'go'}")
    for _ in range(5):
        submit("quick")
        assert submit.answer().op == "second"
    (tmp_path / "go").touch()
    assert submit.answer().op == "first"


def test_queues_are_bounded_and_nothing_is_lost(submit, tmp_path):
    for _ in range(5 * QUEUE_SLOTS):
        submit(f"wait {tmp_path / 'go'}")
    assert submit.pool.depths() == [QUEUE_SLOTS, QUEUE_SLOTS]
    (tmp_path / "go").touch()
    assert {submit.answer().op for _ in range(5 * QUEUE_SLOTS)} == {"first", "second"}


def test_an_idle_worker_is_never_woken(submit):
    submit("quick")
    worker = psutil.Process(int(submit.answer().message))
    time.sleep(0.3)
    before = worker.num_ctx_switches().voluntary
    time.sleep(1.2)
    assert worker.num_ctx_switches().voluntary == before


def test_a_call_that_kills_its_worker_gets_a_reason_and_the_others_their_results(submit):
    for text in ("quick", "crash", "quick", "quick"):
        submit(text)
    answers = [submit.answer() for _ in range(4)]
    assert [answer for answer in answers if isinstance(answer, str)] == [
        "replaying this call ended the worker twice (Killed)"
    ]


def test_a_worker_that_cannot_start_is_named():
    with pytest.raises(WorkerError, match=r"worker for broken cannot start: no such device"):
        Pool(["first", "broken"], scripted_judge)


def test_the_spool_fills_and_empties(spool):
    ticket = spooled(spool, "x" * 101)
    assert spool.full
    assert ticket.read() == b"x" * 101
    spool.release(ticket)
    assert not spool.full
    assert not os.listdir(Path(ticket.path).parent)
