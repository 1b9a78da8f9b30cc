"""The trials of `values.py` that train for many steps: healthy pairs of runs, and faults that begin late."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, replace
from unittest import mock

import torch
from harness import captured
from torch import distributed, nn

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.records.codec.control import Hello, encode_message
from msprobe_lite.records.module_values import encode_values
from msprobe_lite.records.trace import TraceChunk, encode_trace
from msprobe_lite.report.diff.values.compare import compare_run_values
from msprobe_lite.report.diff.values.run_values import RunValues

WIDTH, CLASSES, BATCH, LENGTH, LATE_STEP = 32, 24, 16, 12, 20


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        every = torch.stack([expert(x) for expert in self.experts], -2).tanh()
        return x + (every.take_along_dim(chosen[..., None], -2) * shares[..., None]).sum(-2)


class Convolution(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(4, WIDTH), nn.ReLU())

    def forward(self, x):
        return super().forward(x.mT).mT


LAYERS = {
    "relu": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
    "transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True),
    "experts": Experts,
    "convolution": Convolution,
}


@dataclass(frozen=True)
class Job:
    """One training run. `fault` is a key of `FAULTS`."""

    model: str
    seed: int
    device: str = "cpu"
    steps: int = 60
    value_steps: int = 1
    rate: float = 1.0
    autocast: bool = False
    splits_sums: bool = False
    micro_batches: int = 1
    ranks: int = 1
    fault: str = ""


def _decay(model, _optimizer):
    for parameter in model.parameters():
        parameter.data.mul_(0.99)


def _halve_rate(_model, optimizer):
    optimizer.param_groups[0]["lr"] /= 2


def _double_gradient(model, _optimizer):
    model[-1].weight.register_hook(lambda gradient: 2 * gradient)


def _zero_channels(model, _optimizer):
    model[2].register_forward_hook(lambda _module, _args, y: y * (torch.arange(WIDTH, device=y.device) % 2))


# What happens before `LATE_STEP`, and whether it happens before each later step too.
FAULTS = {
    "another schedule": (_halve_rate, False),
    "another data order": (lambda *_: None, False),
    "a weight decay that no setting shows": (_decay, True),
    "a doubled gradient": (_double_gradient, False),
    "half of a layer's channels zeroed": (_zero_channels, False),
}
# The change to both runs, and that to the new one.
HEALTHY = {
    "another order of summation": ({}, {"splits_sums": True}),
    "fp32 against bf16 autocast": ({}, {"autocast": True}),
    "bf16 autocast, another order": ({"autocast": True}, {"splits_sums": True}),
    "bf16 autocast, module values in 30 steps": ({"value_steps": 30, "steps": 30}, {"autocast": True}),
    "chaotic, fp32": ({"rate": 30.0, "steps": 300}, {"splits_sums": True}),
    "chaotic, module values in 30 steps": ({"rate": 30.0, "value_steps": 30, "steps": 30}, {"splits_sums": True}),
    "chaotic, fp32 against bf16 autocast": ({"rate": 30.0, "steps": 100}, {"autocast": True}),
    "two micro-batches against one": ({}, {"micro_batches": 2, "autocast": True}),
    "DDP against one process": ({}, {"ranks": 2}),
}


@contextlib.contextmanager
def recorded(model, steps, client="client"):
    """Yield a list that gets the bodies for `RunValues.from_bodies`, with module values in these steps."""
    bodies = [encode_message(Hello(client, "job"))]

    def add(record, numbers):
        bodies.append(encode_trace(record, 1) if isinstance(record, TraceChunk) else encode_values(record, numbers, 1))

    with captured([model], CaptureOptions(steps=steps, include=("Step.values",)), add):
        yield bodies


def _linear_in_two_halves(x, weight, bias=None, *, linear=nn.functional.linear):
    (x0, x1), (weight0, weight1) = x.chunk(2, -1), weight.chunk(2, -1)
    return linear(x0, weight0) + linear(x1, weight1, bias)


def train(job, rank=0):
    """Return the bodies of one rank."""
    torch.manual_seed(job.seed)
    layers = (LAYERS[job.model]() for _ in range(3))
    model = nn.Sequential(nn.Embedding(CLASSES, WIDTH), *layers, nn.Linear(WIDTH, CLASSES)).to(job.device)
    tokens, answers = torch.randint(CLASSES, (job.steps + 1, BATCH, LENGTH)), torch.randint(CLASSES, (CLASSES, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3 * job.rate)
    if job.seed % 2:
        optimizer = torch.optim.SGD(model.parameters(), 0.02 * job.rate**0.8, momentum=0.9)
    wrapped = nn.parallel.DistributedDataParallel(model) if job.ranks > 1 else model
    splitting = mock.patch.object(nn.functional, "linear", _linear_in_two_halves)
    with (
        recorded(wrapped, range(job.value_steps), str(rank)) as bodies,
        splitting if job.splits_sums else contextlib.nullcontext(),
    ):
        for step in range(job.steps):
            if job.fault and (step == LATE_STEP or (step > LATE_STEP and FAULTS[job.fault][1])):
                FAULTS[job.fault][0](model, optimizer)
            batch = tokens[step + (job.fault == "another data order" and step >= LATE_STEP)]
            for x in batch.chunk(job.ranks)[rank].chunk(job.micro_batches):
                labels = answers[x, x.roll(1, 1) % 2].to(job.device)
                with torch.autocast(job.device, torch.bfloat16, enabled=job.autocast):
                    loss = nn.functional.cross_entropy(wrapped(x.to(job.device)).flatten(0, 1), labels.flatten())
                (loss / job.micro_batches).backward()
            optimizer.step()
            optimizer.zero_grad()
    return bodies


def _train_rank(rank, job, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=job.ranks)
    torch.save(train(job, rank), f"{folder}/{rank}")
    distributed.destroy_process_group()


def values_of(job):
    """Run a job, and return the input of a comparison."""
    if job.ranks == 1:
        return RunValues.from_bodies([train(job)])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_train_rank, (job, folder), job.ranks)
        return RunValues.from_bodies([torch.load(f"{folder}/{rank}") for rank in range(job.ranks)])


def trials(model, device, seed):
    """Yield a label, an outcome, whether that is expected, and the `ValuesDiff` for each pair of runs."""
    olds = {}

    def compared(old, **change):
        olds[old] = olds.get(old) or values_of(old)
        return compare_run_values(olds[old], values_of(replace(old, device=device, **change)))

    for name, (both, change) in HEALTHY.items():
        if "ranks" not in change or (device != "npu" and seed < 2):  # the simulated NPU has no DDP
            diff = compared(Job(model, seed, **both), **change)
            yield (
                f"healthy, {name}",
                ("agree", "differ", "could not compare")[diff.exit_status],
                diff.exit_status != 1,
                diff,
            )
    for fault in FAULTS:
        for precision in ("fp32", "bf16"):
            diff = compared(Job(model, seed), fault=fault, autocast=precision == "bf16", splits_sums=True)
            outcome = ("agree", "differ", "could not compare")[diff.exit_status]
            if diff.exit_status == 1:
                outcome = (
                    "differ in that step"
                    if diff.first.step == LATE_STEP
                    else "differ later"
                    if diff.first.step > LATE_STEP
                    else "differ too early"
                )
            yield f"{fault}, {precision}", outcome, outcome in ("differ in that step", "differ later"), diff
