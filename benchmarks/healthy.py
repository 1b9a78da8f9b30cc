"""False alarms on a healthy device, and misses when its calls are damaged. Needs transformers.

python benchmarks/healthy.py --device cuda --check-on cpu
"""

import argparse
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial

import torch
from harness import DAMAGES, body_of, capturing, damaged, save_bodies, share, start_worker, verdicts

from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves

AUTOCASTS = {"bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = ("fp32", *AUTOCASTS, "tf32", "pure-bf16")
CHECKERS = ("ours", "assert_close", "upstream")


def calls_of_a_step(name, precision, device, seed, step_bytes):
    """The third step, when the optimizer has state and the weights have moved."""
    from zoo import OPTIMIZERS, build, train_step

    torch.manual_seed(seed)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    model, batch = build(name)
    dtype = torch.bfloat16 if precision == "pure-bf16" else torch.float32
    model = model.to(device, dtype).train()
    batch = {key: value.to(device, dtype if value.is_floating_point() else None) for key, value in batch.items()}
    choice = sum(name.encode()) + PRECISIONS.index(precision) + seed
    optimizer = OPTIMIZERS[choice % len(OPTIMIZERS)](model.parameters())
    scaler = torch.amp.GradScaler(device, init_scale=256, enabled=precision == "fp16")
    autocast = torch.autocast(device, AUTOCASTS.get(precision), enabled=precision in AUTOCASTS)
    step = partial(train_step, model, batch, optimizer, scaler, autocast)

    step()
    step()
    with capturing(model, step_bytes=step_bytes) as calls:
        step()
    start_worker()
    return calls


def trial(name, precision, options):
    counts, notes, bodies = Counter(), [], []
    try:
        calls = calls_of_a_step(name, precision, options.device, options.seed, options.step_bytes)
    except Exception as error:
        return counts, [f"{name} {precision} does not run on {options.device}: {str(error)[:150]}"], bodies
    generator = torch.Generator().manual_seed(options.seed)
    for number, call in enumerate(calls, sum(name.encode())):
        result, wrong = verdicts(call, options.check_on)
        counts.update([result.status.label, "calls", *_tallied("healthy", wrong)])
        if result.status is not Status.PASS:
            notes.append(f"{result.status.label} {call.op} [{name} {precision}] {result.message}")
        if options.keep and result.status is not Status.SKIP:
            tensors = [value for _, value in leaves([call.arguments, call.result]) if isinstance(value, TensorSnapshot)]
            kind = (call.op, frozenset(tensor.dtype for tensor in tensors), result.status)
            if (
                options.keep_all and sum(tensor.nbytes for tensor in tensors) > 2000
            ) or result.status is not Status.PASS:
                bodies.append((kind, body_of(call)))
        is_damaged = options.damage_every and number % options.damage_every == 0
        for damage in DAMAGES if result.status is not Status.SKIP and is_damaged else ():
            if (broken := damaged(call, damage, generator)) is not None:
                after, wrong = verdicts(broken, options.check_on)
                counts.update(_tallied(damage, wrong))
                if not wrong["ours"]:
                    first = after.outputs[0] if after.outputs else None
                    what = f"{first.dtype} {first.shape} used {first.bound_used}" if first else after.message
                    notes.append(f"missed {call.op} [{name} {precision}] {damage}: {after.status.label} {what}")
    counts["trials"] += 1
    return counts, notes, bodies


def _tallied(what, wrong):
    checked = [(what, checker, "checked") for checker in CHECKERS if wrong[checker] is not None]
    return checked + [(what, checker, "wrong") for checker in CHECKERS if wrong[checker]]


def print_totals(counts, options):
    print(f"\n{options.device} checked by {options.check_on}: {counts['trials']} trials, torch {torch.__version__}")
    for status in ("error", "Warning", "SKIP"):
        print(f"{status}: {share(counts[status], counts['calls'])}")
    for what in ("healthy", *DAMAGES):
        figures = (f"{c} {share(counts[what, c, 'wrong'], counts[what, c, 'checked'])}" for c in CHECKERS)
        print(f"{what}, called wrong: {'; '.join(figures)}", flush=True)


def main():
    from zoo import ZOO

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--check-on", default="cpu")
    parser.add_argument("--models", nargs="+", default=list(ZOO))
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS[:3], choices=PRECISIONS)
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--damage-every", type=int, default=1, help="damage one call in so many; 0 for none")
    parser.add_argument("--step-bytes", type=int, default=2**40, help="a low figure has the calls sliced")
    parser.add_argument("--progress", action="store_true", help="print the totals after each trial")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", metavar="FILE", help="save a call of each kind that did not pass")
    parser.add_argument("--keep-all", action="store_true", help="save those that passed too")
    options = parser.parse_args()

    counts, bodies = Counter(), []
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), start_worker) as pool:
        trials = [pool.submit(trial, name, each, options) for name in options.models for each in options.precisions]
        for more_counts, notes, more_bodies in (future.result() for future in as_completed(trials)):
            counts, bodies = counts + more_counts, bodies + more_bodies
            print(*(f"{note}\n" for note in notes), sep="", end="", flush=True)
            if options.progress:
                print_totals(counts, options)
    print_totals(counts, options)
    if options.keep:
        smallest = dict(sorted(bodies, key=lambda pair: -len(pair[1])))
        save_bodies(options.keep, smallest.values(), 15 << 20)


if __name__ == "__main__":
    main()
