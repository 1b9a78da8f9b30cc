"""Calls stand-ins for torch_npu's fused collectives on every rank. Each rank writes what its sessions found."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import msprobe_lite as msprobe

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers.files import DATA
from helpers.fused_collectives import CASES, with_fault

dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
# A group whose order is the job's, but which is not the default one.
GROUP = dist.new_group(list(range(SIZE)))
LIBRARY, FAULTY = torch.library.Library("npu", "FRAGMENT"), set()


def register(name, kernel):
    lines = (DATA / "npu_schemas.txt").read_text().splitlines()
    schema = next(line for line in lines if line.startswith(f"npu::{name}("))
    names = [argument.name for argument in torch._C.parse_schema(schema).arguments]

    def run(*args, **kwargs):
        own = dict(zip(names, args, strict=False)) | kwargs
        # fp8 cannot be pickled.
        sent = {
            key: (each.view(torch.uint8), each.dtype) if torch.is_tensor(each) else (each, None)
            for key, each in own.items()
        }
        dist.all_gather_object(ranks := [None] * SIZE, sent, GROUP)
        ranks = [{key: each.view(dtype) if dtype else each for key, (each, dtype) in rank.items()} for rank in ranks]
        return with_fault(kernel(ranks, RANK)) if RANK in FAULTY else kernel(ranks, RANK)

    LIBRARY.define(schema.removeprefix("npu::"))
    LIBRARY.impl(name, run, "CPU")


for name, kernel in {name: kernel for name, kernel, _ in CASES.values()}.items():
    register(name, kernel)


def session(faulty=()):
    FAULTY.update(faulty)
    torch.manual_seed(0)
    calls = [(name, make(SIZE, GROUP.group_name)[RANK]) for name, _, make in CASES.values()]
    with msprobe.attach(include="npu.*") as attachment:
        for name, arguments in calls:
            getattr(torch.ops.npu, name)(**arguments)
    dist.barrier()
    summary = attachment.summary
    findings = sorted({finding.operator for finding in summary.findings})
    return {"checked": summary.checked, "errors": summary.errors, "ok": summary.ok, "findings": findings}


found = {"healthy": session(), "faulty": session([SIZE - 1])}
Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(found))
dist.destroy_process_group()
