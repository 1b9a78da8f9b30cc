"""What `auto` costs and finds in models of real size. Needs transformers.

python benchmarks/real_size.py --model llama --device cuda --judge cpu
"""

import argparse
import copy
import cProfile
import csv
import math
import pstats
import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
from harness import body_of, capturing
from real_models import MODELS, Training
from servers import serving
from torch.utils._python_dispatch import TorchDispatchMode

import msprobe_lite as msprobe
from msprobe_lite.compare import check
from msprobe_lite.operators.schemas import why_nothing_to_check
from msprobe_lite.records.call_codec import decode_call
from msprobe_lite.testing import FAULTS, inject

# The catalogue's faults that fire on every call of an operator which the model uses.
APPLYING = {"gpt2": ["F03", "F06", "F08", "F12", "F15", "F15b"], "llama": ["F03", "F08", "F12"]}


def timed(training, steps):
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        training.step()
        seconds.append(time.perf_counter() - began)
    return seconds


def memory(training):
    """The device's peak since the last call, and the host's resident memory, in MB."""
    peak = 0
    if training.device == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    return peak / 1e6, psutil.Process().memory_info().rss / 1e6


def extra_memory(training, plain):
    return "device +{:.0f} MB, host +{:.0f} MB".format(*(a - b for a, b in zip(memory(training), plain, strict=True)))


def rows_of(session):
    with Path(session.summary.files[0]).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [row | {"status": (row["Forward Test Success"] + row["Backward Test Success"]).strip()} for row in rows]


def first_step(training, link, options):
    memory(training)
    plain, sent = statistics.median(timed(training, 3)), []
    before = memory(training)
    with msprobe.attach(training.model, **link) as session:
        outlet, began = session._sink.outlet, time.perf_counter()
        deliver = outlet._deliver
        outlet._deliver = lambda label, body, *rest: sent.append(sum(map(len, body))) or deliver(label, body, *rest)
        (seconds,) = timed(training, 1)
    checked, seen = session.summary.tally.coverage[:2]
    unjudged = {(row["Operator"], row["Message"]) for row in rows_of(session) if row["status"] == "SKIP"}
    print(
        f"first step: {seconds / plain:.1f}x, {sum(sent) / 1e6:.0f} MB sent, verdicts after "
        f"{time.perf_counter() - began:.1f} s, {checked} of {seen} signatures taken, {session.summary.skipped} skipped "
        f"{sorted(unjudged)}, {session.summary.errors} errors; {extra_memory(training, before)}"
    )


