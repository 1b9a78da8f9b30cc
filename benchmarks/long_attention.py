"""Trains one attention layer on long sequences under `attach`, and prints what has no verdict and the longest check.

The run is recorded, and each call is then checked on one CPU thread, as a worker checks it.

python benchmarks/long_attention.py --device cuda --tokens 16384 65536
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from harness import start_worker
from torch import nn

import msprobe_lite as msprobe
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.records.codec.envelope import BodyKind, read_prefix
from msprobe_lite.records.result import Status
from msprobe_lite.transport.recording import read_bodies


class Layer(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.heads, self.dropout = (options.heads, options.key_heads, options.key_heads), options.dropout
        hidden = options.heads * options.width
        self.project, self.out = nn.Linear(hidden, sum(self.heads) * options.width), nn.Linear(hidden, hidden)

    def forward(self, x):
        inputs = self.project(x).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2).split(self.heads, 1)
        grouped = {"enable_gqa": True} if self.heads[0] != self.heads[1] else {}
        mixed = nn.functional.scaled_dot_product_attention(*inputs, dropout_p=self.dropout, is_causal=True, **grouped)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def record(options, tokens, folder):
    torch.manual_seed(0)
    layer = Layer(options).to(options.device, torch.bfloat16)
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
    x = torch.randn(options.batch, tokens, layer.out.in_features, device=options.device, dtype=torch.bfloat16)
    with msprobe.attach(layer, record=folder):
        for _ in range(options.steps):
            optimizer.zero_grad()
            layer(x).float().square().mean().backward()
            optimizer.step()


def checked(folder):
    """Yield each recorded call's result, its CPU seconds and its bytes."""
    for body in (body for recording in Path(folder).rglob("*.msprobe") for body in read_bodies(recording)):
        if read_prefix(body).kind is BodyKind.CALL:
            began = time.thread_time()
            yield check(decode_call(body)), time.thread_time() - began, len(body)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 65536])
    for name, default in {"batch": 1, "heads": 32, "key-heads": 4, "width": 64, "dropout": 0.0, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    start_worker()
    for tokens in options.tokens:
        with tempfile.TemporaryDirectory() as folder:
            record(options, tokens, folder)
            rows = list(checked(folder))
        attention = [row for row in rows if lookup(row[0].op).attention]
        skipped = [sum(result.status is Status.SKIP for result, *_ in each) for each in (attention, rows)]
        print(f"{tokens:,} tokens: no verdict for {skipped[0]} of {len(attention)} attention calls, ", end="")
        print(f"and {skipped[1]} of all {len(rows)}; the longest call took {max(row[1] for row in rows):.2f} s")
        for op in dict.fromkeys(result.op for result, *_ in attention):
            seconds, sizes = zip(*(row[1:] for row in attention if row[0].op == op), strict=True)
            print(f"  {op}: median {statistics.median(seconds):.3f} s, {statistics.median(sizes) / 1e6:.2f} MB", end="")
            print(f"; at most {max(seconds):.3f} s, {max(sizes) / 1e6:.2f} MB")
        for result, *_ in rows:
            if result.status is not Status.PASS:
                print(f"  {result.status.label} {result.op}: {result.message}")


if __name__ == "__main__":
    main()
