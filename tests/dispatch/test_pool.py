"""Tests the pool with real worker processes."""

import contextlib
import time

import psutil
import pytest
from helpers.processes import wait_until
from helpers.workers import ScriptedPool, failures_in, has_ended, kill_server_with_hung_worker

from msprobe_lite.dispatch import local
from msprobe_lite.dispatch.pool import SMALL_CALL_BYTES
from msprobe_lite.dispatch.queues import QUEUE_SLOTS, WorkerError
from msprobe_lite.dispatch.worker import JobFailure
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.e2e


@pytest.fixture
def workers(tmp_path):
    with contextlib.closing(ScriptedPool(["first", "second"], tmp_path)) as pool:
        yield pool


def test_the_emptiest_queue_gets_the_call(workers, tmp_path):
    workers.submit(f"wait {tmp_path / 'go'}")
    for _ in range(5):
        workers.submit("quick")
        assert workers.next_outcome().op == "second"
    (tmp_path / "go").touch()
    assert workers.next_outcome().op == "first"


def test_queues_are_bounded_and_nothing_is_lost(workers, tmp_path):
    for _ in range(5 * QUEUE_SLOTS):
        workers.submit(f"wait {tmp_path / 'go'}")
    assert workers.pool.depths() == [QUEUE_SLOTS, QUEUE_SLOTS]
    (tmp_path / "go").touch()
    assert {result.op for result in workers.next_outcomes(5 * QUEUE_SLOTS)} == {"first", "second"}


@pytest.fixture
def one_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "POLL_SECONDS", 0.125)
    monkeypatch.setattr(local, "SLOW_SECONDS", 0.5)
    with contextlib.closing(ScriptedPool(["only"], tmp_path)) as pool:
        yield pool


def test_a_spare_takes_the_calls_behind_a_slow_one_and_ends_afterwards(one_worker, tmp_path, monkeypatch):
    reports = []
    one_worker.submit(f"wait {tmp_path / 'go'}", on_slow=lambda: reports.append("slow"))
    for _ in range(2 * QUEUE_SLOTS):
        one_worker.submit(f"count {tmp_path / 'runs'}")
    (spare,) = {result.message for result in one_worker.next_outcomes(2 * QUEUE_SLOTS)}
    assert reports == ["slow"]
    (tmp_path / "go").touch()
    assert one_worker.next_outcome().message != spare
    monkeypatch.setattr(local, "SPARE_IDLE_SECONDS", 0.1)
    wait_until(lambda: one_worker.pool.depths() == [0] and has_ended(int(spare)))
    assert len((tmp_path / "runs").read_text()) == 2 * QUEUE_SLOTS


@pytest.mark.parametrize(("kind", "count"), [(None, 4), ("attention", 40)])
def test_more_slow_calls_than_workers_hold_up_no_other_and_all_get_results(one_worker, tmp_path, kind, count):
    for _ in range(count):
        one_worker.submit(f"wait {tmp_path / 'go'}", kind=kind)
        one_worker.submit("quick", kind="addition")
    assert not failures_in(one_worker.next_outcomes(count))
    assert len(one_worker.pool.depths()) == 1 + local.MAX_SPARES
    (tmp_path / "go").touch()
    assert not failures_in(one_worker.next_outcomes(count))


def test_small_calls_go_to_the_cpu_workers_if_there_are_others_too(tmp_path):
    with contextlib.closing(ScriptedPool(["cuda:0", "cpu"], tmp_path)) as workers:
        for size, device in ((SMALL_CALL_BYTES, "cpu"), (SMALL_CALL_BYTES + 1, "cuda:0")):
            for _ in range(3):
                workers.submit("quick ".ljust(size, "x"))
            assert {result.op for result in workers.next_outcomes(3)} == {device}


def test_an_idle_worker_is_never_woken(workers):
    workers.submit("quick")
    worker = psutil.Process(int(workers.next_outcome().message))
    time.sleep(0.3)
    before = worker.num_ctx_switches().voluntary
    time.sleep(1.2)
    assert worker.num_ctx_switches().voluntary == before


@pytest.mark.parametrize(
    ("order", "exit_reason"), [("crash", "Killed"), ("hang", "no answer in 1 s"), ("allocate", "out of memory")]
)
def test_a_call_that_ends_its_worker_fails_and_the_others_get_results(workers, order, exit_reason):
    workers.submit("quick")
    workers.submit(order, base_seconds=1.0 if order == "hang" else 60.0)
    workers.submit("quick")
    workers.submit("quick")
    expected = JobFailure(f"replaying this call ended the worker twice ({exit_reason})")
    assert failures_in(workers.next_outcomes(4)) == [expected]
    wait_until(lambda: workers.pool.depths() == [0, 0])


def test_a_call_is_tried_once_more_after_a_crash(workers, tmp_path):
    workers.submit(f"crash-once {tmp_path / 'crashed'}")
    assert workers.next_outcome().status is Status.PASS
    assert (tmp_path / "crashed").exists()


def test_a_missing_body_is_a_spool_loss_and_the_worker_goes_on(workers):
    workers.submit("quick")
    pid = workers.next_outcome().message
    workers.submit("quick", missing_bytes=1)
    failure = workers.next_outcome()
    assert failure.is_spool_loss
    assert "cannot be read from the spool" in failure.message
    workers.submit("quick")
    assert workers.next_outcome().message == pid


def test_no_process_outlives_a_killed_server_even_if_it_hangs(tmp_path):
    worker, children = kill_server_with_hung_worker("only", tmp_path)
    assert worker in children
    wait_until(lambda: all(map(has_ended, children)))


def test_a_worker_that_cannot_start_is_named(tmp_path):
    with pytest.raises(WorkerError, match=r"worker for broken cannot start: no such device"):
        ScriptedPool(["first", "broken"], tmp_path)
