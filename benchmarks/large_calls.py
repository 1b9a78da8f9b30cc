"""Checks calls of real size with the default limits, and prints any that has no verdict or is slow. Needs transformers.

python benchmarks/large_calls.py --device cuda

The first call of each signature is captured, and checked on one CPU thread. It exits 1 if a call is a SKIP or an error.
"""

import argparse
import random
import sys
import time
from collections import Counter

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import kernel_of
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.sampling.signature import signature_key
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget
from msprobe_lite.compare.checking import check
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.slicing.plan import NotSliceable
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Status

OPTIONS = CaptureOptions()


class FirstCalls(TorchDispatchMode):
    """Keeps the first call of each signature that computes."""

    def __init__(self, device):
        super().__init__()
        self.device, self.calls = device, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kernel, kwargs = kernel_of(op), kwargs or {}
        key = signature_key(kernel.name, "forward", (*args, *kwargs, *kwargs.values()))
        if kernel.skip_category or key in self.calls:
            return op(*args, **kwargs)
        size, header = OPTIONS.slice_bytes, Call(kernel.name, device=devices.describe(self.device))
        budget = SliceBudget(threshold=size, slice_bytes=size, max_bytes=OPTIONS.call_bytes, rng=random.Random(0))
        options = {"kernel": kernel, "device": self.device, "max_bytes": budget.max_bytes, "slicing": budget}
        results = []
        try:
            snapshot = CallSnapshot(header, kernel.named_arguments(args, kwargs), **options)
            results.append(op(*args, **kwargs))
            self.calls[key] = snapshot.finish(results[0])
        except (NotCapturable, NotSliceable) as error:
            self.calls[key] = Call(kernel.name, skip_reason=str(error))
        return results[0] if results else op(*args, **kwargs)


def training(tokens, foreach):
    """Return a step of one Llama layer of the 1.1B model's width, with gradient clipping."""

    def step(shrink):
        sizes = {"hidden_size": 2048 // shrink, "intermediate_size": 5632 // shrink, "vocab_size": 32000 // shrink}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_key_value_heads=4, use_cache=False)
        model, batch = transformers.LlamaForCausalLM(config), torch.randint(config.vocab_size, (1, tokens // shrink))
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
        torch.optim.AdamW(model.parameters(), foreach=foreach).step()

    return step


def reductions(shrink):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x = (torch.randn(16411 // shrink, 4099) / 16).to(dtype)
        for name in ("sum", "mean", "var", "std", "norm", "amax", "min", "aminmax", "argmax", "count_nonzero"):
            getattr(x, name)()
        (
            x.isfinite().all(),
            x.isnan().any(),
            x.float().logsumexp((0, 1)),
            x.flatten() @ x.flatten().roll(1),
            x.equal(x.clone()),
        )
        (
            torch.full_like(x, 0.1).mean(),
            functional.layer_norm(x, x.shape[1:]).mean(),
            x.float().norm(1),
            x.t()[1:].norm(),
        )


def losses(shrink):
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(max(64 // shrink, 2), 3, 512, 512, dtype=dtype, requires_grad=True)
        for loss in (functional.mse_loss, functional.l1_loss, functional.binary_cross_entropy_with_logits):
            loss(x, torch.rand_like(x)).backward()
        functional.logsigmoid(x).mean().backward()
    scores = torch.randn(16384 // shrink, 8000, requires_grad=True)
    target = torch.randint(8000, (len(scores),))
    functional.cross_entropy(scores, target, torch.rand(8000)).backward()
    scores[torch.arange(len(scores)), target].sum().backward()
    scores[target < 1200].sum().backward()
    speech = torch.randn(400 // shrink, 32, 5000, requires_grad=True)
    lengths = torch.full((32,), len(speech)), torch.full((32,), len(speech) // 8)
    functional.ctc_loss(speech.log_softmax(2), torch.randint(1, 5000, (32, len(speech) // 8)), *lengths).backward()


def selections(shrink):
    x = torch.randn(20_000_003 // shrink)
    labels = (x.abs() * 30).long()
    x.sort(), x.topk(1000), x.cumsum(0), (x > 0).cumsum(0), labels.bincount(), (x > 1).nonzero(), x[x > 0]
    labels.unique(return_inverse=True, return_counts=True), torch.cat([x, x]), torch.bucketize(x, x[:99].sort().values)
    text = torch.randn(1, 16384 // shrink, 2048, requires_grad=True)
    is_image = (torch.rand(text.shape[:2]) > 0.5)[..., None].expand_as(text)
    text.masked_scatter(is_image, text.flip(1)).sum().backward()
    torch.ones(16384 // shrink, 16384, dtype=torch.bool).triu_(1)
    torch.multinomial(torch.randn(256 // shrink, 151936).softmax(-1), 1)
    for mode in ("sum", "mean", "max"):
        bags = nn.EmbeddingBag(1_000_000 // shrink, 64, mode=mode)
        bags(torch.randint(bags.num_embeddings, (8192 // shrink, 20))).square().sum().backward()


def images(shrink):
    x = torch.randn(32 // shrink, 64, 128, 128, requires_grad=True)
    grid = (torch.rand(len(x), 128, 128, 2) * 2 - 1).requires_grad_()
    outputs = functional.pixel_shuffle(x, 2), functional.unfold(x, 2), torch.fft.irfft2(torch.fft.rfft2(x))
    for output in (*outputs, functional.grid_sample(x, grid, align_corners=False), nn.PReLU(64)(x)):
        output.backward(torch.randn_like(output))


def convolutions(shrink):
    """Run the first layers of a ResNet on a batch of ImageNet's size."""
    stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    x = torch.randn(256 // shrink, 3, 224, 224)
    with torch.autocast(x.device.type, torch.bfloat16):
        output = nn.Conv2d(64, 64, 3, padding=1)(stem(x))
    output.backward(torch.randn_like(output))


WORKLOADS = {
    "16,384 tokens": training(16384, foreach=False),
    "65,536 tokens": training(65536, foreach=True),
    **{workload.__name__: workload for workload in (reductions, losses, selections, images, convolutions)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this power of two, at most 16")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    statuses = Counter()
    for name in options.workloads:
        with options.device, FirstCalls(options.device) as captured:
            WORKLOADS[name](options.shrink)
        counts, seconds = Counter(), {}
        for call in captured.calls.values():
            began = time.thread_time()
            result = check(call)
            seconds[time.thread_time() - began] = call.op
            counts[result.status] += 1
            if result.status is not Status.PASS:
                print(f"  {result.status.label} {call.op}: {result.message}")
        verdicts = ", ".join(f"{count} {status.label}" for status, count in counts.items())
        print(f"{name}: {verdicts}; the slowest took {max(seconds):.2f} s, {seconds[max(seconds)]}", flush=True)
        statuses += counts
    sys.exit(bool(statuses[Status.SKIP] or statuses[Status.ERROR]))


if __name__ == "__main__":
    main()
