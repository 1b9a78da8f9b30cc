"""Trains the architectures compiled, with and without `attach`, through a real server. Needs transformers.

python benchmarks/compiled.py --device cuda
python benchmarks/compiled.py --device cuda --mode reduce-overhead --models gpt2 llama vit resnet

For each it prints the outcome, whether the weights keep their bits, and the most pairs of perturbed runs that a check
needed, of at most 8. It exits 1 unless all are clean and keep their bits.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace

import numpy as np
import torch
from servers import serving

import msprobe_lite as msprobe
from msprobe_lite.session.local_checker import LocalChecker

AUTOCASTS = {"fp32": None, "bf16": torch.bfloat16}


def train(name, precision, options):
    """Return the weights after some steps, and how many graphs were compiled for them."""
    from zoo import build

    torch._dynamo.reset()
    torch.manual_seed(0)
    np.random.seed(0)  # wav2vec2 draws its masks with NumPy
    graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    model, batch = build(name)
    model, batch = model.to(options.device).train(), {key: value.to(options.device) for key, value in batch.items()}
    compiled = torch.compile(model, backend=options.backend, mode=options.mode)
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    for _ in range(options.steps):
        optimizer.zero_grad()
        with torch.autocast(options.device, AUTOCASTS[precision], enabled=precision != "fp32"):
            loss = compiled(**batch)["loss"]
        loss.backward()
        optimizer.step()
    return [*model.state_dict().values()], torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs_before


def trial(name, precision, options, server):
    torch.set_num_threads(1)
    # Atomic sums, and kernels that are chosen by timing them, would change the bits of any two runs.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    began, pairs, not_widened, compare = time.perf_counter(), [], [], LocalChecker.compare

    def noting(checker, call, got, runs):
        def perturbed(seed, direction):
            pairs[-1] = seed + 1
            return runs.perturbed(seed, direction)

        def wide():
            not_widened.append((outputs := runs.wide()) is runs.native)
            return outputs

        pairs.append(0)
        return compare(checker, call, got, replace(runs, perturbed=perturbed, wide=wide))

    LocalChecker.compare = noting
    # The checked run compiles, and the plain one finds the same code in the cache.
    with contextlib.redirect_stderr(io.StringIO()), msprobe.attach(run=f"{name} {precision}", **server) as session:
        weights, graphs = train(name, precision, options)
    LocalChecker.compare, summary = compare, session.summary
    plain, plain_graphs = train(name, precision, options)
    is_same = all(map(torch.equal, weights, plain)) and graphs == plain_graphs
    # Some kernels have no deterministic form.
    repeats = is_same or all(map(torch.equal, plain, train(name, precision, options)[0]))
    bits = "the same bits" if is_same else "OTHER BITS" if repeats else "does not repeat by itself"
    lines = [
        f"{name} {precision}: {summary.outcome}, {bits}; {graphs} of {plain_graphs} graphs, {len(pairs)} checks, "
        f"{sum(not_widened)} without a wide run, at most {max(pairs, default=0)} pairs; "
        f"{time.perf_counter() - began:.0f} s",
        *(f"{each.operator}: {each.message}" for each in summary.findings if each.status in ("error", "Warning")),
        *(gap.description for gap in summary.open_gaps),
    ]
    return "\n  ".join(lines), summary.ok and (is_same or not repeats)


def main():
    from zoo import ZOO

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--mode")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=list(ZOO))
    parser.add_argument("--precisions", nargs="+", default=list(AUTOCASTS), choices=AUTOCASTS)
    parser.add_argument("--processes", type=int, default=max(1, multiprocessing.cpu_count() // 2))
    options = parser.parse_args()
    good = 0
    with serving("cpu") as server, ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        cases = [(name, precision) for precision in options.precisions for name in options.models]
        for future in as_completed([pool.submit(trial, *case, options, server) for case in cases]):
            text, is_good = future.result()
            good += is_good
            print(text, flush=True)
    print(f"\ntorch {torch.__version__}, {options.backend} on {options.device}: {good} of {len(cases)} are good")
    sys.exit(good < len(cases))


if __name__ == "__main__":
    main()
