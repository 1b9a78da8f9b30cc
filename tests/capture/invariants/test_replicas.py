"""Copies of a weight that drift apart are named. Shards, local SGD and independent models are not."""

import json
import sys
from pathlib import Path

import msgspec
import pytest
from helpers.processes import run

from msprobe_lite.capture.invariants.weight_samples import is_sampled_after
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.records.invariants import Invariant, Weight, WeightSamples
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Status
from msprobe_lite.service.runs.replicas.comparison import ReplicaComparison, encode_verdict

PROGRAM = Path(__file__).parents[2] / "programs" / "replicas.py"

# Every other case of the program is healthy.
FAULTS = {
    "norm_not_summed": ("norm.weight (in LayerNorm)", "ranks 0 and 1", "from step 1 on", "missing all-reduce"),
    "sequence_parallel_norm_not_summed": ("of norm.weight",),
    "norm_of_each_head_not_summed": ("heads.q_norm.weight",),
    "router_not_summed": ("router.weight",),
    "norm_after_the_experts_not_summed": ("of closing.weight",),
    "reduction_stops_later": ("head.weight", "from step 10 on", "equal in step 8"),
    "clipped_by_each_ranks_norm": ("clipping",),
    "other_learning_rate": ("proj.weight", "learning rate"),
    "not_broadcast": ("proj.weight", "broadcast"),
    "wrapper_bypassed": ("proj.weight", "DistributedDataParallel"),
    "tied_across_stages_not_summed": ("table.weight", "head.weight"),
    "updated_without_an_optimizer": ("head.bias",),
}


@pytest.mark.e2e
def test_faulty_and_healthy_jobs_on_two_ranks(tmp_path):
    done = run(sys.executable, PROGRAM, tmp_path)
    assert done.returncode == 0, done.stderr
    found = {name: errors for name, errors in json.loads(done.stdout).items() if errors}
    assert found.keys() == FAULTS.keys(), found
    for name, words in FAULTS.items():
        assert all(word in found[name][0] for word in words), found[name]


def samples(updates, value):
    values = memoryview(bytearray(32)).cast("f")
    for position in range(8):
        values[position] = position + value
    return WeightSamples(
        "0", updates, (Weight("w", "m", "M", (8,), values.tobytes(), b"", "other", False, "g", "DDP"),)
    )


def statuses(comparison, updates, values, client=""):
    sent = ((f"{client}{rank}", Origin(rank, updates), samples(updates, value)) for rank, value in enumerate(values))
    return [comparison.add_samples("", *each).status for each in sent]


@pytest.mark.parametrize("odd_rank", [0, 11, 47])
def test_one_rank_of_many_is_found_once(odd_rank):
    comparison = ReplicaComparison()
    found = [statuses(comparison, n, [n + n * (rank == odd_rank) for rank in range(48)]) for n in range(5)]
    assert [each.count(Status.ERROR) for each in found] == [0, 0, 1, 0, 0]


def test_a_job_that_starts_again_is_not_compared_with_its_first_start():
    comparison = ReplicaComparison()
    for client, offset in (("first", 0), ("second", 100)):
        for updates in range(4):
            assert statuses(comparison, updates, [updates + offset] * 2, client) == [Status.PASS] * 2


def test_a_verdict_of_the_server_is_a_call_that_a_worker_can_read():
    result = Invariant.REPLICAS.broken(Origin(1, 5, "optimizer", "norm"), "norm.weight", "they differ")
    assert decode_call(bytearray(encode_verdict(result))).verdict == result


def test_odd_samples_do_not_raise():
    comparison, odd = ReplicaComparison(), msgspec.structs.replace(samples(0, 0).weights[0], shape=(), role="norm")
    for updates in range(4):
        for rank, data in enumerate((b"\xff" * 7, b"")):
            weight = msgspec.structs.replace(odd, values=data + bytes([updates]) * 5 * rank, gradient=data, position=1)
            comparison.add_samples("", str(rank), Origin(rank), WeightSamples("0", updates, (weight,), ()))
    assert comparison.add_samples("", "0", Origin(), WeightSamples("", 0, is_last=True)).status is Status.PASS


def test_the_schedule_thins_out_to_one_in_128_updates():
    assert [n for n in range(25) if is_sampled_after(n)] == [*range(9), 10, 12, 14, 16, 20, 24]
    assert sum(map(is_sampled_after, range(1024, 2048))) == 8
