"""False alarms of the invariants in healthy models, and what their checks cost. Needs transformers.

python benchmarks/invariants.py healthy                # the zoo, under each kind of checkpoint and offloading
python benchmarks/invariants.py cost gpt2 llama        # add --small on a CPU
"""

import argparse
import contextlib
import statistics
import time
import warnings
from functools import partial
from unittest.mock import patch

import torch
import transformers
import zoo
from harness import Calls
from real_models import Decoding, Training

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.step_policy import StepPolicy

WAYS = ("offloaded", "reentrant", "non-reentrant", "generating")


@contextlib.contextmanager
def checking(model, **options):
    calls = Calls()
    calls.controller = controller = CaptureController([model], CaptureOptions(**options), calls, lambda: None)
    controller.start()
    try:
        yield calls
    finally:
        controller.stop()
        controller.finish()


def run_healthy(name, way, device, checked):
    """Return the results of two steps and the calls that were sent, or None if the model cannot run that way."""
    transformers.set_seed(0)
    model, batch = zoo.build(name)
    model, batch = model.to(device).train(), {key: value.to(device) for key, value in batch.items()}
    if "reentrant" in way:
        if not getattr(model, "supports_gradient_checkpointing", False):
            return None
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    if way == "generating" and not ("input_ids" in batch and model.can_generate()):
        return None
    optimizer, results = torch.optim.SGD(model.parameters(), 1e-3), []
    offload = partial(torch.autograd.graph.save_on_cpu, device != "cpu") if way == "offloaded" else None
    with checking(model, include=("Invariant.*",)) if checked else contextlib.nullcontext() as calls:
        if way == "generating":
            return [model.eval().generate(batch["input_ids"], max_new_tokens=4, pad_token_id=0)], calls
        for step in range(2):
            autocast = torch.autocast(device, torch.bfloat16, enabled=device != "cpu")
            with autocast, offload() if offload and step else contextlib.nullcontext():
                loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            results.append(loss.detach())
    return [*results, *model.parameters()], calls


def healthy(options):
    runs = failures = 0
    for name in options.models or zoo.ZOO:
        for way in WAYS:
            if (outcome := run_healthy(name, way, options.device, checked=True)) is None:
                continue
            results, calls = outcome
            problems = [call.verdict.message for call in calls if call.op.startswith("invariant.")]
            tally = calls.controller.tally()
            problems += ["an internal error"] * bool(tally.capture_faults)
            # On an accelerator, two plain runs may differ too.
            if options.device == "cpu" and not all(map(torch.equal, results, run_healthy(name, way, "cpu", False)[0])):
                problems.append("the results have changed")
            runs, failures = runs + 1, failures + bool(problems)
            print(f"{name}, {way}: {tally.invariants} {problems[:2] or ''}", flush=True)
    print(f"{failures} of {runs} healthy runs had a problem")
    return failures


def cost(options):
    """Alternate steps without a turn and with one. No window is opened, so only the invariants are measured."""
    is_cpu = options.device == "cpu"
    clock = time.thread_time if is_cpu else time.perf_counter

    def timed(workload, has_turn=False):
        def take_turn(policy, family, variant):
            policy._turns.take(family, variant, 0)
            return has_turn

        in_fp32 = patch("torch.autocast", lambda *_, **__: contextlib.nullcontext())
        with patch.object(StepPolicy, "take_turn", take_turn), in_fp32 if is_cpu else contextlib.nullcontext():
            began = clock()
            workload.step()
            return clock() - began

    for name in options.models or ("gpt2", "llama"):
        for way in ("training", "checkpointed", "decoding"):
            workload = (Decoding if way == "decoding" else Training)(name, options.device, options.small)
            workload.TOKENS = 10
            if is_cpu:  # its bf16 is so slow that any cost would look small
                workload.model.float()
            if way == "checkpointed":
                workload.model.gradient_checkpointing_enable({"use_reentrant": False})
            seconds = {"excluded": [], "no turn": [], "turn": []}
            for _ in range(options.rounds):
                with checking(workload.model, steps=(), exclude=("Invariant.*",)):
                    seconds["excluded"].append(min(timed(workload), timed(workload)))
                with checking(workload.model, steps=()):
                    seconds["no turn"].append(min(timed(workload), timed(workload)))
                    seconds["turn"].append(min(timed(workload, True), timed(workload, True)))
            base, idle, turn = map(statistics.median, seconds.values())
            print(
                f"{name}, {way}: {1e3 * base:.0f} ms; {idle / base:.3f}x without a turn, {turn / base:.2f}x with one",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=["healthy", "cost"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    warnings.simplefilter("ignore", FutureWarning)
    arguments = parser.parse_args()
    raise SystemExit(bool({"healthy": healthy, "cost": cost}[arguments.trial](arguments)))
