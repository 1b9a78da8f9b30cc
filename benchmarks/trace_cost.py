"""Measures what the trace and the gradient check add to an ordinary step, on the host and in kernels.

python benchmarks/trace_cost.py --device cuda
"""

import argparse
import statistics
import time

import torch
from harness import captured
from torch import nn
from torch.profiler import ProfilerActivity, profile

from msprobe_lite.capture.options import CaptureOptions

VOCABULARY, WIDTH, LAYERS = 32000, 32, 24
EXCLUDED = {
    "neither": ("Step.gradients", "Step.values"),
    "the gradient check": ("Step.values",),
    "the check and the trace": (),
}


class Decoder(nn.Module):
    """Has the tensors of a Llama, and computes almost nothing, so that our own time stands out."""

    def __init__(self):
        super().__init__()
        parts = [[*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(7)), nn.LayerNorm(WIDTH)] for _ in range(LAYERS)]
        self.layers = nn.ModuleList(map(nn.ModuleList, parts))
        self.register_buffer("logits", torch.randn(1, 1, VOCABULARY).bfloat16())

    def forward(self, input_ids, attention_mask, position_ids):
        return {"logits": self.logits}


class NoUpdate(torch.optim.Optimizer):
    def step(self):
        pass


def steps_of(device):
    """Return a model, and by name a function that makes one step with it."""
    model, tokens = Decoder().to(device), torch.ones(1, 1, dtype=torch.int64, device=device)
    loss, optimizers = torch.ones((), device=device, requires_grad=True), []
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)

    def decode():
        with torch.no_grad():
            model(input_ids=tokens, attention_mask=tokens, position_ids=tokens)

    def train():
        optimizers.extend([] if optimizers else [NoUpdate(model.parameters(), {"lr": 0.1})])
        model(input_ids=tokens, attention_mask=tokens, position_ids=tokens)
        loss.backward()
        optimizers[0].step()

    return model, {"a decoded token": decode, "a training step": train}


def cost(device, kind, excluded, count):
    """Return the host's microseconds and the operator calls of one step."""
    model, steps = steps_of(device)
    with captured([model], CaptureOptions(steps=[0], exclude=excluded), lambda *_: None):
        for _ in range(20):
            steps[kind]()
        began = time.thread_time()
        for _ in range(count):
            steps[kind]()
        seconds = time.thread_time() - began
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            for _ in range(16):
                steps[kind]()
    calls = sum(event.name.startswith("aten::") and not event.cpu_parent for event in profiler.events())
    return 1e6 * seconds / count, calls / 16


def main():
    """Print the median of several rounds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    for kind in ("a decoded token", "a training step"):
        rounds = [[cost(options.device, kind, each, options.steps) for each in EXCLUDED.values()] for _ in range(3)]
        for position, name in [*enumerate(EXCLUDED)][1:]:
            time_us, calls = (statistics.median(each[position][n] - each[0][n] for each in rounds) for n in (0, 1))
            print(f"{kind}, with {name}: {time_us:.0f} us more on the host, and {calls:.1f} more operator calls")


if __name__ == "__main__":
    main()
