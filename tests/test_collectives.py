"""Collectives of three ranks over gloo, joined by a real server."""

import json

import pytest
import torch
from support import PROGRAMS, run

from msprobe_lite.capture.snapshots import snapshot_of
from msprobe_lite.compare.checking import check_joined
from msprobe_lite.records.call import Call
from msprobe_lite.records.origin import Share
from msprobe_lite.records.result import Status


@pytest.fixture(scope="module")
def ranks(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchanges")
    environment = {"MSPROBE_SERVER": server.address, "MSPROBE_TLS": str(server.certs)}
    launch = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3")
    done = run(*launch, PROGRAMS / "exchanges.py", folder, env=environment)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


def column(ranks, trial, key):
    return [rank[trial][key] for rank in ranks]


@pytest.mark.parametrize("trial", ["every kind", "every kind, whole"])
def test_every_kind_passes_on_every_member(ranks, trial):
    assert column(ranks, trial, "findings") == [[]] * 3
    assert column(ranks, trial, "checked") == [31, 32, 32]
    assert column(ranks, trial, "faults") == [0] * 3


def test_we_do_not_wait_for_a_collective_that_the_user_overlaps(ranks):
    assert column(ranks, "overlapped", "checked") == [1] * 3
    assert {status for findings in column(ranks, "overlapped", "findings") for _, status, _ in findings} == {"SKIP"}


def test_ddp_is_clean_and_unchanged(ranks):
    assert column(ranks, "ddp", "findings") == [[]] * 3
    assert min(column(ranks, "ddp", "checked")) > 3
    assert column(ranks, "ddp", "outcome") == [rank["ddp, unwatched"] for rank in ranks]


def test_a_tail_that_stays_zero_is_blamed_on_its_rank_alone(ranks):
    *healthy, ((operator, status, message),) = column(ranks, "ddp, faulty", "findings")
    assert (healthy, operator, status) == ([[], []], "C10d.allreduce_", "error")
    assert "3 of 146 checked elements are off, first at [143]" in message


def test_memory_order_taken_for_logical_order_is_blamed(ranks):
    wrong = [
        [name for name, status, _ in findings if status == "error"] for findings in column(ranks, "F21", "findings")
    ]
    assert wrong == [["C10d._reduce_scatter_base_"]] * 2 + [["C10d.allreduce_", "C10d._reduce_scatter_base_"]]


def test_a_share_whose_peers_never_come_is_a_skip(ranks):
    ((_, status, message),) = ranks[0]["other steps"]["findings"]
    assert (status, message) == ("SKIP", "it needs all its members, and rank 1 and 1 more did not send it")


@pytest.mark.parametrize(("sequences", "status"), [((7, 7), Status.ERROR), ((7, 8), Status.SKIP)])
def test_records_that_may_be_of_different_collectives_are_no_error(sequences, status):
    share = Share("key", (0, 1), "all_reduce", "sum", count=8)
    lengths = {"sent_lengths": [8], "heard_lengths": [8]}
    calls = [
        Call(
            "c10d.allreduce_.default", arguments={"sent": sent, "sequence": number} | lengths, result=sent, share=share
        )
        for number, sent in zip(sequences, map(snapshot_of, torch.randn(2, 8)), strict=True)
    ]
    assert [result.status for result in check_joined(calls)] == [status] * 2
