"""DTensor and FSDP2, on two ranks."""

import json

import pytest
import torch
import torch.distributed.fsdp
from helpers.files import PROGRAMS, read_csv
from helpers.processes import run

pytestmark = pytest.mark.all_torch_versions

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
    return dict(zip(("checked", "plain", "faulty"), outcomes[rank][how], strict=True))


def test_a_checked_run_is_clean_and_changes_no_bit(trials):
    checked = trials["checked"]
    assert (checked["ok"], checked["faults"], checked["never checked"]) == (True, 0, [])
    assert checked["weights"] == trials["plain"]["weights"]


def test_the_local_calls_and_the_collectives_are_checked(trials):
    rows, details = (read_csv(path) for path in trials["checked"]["files"][:2])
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
