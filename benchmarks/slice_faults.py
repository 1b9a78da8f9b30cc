"""In how many visits do slices of a given size find a fault in a call of Llama 1.1B's size?

python benchmarks/slice_faults.py [--device cuda] [--tokens 8192] [--visits 10]

A visit is a later one: only a matmul is screened. The column `correct` counts false alarms.
"""

import argparse
import random

import torch

from msprobe_lite.capture.kernel import kernel_of
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget
from msprobe_lite.compare.checking import check
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Status

aten = torch.ops.aten
SIZES = (128 << 10, 2 << 20)
# Each changes an output, given as a matrix.
FAULTS = {
    "correct": lambda y: y,
    "2% off": lambda y: y.mul_(1.02),
    "last row": lambda y: y[-1].zero_(),
    "last column": lambda y: y[:, -1].zero_(),
    "16x16 tile": lambda y: y[37:53, 401:417].zero_(),
}


def calls(tokens, device):
    def randn(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=device)

    hidden, wide = randn(4, tokens // 4, 2048), randn(tokens, 5632)
    yield "mm, forward", aten.mm.default, (hidden.flatten(0, 1), randn(5632, 2048).t())
    yield "mm, weight gradient", aten.mm.default, (wide.t(), hidden.flatten(0, 1))
    yield "mm over the vocabulary", aten.mm.default, (randn(tokens, 32000), randn(32000, 2048))
    yield "mul", aten.mul.Tensor, (hidden.float(), randn(*hidden.shape, dtype=torch.float32))
    yield "silu", aten.silu.default, (wide.view(4, -1, 5632),)
    yield "log_softmax", aten._log_softmax.default, (randn(tokens, 32000, dtype=torch.float32), 1, False)


def is_found(op, args, result, slice_bytes, seed):
    kernel = kernel_of(op)
    budget = SliceBudget(threshold=slice_bytes, slice_bytes=slice_bytes, max_bytes=32 << 20, rng=random.Random(seed))
    options = {"kernel": kernel, "device": result.device, "slicing": budget, "first_capture": False}
    call = CallSnapshot(Call(kernel.name), kernel.named_arguments(args, {}), **options).finish(result)
    return check(call, result.device).status is Status.ERROR


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--visits", type=int, default=10)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{'128 KiB / 2 MiB':<24}" + "".join(f"{name:>13}" for name in FAULTS))
    for name, op, args in calls(options.tokens, options.device):
        cells, correct = [], op(*args)
        for fault in FAULTS.values():
            result = correct.clone()
            fault(result.flatten(0, -2))
            found = (sum(is_found(op, args, result, size, seed) for seed in range(options.visits)) for size in SIZES)
            cells.append(" / ".join(map(str, found)))
        print(f"{name:<24}" + "".join(f"{cell:>13}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
