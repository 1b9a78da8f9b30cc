"""The plug-in for sglang, against stand-ins for its classes. benchmarks/stack_sources.py compares those with sglang."""

import functools
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers.mini_server import GRAPH_SIZES, Model, context, run_batch

import msprobe_lite as msprobe
from msprobe_lite.stacks.plugins import register_sglang


@pytest.fixture
def scheduler(calls, monkeypatch):
    class ModelRunner:
        server_args = SimpleNamespace(dp_size=1)
        decode_cuda_graph_runner = SimpleNamespace(capture_bs=GRAPH_SIZES)

        def load_model(self):
            self.model = Model()

    class Scheduler:
        def __init__(self):
            self.tp_worker = SimpleNamespace(model_runner=(runner := ModelRunner()))
            runner.load_model()
            run_batch(runner.model, 8).erf()

        def run_batch(self, batch):
            # sglang calls `forward` itself, so the model's own hooks do not run.
            return run_batch(self.tp_worker.model_runner.model.forward, batch.tokens, batch.rows)

        def on_idle(self):
            torch.ones(2).erf()

        def run_event_loop(self):
            pass

    def register(target, hook, kind):
        owner, name = target.split(".")[-2:]
        owner = {"Scheduler": Scheduler, "ModelRunner": ModelRunner}[owner]
        assert kind == "around"
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args: hook(original, *args)))

    registry = {"HookRegistry": SimpleNamespace(register=register), "HookType": SimpleNamespace(AROUND="around")}
    monkeypatch.setitem(sys.modules, "sglang.srt.plugins.hook_registry", SimpleNamespace(**registry))
    msprobe.attach()
    register_sglang()
    return Scheduler()


def batch(mode, tokens, rows=None):
    return SimpleNamespace(
        forward_mode=SimpleNamespace(name=mode),
        batch_size=lambda: tokens if mode == "DECODE" else 1,
        extend_num_tokens=tokens,
        spec_algorithm=SimpleNamespace(is_none=lambda: True),
        reqs=[SimpleNamespace(sampling_params=SimpleNamespace(top_k=1))],
        return_logprob=False,
        tokens=tokens,
        rows=rows,
    )


def test_real_batches_are_steps_and_the_rest_is_passed_over(scheduler, calls):
    context.stale = 3e38
    scheduler.on_idle()
    for each in (batch("EXTEND", 6), batch("IDLE", 7), batch("DECODE", 3, 4), batch("DECODE", 4, 4)):
        scheduler.run_batch(each)
    scheduler.on_idle()
    scheduler.on_idle()
    scheduler.run_batch(batch("MIXED", 5))
    scheduler.run_event_loop()
    assert calls.close().is_clean() and calls.tally.steps == 4 and not calls.named("erf")
    assert {(call.origin.step, call.result.shape[0]) for call in calls.named("tanh")} == {(0, 6), (1, 4), (3, 5)}
    assert {call.origin.module for call in calls.named("tanh")} == {"layers.0.rotary", "layers.1.rotary"}
