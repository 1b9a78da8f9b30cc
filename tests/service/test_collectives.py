"""Tests how the members of a collective are gathered, and when a missing one is no longer waited for."""

from types import SimpleNamespace

import pytest

from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.errors import SkipCause
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.metadata import CollectivePart, Origin, RoutingHeader
from msprobe_lite.service.runs.collectives import WAIT_FOR_ABSENT_SECONDS, WAIT_SECONDS, CollectiveAssembler
from msprobe_lite.service.runs.run import QueuedCall


def connected_client(rank):
    hello = Hello(f"client {rank}", "job", rank=rank)
    return SimpleNamespace(hello=hello, is_connected=True, is_active=True, joined_at=1.0, goodbye_at=0.0)


def call_from(client, members=(0, 1), key="first"):
    part = CollectivePart(key, members, "all_reduce")
    header = RoutingHeader("c10d.allreduce_.default", Origin(client.hello.rank), collective=part)
    return QueuedCall(client, 1, header, SpoolEntry("", 0, 0))


def test_the_last_member_completes_a_collective_in_the_groups_order():
    assembler = CollectiveAssembler()
    calls = [call_from(connected_client(rank), members=(2, 0, 1)) for rank in range(3)]
    assert [assembler.add(call) for call in calls] == [[], [], [calls[2], calls[0], calls[1]]]
    assert not list(assembler.pop_incomplete([], force=True))


@pytest.mark.parametrize(
    ("has_attached", "seconds", "cause"),
    [(True, WAIT_SECONDS, SkipCause.NOT_SAMPLED_BY_ALL), (False, WAIT_FOR_ABSENT_SECONDS, SkipCause.OTHER)],
)
def test_a_missing_member_is_waited_for_until_its_limit(has_attached, seconds, cause):
    clock = SimpleNamespace(now=0.0)
    assembler, clients = CollectiveAssembler(lambda: clock.now), [connected_client(0)]
    clients += [connected_client(1)] * has_attached
    assembler.add(call := call_from(clients[0]))
    assert assembler.late_calls() == []
    clock.now = seconds - 1
    assert not list(assembler.pop_incomplete(clients))
    assert assembler.late_calls() == [call]
    clock.now = seconds + 1
    ((skipped, result),) = assembler.pop_incomplete(clients)
    assert (skipped, result.skip_cause) == (call, cause)
    assert "rank 1 did not send it" in result.message

    # A rank that never attached is not waited for a second time.
    assembler.add(call_from(clients[0], key="second"))
    assert len(list(assembler.pop_incomplete(clients))) == (not has_attached)


def test_a_repeated_rank_replaces_the_calls_of_the_jobs_earlier_start():
    assembler = CollectiveAssembler()
    old, new, other = (call_from(connected_client(rank)) for rank in (0, 0, 1))
    assert [assembler.add(call) for call in (old, new, other)] == [[], [], [new, other]]
    ((skipped, result),) = assembler.pop_incomplete([])
    assert skipped is old
    assert "the job started again" in result.message
