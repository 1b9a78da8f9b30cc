"""DTensor and FSDP2, on two ranks."""

import json

import pytest
import torch
import torch.distributed.fsdp
from support import PROGRAMS, call_of, read_csv, run, tampered

from msprobe_lite.capture.snapshots import snapshot_of
from msprobe_lite.compare import check
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Status

if not hasattr(torch.distributed.fsdp, "fully_shard"):
    pytest.skip("FSDP2 is public from torch 2.6 on", allow_module_level=True)


@pytest.fixture(scope="module")
def outcomes(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    environment = {"MSPROBE_SERVER": server.address, "MSPROBE_TLS": str(server.certs), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    done = run("torchrun", *ranks, PROGRAMS / "sharded.py", folder, env=environment)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(params=[(how, rank) for how in ("tensor_parallel", "fully_sharded") for rank in (0, 1)], ids=str)
def trials(request, outcomes):
    how, rank = request.param
    return dict(zip(("watched", "unwatched", "faulty"), outcomes[rank][how], strict=True))


def test_a_watched_run_is_clean_and_changes_no_bit(trials):
    watched = trials["watched"]
    assert (watched["ok"], watched["faults"], watched["never judged"]) == (True, 0, [])
    assert watched["weights"] == trials["unwatched"]["weights"]


def test_the_local_calls_and_the_collectives_are_judged(trials):
    rows, details = (read_csv(path) for path in trials["watched"]["files"][:2])
    passed = [row for row in rows if "pass" in (row["Forward Test Success"], row["Backward Test Success"])]
    assert {("aten.addmm.default", "0"), ("aten.mm.default", "2"), ("aten.hardswish_backward.default", "1")} <= {
        (row["Operator"], row["Module"]) for row in passed
    }
    assert [(row["Operator"], row["Message"]) for row in rows if row not in passed] == []
    assert any("c10d" in row["Operator"] for row in passed)
    # The first layer's weight is [16, 6], of which each rank updates half.
    updated = {row["Shape"] for row in details if "addcdiv_" in row["API Name"]}
    assert "(8, 6)" in updated and "(16, 6)" not in updated


def test_a_fault_is_blamed(trials):
    assert trials["faulty"]["wrong"] == ["Aten.mm"]


def copy_in(ops, x):
    """Up to torch 2.8 it allocates the buffer itself."""
    given = {"all_gather_inputs": [x[0], x[1, :2]], "inp_split_sizes": [6, 2], "all_gather_input_numel": 8, "rank": 1}
    given |= {"all_gather_output": torch.zeros(16), "world_size": 2, "dtype": x.dtype, "device": x.device}
    if "group_name" in str(ops.all_gather_copy_in.default._schema):
        pytest.skip("in torch 2.8 it needs a process group, as the tests above have")
    ops.all_gather_copy_in(*(given[each.name] for each in ops.all_gather_copy_in.default._schema.arguments))


@pytest.mark.parametrize(
    ("copy", "written"),
    [
        (copy_in, "all_gather_output" if torch.__version__ >= "2.9" else 0),
        (lambda ops, x: ops.split_with_sizes_copy(x, [4, 2], 1, out=[torch.zeros(3, 4), torch.zeros(3, 2)]), "out[1]"),
        (lambda ops, x: ops.chunk_cat([x.bfloat16(), x[0].bfloat16()], 0, 2, out=torch.ones(2, 15)), "out"),
    ],
)
def test_fsdps_own_copies_are_judged_exactly(copy, written):
    call = call_of(copy, torch.ops.fsdp, torch.randn(3, 6))
    assert check(call).status is Status.PASS
    assert check(tampered(call, lambda values: values.nextafter(values + 1), written)).status is Status.ERROR


@pytest.mark.parametrize(("place", "status"), [(0, Status.PASS), (9, Status.ERROR)])
def test_only_this_ranks_part_of_an_older_torchs_buffer_is_judged(place, status):
    shards, buffer = [torch.randn(6), torch.randn(2)], torch.full((16,), torch.nan)
    buffer[8:] = torch.cat(shards)
    own, buffer[place] = buffer[8:].clone(), 7
    arguments = {"all_gather_inputs": list(map(snapshot_of, shards)), "inp_split_sizes": [6, 2], "rank": 1}
    arguments |= {"all_gather_input_numel": 8, "world_size": 2, "dtype": torch.float32, "device": torch.device("cpu")}
    call = Call("fsdp.all_gather_copy_in.default", arguments=arguments, result=[snapshot_of(own), snapshot_of(buffer)])
    assert check(call).status is status
