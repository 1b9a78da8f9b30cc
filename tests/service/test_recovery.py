"""Tests that every acknowledged call gets exactly one verdict, even if the server is killed or its disk is full."""

import contextlib
import re
import resource
import signal

import psutil
import pytest
from helpers.clients import FakeRank, count_rows, worker_of
from helpers.processes import NEVER, ServerProcess, wait_until

from msprobe_lite.records.codec.control import Goodbye
from msprobe_lite.records.tally import Tally

pytestmark = pytest.mark.e2e


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as servers:

        def start(port=0):
            server = ServerProcess(tmp_path, port=port, slow_seconds=NEVER)
            servers.callback(server.stop, signal.SIGKILL)  # its worker may be suspended
            return server

        yield start


def test_a_job_survives_a_server_that_is_killed_and_one_that_is_stopped(start):
    server = start()
    launcher = FakeRank(server, launcher=True)
    busy, late, early = (FakeRank(server, rank) for rank in range(3))
    early.send(3)
    early.finish()
    busy.send(20)
    busy.connection.send_message(Tally(sent=20))
    wait_until(lambda: count_rows(server) == 23)

    worker_of(server).suspend()
    busy.send(30)
    late.send(2, elements=500_000, module="m" * 100_000)
    for rank in (busy, late):
        rank.wait_for_acks()
    server.process.send_signal(signal.SIGSTOP)
    busy.send(10)
    server.stop(signal.SIGKILL)
    truncated = next(server.out.glob("*result*rank0.csv"))
    truncated.write_bytes(truncated.read_bytes()[:-70])

    server = start(server.port)
    assert "32 calls wait in its spool" in server.output
    late.finish()
    busy.wait_for_acks()
    assert server.stop() == 0
    assert not list(server.out.glob(".spool-*"))

    busy.send(5)
    server = start(server.port)
    busy.finish()
    wait_until(lambda: launcher.frame_client.down_since is None)
    whole = launcher.connection.finish(Tally())
    assert (whole.ok, whole.checked, len(whole.files)) == (True, 70, 6)
    assert len(list(server.out.glob("*.sqlite"))) == 1
    wait_until(lambda: not list(server.out.glob(".spool-*/*.segment")))


def test_a_server_takes_over_a_spool_only_when_its_owner_is_dead(start):
    first = start()
    worker_of(first).suspend()
    gone = FakeRank(first)
    gone.send(7)
    gone.connection.send_message(Goodbye(Tally(sent=7)))
    gone.wait_for_acks()
    gone.frame_client.close()
    second = start()
    first.stop(signal.SIGKILL)
    assert second.stop() == 0
    assert ("taking over" not in second.output, count_rows(second)) == (True, 0)
    successor = start()
    wait_until(lambda: re.search(r"7 checked, .* 0 skipped", successor.output.partition("run on")[2]))
    gone.assert_rows(*successor.out.glob("*_rank0.csv"))
    assert count_rows(successor) == 7


def test_a_full_disk_pauses_the_clients_and_loses_nothing(start, caplog):
    server = start()
    process, rank = psutil.Process(server.process.pid), FakeRank(server)
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    worker_of(server).suspend()
    rank.send(40)
    rank.wait_for_acks()
    process.rlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    worker_of(server).resume()
    rank.send(40)
    message = f"cannot write to {server.out}: "
    wait_until(lambda: message in server.output and message in caplog.text)
    assert "no calls are taken until there is room" in server.output
    assert (rank.has_unacknowledged_frames, count_rows(server)) == (True, 0)
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    rank.finish()
    assert "again; calls are taken" in server.output


def test_a_number_that_the_store_cannot_hold_stops_nobody_else(server, caplog):
    odd, plain = FakeRank(server, job="odd"), FakeRank(server, job="plain")
    odd.send(1, step=(1 << 64) - 1)
    wait_until(lambda: "too large for a sequence, a rank or a step" in caplog.text)
    odd.frame_client.close()
    plain.send(2)
    plain.finish()
