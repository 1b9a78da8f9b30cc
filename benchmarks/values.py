"""False alarms and misses of `diff --values`, between the CPU and the simulated NPU. Needs transformers.

python benchmarks/values.py
"""

import argparse
import contextlib
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
from harness import watching
from zoo import OPTIMIZERS, ZOO, build

from msprobe_lite.capture.selection import Selection
from msprobe_lite.records.values import encode_values
from msprobe_lite.report.store import Store, ValuesRow
from msprobe_lite.report.values.comparing import compare_values
from msprobe_lite.testing import simulate_npu

# The old run's, and the new one's.
PRECISIONS = (("fp32", "fp32"), ("bf16", "bf16"), ("fp32", "bf16"))
OUTCOMES = ("agree", "part", "could not compare")


def _transpose(module):
    module.weight.data = module.weight.data.T.contiguous()


# In the zoo's Llama: the module that is changed, and how.
MISTAKES = {
    "transposed weight": ("model.layers.1.self_attn.o_proj", _transpose),
    "other epsilon": ("model.layers.1.input_layernorm", lambda module: setattr(module, "variance_epsilon", 1e-5)),
    "missing mask": ("model.layers.1.self_attn", lambda module: setattr(module, "is_causal", False)),
}


def store_of(folder, name, device, precision, seed, steps, mistake=None):
    torch.manual_seed(seed)
    model, batch = build(name)
    if mistake:
        path, change = MISTAKES[mistake]
        change(model.get_submodule(path))
    # No dropout, as the manual asks, but batch statistics.
    for module in model.to(device).eval().modules():
        module.training = "BatchNorm" in type(module).__name__
    batch, rows = {key: value.to(device) for key, value in batch.items()}, []
    optimizer = OPTIMIZERS[0 if seed % 2 else 2](model.parameters())

    def keep(values, numbers):
        body = encode_values(values, numbers, 1)
        rows.append(ValuesRow("client", len(rows), "", 0, values.step, lambda: body))

    with watching([model], Selection(steps=range(steps), include=("Step.values",)), keep):
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    with contextlib.closing(Store.create(Path(tempfile.mkdtemp(dir=folder)), None)) as store:
        store.write([], {}, {}, rows)
    return store.path


def trials(folder, name, seed, steps):
    """Each with what it is, whether it ended as it should, and its verdict."""
    olds = {precision: store_of(folder, name, "cpu", precision, seed, steps) for precision in ("fp32", "bf16")}
    for mistake in (None, *(MISTAKES if name == "llama" else ())):
        news = {precision: store_of(folder, name, "npu", precision, seed, steps, mistake) for precision in olds}
        for old, new in PRECISIONS:
            verdict = compare_values(olds[old], news[new])
            outcome = OUTCOMES[verdict.exit_status]
            if mistake and verdict.exit_status == 1:
                is_named = f"of {MISTAKES[mistake][0]} (" in verdict.lines[0].partition(", at the")[0]
                outcome = "blamed on its module" if is_named else "blamed elsewhere"
            yield f"{mistake or 'healthy'}, {old} against {new}", outcome, verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    # The simulated NPU has no recurrent layers.
    parser.add_argument("--models", nargs="+", default=[name for name in ZOO if "lstm" not in name])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    simulate_npu()
    counts = Counter()
    for name, seed in ((name, seed) for name in options.models for seed in options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            for what, outcome, verdict in trials(folder, name, seed, options.steps):
                counts[what, outcome] += 1
                if outcome != ("agree" if what.startswith("healthy") else "blamed on its module"):
                    print(f"{name}, seed {seed}, {what}: {verdict.text}", flush=True)
    for (what, outcome), count in sorted(counts.items()):
        print(f"{what}: {outcome} {count}")


if __name__ == "__main__":
    main()
