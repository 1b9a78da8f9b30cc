"""Measures what recovering attention's dropout mask adds to the capture of one call, on a GPU at GPT-2's sizes.

python benchmarks/attention_dropout.py
"""

import random
import statistics
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture.kernel import kernel_of
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget
from msprobe_lite.records.call import Call

BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


class AttentionCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, kernel = op(*args, **kwargs or {}), kernel_of(op)
        if kernel.spec.attention:
            self.calls.append((kernel, kernel.named_arguments(args, kwargs or {}), result))
        return result


def calls_of(backend, rate):
    projected = torch.randn(8, 1024, 3, 12, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(backend), AttentionCalls() as mode:
        inputs = projected.permute(2, 0, 3, 1, 4)
        output = torch.nn.functional.scaled_dot_product_attention(*inputs, dropout_p=rate, is_causal=True)
        output.backward(torch.randn_like(output))
    return mode.calls


def cost(kernel, arguments, result, seed):
    """Return the host's and the device's milliseconds for one capture, and the device's extra MB."""
    budget = SliceBudget(threshold=128 << 10, slice_bytes=128 << 10, max_bytes=64 << 20, rng=random.Random(seed))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before, options = torch.cuda.memory_allocated(), {"blocking": False, "slicing": budget, "first_capture": False}
    torch.cuda._sleep(20_000_000)  # the host gets ahead of the device, so the events time the device alone
    start.record()
    began = time.perf_counter()
    snapshot = CallSnapshot(Call(kernel.name), arguments, kernel=kernel, device=result[0].device, **options)
    snapshot.copy_outputs(result)
    host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return 1e3 * host, start.elapsed_time(end), (torch.cuda.max_memory_allocated() - before) / 1e6


def main():
    for backend in BACKENDS:
        for calls in zip(calls_of(backend, 0.0), calls_of(backend, 0.125), strict=True):
            print(calls[0][0].name)
            for label, call in zip(("without dropout", "with dropout"), calls, strict=True):
                with torch.no_grad():
                    medians = map(statistics.median, zip(*(cost(*call, seed) for seed in range(21)), strict=True))
                print("  {:16} host {:.2f} ms, device {:.2f} ms, {:.0f} MB".format(label, *medians))


if __name__ == "__main__":
    main()
