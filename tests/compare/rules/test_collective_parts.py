"""How the members' records of one collective are matched, and how an unknown reduction is checked."""

import pytest
import torch

from msprobe_lite.capture.snapshot.host_copy import snapshot_of
from msprobe_lite.compare.checking import check_collective
from msprobe_lite.records.call import Call
from msprobe_lite.records.metadata import CollectivePart
from msprobe_lite.records.result import Status


@pytest.mark.parametrize(("sequences", "status"), [((7, 7), Status.ERROR), ((7, 8), Status.SKIP)])
def test_records_that_may_be_of_different_collectives_are_no_error(sequences, status):
    part = CollectivePart("key", (0, 1), "all_reduce", "sum", count=8)
    lengths = {"sent_lengths": [8], "heard_lengths": [8]}
    calls = [
        Call(
            "c10d.allreduce_.default",
            arguments={"sent": sent, "sequence": number} | lengths,
            result=sent,
            collective=part,
        )
        for number, sent in zip(sequences, map(snapshot_of, torch.randn(2, 8)), strict=True)
    ]
    assert [result.status for result in check_collective(calls)] == [status] * 2


@pytest.mark.parametrize(
    ("reductions", "results", "statuses"),
    [
        (("unknown", "unknown"), ("amax", "amax"), [Status.PASS] * 2),
        (("unknown", "unknown"), ("amax", "amin"), [Status.PASS, Status.ERROR]),
        (("unknown", "unknown"), ("std", "std"), [Status.ERROR] * 2),
        (("unknown", "sum"), ("amax", "amax"), [Status.ERROR] * 2),
        (("max", "sum"), ("amax", "amax"), [Status.SKIP] * 2),
    ],
)
def test_an_unknown_reduction_must_be_one_that_fits_every_member(reductions, results, statuses):
    inputs, lengths = torch.randn(2, 8), {"sent_lengths": [8], "heard_lengths": [8], "sequence": 1}
    calls = [
        Call(
            "c10d.allreduce_.default",
            arguments={"sent": snapshot_of(sent)} | lengths,
            result=snapshot_of(getattr(inputs, result)(0)),
            collective=CollectivePart("key", (0, 1), "all_reduce", reduction, count=8),
        )
        for sent, reduction, result in zip(inputs, reductions, results, strict=True)
    ]
    assert [result.status for result in check_collective(calls)] == statuses
