"""What the windows cost, and how soon they reach each call site, in models of real size. Needs transformers.

python benchmarks/always_on.py gpt2 llama decoding compiled

Blocks of steps with and without our hooks alternate in one process, so that a drift of the device affects both alike.
In the same run, random call sites get a fault from a random step on.
"""

import argparse
import contextlib
import csv
import random
import statistics
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from real_models import CompiledTraining, Decoding, Training
from servers import serving

import msprobe_lite as msprobe
from msprobe_lite.capture.kernel_capture import KernelCapture
from msprobe_lite.capture.sources.compiled.source import CompiledSource
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.session.sink import SessionSink

WORKLOADS = {
    "gpt2": (Training, "gpt2"),
    "llama": (Training, "llama"),
    "decoding": (Decoding, "llama"),
    "compiled": (CompiledTraining, "gpt2"),
}
FAULTS = 20


class Captures:
    """Notes the steps in which each call site is captured, and makes the faulty sites' outputs 5% too large.

    A fault that is applied only to captured calls is found exactly when one in every call would be, and needs no
    dispatch mode, which would change the timing.
    """

    def __init__(self):
        self.steps, self.float_sites, self.faults = defaultdict(list), set(), {}

    def __enter__(self):
        finish = KernelCapture._finish

        def noting(capture, sampled, call, arguments, snapshot, seconds, result):
            origin = call.origin
            site = call.op, origin.module, origin.phase, origin.source, call.signature
            self.steps[site].append(origin.step)
            outputs = tensors_in(result if result is not None else [arguments[name] for name in sampled.kernel.written])
            if outputs := [output for output in outputs if output.is_floating_point()]:
                self.float_sites.add(site)
                if origin.step >= self.faults.get(site, origin.step + 1):
                    torch._foreach_mul_(outputs if result is None else outputs[:1], 1.05)
            finish(capture, sampled, call, arguments, snapshot, seconds, result)

        # With the server's list of wrong signatures, finding one fault would speed up the search for the others.
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(patch.object(KernelCapture, "_finish", noting))
        self._patches.enter_context(patch.object(SessionSink, "suspects", {}))
        return self

    def __exit__(self, *_):
        self._patches.close()

    def sites_since(self, step):
        return [site for site, steps in self.steps.items() if steps[-1] >= step]

    def longest_waits(self, first, last):
        """Return, for each site that the windows have reached, the most steps in a row without a capture."""
        inside = (
            [first, *(step for step in self.steps[site] if step > first), last] for site in self.sites_since(first)
        )
        return sorted(max(later - earlier for earlier, later in pairwise(steps)) for steps in inside)


@contextlib.contextmanager
def without_hooks(controller):
    """Take all our hooks out of torch, and keep the time meanwhile out of the budget."""
    controller._windows.cancel()
    controller._update_sources()
    controller._remove_hooks()
    began = time.perf_counter()
    with patch.object(CompiledSource, "current", None):
        yield
    for turn in controller._policy._turns._turns.values():
        turn.checked_at += time.perf_counter() - began
    controller._rotation._paid_until += time.perf_counter() - began
    controller._add_hooks()


def graph_checks(controller):
    """Return how many checks of whole graphs there have been."""
    return sum(turn.checks for turn in controller._policy._turns._turns.values())


def describe_graph_checks(controller, earlier):
    """Say what the checks of whole graphs cost. A measurement that is shorter than their period may hold none."""
    turns = controller._policy._turns
    return (
        f"{graph_checks(controller) - earlier} checks of graphs were measured; "
        f"a round of them takes {turns._round_seconds:.2f} s, and comes every {turns._period:.0f} s"
    )


def timed(workload, steps):
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        workload.step()
        seconds.append(time.perf_counter() - began)
    return seconds


def memory():
    """Return the device's peak since the last call, and the host's resident memory, in MB."""
    peak = 0
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    return peak / 1e6, psutil.Process().memory_info().rss / 1e6


def extra_memory(before):
    return "device +{:.0f} MB, host +{:.0f} MB".format(*(a - b for a, b in zip(memory(), before, strict=True)))


def spend_allowance(workload, controller, options):
    """Run until the allowance pays for no more windows, and return the times of those steps."""
    rotation, seconds = controller._rotation, []
    if options.skip_allowance:
        rotation.allowance = 0.0
    while rotation.allowance > 0.5 and len(seconds) < options.steps // 4:
        seconds += timed(workload, 1)
    rotation.allowance = 0.0
    # The allowance has paid for the window that is open now, and the first steps always check the invariants.
    return seconds + timed(workload, 2)


