"""Two ranks train under FSDP2 and under tensor parallelism: plain, checked, and checked with a fault."""

import contextlib
import json
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import msprobe_lite
from msprobe_lite.testing import inject


def fully_sharded(model, mesh):
    # An older gloo sums when it is asked for the average. In fp16, FSDP2 asks for the sum.
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float16 if torch.__version__ < "2.10" else None)
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, mp_policy=policy)


def tensor_parallel(model, mesh):
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def trial(shard, mesh, checked, fault=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Hardswish(), nn.Linear(16, 3))
    shard(model, mesh)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(5, 6)
    with (
        inject(fault) if fault else contextlib.nullcontext(),
        msprobe_lite.attach(model, sample="all") if checked else contextlib.nullcontext() as session,
    ):
        for _ in range(2):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    outcome = {"weights": [parameter.to_local().tolist() for parameter in model.parameters()]}
    if checked:
        summary = session.summary
        outcome |= {"ok": summary.ok, "wrong": summary.wrong_operators, "files": summary.files}
        outcome |= {"faults": summary.tally.capture_faults, "never checked": summary.never_judged}
    return outcome


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    # The checked trial is first, so that it meets DTensor's shape inference on fake tensors.
    outcomes = {
        shard.__name__: [trial(shard, mesh, True), trial(shard, mesh, False), trial(shard, mesh, True, "F07")]
        for shard in (tensor_parallel, fully_sharded)
    }
    Path(sys.argv[1], f"{distributed.get_rank()}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()
