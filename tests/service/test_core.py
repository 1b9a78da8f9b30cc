"""Tests a server without its network: the events that listeners get, and the order of spool and acknowledgement."""

import contextlib
from functools import partial

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.clients import frame

from msprobe_lite.dispatch.spool.segment import intact_entries
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.codec.control import Goodbye, Hello, encode_message
from msprobe_lite.records.metadata import CollectivePart, Origin
from msprobe_lite.records.policy import KnownIssue, Policy
from msprobe_lite.records.result import Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.service.core import OFFLINE, ServerCore
from msprobe_lite.service.events import ServerListener
from msprobe_lite.transport.frames import FrameId, ReplyCode, encode_reply
from msprobe_lite.transport.server.stream import FrameStream

pytestmark = pytest.mark.e2e

POLICY = Policy(known_issues=(KnownIssue(("allreduce_",), "ticket 7"),))


class EventLog(ServerListener):
    def __init__(self):
        self.verdicts, self.progress, self.runs = [], [], []
        self.on_verdict, self.on_progress = self.verdicts.append, self.progress.append
        self.on_run_ended = self.runs.append


class BrokenListener(ServerListener):
    def on_verdict(self, event):
        raise RuntimeError("a bug in a listener")

    on_progress = on_run_ended = on_verdict


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    out = tmp_path_factory.mktemp("core")
    with contextlib.closing(ServerCore(out, ["cpu"], POLICY, evidence_bytes=0, owner=OFFLINE)) as core:
        yield core


def send_rank(core, run, calls, rank=0, on_reply=lambda reply: None):
    """Feed everything that one client sends, from its hello to its goodbye."""
    bodies = [
        [encode_message(Hello(f"{run} {rank}", run, run, rank, host="host"))],
        *(encode_call(call, sequence) for sequence, call in enumerate(calls, 1)),
        [encode_message(Goodbye(Tally(sent=len(calls))), len(calls) + 1)],
    ]
    stream = FrameStream(core.new_receiver, on_reply)
    for sequence, body in enumerate(bodies):
        core.loop.call(partial(stream.feed, frame(sequence, *body)))
    core.loop.call(stream.close)


def test_every_listener_gets_every_event_even_behind_one_that_raises(core):
    first, last = EventLog(), EventLog()
    for listener in (first, BrokenListener(), last):
        core.events.subscribe(listener)
    correct = call_of(torch.neg, torch.rand(8))
    send_rank(core, "events", [correct, tampered(correct, lambda values: values + 1)])
    core.finish("went away")
    for log in (first, last):
        verdicts = [(verdict.run_name, verdict.result.status) for verdict in log.verdicts]
        assert verdicts == [("events", Status.PASS), ("events", Status.ERROR)]
        ((name, hosts, summary),) = log.runs
        assert (name, hosts, summary.checked, summary.errors) == ("events", ("host",), 2, 1)
        assert log.progress
    assert not core.has_unstored_verdicts


def test_a_call_is_in_the_spool_when_it_is_acknowledged(core):
    call, found = call_of(torch.neg, torch.rand(8)), []

    def on_reply(reply):
        if reply == encode_reply(ReplyCode.OK, FrameId(1)):
            entries = (entry for path in core.spool.folder.glob("*.segment") for entry in intact_entries(str(path)))
            found.append(b"".join(encode_call(call, 1)) in [entry.read() for entry in entries])

    send_rank(core, "durability", [call], on_reply=on_reply)
    core.finish("went away")
    assert found == [True]
    assert not list(core.spool.folder.glob("*.segment"))


def test_a_known_issue_accepts_a_collective_that_the_worker_skips(core):
    core.events.subscribe(log := EventLog())
    for rank, pattern in enumerate(["all_reduce", "broadcast"]):  # they disagree, so it cannot be checked
        call = Call("c10d.allreduce_.default", Origin(rank), collective=CollectivePart("key", (0, 1), pattern))
        send_rank(core, "collective", [call], rank)
    core.finish("went away")
    results = [verdict.result for verdict in log.verdicts]
    assert [(result.origin.rank, result.status, result.accepted) for result in results] == [
        (0, Status.SKIP, True),
        (1, Status.SKIP, True),
    ]
    assert results[0].message == "accepted (ticket 7): its members disagree on what it does"
    assert not list(core.spool.folder.glob("*.segment"))
