import os
import queue
import subprocess
import sys
import time

import psutil
import pytest
from judges import scripted_judge
from support import ROOT, wait_until

from msprobe_lite.dispatch import pool as pools
from msprobe_lite.dispatch.pool import QUEUE_SLOTS, Job, Pool, WorkerError
from msprobe_lite.dispatch.segments import Ticket


@pytest.fixture
def submit(tmp_path):
    pool, answers = Pool(["first", "second"], scripted_judge), queue.SimpleQueue()

    def submit(text, missing=0):
        with open(tmp_path / "bodies", "ab") as file:
            ticket = Ticket(file.name, file.tell(), file.write(text.encode()) + missing)
        pool.submit([Job(ticket, answers.put)])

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


@pytest.mark.parametrize(
    ("order", "ending"), [("crash", "Killed"), ("hang", "no answer in 1 s"), ("hoard", "out of memory")]
)
def test_a_call_that_ends_its_worker_gets_a_reason_and_the_others_their_results(submit, monkeypatch, order, ending):
    monkeypatch.setattr(pools, "CALL_SECONDS", 1.0)
    for text in ("quick", order, "quick", "quick"):
        submit(text)
    answers = [submit.answer() for _ in range(4)]
    assert [answer for answer in answers if isinstance(answer, str)] == [
        f"replaying this call ended the worker twice ({ending})"
    ]
    wait_until(lambda: submit.pool.depths() == [0, 0])


def test_a_call_is_tried_once_more(submit, tmp_path):
    submit(f"crash-once {tmp_path / 'crashed'}")
    assert submit.answer().status.word == "pass"
    assert (tmp_path / "crashed").exists()


def test_a_body_that_is_gone_costs_no_worker(submit):
    submit("quick")
    worker = submit.answer().message
    submit("quick", missing=1)
    assert "cannot be read from the spool" in submit.answer()
    submit("quick")
    assert submit.answer().message == worker


def test_no_process_outlives_a_killed_server_even_if_it_hangs(tmp_path):
    note = tmp_path / "hanging"
    (tmp_path / "body").write_text(body := f"hang {note}")
    script = f"""if True:
        from judges import scripted_judge
        from msprobe_lite.dispatch.pool import Job, Pool, Ticket
        Pool(["only"], scripted_judge).submit([Job(Ticket({str(tmp_path / "body")!r}, 0, {len(body)}), print)])
        input()"""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    with psutil.Popen([sys.executable, "-c", script], env=environment, stdin=subprocess.PIPE) as server:
        worker = int(wait_until(lambda: note.exists() and note.read_text().strip()))
        children = server.children(recursive=True)
        server.kill()
    assert worker in [child.pid for child in children]
    wait_until(lambda: all(has_ended(child) for child in children))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_worker_that_cannot_start_is_named():
    with pytest.raises(WorkerError, match=r"worker for broken cannot start: no such device"):
        Pool(["first", "broken"], scripted_judge)
