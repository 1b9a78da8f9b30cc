"""Tests that a server with one worker goes on while a reference blocks, and that the blocked call gets its verdict."""

import dataclasses
import uuid

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.clients import FakeRank
from helpers.processes import ServerProcess, wait_until

from msprobe_lite.client.server_connection import ServerConnection, Timeouts
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.aggregate import aggregate_run

pytestmark = pytest.mark.e2e

REFERENCE = """
import os, time, msprobe

@msprobe.bench("tests::blocking")
def reference(input, gate):
    while not os.path.exists(gate):
        time.sleep(0.01)
    return -input
"""
# No wait ends by itself, unless a test lowers its limit.
PATIENT = Timeouts(step_verdicts=1e6, stalled=1e6, slow_calls=1e6)


@pytest.fixture(scope="module")
def blocking_server(tmp_path_factory):
    module = tmp_path_factory.mktemp("slow") / "blocking.py"
    module.write_text(REFERENCE)
    with ServerProcess(module.parent, "--bench-module", module, tls=False, slow_seconds=1) as server:
        yield server


@pytest.fixture
def gate(tmp_path):
    """The file that lets the reference go."""
    yield tmp_path / "go"
    (tmp_path / "go").touch()


def connect(server, run, timeouts=PATIENT, **hello):
    options = AttachOptions(**server.options, sample="all")
    return ServerConnection(options, Hello(uuid.uuid4().hex, run, run, **hello), timeouts=timeouts)


def send_wrong_blocking_call_and_others(connection, gate, others):
    quick = call_of(torch.neg, torch.rand(8))
    arguments = {"input": quick.arguments["self"], "gate": str(gate)}
    wrong = tampered(quick, lambda values: values + 1)
    connection.send_call(dataclasses.replace(wrong, op="tests.blocking.default", arguments=arguments))
    for _ in range(others):
        connection.send_call(quick)


def stored_summary(server, connection):
    timestamp = connection.summary.files[0].removesuffix("_rank0.csv").rpartition("result_")[2]
    return aggregate_run(next(server.out.glob(f"*{timestamp}.sqlite"))).summary


def test_later_calls_steps_and_other_runs_do_not_wait_for_a_blocked_call(blocking_server, gate):
    connection = connect(blocking_server, "patient")
    send_wrong_blocking_call_and_others(connection, gate, 50)
    connection.end_step(lambda: Tally(sent=51))
    assert (connection.summary.checked, connection.backlog) == (50, 1)
    wait_until(lambda: connection.summary.files or connection.send_message(Tally(sent=51)))
    wait_until(lambda: stored_summary(blocking_server, connection).checked == 50)

    other = FakeRank(blocking_server, job="other")
    other.send(1)
    other.finish()

    gate.touch()
    assert [finding.operator for finding in connection.wait_for_verdicts(Tally(sent=51))] == ["Tests.blocking"]
    summary = connection.finish(Tally(sent=51))
    assert (summary.checked, summary.errors, summary.incomplete) == (51, 1, "")


def test_closing_stops_waiting_for_a_blocked_call_and_its_verdict_is_stored_later(blocking_server, gate):
    timeouts = dataclasses.replace(PATIENT, slow_calls=0.3)
    launcher = connect(blocking_server, "hasty", timeouts, launcher=True)
    connection = connect(blocking_server, "hasty", timeouts)
    send_wrong_blocking_call_and_others(connection, gate, 20)
    for summary in (connection.finish(Tally(sent=21)), launcher.finish(Tally())):
        assert (summary.checked, summary.outcome) == (20, "incomplete")
        assert "is still checking 1 slow call" in summary.incomplete
    wait_until(lambda: stored_summary(blocking_server, connection).unanswered == 1)

    gate.touch()
    wait_until(lambda: stored_summary(blocking_server, connection).errors)
    stored = stored_summary(blocking_server, connection)
    assert (stored.checked, stored.unanswered, stored.incomplete) == (21, 0, "")
