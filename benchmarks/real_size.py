"""What a full step costs and finds in models of real size. `always_on.py` measures the first step and the windows.
Needs transformers.

python benchmarks/real_size.py --model llama --device cuda --check-on cpu
"""

import argparse
import copy
import cProfile
import math
import pstats
import random
import statistics
import sys
import time
from collections import Counter

import torch
from always_on import extra_memory, memory, rows_of, timed
from harness import body_of, capturing
from real_models import MODELS, Training
from servers import serving
from torch.utils._python_dispatch import TorchDispatchMode

import msprobe_lite as msprobe
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.testing import FAULTS, inject

# The catalogue's faults that fire on every call of an operator which the model uses.
APPLYING = {"gpt2": ["F03", "F06", "F08", "F12", "F15", "F15b"], "llama": ["F03", "F08", "F12"]}


def checked_steps(training, server, options):
    """Every other step checked, which shows a leak sooner."""
    memory()
    plain = statistics.median(timed(training, 3))
    before = memory()
    with msprobe.attach(training.model, **server, steps=range(0, 10**4, 2)) as session:
        timed(training, options.trials // 4 * 2)
        early = extra_memory(before)
        seconds = timed(training, options.trials // 4 * 18)[::2]
        late = extra_memory(before)
        if options.profile:
            with cProfile.Profile() as profile, torch.autograd.set_multithreading_enabled(False):
                timed(training, 3)
            pstats.Stats(profile).sort_stats("tottime").print_stats(45)
    print(f"many checked steps: {statistics.median(seconds) / plain:.2f}x; {session.summary.errors} errors")
    print(f"memory after {options.trials // 4}: {early}; after ten times as many: {late}")


class Corrupting(TorchDispatchMode):
    """`corrupt` is given each operator that computes and its first floating output, and the count of those so far."""

    def __init__(self, device):
        super().__init__()
        self.device, self.count, self.corrupt = device, 0, lambda op, output, count: None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        output = args[0] if result is None and args else result
        output = output[0] if isinstance(output, list | tuple) and output else output
        is_float = isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel()
        if is_float and output.device.type == self.device and lookup(op).computes:
            self.count += 1
            self.corrupt(op, output, self.count)
        return result


def tile(training, server, options):
    chance, vocabulary = random.Random(0), training.model.config.vocab_size

    def zero_a_tile(op, output, _count):
        if op is torch.ops.aten.mm.default and output.shape[1] == vocabulary:
            row, column = (chance.randrange(size - 15) for size in output.shape)
            output[row : row + 16, column : column + 16] = 0

    steps = range(1, 2 * options.trials, 2)  # each has an ordinary step before it, and so its usual allowance
    with Corrupting(training.device) as device, msprobe.attach(training.model, **server, steps=steps) as session:
        device.corrupt = zero_a_tile
        timed(training, 2 * options.trials)
    wrong = [row for row in rows_of(session) if row["status"] == "error"]
    found = {row["Step"] for row in wrong if row["Module"] == "lm_head" and row["Phase"] == "forward"}
    print(f"tile: an error in {len(found)} of {options.trials} checked steps, {len(wrong)} errors in all")


def nan(training, server, options):
    chance, corrupted = random.Random(0), {}
    saved = copy.deepcopy([training.model.state_dict(), training.optimizer.state_dict()])
    with Corrupting(training.device) as device:
        training.step()
        calls = device.count
        with msprobe.attach(training.model, **server, steps=range(0, 2 * options.trials, 2)) as session:
            for trial in range(options.trials):
                device.count, target = 0, chance.randrange(calls) + 1

                def corrupt(op, output, count, step=2 * trial, target=target):
                    if count == target:
                        output[tuple(map(chance.randrange, output.shape))] = math.nan
                        corrupted[step] = str(op)

                session.step(2 * trial)
                device.corrupt = corrupt
                training.step()
                session.step(2 * trial + 1)
                device.corrupt = lambda *_: None
                training.model.load_state_dict(saved[0])
                training.optimizer.load_state_dict(copy.deepcopy(saved[1]))
    rows = [row for row in rows_of(session) if row["status"] == "error" or "first appears" in row["Message"]]
    named = {step: {row["Operator"] for row in rows if int(row["Step"]) == step} for step in corrupted}
    right = sum(named[step] == {op} for step, op in corrupted.items())
    others = {step: (op, named[step]) for step, op in corrupted.items() if named[step] != {op}}
    print(f"NaN: that call, and no other, named in {right} of {len(corrupted)} checked steps {others or ''}")


def faults(training, server, options):
    for key in APPLYING[options.model]:
        with inject(key), msprobe.attach(training.model, **server) as session:
            training.step()
        blamed = {name.partition(".")[2] for name in session.summary.wrong_operators}
        print(f"{key}: {'found' if blamed and blamed <= FAULTS[key].operators else 'MISSED'} {sorted(blamed)}")


def bare_mode(training, _server, _options):
    """What torch itself costs under any dispatch mode."""

    class Bare(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    memory()
    plain = statistics.median(timed(training, 3))
    before = memory()
    with Bare():
        seconds = statistics.median(timed(training, 3))
    print(f"under a mode that only forwards: {seconds / plain:.2f}x; {extra_memory(before)}")


def checking(training, _server, _options):
    """How fast this device checks a first step's calls, from their bytes."""
    with capturing(training.model, step_bytes=10**9) as calls:
        training.step()
    bodies = [bytearray(body_of(call)) for call in calls]
    for _ in range(2):  # the first round loads the kernels
        began = time.perf_counter()
        results = [check(decode_call(body), training.device) for body in bodies]
        seconds = time.perf_counter() - began
    print(
        f"checking: {len(bodies)} calls, {sum(map(len, bodies)) / 1e6:.0f} MB, in {seconds:.2f} s; "
        f"{dict(Counter(result.status.label for result in results))}"
    )


TRIALS = {each.__name__: each for each in (checking, bare_mode, checked_steps, tile, nan, faults)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="|".join(TRIALS))
    parser.add_argument("--model", choices=MODELS, action="extend", nargs=1)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--check-on", default="cpu", help="the server's --devices")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--small", action="store_true", help="shrink the model, to try this on a CPU")
    parser.add_argument("--profile", action="store_true", help="show where the time of a checked step goes")
    options = parser.parse_args()
    with serving(options.check_on) as server:
        for model in list(options.model or MODELS):
            options.model = model
            training = Training(options.model, options.device, options.small)
            timed(training, 3)
            print(f"{options.model} on {options.device}, checked on {options.check_on}, torch {torch.__version__}")
            for name in options.only or TRIALS:
                TRIALS[name](training, server, options)
                sys.stdout.flush()


if __name__ == "__main__":
    main()
