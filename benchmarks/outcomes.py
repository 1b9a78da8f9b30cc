"""Measures the outcome of healthy runs under the default options, through a real server. Needs transformers.

python benchmarks/outcomes.py --device cuda

Each architecture trains for 12 steps and is then evaluated under `inference_mode`. It exits 1 unless all are clean.
"""

import argparse
import contextlib
import io
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
from servers import serving

import msprobe_lite as msprobe

AUTOCASTS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
STEPS = 12


def trial(name, precision, device, server):
    """Train and evaluate one architecture under `attach`, and return the run's name and summary."""
    from zoo import OPTIMIZERS, build, train_step

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, batch = build(name)
    model, batch = model.to(device).train(), {key: value.to(device) for key, value in batch.items()}
    choice = sum(name.encode()) + list(AUTOCASTS).index(precision)
    optimizer = OPTIMIZERS[choice % len(OPTIMIZERS)](model.parameters())
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    autocast = torch.autocast(device, AUTOCASTS[precision], enabled=precision != "fp32")
    # A name of its own keeps each trial apart from the others of this pool.
    run = f"{name} {precision}"
    with contextlib.redirect_stderr(io.StringIO()), msprobe.attach(model, run=run, **server) as session:
        for _ in range(STEPS):
            train_step(model, batch, optimizer, scaler, autocast)
        with torch.inference_mode(), autocast:
            model.eval()(**batch)
    return run, session.summary


def main():
    from zoo import ZOO

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--check-on", default="cpu", help="the server's --devices")
    parser.add_argument("--models", nargs="+", default=list(ZOO))
    parser.add_argument("--precisions", nargs="+", default=list(AUTOCASTS), choices=AUTOCASTS)
    parser.add_argument("--processes", type=int, default=max(1, multiprocessing.cpu_count() // 2))
    options = parser.parse_args()

    outcomes, actions = Counter(), Counter()
    spawn = multiprocessing.get_context("spawn")
    with serving(options.check_on) as server, ProcessPoolExecutor(options.processes, spawn) as pool:
        cases = [(name, precision) for name in options.models for precision in options.precisions]
        for future in [pool.submit(trial, *case, options.device, server) for case in cases]:
            run, summary = future.result()
            outcomes[summary.outcome] += 1
            actions.update({gap.action for gap in summary.open_gaps})
            errors = [f"{each.operator}: {each.message}" for each in summary.findings if each.status == "error"]
            lines = [f"{run}: {summary.outcome}", *errors, *(gap.description for gap in summary.open_gaps)]
            print("\n  ".join(lines), flush=True)
    print(f"\ntorch {torch.__version__} on {options.device}: {dict(outcomes)}; runs by open gap: {dict(actions)}")
    sys.exit(outcomes["clean"] < len(cases))


if __name__ == "__main__":
    main()
