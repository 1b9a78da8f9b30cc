"""Two ranks train under each kind of data parallelism, with the default sampling. Each writes its summaries."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

import msprobe_lite


def ddp(model):
    return DistributedDataParallel(model)


def ddp_with_views_and_unused_parameters(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=True, bucket_cap_mb=1e-4)


def ddp_with_a_static_graph(model):
    return DistributedDataParallel(model, static_graph=True)


def fsdp1(model):
    policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def fsdp2(model):
    # In fp16 it asks for a sum. Gloo's reduce-scatter has ignored any other reduction, in torch 2.8 and before.
    summing = fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float16)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[0], model[3], model):
        fsdp.fully_shard(part, mesh=mesh, mp_policy=summing)
    return model


def train(wrap):
    """The session starts before the model is wrapped, as it does under `msprobe-lite run`."""
    with msprobe_lite.attach() as session:
        model = wrap(nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Hardswish(), nn.Linear(16, 3)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(11):
            optimizer.zero_grad()
            loss = model(torch.randn(5, 6)).square().mean()
            loss.backward()
            dist.all_reduce(loss.detach())
            dist.all_gather_object([None] * dist.get_world_size(), "metrics")
            dist.barrier()
            optimizer.step()
    summary = session.summary
    findings = [(each.operator, each.status, each.message) for each in summary.findings]
    return {"ok": summary.ok, "findings": findings, "faults": summary.tally.capture_faults, "files": summary.files}


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps({name: train(globals()[name]) for name in names}))
    dist.destroy_process_group()
