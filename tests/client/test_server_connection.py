"""Waiting for verdicts, and closing, against a real server."""

import dataclasses
import signal
import uuid
from functools import partial

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.processes import ServerProcess

from msprobe_lite import MsprobeError
from msprobe_lite.client.server_connection import ServerConnection, Timeouts
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.tally import Tally
from msprobe_lite.transport import client


def connect(server, timeouts=None, **options):
    hello = Hello(uuid.uuid4().hex, uuid.uuid4().hex)
    return ServerConnection(AttachOptions(**server.options, **options), hello, timeouts=timeouts or Timeouts())


def verdicts_of(connection, *calls):
    for call in calls:
        connection.send_call(call)
    findings = connection.wait_for_verdicts(Tally(sent=connection.sent))
    return [(finding.operator, finding.status, finding.calls, bool(finding.message)) for finding in findings]


def test_each_wait_returns_the_verdicts_of_the_calls_since_the_last_one(server):
    connection, correct = connect(server), call_of(torch.neg, torch.rand(3))
    wrong = tampered(correct, lambda values: values + 1)
    skipped = dataclasses.replace(correct, op="aten.abs.default", arguments={}, result=None, skip_reason="not copied")
    assert verdicts_of(connection, correct) == []
    assert verdicts_of(connection, skipped, wrong) == [("Aten.neg", "error", 1, True), ("Aten.abs", "SKIP", 1, True)]
    assert verdicts_of(connection, correct) == []
    assert verdicts_of(connection, wrong, wrong) == [("Aten.neg", "error", 2, False)]
    assert connection.finish(Tally(sent=6)).errors == 3


def test_the_backlog_counts_the_calls_that_have_no_verdict_yet(server):
    connection, call = connect(server), call_of(torch.neg, torch.rand(3))
    server.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(3):
            connection.send_call(call)
        connection.send_message(Tally(sent=3))
        assert connection.backlog == 3
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert (verdicts_of(connection), connection.backlog) == ([], 0)
    connection.finish(Tally(sent=3))


@pytest.mark.e2e
def test_waiting_for_a_server_that_is_gone_raises(tmp_path):
    server = ServerProcess(tmp_path, tls=False)
    connection = connect(server, Timeouts(gone=0.1))
    server.stop(signal.SIGKILL)
    with pytest.raises(MsprobeError, match="gives no verdict"):
        verdicts_of(connection, call_of(torch.neg, torch.rand(3)))
    assert "is gone" in connection.finish(Tally(sent=1)).incomplete


def test_a_call_that_is_sent_while_another_is_encoded_gets_its_own_number(server):
    connection, call, numbers = connect(server), call_of(torch.neg, torch.rand(3)), []

    def encode(sequence):
        numbers.append(sequence)
        if len(numbers) == 1:
            connection.send_call(call)
        return encode_call(call, sequence)

    connection.send(encode, 0, 0)
    assert (numbers, connection.finish(Tally(sent=2), 60).checked) == ([1, 2], 2)


@pytest.mark.e2e
def test_closing_does_not_wait_for_a_suspended_server(tmp_path, monkeypatch):
    """Every other limit is out of reach, so each of these waits would hang."""
    monkeypatch.setattr(client, "BUFFER_BYTES", 1000)
    server, timeouts = ServerProcess(tmp_path, tls=False), Timeouts(buffer_full=1e6, stalled=1e6, gone=1e6)
    try:
        busy, idle = connect(server, timeouts, sample="all"), connect(server, dataclasses.replace(timeouts, gone=0.1))
        server.process.send_signal(signal.SIGSTOP)
        busy.send_call(call_of(torch.neg, torch.rand(1 << 21)))
        busy.limit_waits(0.1)
        assert not busy.has_room(1)
        assert "ran out" in busy.finish(Tally(sent=1)).incomplete

        monkeypatch.setattr(client, "SILENCE_SECONDS", 0.2)
        monkeypatch.setattr(client, "_CLOSING_HEARTBEAT_SECONDS", 0.05)
        monkeypatch.setattr(idle, "send_message", lambda goodbye: None)  # as if the goodbye had been acknowledged
        assert "is gone" in idle.finish(Tally()).incomplete
    finally:
        server.stop(signal.SIGKILL)


def test_closing_does_not_wait_for_a_server_that_refuses_a_frame(server):
    connection, call = connect(server, Timeouts(gone=1.5)), call_of(torch.neg, torch.rand(3))
    connection.send(partial(encode_call, dataclasses.replace(call, origin=Origin(step=(1 << 64) - 1))), 0, 0)
    incomplete = connection.finish(Tally(sent=1), 60).incomplete
    assert "too large for a sequence" in incomplete or "is gone" in incomplete


def test_ctrl_c_during_the_last_wait_is_raised_and_the_summary_says_so(server, monkeypatch):
    def interrupt(deadline):
        raise KeyboardInterrupt

    connection = connect(server)
    monkeypatch.setattr(connection, "_wait_for_final_summary", interrupt)
    with pytest.raises(KeyboardInterrupt):
        connection.finish(Tally())
    assert "interrupted" in connection.summary.incomplete
