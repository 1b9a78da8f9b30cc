"""PyTorch's own OpInfo samples, forward and backward. Needs expecttest.

python benchmarks/opinfo.py --device cuda --check-on cpu
"""

import argparse
import contextlib
import itertools
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
from harness import body_of, capturing, save_bodies, share, start_worker, verdicts
from torch.utils._pytree import tree_flatten

from msprobe_lite.records.result import Status

# Their samples hand uninitialised memory on, or compile kernels of their own, which no dispatch mode sees.
NOT_OPERATORS = ("empty", "new_empty", "jiterator")


def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if not info.name.startswith(NOT_OPERATORS)]


def calls_of(info, dtype, options):
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(options.device)
    samples = list(info.sample_inputs(options.device, dtype, requires_grad=differentiable))
    for sample in samples[:: max(1, len(samples) // options.samples)][: options.samples]:
        with capturing(sample_all=True) as calls, contextlib.suppress(RuntimeError, TypeError, ValueError):
            outputs = tree_flatten(info.op(sample.input, *sample.args, **sample.kwargs))[0]
            if outputs := [output for output in outputs if getattr(output, "requires_grad", False)]:
                torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
        yield from calls


def trial(position, options):
    info, counts, notes, bodies = database()[position], Counter(), Counter(), []
    dtypes = [getattr(torch, name) for name in options.dtypes]
    for dtype in (dtype for dtype in dtypes if info.supports_dtype(dtype, options.device)):
        torch.manual_seed(0)
        try:
            calls = list(calls_of(info, dtype, options))
        except Exception as error:
            notes[f"no samples for {info.name} {dtype}: {str(error)[:80]}"] += 1
            continue
        for number, call in enumerate(calls):
            result, wrong = verdicts(call, options.check_on)
            op = call.op.rpartition(".")[0]
            counts.update(["calls", result.status.label, ("reached", op), *((c, "wrong") for c in wrong if wrong[c])])
            counts.update([(checker, "checked") for checker in wrong if wrong[checker] is not None])
            counts["checked", op] += result.status is not Status.SKIP
            born = "the reference agrees" in result.message
            if result.status is not Status.PASS and not born:
                notes[f"{result.status.label} {call.op} [{info.name} {dtype}] {result.message}"] += 1
            counts["overflows"] += born
            if options.keep and ((result.status is not Status.PASS and not born) or number % 16 == 0):
                bodies.append(body_of(call))
    return counts, notes, bodies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--check-on", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16", "int64", "complex64"])
    parser.add_argument("--samples", type=int, default=8, help="for each operator and dtype, evenly spread")
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--keep", metavar="FILE", help="save the calls that did not pass, and a share of the others")
    options = parser.parse_args()

    counts, notes, bodies = Counter(), Counter(), []
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), start_worker) as pool:
        for more_counts, more_notes, more_bodies in pool.map(trial, range(len(database())), itertools.repeat(options)):
            counts.update(more_counts)
            notes.update(more_notes)
            bodies += more_bodies
    print(*(f"{note} (x{count})" for note, count in sorted(notes.items())), sep="\n")
    reached = [key[1] for key in counts if key[0] == "reached"]
    unchecked = sorted(op for op in reached if not counts["checked", op])
    print(f"\n{options.device} checked by {options.check_on}, torch {torch.__version__}; never checked: {unchecked}")
    print(f"operators checked: {share(len(reached) - len(unchecked), len(reached))}")
    for status in ("error", "Warning", "SKIP"):
        print(f"{status}: {share(counts[status], counts['calls'])}")
    print(f"of the Warnings, {counts['overflows']:,} report a NaN or infinity that the reference has too")
    for checker in ("assert_close", "upstream"):
        print(f"{checker}, called wrong: {share(counts[checker, 'wrong'], counts[checker, 'checked'])}")
    if options.keep:
        save_bodies(options.keep, bodies, 15 << 20)


if __name__ == "__main__":
    main()
