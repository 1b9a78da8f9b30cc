"""Counts the false alarms and misses of `diff --values`, between the CPU and another device. Needs transformers.

python benchmarks/values.py --device cuda
"""

import argparse
import contextlib
import multiprocessing
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from harness import captured
from zoo import OPTIMIZERS, ZOO, build

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.records.module_values import encode_values
from msprobe_lite.report.diff.values.compare import compare_values
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.rows import ValuesRow
from msprobe_lite.testing import simulate_npu

# The precisions of the old run and of the new one.
PRECISIONS = (("fp32", "fp32"), ("bf16", "bf16"), ("fp32", "bf16"))
OUTCOMES = ("agree", "differ", "could not compare")


def _transpose(module):
    module.weight.data = module.weight.data.T.contiguous()


# In the zoo's Llama: the module that is changed, and how.
MISTAKES = {
    "transposed weight": ("model.layers.1.self_attn.o_proj", _transpose),
    "other epsilon": ("model.layers.1.input_layernorm", lambda module: setattr(module, "variance_epsilon", 1e-5)),
    "missing mask": ("model.layers.1.self_attn", lambda module: setattr(module, "is_causal", False)),
}


def store_of(folder, name, device, precision, seed, steps, mistake=None):
    """Train one model for a few steps, and return the path of a store with its values."""
    torch.manual_seed(seed)
    model, batch = build(name)
    if mistake:
        path, change = MISTAKES[mistake]
        change(model.get_submodule(path))
    # No dropout, as the manual asks, but batch statistics. cuDNN's recurrent layers have a backward only in training.
    for module in model.to(device).eval().modules():
        module.training = "BatchNorm" in type(module).__name__ or isinstance(module, torch.nn.RNNBase)
    batch, rows = {key: value.to(device) for key, value in batch.items()}, []
    optimizer = OPTIMIZERS[0 if seed % 2 else 2](model.parameters())

    def add_row(values, numbers):
        body = encode_values(values, numbers, 1)
        rows.append(ValuesRow("client", len(rows), "", 0, values.step, lambda: body))

    with captured([model], CaptureOptions(steps=range(steps), include=("Step.values",)), add_row):
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    with contextlib.closing(Store.create(Path(tempfile.mkdtemp(dir=folder)), None)) as store:
        store.write([], {}, {}, rows)
    return store.path


def trials(folder, name, device, seed, steps):
    """Yield a label, an outcome and the `ValuesDiff` for each comparison of one model."""
    olds = {precision: store_of(folder, name, "cpu", precision, seed, steps) for precision in ("fp32", "bf16")}
    for mistake in (None, *(MISTAKES if name == "llama" else ())):
        news = {precision: store_of(folder, name, device, precision, seed, steps, mistake) for precision in olds}
        for old, new in PRECISIONS:
            diff = compare_values(olds[old], news[new])
            outcome = OUTCOMES[diff.exit_status]
            if mistake and diff.exit_status == 1:
                is_named = f"of {MISTAKES[mistake][0]} (" in diff.lines[0].partition(", at the")[0]
                outcome = "blamed on its module" if is_named else "blamed elsewhere"
            yield f"{mistake or 'healthy'}, {old} against {new}", outcome, diff


def set_up_worker():
    """Silence a worker and give it one thread. TF32 stays at torch's default, as it does for most users."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def outcomes(name, seed, options):
    """Return the label and outcome of each trial, and print those that are unexpected."""
    if options.device == "npu":
        simulate_npu()
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for what, outcome, diff in trials(folder, name, options.device, seed, options.steps):
            found.append((what, outcome))
            if outcome != ("agree" if what.startswith("healthy") else "blamed on its module"):
                print(f"{name}, seed {seed}, {what}: {diff.text}", flush=True)
    return found


def main():
    """Run all trials in worker processes, and print the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="npu", help="npu is the simulated one")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    # The simulated NPU has no recurrent layers.
    models = options.models or [name for name in ZOO if "lstm" not in name or options.device != "npu"]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), set_up_worker) as pool:
        jobs = [pool.submit(outcomes, name, seed, options) for name in models for seed in options.seeds]
        counts = Counter(each for job in jobs for each in job.result())
    for (what, outcome), count in sorted(counts.items()):
        print(f"{what}: {outcome} {count}")


if __name__ == "__main__":
    main()