def alternate(workload, controller, steps, block, before):
    """Return the times of the steps with and without our hooks, and the extra memory early and late."""
    checked, plain, early = [], [], ""
    while len(checked) < steps:
        checked += timed(workload, block)
        early = early or (extra_memory(before) if len(checked) >= steps // 10 else "")
        with without_hooks(controller):
            plain += timed(workload, max(block // 3, 1))
    return checked, plain, f"after a tenth of them {early}; after all {extra_memory(before)}"


def rows_of(session):
    with Path(session.summary.files[0]).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [row | {"status": (row["Forward Test Success"] + row["Backward Test Success"]).strip()} for row in rows]


def report_faults(session, captures, within):
    rows = [row for row in rows_of(session) if "error" in row["status"]]
    errors = {(row["Operator"], row["Module"], int(row["Step"])) for row in rows}
    missed = [
        site[:3]
        for site, start in captures.faults.items()
        if not any((*site[:2], step) in errors for step in captures.steps[site] if start <= step < start + within)
    ]
    others = {error[:2] for error in errors} - {site[:2] for site in captures.faults}
    found = len(captures.faults) - len(missed)
    print(f"  faults found in {within} steps: {found} of {len(captures.faults)} {missed}; other errors: {others}")


def trial(name, server, options):
    kind, model = WORKLOADS[name]
    workload, tokens = kind(model, options.device, options.small), getattr(kind, "TOKENS", 1)
    steps = options.tokens // tokens if kind is Decoding else options.steps
    # A graph is checked only if some session has seen it being compiled.
    with msprobe.attach(**server, steps=10**9) if kind is CompiledTraining else contextlib.nullcontext():
        timed(workload, 2)
    memory()
    ordinary, before = min(timed(workload, 2)), memory()
    print(f"{name} on {options.device}, checked on {options.check_on}, torch {torch.__version__}")
    with Captures() as captures, msprobe.attach(workload.model, **server, overhead=options.overhead) as session:
        controller, destination = session._attachment.controller, session._attachment.sink.destination
        (first,) = timed(workload, 1)
        tally, sent = session.summary.tally, controller._pipeline._sampler._total_bytes
        print(f"  first step: {first:.1f} s, {sent / 1e6:.0f} MB, {tally.coverage[2]:,} of {tally.coverage[3]:,} sites")
        early = spend_allowance(workload, controller, options)
        print(f"  allowance: {len(early) * tokens} steps took {sum(early) - len(early) * ordinary:.1f} s longer")
        start, calls, chance = controller._steps.number, destination.sent, random.Random(0)
        if kind is Training and steps > options.within:
            # The first step's optimizer has calls that create its state, and never come again.
            sites = sorted(site for site in captures.float_sites if site[2] != "optimizer" or captures.steps[site][-1])
            captures.faults = {
                site: start + chance.randrange(steps - options.within) for site in chance.sample(sites, FAULTS)
            }
        earlier = graph_checks(controller)
        checked, plain, grown = alternate(workload, controller, steps, 1 if kind is Decoding else 24, before)
        if kind is CompiledTraining:
            print(f"  {describe_graph_checks(controller, earlier)}")
        end, calls, backlog = controller._steps.number, destination.sent - calls, destination.backlog
        session.close(options.wait)
    mean, summary, waits = statistics.mean(plain), session.summary, captures.longest_waits(start, end) or [end - start]
    print(
        f"  {len(checked) * tokens:,} later steps of {mean / tokens * 1e3:.1f} ms: "
        f"mean {statistics.mean(checked) / mean:.4f}x, "
        f"median {statistics.median(checked) / statistics.median(plain):.4f}x, slowest {max(checked) / mean:.2f}x "
        f"(without hooks {max(plain) / mean:.2f}x)"
    )
    print(f"  windows: {calls / sum(checked):.0f} calls a second; the server was {backlog} calls behind at the end")
    print(
        f"  {len(waits):,} of {len(captures.steps):,} distinct call sites reached; longest waits in steps: median "
        f"{statistics.median(waits):.0f}, worst {waits[-1]}; the last rotation took {summary.tally.rotation_steps}"
    )
    print(f"  memory: {grown}")
    print(f"  {summary.skipped} skipped, {summary.warnings} with a Warning, gaps: {[gap.name for gap in summary.gaps]}")
    report_faults(session, captures, options.within)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--check-on", default="cpu", help="the server's --devices")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=6000, help="how many to decode")
    parser.add_argument("--overhead", type=float, default=0.02)
    parser.add_argument("--within", type=int, default=300, help="the steps in which a fault must be found")
    parser.add_argument("--wait", type=float, help="the most seconds to wait for the last verdicts")
    parser.add_argument("--skip-allowance", action="store_true", help="start with the allowance spent")
    parser.add_argument("--small", action="store_true", help="shrink the models, to try this on a CPU")
    options = parser.parse_args()
    with serving(options.check_on) as server:
        for name in options.workloads:
            trial(name, server, options)


if __name__ == "__main__":
    main()
