"""DTensor and FSDP2, on two ranks."""

import json

import pytest
import torch
import torch.distributed.fsdp
from support import PROGRAMS, call_of, read_csv, run, tampered

from msprobe_lite.compare import check
from msprobe_lite.records.result import Status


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


@pytest.mark.parametrize(
    ("copy", "written"),
    [
        (lambda ops, x: ops.all_gather_copy_in([x[0], x[1, :2]], torch.zeros(16), [6, 2], 8, 1), "all_gather_output"),
        (lambda ops, x: ops.split_with_sizes_copy(x, [4, 2], 1, out=[torch.zeros(3, 4), torch.zeros(3, 2)]), "out[1]"),
        (lambda ops, x: ops.chunk_cat([x.bfloat16(), x[0].bfloat16()], 0, 2, out=torch.ones(2, 15)), "out"),
    ],
)
def test_fsdps_own_copies_are_judged_exactly(copy, written):
    call = call_of(copy, torch.ops.fsdp, torch.randn(3, 6))
    assert check(call).status is Status.PASS
    assert check(tampered(call, lambda values: values.nextafter(values + 1), written)).status is Status.ERROR
