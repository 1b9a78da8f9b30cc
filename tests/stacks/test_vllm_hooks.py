"""The plug-in for vLLM, against stand-ins for its classes. benchmarks/vllm_serving.py runs the real ones."""

import math
import operator
import os
import sys

import pytest
import torch
from helpers import mini_server
from helpers.files import ROOT
from helpers.mini_server import serve, start_worker
from helpers.models import small_model, train, wrong_kernel
from helpers.processes import run
from helpers.wrong_compilers import is_, rewriting, with_argument

import msprobe_lite as msprobe
from msprobe_lite.records.result import Status
from msprobe_lite.stacks.plugins import register_vllm

MODULE = "vllm.v1.worker.worker_base"


@pytest.fixture
def vllm(calls, monkeypatch):
    """The module of a process that is checked, and that loads its plug-ins as late as a spawned worker does."""
    monkeypatch.setitem(sys.modules, MODULE, mini_server.worker_base_module(register_vllm))
    msprobe.attach()
    yield sys.modules[MODULE]
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()


def steps_of(calls):
    return sorted({call.origin.step for call in calls.named("tanh")})


def test_without_an_attachment_the_plug_in_changes_nothing(calls, monkeypatch):
    monkeypatch.setitem(sys.modules, MODULE, module := mini_server.worker_base_module())
    before = dict(vars(module.WorkerWrapperBase)), dict(os.environ), [*sys.meta_path]
    register_vllm()
    assert (dict(vars(module.WorkerWrapperBase)), os.environ, sys.meta_path) == before


@pytest.mark.parametrize("is_forked", [False, True])
def test_only_real_batches_are_checked_and_each_is_one_step(vllm, calls, is_forked):
    if is_forked:
        register_vllm()
    wrapper = start_worker(vllm)
    tokens = [serve(wrapper, 5), wrapper.execute_dummy_batch(), serve(wrapper), serve(wrapper, 1)]
    assert calls.close().is_clean() and calls.tally.steps == 2 and steps_of(calls) == [0, 1]
    assert not calls.named("erf") and not calls.named("uniform_")
    assert [call.origin.step for call in calls.named("argmax")] == [0, 1]
    first = [call for call in calls if call.origin.step == 0]
    modules = {name: [c.origin.module for c in first if name in c.op] for name in ("tanh", "softmax")}
    assert modules == {"tanh": ["layers.0.rotary", "layers.1.rotary"], "softmax": ["layers.0.attn", "layers.1.attn"]}
    plain = start_worker(mini_server.worker_base_module())
    assert tokens == [serve(plain, 5), None, [], serve(plain, 1)]


def test_each_new_kind_of_batch_is_checked_in_full(vllm, calls):
    wrapper = start_worker(vllm)
    # Prefill, decode and mixed at one size, then a size that only the padding makes new, and a way of sampling.
    for counts in [(4,), (4,), (1, 1, 1, 1), (1, 1, 1), (3, 1), (2, 1), (1,) * 5, (1,) * 8]:
        serve(wrapper, *counts)
    for top_p in (1.0, 0.9, 0.8):
        serve(wrapper, 4, top_p=top_p)
    full_steps = {call.origin.step for call in calls.close()}
    assert full_steps <= {0, 2, 4, 6, 9} and calls.tally.watched_steps - calls.tally.window_steps == 5


@pytest.mark.parametrize("stale", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("tokens", [3, 4])
def test_stale_values_are_reported_only_in_real_rows(vllm, calls, stale, tokens, monkeypatch):
    wrapper, mini_server.context.stale = start_worker(vllm), stale
    run_batch = mini_server.run_batch
    monkeypatch.setattr(mini_server, "run_batch", lambda model, _tokens, rows: run_batch(model, 3, rows))
    serve(wrapper, tokens)
    assert bool(calls.close().not_passing()) == (tokens == 4)


def test_a_fault_in_the_real_rows_of_a_padded_batch_is_found(vllm, calls):
    wrapper = start_worker(vllm)
    with wrong_kernel("tanh"):
        serve(wrapper, 3)
    assert {result.op for result in calls.close().errors()} == {"aten.tanh.default"}


def test_a_trainer_in_the_workers_process_is_still_checked(vllm, calls):
    serve(start_worker(vllm), 2)
    train(small_model(), 2)
    assert {call.origin.step for call in calls.close() if call.origin.phase == "backward"} == {1}
    assert calls.tally.steps == 3


def test_a_batch_that_cannot_be_read_still_runs_and_is_a_gap(vllm, calls):
    wrapper, output = start_worker(vllm), mini_server.scheduler_output(2)
    del output.scheduled_new_reqs
    wrapper.execute_model(output)
    assert len(wrapper.sample_tokens(None)) == 2 and calls.close().tally.capture_faults == 1


@pytest.mark.slow
def test_a_graph_that_is_compiled_ahead_of_time_is_a_gap(vllm, calls):
    os.environ["VLLM_USE_AOT_COMPILE"] = "1"
    start_worker(vllm, backend="eager")
    assert "VLLM_USE_AOT_COMPILE=1" in calls.close().results("unseen")[0].message


def test_a_batch_that_raises_makes_the_run_incomplete(vllm, calls):
    wrapper = start_worker(vllm)
    wrapper.model_runner.forward = lambda tokens: torch.ones(2) @ torch.ones(3)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        serve(wrapper, 2)
    assert calls.close().tally.problems[0].startswith("a batch ended with RuntimeError: inconsistent tensor size")


def test_a_replica_with_ranks_of_its_own_gets_a_role(vllm, calls):
    start_worker(vllm, replica=1)
    assert os.environ["MSPROBE_ROLE"] == "replica1"


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_graph_that_was_compiled_in_the_warm_up_is_checked_around_its_attention(vllm, calls, is_wrong):
    wrapper = start_worker(vllm, backend=rewriting(is_(operator.mul), with_argument(0, 5)) if is_wrong else "aot_eager")
    mini_server.context.runs.clear()
    mini_server.context.stale = 1e20
    serve(wrapper, 5)
    (result,) = calls.close().results("compiled.")
    assert mini_server.context.runs == ["layers.0.attn", "layers.1.attn"]
    assert [call.origin.module for call in calls.named("_softmax")] == mini_server.context.runs
    if is_wrong:
        assert (result.status, result.origin.module) == (Status.ERROR, "layers.0") and "`mul`" in result.message
    else:
        assert calls.is_clean() and "layers.1.project" in {call.origin.module for call in calls.named("addmm")}


@pytest.mark.e2e
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_server_that_kills_its_worker_and_ends_by_a_signal_has_a_complete_report(server, method):
    options = ["--server", server.address, "--tls", server.certs, "--run", f"serve-{method}"]
    done = run("msprobe-lite", "run", *options, "--", "python", ROOT / "tests" / "programs" / "serve.py", method)
    assert done.returncode == 0 and "clean" in done.stderr, done.stderr
    assert "layers.1.attn" in set(msprobe.load(server.out, f"serve-{method}").module)


@pytest.mark.e2e
def test_the_launcher_adds_us_to_a_list_of_allowed_plug_ins(tmp_path):
    command = ["sh", "-c", "echo $VLLM_PLUGINS/$SGLANG_PLUGINS"]
    done = run("msprobe-lite", "run", "--record", tmp_path, "--", *command, env={"VLLM_PLUGINS": "ascend"})
    assert done.stdout == "ascend,msprobe_lite/\n"
