"""Collectives on every rank of a job, in several sessions. Each rank writes what its sessions found."""

import contextlib
import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.utils._python_dispatch import TorchDispatchMode

import msprobe_lite as msprobe
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.session.attach import current_attachment
from msprobe_lite.testing import FAULTS, inject

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
RANK, SIZE = dist.get_rank(), dist.get_world_size()
HALF = torch.bfloat16 if torch.__version__ >= "2.3" else torch.float16  # an older gloo has no bf16
GLOO_HAS_FLAT_FORMS = torch.__version__ >= "2.3"


def every_kind(last_two):
    for dtype, length in ((torch.float32, 40_000), (HALF, 50), (torch.int64, 7)):
        x = (torch.randn(SIZE * length) * 9).to(dtype)
        dist.all_reduce(x.clone())
        dist.all_reduce(x.clone(), dist.ReduceOp.MAX)
        dist.reduce(x.clone(), 1)
        dist.broadcast(x.clone(), 1)
        dist.all_gather([torch.empty_like(x) for _ in range(SIZE)], x)
        if GLOO_HAS_FLAT_FORMS:
            dist.all_gather_into_tensor(x.new_empty(SIZE * len(x)), x)
            dist.reduce_scatter_tensor(x.new_empty(length), x)
        dist.all_to_all_single(torch.empty_like(x), x)
        functional.all_gather_tensor(x, 0, dist.group.WORLD).sum()
        functional.all_reduce(x, "sum", dist.group.WORLD).sum()
        dist.gather(x, [torch.empty_like(x) for _ in range(SIZE)] if RANK == 1 else None, 1)
        dist.scatter(x.new_empty(length), list(x.chunk(SIZE)) if RANK == 2 else None, 2)
    uneven = torch.randn(sum(range(1, SIZE + 1)), 3)
    dist.all_to_all_single(torch.empty(SIZE * (RANK + 1), 3), uneven, [RANK + 1] * SIZE, list(range(1, SIZE + 1)))
    if RANK >= SIZE - 2:
        dist.broadcast(torch.randn(5), SIZE - 1, last_two)


def reductions():
    """Run reductions that all have the same signature. The last goes to the group directly."""
    for name in ("SUM", "MAX", "MIN", "PRODUCT"):
        dist.all_reduce(torch.randn(8), getattr(dist.ReduceOp, name))
    dist.group.WORLD.allreduce(x := torch.randn(8), dist.ReduceOp.MAX).wait()
    x.abs()


def scattered_maximum():
    """Return whether the result is right. Some releases of gloo sum, whatever they are asked for."""
    dist.reduce_scatter_tensor(output := torch.empty(2), torch.full((2 * SIZE,), RANK + 1.0), dist.ReduceOp.MAX)
    return output.tolist() == [SIZE] * 2


class Averaging(TorchDispatchMode):
    """A backend whose all-reduce returns the average, whatever it is asked for."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.c10d.allreduce_.default:
            return op(*args, **kwargs or {})
        (tensor,) = args[0]
        dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(SIZE)], tensor)
        result = op(*args, **kwargs or {})
        result[-1].wait()
        tensor.copy_(torch.stack(parts).mean(0))
        return result


def gather_and_scatter():
    x = torch.randn(SIZE, 4)
    dist.gather(x[0], list(torch.empty_like(x)) if RANK == 1 else None, 1)
    dist.scatter(torch.empty(4), list(x) if RANK == 1 else None, 1)


class LosingAnElement(TorchDispatchMode):
    """A backend whose gather and scatter deliver a zero as the last element, on rank 1."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op in (torch.ops.c10d.gather_.default, torch.ops.c10d.scatter_.default) and RANK == 1:
            (result[-1] if isinstance(result, tuple) else result).wait()
            tensors_in(args[0])[-1][-1] = 0
        return result


def another_size_in_step_1():
    dist.all_reduce(torch.ones(3))
    current_attachment().controller.mark_step(None)
    dist.all_reduce(torch.ones(40))


def refused():
    """Return whether the caller got the backend's error. No gloo reduces floats bitwise."""
    try:
        dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND)
    except RuntimeError as error:
        return "BAND" in str(error)
    return False


def overlapped():
    """Have rank 0 send while its collective is running. Rank 1 joins that only afterwards."""
    x, token = torch.randn(9), torch.ones(1)
    if RANK == 1:
        dist.recv(token, 0)
        token.zero_()
    work = dist.all_reduce(x, async_op=True)
    if RANK == 0:
        dist.send(token, 1)
    work.wait()
    x.zero_()


