"""`PrecisionDebugger`, in the sequences of calls that each stack makes."""

import contextlib
import json
import logging
import os
import random
import sys

import pytest
import torch
from helpers import mini_server
from helpers.mini_server import Model, context, run_batch
from helpers.models import small_model, train, wrong_kernel
from helpers.processes import run, wait_until

import msprobe_lite as msprobe
from msprobe_lite.pytorch import AclGraphDumper, PrecisionDebugger, seed_all
from msprobe_lite.session.attach import current_attachment
from msprobe_lite.stacks.plugins import register_vllm


@pytest.fixture
def config(calls, tmp_path, monkeypatch):
    monkeypatch.setattr(PrecisionDebugger, "_regions", None)

    def write(**keys):
        statistics = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"}
        content = {"task": "statistics", "dump_path": "./dump", "level": "mix", "statistics": statistics}
        (path := tmp_path / "config.json").write_text(json.dumps(content | {"overflow_check": {"nums": 1}} | keys))
        return str(path)

    return write


def steps_of(calls, name):
    return sorted({call.origin.step for call in calls.named(name)})


def test_mindspeed_brackets_each_training_step(config, calls, caplog, tmp_path):
    weights = small_model()
    debugger = PrecisionDebugger(config_path=config(rank=[0], step=[0, "2-3"]))
    for _ in range(5):
        torch.ones(2).erf()
        debugger.start(model=[weights])
        train(weights, 1)
        debugger.stop()
        debugger.step()
    assert calls.close().is_clean() and steps_of(calls, "gelu_backward")[0] == 0
    assert {call.origin.step for call in calls} == {0, 2, 3}
    assert not calls.named("erf") and calls.named("gelu")[0].origin.module and not caplog.records
    assert current_attachment().options.out.resolve() == tmp_path.resolve() / "dump"


def test_vllm_ascend_without_graphs_passes_its_batches(config, calls):
    debugger, model, context.stale = PrecisionDebugger(config()), Model(), 3e38
    run_batch(model, 8).erf()
    for counts in ({"a": 3}, {"a": 1}, {"a": 1}, {"a": 1, "b": 2}):
        debugger.start(model, scheduled_tokens=counts)
        run_batch(model, tokens := sum(counts.values()), 4 if tokens > 1 else 1).sign()
        debugger.stop()
        debugger.step()
    assert calls.close().is_clean() and not calls.named("erf") and calls.tally.serves
    assert calls.tally.watched_steps - calls.tally.window_steps == 3 and calls.tally.steps == 4


def test_vllm_ascend_with_graphs_starts_once_before_its_profile_run(config, calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_ascend", object())
    debugger, model = AclGraphDumper(config(step=[0])), Model()
    debugger.start(model)
    run_batch(model, 8).erf()
    debugger.stop()
    debugger.step(dump=False)
    debugger.start(model, scheduled_tokens={"a": 2})
    with wrong_kernel("tanh"):
        run_batch(model, 2)
    debugger.stop()
    debugger.step()
    errors = [(each.origin.step, each.origin.module) for each in calls.close().errors()]
    assert errors == [(0, "layers.0.rotary"), (0, "layers.1.rotary")] and not calls.named("erf")


def test_a_dummy_run_does_not_count_as_the_check_of_its_kind(config, calls):
    debugger, model = PrecisionDebugger(config()), Model()
    for dump in (False, True, True):
        debugger.start(model, scheduled_tokens={"a": 2})
        run_batch(model, 2)
        debugger.stop()
        debugger.step(dump=dump)
    assert steps_of(calls.close(), "tanh") == [0] and calls.tally.watched_steps - calls.tally.window_steps == 2


@pytest.mark.parametrize(("rank_id", "is_checked"), [(None, False), (2, True), (4, False)])
def test_sglang_chooses_a_replica_by_its_device(config, calls, rank_id, is_checked):
    debugger, model = PrecisionDebugger(config_path=config(rank=[2])), Model()
    debugger.start(model=model, rank_id=rank_id)
    run_batch(model.forward, 2)
    debugger.stop()
    debugger.step()
    assert bool(calls.close().named("tanh")) == is_checked
    assert os.environ.get("MSPROBE_ROLE") == (rank_id and f"replica{rank_id}")


def test_verl_names_its_steps_in_the_dump_path(config, calls, tmp_path):
    model, debugger = small_model(), None
    for step, stage in [(5, "actor_compute_log_prob"), (5, "actor_update"), (6, "actor_update")]:
        path = str(tmp_path / "outputs" / f"step_{step}" / stage)
        debugger = debugger or PrecisionDebugger(config_path=config(step=[]), dump_path=path)
        debugger.service.config.dump_path = path
        debugger.start(model)
        train(model, 1) if stage == "actor_update" else torch.ones(2).erf()
        torch.ones(step).sign()
        debugger.stop()
    assert steps_of(calls.close(), "erf") == steps_of(calls, "gelu_backward") == [5] and calls.tally.steps >= 1
    assert current_attachment().options.out == tmp_path / "outputs"


def test_under_a_plug_in_the_debugger_leaves_the_check_alone(config, calls, monkeypatch, caplog):
    module = mini_server.worker_base_module(register_vllm)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.worker_base", module)
    msprobe.attach()
    wrapper = mini_server.start_worker(module)
    with caplog.at_level(logging.WARNING):
        debugger = PrecisionDebugger(config(step=[9]))
    debugger.stop()
    mini_server.serve(wrapper, 2)
    assert steps_of(calls.close(), "tanh") == [0] and "checked already" in caplog.text


def test_mistakes_are_named(config, calls, monkeypatch, caplog):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(msprobe.MsprobeError, match="no debugger yet"):
        PrecisionDebugger.start()
    with pytest.raises(msprobe.MsprobeError, match="missing"):
        PrecisionDebugger("missing.json")
    with pytest.raises(msprobe.MsprobeError, match="step="):
        PrecisionDebugger(step=["soon"])
    with pytest.raises(msprobe.MsprobeError, match="model is a str"):
        PrecisionDebugger(config(dump_enable=False)).start("model")
    assert "not supported here: `dump_enable`" in caplog.text


def test_seed_all_repeats_draws(calls):
    def draws():
        seed_all(7)
        return random.random(), torch.rand(2).tolist()

    assert draws() == draws()
    with pytest.raises(msprobe.MsprobeError, match="rm_dropout"):
        seed_all(rm_dropout=True)


@pytest.mark.e2e
def test_a_script_for_mindstudio_probe_gets_our_verdicts_even_if_it_is_killed(server, tmp_path):
    script = """if True:
        import os, torch
        from msprobe.pytorch import PrecisionDebugger
        import msprobe
        assert msprobe.attach
        PrecisionDebugger()
        PrecisionDebugger.start(model := torch.nn.Sequential(torch.nn.Linear(4, 4)))
        model(torch.ones(2, 4))
        PrecisionDebugger.stop()
        PrecisionDebugger.step()
        os.kill(os.getpid(), 9)"""
    options = {"MSPROBE_SERVER": server.address, "MSPROBE_TLS": str(server.certs), "MSPROBE_RUN": "killed-debugger"}
    assert run("python", "-c", script, env=options, cwd=tmp_path).returncode == -9

    def verdicts():
        with contextlib.suppress(msprobe.MsprobeError):
            return "0" in set(msprobe.load(server.out, "killed-debugger").query("status == 'pass'").module)

    wait_until(verdicts)
