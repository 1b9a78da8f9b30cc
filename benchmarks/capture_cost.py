"""Prints what one sliced capture costs, for every call of a training step. Needs transformers.

python benchmarks/capture_cost.py [--model llama] [--device cuda] [--kb 128] [--small] [--profile]

The times are those of the training thread, of `to_call`, and on a GPU those of the device.
"""

import argparse
import cProfile
import pstats
import random
import time
from collections import defaultdict
from functools import cache

import torch
from real_models import MODELS, Training
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import kernel_of
from msprobe_lite.capture.sampling.signature import signature_key
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.call import Call
from msprobe_lite.records.tree import tensors_in

kernel_for = cache(kernel_of)
# Keeps a GPU busy for about 10 ms, so that our launches are queued behind it and their events measure only the device.
SLEEP_CYCLES = 20_000_000


class Capturing(TorchDispatchMode):
    """Captures every call that computes, and adds up by operator: calls, bytes, and the three times."""

    def __init__(self, slice_bytes, profile=None, on_device=False):
        super().__init__()
        self.slice_bytes, self.profile, self.on_device, self.is_small = slice_bytes, profile, on_device, {}
        self.totals, self.rng = defaultdict(lambda: [0, 0, 0.0, 0.0, 0.0]), random.Random(0)
        # The device's time is measured once for each signature.
        self.device_seconds = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kernel, kwargs = kernel_for(op), kwargs or {}
        if kernel.skip_category:
            return op(*args, **kwargs)
        arguments, key = kernel.named_arguments(args, kwargs), signature_key(kernel.name, "", [*args, *kwargs.values()])
        device, total = devices.device_of(tensors_in(arguments), kwargs.get("device")), self.totals[kernel.name]
        if self.on_device and key in self.device_seconds:
            total[4] += self.device_seconds[key]
            return op(*args, **kwargs)
        earlier_seconds = total[4]
        sizes = {"threshold": self.slice_bytes, "slice_bytes": self.slice_bytes, "max_bytes": 32 << 20}
        budget = SliceBudget(**sizes, rng=self.rng, expect_small=self.is_small.get(key, False))
        options = {"kernel": kernel, "device": device, "blocking": False, "slicing": budget, "first_capture": False}
        header = Call(kernel.name)
        try:
            snapshot = self.timed(total, lambda: CallSnapshot(header, arguments, max_bytes=32 << 20, **options))
        except NotCapturable:
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        self.timed(total, lambda: snapshot.copy_outputs(result))
        self.is_small[key], self.device_seconds[key] = snapshot.is_small, total[4] - earlier_seconds
        devices.synchronize_stream(device)
        began = time.perf_counter()
        snapshot.to_call()
        total[3] += time.perf_counter() - began
        total[0], total[1] = total[0] + 1, total[1] + snapshot.nbytes
        return result

    def timed(self, total, work):
        if self.on_device:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(SLEEP_CYCLES)
            start.record()
        clock = time.perf_counter if torch.cuda.is_initialized() else time.thread_time
        began = clock()
        value = self.profile.runcall(work) if self.profile else work()
        total[2] += clock() - began
        if self.on_device:
            end.record()
            end.synchronize()
            total[4] += start.elapsed_time(end) / 1e3
        return value


def measure(training, mode):
    """Return the totals of the second of two steps."""
    for _ in range(2):
        mode.totals.clear()
        with mode:
            training.step()
    return mode.totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--kb", type=int, default=128, help="KiB for a slice")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    training, profile = Training(options.model, options.device, options.small), cProfile.Profile()
    training.step()
    totals = measure(training, Capturing(options.kb << 10, profile if options.profile else None))
    if options.device == "cuda":
        with Capturing(options.kb << 10, on_device=True) as mode:
            training.step()
        for name, total in totals.items():
            total[4] = mode.totals[name][4]
    rows = {"all": [sum(column) for column in zip(*totals.values(), strict=True)]}
    rows |= sorted(totals.items(), key=lambda item: -item[1][2])[:12]
    print(f"{'For each call:':<50}{'calls':>6}{'KiB':>8}{'thread us':>11}{'to_call us':>11}{'device us':>11}")
    for name, (calls, nbytes, *seconds) in rows.items():
        times = "".join(f"{each * 1e6 / max(calls, 1):>11.0f}" for each in seconds)
        print(f"{name[:49]:<50}{calls:>6}{nbytes / 1024 / max(calls, 1):>8.0f}{times}")
    if options.profile:
        pstats.Stats(profile).sort_stats("tottime").print_stats(45)


if __name__ == "__main__":
    main()