def messages():
    """Pass messages around a ring: blocking, in a batch, and with tags that arrive in the other order."""
    following, previous = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    for length in (40_000, 5):
        x, received = torch.randn(length), torch.empty(length)
        batch = [dist.P2POp(dist.isend, x, following), dist.P2POp(dist.irecv, received, previous)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        received.zero_()
    if RANK == 0:
        for work in [dist.isend(torch.randn(3), 1, tag=tag) for tag in (1, 2)]:
            work.wait()
    elif RANK == 1:
        for tag in (2, 1):
            dist.recv(received := torch.empty(3), 0, tag=tag)
            received.sum()


class SwappingElements(TorchDispatchMode):
    """A backend whose sends on rank 0 swap the first two elements."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.c10d.send.default and RANK == 0:
            (x,) = args[0]
            args = ([torch.cat([x[:2].flip(0), x[2:]])], *args[1:])
        return op(*args, **kwargs or {})


def messages_across_steps():
    """Rank 1 receives each message before the step in which rank 0 sends it, as a stage of a server does."""
    for _ in range(3):
        if RANK == 1:
            current_attachment().controller.mark_step(None)
            dist.recv(x := torch.empty(4), 0)
            x.sum()
        elif RANK == 0:
            dist.send(torch.randn(4), 1)
            current_attachment().controller.mark_step(None)


def receive_left_running():
    """Rank 1 ends a step while its receive waits for a message that comes only after the barrier."""
    work = dist.irecv(torch.empty(4), 0) if RANK == 1 else None
    current_attachment().controller.mark_step(None)
    dist.barrier()
    if RANK < 2:
        work.wait() if RANK else dist.send(torch.randn(4), 1)


def unpaired_messages():
    if RANK == 0:
        dist.send(torch.randn(4), 1)
        for _ in range(2):
            dist.send(torch.randn(5), 2)
    elif RANK == 1:
        dist.recv(x := torch.empty(4, dtype=torch.int32), 0)
        x.sum()
    else:
        dist.recv(torch.empty(5))
        dist.recv(torch.empty(5), 0)


def asynchronous_reduce_scatter():
    dist.reduce_scatter_tensor(output := torch.empty(2), torch.randn(2 * SIZE), async_op=True).wait()
    output.sum()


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
    with fault or contextlib.nullcontext(), msprobe.attach(include="*10d*", **options) as session:
        outcome = work()
    dist.barrier()
    summary = session.summary
    findings = [(each.operator, each.status, each.message) for each in summary.findings]
    return {
        "checked": summary.checked,
        "ok": summary.ok,
        "errors": summary.errors,
        "findings": findings,
        "faults": summary.tally.capture_faults,
        "outcome": outcome,
    }


found = {
    "reductions": session_of(reductions, sample="all"),
    "reductions, averaged": session_of(reductions, Averaging(), sample="all"),
    "ddp, averaged": session_of(data_parallel, Averaging()),
    "lost element": session_of(gather_and_scatter, LosingAnElement(), sample="all"),
    "refused": session_of(refused),
    "overlapped": session_of(overlapped),
    "messages": session_of(messages),
    "messages, swapped": session_of(messages, SwappingElements()),
    "messages across steps": session_of(messages_across_steps, sample="all"),
    "receive left running": session_of(receive_left_running, sample="all"),
    "unpaired messages": session_of(unpaired_messages),
    "ddp": session_of(data_parallel, sample="all"),
    "ddp, plain": data_parallel(),
    "ddp, faulty": session_of(data_parallel, inject("F21")),
    "more steps": session_of(another_size_in_step_1, steps=[0] if RANK else [0, 1]),
    "other steps": session_of(lambda: dist.all_reduce(torch.ones(3)), steps=RANK),
}
if GLOO_HAS_FLAT_FORMS:
    found["scattered maximum"] = session_of(scattered_maximum)
    found["asynchronous reduce-scatter"] = session_of(asynchronous_reduce_scatter)
    found["F21"] = session_of(lambda: FAULTS["F21"].workload("cpu"), inject("F21"))
with_subgroup = partial(every_kind, dist.new_group([SIZE - 2, SIZE - 1]))
found |= {
    "every kind": session_of(with_subgroup),
    "every kind, whole": session_of(with_subgroup, sample="all"),
    "ddp beside a subgroup": session_of(data_parallel),
}
Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(found))
dist.destroy_process_group()