def overhead(training, link, options):
    memory(training)
    plain = timed(training, options.steps // 8)
    before = memory(training)
    with msprobe.attach(training.model, **link) as session:
        training.step()
        seconds = timed(training, options.steps // 10)
        early = extra_memory(training, before)
        seconds += timed(training, options.steps - len(seconds))
        late = extra_memory(training, before)
    plain += timed(training, options.steps // 8)
    mean, checked = statistics.mean(plain), sorted({int(row["Step"]) for row in rows_of(session)} - {0})
    print(
        f"overhead: {statistics.mean(seconds) / mean:.4f}x of {mean * 1e3:.1f} ms over {options.steps} steps; medians "
        f"{statistics.median(seconds) / statistics.median(plain):.4f}x; checked steps "
        f"{ {step: round(seconds[step - 1] / mean, 2) for step in checked} }, those after them "
        f"{[round(seconds[step] / mean, 2) for step in checked if step < len(seconds)]}; "
        f"{session.summary.errors} errors"
    )
    print(f"memory after a tenth of them: {early}; after all: {late}")


def checked_steps(training, link, options):
    """Every other step checked, which shows a leak sooner."""
    memory(training)
    plain = statistics.median(timed(training, 3))
    before = memory(training)
    with msprobe.attach(training.model, **link, steps=range(0, 10**4, 2)) as session:
        timed(training, options.trials // 4 * 2)
        early = extra_memory(training, before)
        seconds = timed(training, options.trials // 4 * 18)[::2]
        late = extra_memory(training, before)
        if options.profile:
            with cProfile.Profile() as profile, torch.autograd.set_multithreading_enabled(False):
                timed(training, 3)
            pstats.Stats(profile).sort_stats("tottime").print_stats(45)
    print(f"many checked steps: {statistics.median(seconds) / plain:.2f}x; {session.summary.errors} errors")
    print(f"memory after {options.trials // 4}: {early}; after ten times as many: {late}")


class Spoiling(TorchDispatchMode):
    """`spoil` is given each operator that computes and its first floating output, and the count of those so far."""

    def __init__(self, device):
        super().__init__()
        self.device, self.count, self.spoil = device, 0, lambda op, output, count: None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        output = args[0] if result is None and args else result
        output = output[0] if isinstance(output, list | tuple) and output else output
        is_float = isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel()
        if is_float and output.device.type == self.device and not why_nothing_to_check(op):
            self.count += 1
            self.spoil(op, output, self.count)
        return result


def tile(training, link, options):
    chance, vocabulary = random.Random(0), training.model.config.vocab_size

    def zero_a_tile(op, output, _count):
        if op is torch.ops.aten.mm.default and output.shape[1] == vocabulary:
            row, column = (chance.randrange(size - 15) for size in output.shape)
            output[row : row + 16, column : column + 16] = 0

    steps = range(1, 2 * options.trials, 2)  # each has an ordinary step before it, and so its usual allowance
    with Spoiling(training.device) as device, msprobe.attach(training.model, **link, steps=steps) as session:
        device.spoil = zero_a_tile
        timed(training, 2 * options.trials)
    wrong = [row for row in rows_of(session) if row["status"] == "error"]
    found = {row["Step"] for row in wrong if row["Module"] == "lm_head" and row["Phase"] == "forward"}
    print(f"tile: an error in {len(found)} of {options.trials} checked steps, {len(wrong)} errors in all")


def nan(training, link, options):
    chance, spoilt = random.Random(0), {}
    saved = copy.deepcopy([training.model.state_dict(), training.optimizer.state_dict()])
    with Spoiling(training.device) as device:
        training.step()
        calls = device.count
        with msprobe.attach(training.model, **link, steps=range(0, 2 * options.trials, 2)) as session:
            for trial in range(options.trials):
                device.count, target = 0, chance.randrange(calls) + 1

                def spoil(op, output, count, step=2 * trial, target=target):
                    if count == target:
                        output[tuple(map(chance.randrange, output.shape))] = math.nan
                        spoilt[step] = str(op)

                session.step(2 * trial)
                device.spoil = spoil
                training.step()
                session.step(2 * trial + 1)
                device.spoil = lambda *_: None
                training.model.load_state_dict(saved[0])
                training.optimizer.load_state_dict(copy.deepcopy(saved[1]))
    rows = [row for row in rows_of(session) if row["status"] == "error" or "first appears" in row["Message"]]
    named = {step: {row["Operator"] for row in rows if int(row["Step"]) == step} for step in spoilt}
    right = sum(named[step] == {op} for step, op in spoilt.items())
    others = {step: (op, named[step]) for step, op in spoilt.items() if named[step] != {op}}
    print(f"NaN: that call, and no other, named in {right} of {len(spoilt)} checked steps {others or ''}")


def faults(training, link, options):
    for key in APPLYING[options.model]:
        with inject(key), msprobe.attach(training.model, **link) as session:
            training.step()
        blamed = {name.partition(".")[2] for name in session.summary.wrong_operators}
        print(f"{key}: {'found' if blamed and blamed <= FAULTS[key].operators else 'MISSED'} {sorted(blamed)}")


def bare_mode(training, _link, _options):
    """What torch itself costs under any dispatch mode."""

    class Bare(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    memory(training)
    plain = statistics.median(timed(training, 3))
    before = memory(training)
    with Bare():
        seconds = statistics.median(timed(training, 3))
    print(f"under a mode that only forwards: {seconds / plain:.2f}x; {extra_memory(training, before)}")


def judging(training, _link, _options):
    """How fast this device judges a first step's calls, from their bytes."""
    with capturing(training.model, step_bytes=10**9) as calls:
        training.step()
    bodies = [bytearray(body_of(call)) for call in calls]
    for _ in range(2):  # the first round loads the kernels
        began = time.perf_counter()
        results = [check(decode_call(body), training.device) for body in bodies]
        seconds = time.perf_counter() - began
    print(
        f"judging: {len(bodies)} calls, {sum(map(len, bodies)) / 1e6:.0f} MB, in {seconds:.2f} s; "
        f"{dict(Counter(result.status.word for result in results))}"
    )


TRIALS = {each.__name__: each for each in (judging, bare_mode, first_step, overhead, checked_steps, tile, nan, faults)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="|".join(TRIALS))
    parser.add_argument("--model", choices=MODELS, action="extend", nargs=1)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--judge", default="cpu", help="the server's --devices")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--small", action="store_true", help="shrink the model, to try this on a CPU")
    parser.add_argument("--profile", action="store_true", help="show where the time of a checked step goes")
    options = parser.parse_args()
    with serving(options.judge) as link:
        for model in list(options.model or MODELS):
            options.model = model
            training = Training(options.model, options.device, options.small)
            timed(training, 3)
            print(f"{options.model} on {options.device}, judged on {options.judge}, torch {torch.__version__}")
            for name in options.only or TRIALS:
                TRIALS[name](training, link, options)
                sys.stdout.flush()


if __name__ == "__main__":
    main()
