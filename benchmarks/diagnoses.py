"""Runs `diagnose` on ports with one mistake each and on their fixed twins, or on healthy models.

python benchmarks/diagnoses.py
python benchmarks/diagnoses.py --healthy --device cuda     # needs transformers

It exits 1 unless each mistake gets its cause and its module, and nothing else gets a cause.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PORTS = [sys.executable, str(Path(__file__).parents[1] / "tests/programs/ports.py")]
CAUSES = {
    "unwritten_padding": "unwritten_memory",
    "unwritten_counts": "unwritten_memory",
    "collective_not_awaited": "race",
    "ignored_strides": "layout",
    "write_past_the_end": "layout",
    "wrong_backward": "backward",
    "number_frozen_in_a_graph": "replay",
    "constant_kept_by_the_compiler": "compiler",
    "wrong_argument": "original",
    "variance_in_bf16": "precision",
    "late_nan": "non_finite",
}
MODELS = ["gpt2", "llama", "qwen3, padded", "bloom", "bert", "t5", "mixtral", "vit", "resnet", "convnext"]


def train_healthy(name, device):
    """Train on new batches under bf16 autocast."""
    import torch
    from zoo import build

    torch.manual_seed(0)
    model, batch = build(name)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 1e-3)
    while True:
        order = torch.randperm(len(next(iter(batch.values()))))
        with torch.autocast(device, torch.bfloat16):
            loss = model(**{key: value[order].to(device) for key, value in batch.items()})["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def trial(name, command, flags, cause):
    with tempfile.TemporaryDirectory() as out:
        began, lite = time.perf_counter(), [sys.executable, "-m", "msprobe_lite"]
        done = subprocess.run([*lite, "diagnose", "--out", out, *flags, "--", *command], capture_output=True, text=True)
        seconds = time.perf_counter() - began
        report = subprocess.run([*lite, "report", out, "--format", "json"], capture_output=True, text=True).stdout
    first = next(iter(json.loads(report or "{}").get("findings", ())), {"operator": "", "worst_call": {"module": ""}})
    found = (first["operator"], first["worst_call"]["module"]) if done.returncode == 1 else None
    # A command that fails names no cause either.
    holds = bool(report) and found == (cause and (f"Diagnosis.{cause}", "suspect"))
    screen = "" if holds and done.returncode < 2 else done.stderr
    print(f"{name}: exit {done.returncode}, {found or 'no cause'}, {seconds:.0f} s\n{screen}", end="", flush=True)
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases or the models to try")
    parser.add_argument("--healthy", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", default="50")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train_healthy(options.train, options.device)
    os.environ["PORTS_DEVICE"], flags, trials = options.device, ["--steps", options.steps], []
    for name in options.names or (MODELS if options.healthy else CAUSES):
        if options.healthy:
            trials.append((name, [sys.executable, __file__, "--train", name, "--device", options.device], flags, None))
        else:
            own = (
                [*flags, "--against", shlex.join([*PORTS, name, "--original"])] if CAUSES[name] == "original" else flags
            )
            trials += [
                (name, [*PORTS, name], own, CAUSES[name]),
                (f"{name} --fixed", [*PORTS, name, "--fixed"], own, None),
            ]
    with ThreadPoolExecutor(options.jobs) as pool:
        held = sum(pool.map(lambda each: trial(*each), trials))
    print(f"{held} of {len(trials)} hold")
    sys.exit(held < len(trials))


if __name__ == "__main__":
    main()
