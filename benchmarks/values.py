"""Counts the false alarms and misses of `diff --values`, between the CPU and another device.

python benchmarks/values.py --device cuda               # a few steps of real architectures; needs transformers
python benchmarks/values.py --device cuda --whole-runs  # up to 300 steps of small models
"""

import argparse
import multiprocessing
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
import whole_runs

from msprobe_lite.report.diff.values.compare import compare_run_values
from msprobe_lite.report.diff.values.run_values import RunValues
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


def values_of(name, device, precision, seed, steps, mistake=None):
    """Train one model for a few steps, and return the input of a comparison."""
    from zoo import OPTIMIZERS, build

    torch.manual_seed(seed)
    model, batch = build(name)
    if mistake:
        path, change = MISTAKES[mistake]
        change(model.get_submodule(path))
    # No dropout, as the manual asks, but batch statistics. cuDNN's recurrent layers have a backward only in training.
    for module in model.to(device).eval().modules():
        module.training = "BatchNorm" in type(module).__name__ or isinstance(module, torch.nn.RNNBase)
    batch = {key: value.to(device) for key, value in batch.items()}
    optimizer = OPTIMIZERS[0 if seed % 2 else 2](model.parameters())
    with whole_runs.recorded(model, range(steps)) as bodies:
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return RunValues.from_bodies([bodies])


def trials(name, device, seed, steps):
    """Yield a label, an outcome, whether that is expected, and the `ValuesDiff` for each comparison of one model."""
    olds = {precision: values_of(name, "cpu", precision, seed, steps) for precision in ("fp32", "bf16")}
    for mistake in (None, *(MISTAKES if name == "llama" else ())):
        news = {precision: values_of(name, device, precision, seed, steps, mistake) for precision in olds}
        for old, new in PRECISIONS:
            diff = compare_run_values(olds[old], news[new])
            outcome = OUTCOMES[diff.exit_status]
            if mistake and diff.exit_status == 1:
                outcome = "blamed on its module" if diff.first.module == MISTAKES[mistake][0] else "blamed elsewhere"
            is_expected = outcome == "blamed on its module" if mistake else outcome != "differ"
            yield f"{mistake or 'healthy'}, {old} against {new}", outcome, is_expected, diff


def set_up_worker():
    """Silence a worker and give it one thread. TF32 stays at torch's default, as it does for most users."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def outcomes(name, seed, options):
    """Return the label and outcome of each trial, and print those that are unexpected."""
    if options.device == "npu":
        simulate_npu()
    found = []
    arguments = (name, options.device, seed)
    results = whole_runs.trials(*arguments) if options.whole_runs else trials(*arguments, options.steps)
    for what, outcome, is_expected, diff in results:
        found.append((what, outcome))
        if not is_expected:
            print(f"{name}, seed {seed}, {what}: {diff.text}", flush=True)
    return found


def main():
    """Run all trials in worker processes, and print the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="npu", help="npu is the simulated one")
    parser.add_argument("--whole-runs", action="store_true")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    if not (models := options.models or (whole_runs.LAYERS if options.whole_runs else None)):
        from zoo import ZOO

        # The simulated NPU has no recurrent layers.
        models = [name for name in ZOO if "lstm" not in name or options.device != "npu"]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), set_up_worker) as pool:
        jobs = [pool.submit(outcomes, name, seed, options) for name in models for seed in options.seeds]
        counts = Counter(each for job in jobs for each in job.result())
    for (what, outcome), count in sorted(counts.items()):
        print(f"{what}: {outcome} {count}")


if __name__ == "__main__":
    main()
