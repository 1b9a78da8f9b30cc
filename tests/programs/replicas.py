"""Trains small models on two gloo ranks, in faulty and in healthy ways, and prints what the server would find in each.

python replicas.py FOLDER [CASE...]
"""

import contextlib
import gc
import json
import sys
import warnings
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as with_gradients
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.records.invariants import SAMPLES_ARGUMENT, Invariant, WeightSamples
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Status
from msprobe_lite.service.runs.replicas.comparison import ReplicaComparison

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def named(**modules):
    model = nn.Sequential()
    for name, module in modules.items():
        model.add_module(name, module)
    return model


def plain():
    return named(proj=nn.Linear(16, 16), batch=nn.BatchNorm1d(16), norm=nn.LayerNorm(16), head=nn.Linear(16, 16))


def own(make):
    """Build something from a seed that differs between the ranks."""
    with torch.random.fork_rng():
        torch.manual_seed(torch.randint(1000, ()).item() + 1000 * dist.get_rank())
        return make()


def batch(split=True):
    return torch.randn(2, 8, 16)[dist.get_rank() * split]


def train(model, summed=lambda name: True, *, steps=6, lr=0.05, forward=None, split=True, before=None, after=None):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for step in range(steps):
        optimizer.zero_grad()
        ((forward or model)(batch(split)) - batch(split)).square().mean().backward()
        sum_over_ranks([weight.grad for name, weight in model.named_parameters() if summed(name)])
        if before:
            before(step)
        optimizer.step()
        if after:
            after(step)


