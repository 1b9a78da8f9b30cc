"""Joins the slices that the members of a fused collective would send, in one process."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import fused_collectives as stand_ins
from helpers.fused_collectives import CASES, with_fault
from helpers.samples import overloads

from msprobe_lite.capture.devices import CPU
from msprobe_lite.capture.snapshot.sliced import SlicedSnapshot
from msprobe_lite.capture.sources import collective_fused
from msprobe_lite.compare.checking import check, check_collective
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.slicing.slicer import slicers_for
from msprobe_lite.records.call import Call
from msprobe_lite.records.metadata import CollectivePart, Origin
from msprobe_lite.records.result import Status

PASS, ERROR, SKIP = Status.PASS, Status.ERROR, Status.SKIP


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def sent_calls(name, ranks, results, seed=0, sequence=0):
    (op,), calls = overloads(f"npu.{name}.default"), []
    part = CollectivePart("key", tuple(range(len(ranks))), lookup(op).collective.pattern, seed=seed)
    for rank, (arguments, result) in enumerate(zip(ranks, results, strict=True)):
        slicers = [(each, 0) for each in slicers_for(lookup(op).slicing, op, arguments)]
        snapshot = SlicedSnapshot(slicers, arguments, 1 << 24, random.Random(seed), CPU)
        snapshot.copy_outputs(result)
        call = snapshot.to_call(Call(str(op), Origin(rank), collective=part))
        calls.append(replace(call, arguments={"sequence": sequence}))
    return calls


def run(label, size=3, **options):
    name, kernel, make = CASES[label]
    ranks = make(size, "group")
    return sent_calls(name, ranks, [kernel(ranks, rank) for rank in range(size)], **options)


def statuses(calls, words=""):
    results = check_collective(calls)
    assert all(words in each.message for each in results if each.status is not PASS), results
    return [each.status for each in results]


@pytest.mark.parametrize("label", CASES)
def test_only_the_rank_with_a_wrong_output_is_named(label):
    name, kernel, make = CASES[label]
    ranks = make(3, "group")
    results = [kernel(ranks, rank) for rank in range(3)]
    for seed in range(2):
        assert statuses(sent_calls(name, ranks, results, seed)) == [PASS] * 3
    results[1] = with_fault(results[1])
    assert statuses(sent_calls(name, ranks, results)) == [PASS, ERROR, PASS]
    assert statuses(sent_calls(name, ranks, [with_fault(kernel(ranks, rank)) for rank in range(3)])) == [ERROR] * 3


def test_a_ring_of_eight_may_round_at_each_step_but_not_lose_a_term():
    assert statuses(run("reduce-scatter", 8)) == [PASS] * 8
    ranks = stand_ins.matmul_arguments(8, "group")
    without_last = [*ranks[:-1], ranks[-1] | {"x2": ranks[-1]["x2"] * 0}]
    results = [stand_ins.mm_reduce_scatter(without_last, rank) for rank in range(8)]
    assert statuses(sent_calls("npu_mm_reduce_scatter_base", ranks, results)) == [ERROR] * 8


@pytest.mark.parametrize(("label", "output"), [("dispatch", 0), ("all-gather", 1), ("exchange first", 2)])
def test_rows_that_are_only_moved_must_keep_their_last_bit(label, output):
    name, kernel, make = CASES[label]
    ranks = make(2, "group")
    results = [kernel(ranks, rank) for rank in range(2)]
    results[0][output].view(torch.int16)[:, 0] ^= 1
    assert statuses(sent_calls(name, ranks, results)) == [ERROR, PASS]


@pytest.mark.parametrize("label", ["reduce-scatter", "all-gather", "dispatch", "combine", "exchange last"])
def test_the_records_of_different_calls_are_a_gap_and_no_error(label):
    assert statuses(run(label)[:2] + run(label, sequence=7)[2:], "different") == [SKIP] * 3


def test_what_is_not_modelled_is_a_gap():
    name, kernel, make = CASES["dispatch"]
    for argument, value in (("shared_expert_rank_num", 1), ("comm_alg", "hierarchy"), ("scales", torch.ones(4, 96))):
        ranks = [each | {argument: value} for each in make(2, "group")]
        calls = sent_calls(name, ranks, [kernel(ranks, rank) for rank in range(2)])
        assert statuses(calls, f"`{argument}`") == [SKIP] * 2
    assert "all the 3 members" in check(replace(run("all-gather")[0], collective=None)).message


def test_a_group_is_found_by_its_communicator_without_creating_one(monkeypatch):
    class Group:
        def __init__(self, group_name, communicator):
            self.group_name, self.communicator = group_name, communicator

        def _get_backend(self, device):
            def name(rank, init_comm=True):
                assert rank == device.index and not init_comm
                return self.communicator

            return SimpleNamespace(get_hccl_comm_name=name)

    groups = {Group("0", ""): (0, 1, 2, 3), Group("1", "group_name_1"): (1, 3)}
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_world", SimpleNamespace(pg_group_ranks=groups))
    monkeypatch.setattr(torch.distributed, "get_process_group_ranks", groups.get)
    assert collective_fused.named_context("op", {"hcom": "group_name_1"}, torch.device("cpu", 0)).members == (1, 3)
    with pytest.raises(NotCapturable, match="no process group has the communicator `other`"):
        collective_fused.named_context("op", {"group_ep": "other"}, torch.device("cpu", 0))
