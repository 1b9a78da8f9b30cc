"""Collectives on every rank of a job, in several sessions. Each rank writes what its sessions found."""

import contextlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

import msprobe_lite as msprobe
from msprobe_lite.testing import FAULTS, inject

dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
LAST_TWO = dist.new_group([SIZE - 2, SIZE - 1])


def every_kind():
    for dtype, length in ((torch.float32, 40_000), (torch.bfloat16, 50), (torch.int64, 7)):
        x = (torch.randn(SIZE * length) * 9).to(dtype)
        dist.all_reduce(x.clone())
        dist.all_reduce(x.clone(), dist.ReduceOp.MAX)
        dist.reduce(x.clone(), 1)
        dist.broadcast(x.clone(), 1)
        dist.all_gather([torch.empty_like(x) for _ in range(SIZE)], x)
        dist.all_gather_into_tensor(x.new_empty(SIZE * len(x)), x)
        dist.reduce_scatter_tensor(x.new_empty(length), x)
        dist.all_to_all_single(torch.empty_like(x), x)
        functional.all_gather_tensor(x, 0, dist.group.WORLD).sum()
        functional.all_reduce(x, "sum", dist.group.WORLD).sum()
    uneven = torch.randn(sum(range(1, SIZE + 1)), 3)
    dist.all_to_all_single(torch.empty(SIZE * (RANK + 1), 3), uneven, [RANK + 1] * SIZE, list(range(1, SIZE + 1)))
    if RANK >= SIZE - 2:
        dist.broadcast(torch.randn(5), SIZE - 1, LAST_TWO)


def overlapped():
    """Rank 0 sends while its collective is under way, and rank 1 joins that only afterwards."""
    x, token = torch.randn(9), torch.ones(1)
    if RANK == 1:
        dist.recv(token, 0)
    work = dist.all_reduce(x, async_op=True)
    if RANK == 0:
        dist.send(token, 1)
    work.wait()
    x.zero_()


def data_parallel():
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 16), nn.Hardswish(), nn.Linear(16, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(RANK)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 6)).square().mean().backward()
        optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]


def session_of(work, fault=None, **options):
    with inject(fault) if fault else contextlib.nullcontext(), msprobe.attach(include="*10d*", **options) as session:
        outcome = work()
    dist.barrier()
    summary = session.summary
    findings = [(each.operator, each.status, each.message) for each in summary.findings]
    return {
        "checked": summary.checked,
        "findings": findings,
        "faults": summary.tally.capture_faults,
        "outcome": outcome,
    }


found = {
    "every kind": session_of(every_kind),
    "every kind, whole": session_of(every_kind, sample="all"),
    "overlapped": session_of(overlapped),
    "ddp": session_of(data_parallel, sample="all"),
    "ddp, unwatched": data_parallel(),
    "ddp, faulty": session_of(data_parallel, "F21"),
    "F21": session_of(lambda: FAULTS["F21"].workload("cpu"), "F21"),
    "other steps": session_of(lambda: dist.all_reduce(torch.ones(3)), steps=RANK),
}
Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(found))
dist.destroy_process_group()