def sum_over_ranks(tensors):
    if tensors:
        dist.all_reduce(flat := torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


def nothing(name):
    return False


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def split_layers(**middle):
    column = own(lambda: nn.Linear(16, 8))
    nn.init.zeros_(column.bias)
    return {"column": column, **middle, "row": own(lambda: nn.Linear(8, 16, bias=False))}


def exchange(x):
    return with_gradients.all_to_all_single(torch.empty_like(x), x.contiguous())


def average(weights):
    sum_over_ranks([weight.data.div_(2) for weight in weights])


@case
def norm_not_summed():
    train(plain(), lambda name: not name.startswith("norm"), steps=20)


@case
def all_summed():
    train(plain())


def sequence_parallel(summed):
    gather = Apply(lambda x: torch.cat(with_gradients.all_gather(x)))
    scatter = Apply(lambda x: Sum.apply(x).chunk(2)[dist.get_rank()])
    train(named(norm=nn.LayerNorm(16), gather=gather, **split_layers(inner=nn.LayerNorm(8)), scatter=scatter), summed)


@case
def sequence_parallel_norm_not_summed():
    sequence_parallel(nothing)


@case
def sequence_parallel_with_a_split_norm():
    sequence_parallel(lambda name: name.startswith("norm"))


@case
def norm_of_each_head_not_summed():
    heads = named(split=Apply(lambda x: x.view(1, 8, 2, 4)), q_norm=nn.LayerNorm(4), join=Apply(lambda x: x.view(8, 8)))
    train(named(**split_layers(heads=heads), total=Apply(Sum.apply)), nothing, split=False)


@case
def shards_from_one_seed():
    part = Apply(lambda x: x.chunk(2, -1)[dist.get_rank()])
    shards = named(part=part, norm=nn.LayerNorm(8), row=nn.Linear(8, 16), total=Apply(Sum.apply))
    train(named(shards=shards, norm=nn.LayerNorm(16)), nothing, split=False)


@case
def models_that_exchange_their_outputs():
    model = plain()

    def forward(x):
        dist.all_reduce(peers := (y := model(x)).detach().clone())
        return y + 0.1 * peers

    train(model, nothing, forward=forward)


def mixture(summed):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj, self.router = nn.Linear(16, 16), nn.Linear(16, 16)
            self.closing = nn.LayerNorm(16)
            self.local = named(norm=nn.LayerNorm(16), up=nn.Linear(16, 16))

        def forward(self, x):
            x = self.proj(x)
            return self.router(x).sigmoid() * self.closing(exchange(self.local(exchange(x))))

    train(Mixture(), summed)


@case
def router_not_summed():
    mixture(lambda name: name.startswith(("proj", "closing")))


@case
def norm_after_the_experts_not_summed():
    mixture(lambda name: name.startswith(("proj", "router")))


@case
def experts_from_one_seed():
    mixture(lambda name: not name.startswith("local"))


@case
def reduction_stops_later():
    steps = []
    train(plain(), lambda name: len(steps) < 9 or name != "head.weight", steps=16, after=steps.append)


@case
def clipped_by_each_ranks_norm():
    model = plain()
    model.shard = own(lambda: nn.Linear(16, 16))
    clip = lambda step: nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # noqa: E731
    train(model, lambda name: not name.startswith("shard"), before=clip)


@case
def other_learning_rate():
    train(plain(), lr=0.05 * (1 + dist.get_rank()))


@case
def not_broadcast():
    train(own(plain))


@case
def wrapper_bypassed():
    wrapper = DistributedDataParallel(plain())
    train(wrapper.module, nothing)


@case
def wrapped():
    train(DistributedDataParallel(own(plain)), nothing)


@case
def wrapped_with_local_steps():
    wrapper = DistributedDataParallel(plain())
    with wrapper.no_sync():
        train(wrapper, nothing)


@case
def independent_models():
    train(plain(), nothing, steps=20)


@case
def learning_rates_compared_on_one_batch():
    train(plain(), nothing, lr=0.05 * (1 + dist.get_rank()), split=False)


@case
def local_sgd():
    model = plain()
    train(model, nothing, steps=20, after=lambda step: step % 5 == 4 and average(model.parameters()))


@case
def norms_averaged_now_and_then():
    model = plain()
    after = lambda step: step % 4 == 3 and average(model.norm.parameters())  # noqa: E731
    train(model, lambda name: not name.startswith("norm"), steps=23, after=after)


@case
def gathered_before_the_next_pass():
    model = plain()

    def forward(x):
        for number, weight in enumerate(model.parameters()):
            dist.broadcast(weight.data, number % 2)
        return model(x)

    def keep_own(step):
        for weight in [*model.parameters()][1 - dist.get_rank() :: 2]:
            weight.grad = None

    train(model, forward=forward, before=keep_own)


@case
def weights_sharded_by_hand():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x * torch.cat(with_gradients.all_gather(self.weight * 1))

    train(named(scale=Scale(), head=nn.Linear(16, 16)), lambda name: name.startswith("head"))


@case
def saved_buffer_filled_by_a_collective():
    class Prefetch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(total := x.detach().clone())
            ctx.work = dist.all_reduce(total, async_op=True)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            ctx.work.wait()
            return grad * ctx.saved_tensors[0]

    train(named(proj=nn.Linear(16, 16), prefetch=Apply(Prefetch.apply)), steps=2)


@case
def gradients_differ_by_rounding():
    model = named(proj=nn.Linear(16, 16), batch=nn.BatchNorm1d(16), head=nn.Linear(16, 16))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        rows = batch(split=False)[own(lambda: torch.randperm(8))]
        (model(rows) - rows).square().mean().backward()
        dist.all_reduce(model.head.weight.grad)
        optimizer.step()


def pipeline(sums_tied):
    rank, table = dist.get_rank(), torch.randn(16, 16) / 4
    block = named(proj=nn.Linear(16, 16), norm=nn.LayerNorm(16))
    model = (
        named(block=block, head=nn.Linear(16, 16, False)) if rank else named(table=nn.Embedding(16, 16), block=block)
    )
    tied = (model.head if rank else model.table).weight
    tied.data.copy_(table)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        optimizer.zero_grad()
        tokens, passed = torch.randint(16, (8,)), torch.empty(8, 16)
        if rank:
            dist.recv(passed, 0)
            nn.functional.cross_entropy(model(passed.requires_grad_()), tokens).backward()
            dist.send(passed.grad, 0)
        else:
            dist.send((hidden := model(tokens)).detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        if sums_tied:
            dist.all_reduce(tied.grad)
        optimizer.step()


@case
def tied_across_stages_not_summed():
    pipeline(False)


@case
def stages_from_one_seed():
    pipeline(True)


@case
def updated_without_an_optimizer():
    model = plain()
    for _ in range(6):
        model.zero_grad()
        (model(batch()) - batch()).square().mean().backward()
        for name, weight in model.named_parameters():
            if name != "head.bias":
                dist.all_reduce(weight.grad)
            weight.data -= 0.05 * weight.grad


class Sink(list):
    suspects, backlog = {}, 0

    def has_room(self, nbytes):
        return True

    def send(self, call):
        self.append(call)


def run_rank(rank, folder, names):
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    sent = {}
    for name in names:
        torch.manual_seed(0)
        controller = CaptureController(
            [], CaptureOptions(include=("Invariant.*",), overhead=1e-6), sink := Sink(), lambda: None
        )
        with contextlib.ExitStack() as stack:
            controller.start()
            stack.callback(controller.finish)
            stack.callback(controller.stop)
            CASES[name]()
        assert not controller.tally().capture_faults
        assert all(call.op == Invariant.REPLICAS.op for call in sink), [call.verdict.message for call in sink]
        sent[name] = [(call.origin.step, call.arguments[SAMPLES_ARGUMENT]) for call in sink]
    Path(folder, f"{rank}.json").write_text(json.dumps(sent))
    dist.destroy_process_group()


def errors_of(name, ranks):
    comparison = ReplicaComparison()
    for rank, sent in enumerate(ranks):
        assert sent[name]
        for step, text in sent[name]:
            samples = msgspec.json.decode(text, type=WeightSamples)
            if (result := comparison.add_samples("", str(rank), Origin(rank, step), samples)).status is Status.ERROR:
                yield result.message


if __name__ == "__main__":
    folder, names = sys.argv[1], sys.argv[2:] or [*CASES]
    # The first optimizer imports much, and each case searches all objects for DDP. This spares the ranks both.
    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()
    torch.multiprocessing.start_processes(run_rank, (folder, names), nprocs=2, start_method="fork")
    ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]
    print(json.dumps({name: [*errors_of(name, ranks)] for name in names}, indent=1))
