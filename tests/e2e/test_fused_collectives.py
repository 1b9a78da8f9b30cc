"""Stand-ins for torch_npu's fused collectives on two ranks over gloo, joined by a real server."""

import json

from helpers.files import PROGRAMS
from helpers.fused_collectives import CASES
from helpers.processes import run


def test_healthy_kernels_pass_and_a_wrong_one_is_named_on_its_rank(server, tmp_path):
    environment = {"MSPROBE_SERVER": server.address, "MSPROBE_TLS": str(server.certs)}
    launch = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    done = run(*launch, PROGRAMS / "fused_exchanges.py", tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    first, last = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    clean = first["healthy"]
    assert clean == last["healthy"] == first["faulty"], done.stderr
    assert clean["ok"] and clean["checked"] >= len(CASES) and not clean["findings"]
    assert len(last["faulty"]["findings"]) == len({name for name, _, _ in CASES.values()})
