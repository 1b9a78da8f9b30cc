"""Every call that was answered gets one verdict, whatever befalls the server."""

import contextlib
import re
import resource
import signal

import psutil
import pytest
from clients import Rank, rows_in, worker_of
from support import ServerProcess, wait_until

from msprobe_lite.records.messages import Goodbye
from msprobe_lite.records.summary import Tally
from msprobe_lite.session import outlets


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(outlets, "STALLED_SECONDS", 60)
    with contextlib.ExitStack() as servers:

        def start(port=0):
            server = ServerProcess(tmp_path, port=port)
            servers.callback(server.stop, signal.SIGKILL)  # its worker may be suspended
            return server

        yield start


def test_a_job_outlasts_a_server_that_is_killed_and_one_that_is_stopped(start):
    server = start()
    launcher = Rank(server, launcher=True)
    busy, late, early = (Rank(server, rank) for rank in range(3))
    early.send(3)
    early.finish()
    busy.send(20)
    busy.outlet.tell(Tally(sent=20))
    wait_until(lambda: rows_in(server) == 23)

    worker_of(server).suspend()
    busy.send(30)
    late.send(2, elements=500_000, module="m" * 100_000)
    for rank in (busy, late):
        rank.wait_for_answers()
    server.process.send_signal(signal.SIGSTOP)
    busy.send(10)
    server.stop(signal.SIGKILL)
    torn = next(server.out.glob("*result*rank0.csv"))
    torn.write_bytes(torn.read_bytes()[:-70])

    server = start(server.port)
    assert "32 calls wait in its spool" in server.output
    late.finish()
    busy.wait_for_answers()
    assert server.stop() == 0
    assert not list(server.out.glob(".spool-*"))

    busy.send(5)
    server = start(server.port)
    busy.finish()
    wait_until(lambda: launcher.outlet._link.down_since is None)
    whole = launcher.outlet.finish(Tally())
    assert (whole.ok, whole.checked, len(whole.files)) == (True, 70, 6)
    assert len(list(server.out.glob("*.sqlite"))) == 1
    wait_until(lambda: not list(server.out.glob(".spool-*/*.segment")))


def test_a_server_takes_a_spool_when_its_owner_is_dead_and_not_before(start):
    first = start()
    worker_of(first).suspend()
    gone = Rank(first)
    gone.send(7)
    gone.outlet.tell(Goodbye(Tally(sent=7)))
    gone.wait_for_answers()
    gone.outlet._link.close()
    beside = start()
    first.stop(signal.SIGKILL)
    assert beside.stop() == 0
    assert ("taking over" not in beside.output, rows_in(beside)) == (True, 0)
    heir = start()
    wait_until(lambda: re.search(r"7 checked, .* 0 skipped", heir.output.partition("run on")[2]))
    gone.assert_rows(*heir.out.glob("*_rank0.csv"))
    assert rows_in(heir) == 7


def test_a_disk_without_room_pauses_intake_and_loses_nothing(start, caplog):
    server = start()
    process, rank = psutil.Process(server.process.pid), Rank(server)
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    worker_of(server).suspend()
    rank.send(40)
    rank.wait_for_answers()
    process.rlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    worker_of(server).resume()
    rank.send(40)
    words = f"cannot write to {server.out}: "
    wait_until(lambda: words in server.output and words in caplog.text)
    assert "no calls are taken until there is room" in server.output
    assert (rank.outlet._link.idle_for(-1), rows_in(server)) == (True, 0)
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    rank.finish()
    assert "again; calls are taken" in server.output


def test_a_number_that_the_store_cannot_hold_stops_nobody_else(server, caplog):
    odd, plain = Rank(server, job="odd"), Rank(server, job="plain")
    odd.send(1, step=(1 << 64) - 1)
    wait_until(lambda: "too large for a sequence, a rank or a step" in caplog.text)
    odd.outlet._link.close()
    plain.send(2)
    plain.finish()
