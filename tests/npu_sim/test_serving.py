"""Two models that are served as by vllm-ascend: healthy and with each fault, under the default options."""

import contextlib
import sys
from functools import cache
from types import ModuleType

import pytest

import msprobe_lite
from msprobe_lite.capture.sampling.kinds import Batch
from msprobe_lite.session.attach import current_attachment
from msprobe_lite.stacks.debugger import AclGraphDumper, PrecisionDebugger
from msprobe_lite.stacks.worker import worker
from msprobe_lite.testing import NPU_FAULTS, inject
from msprobe_lite.testing.npu import workloads
from msprobe_lite.testing.npu.serving import compilation
from msprobe_lite.testing.npu.serving.models import deepseek_v3, qwen3_moe
from msprobe_lite.testing.npu.serving.runner import ModelRunner

pytestmark = pytest.mark.npu_sim

WORKLOADS = {
    workloads.qwen_eager: (qwen3_moe, False),
    workloads.qwen_graphs: (qwen3_moe, True),
    workloads.deepseek_eager: (deepseek_v3, False),
    workloads.deepseek_graphs: (deepseek_v3, True),
}


class PluggedInRunner(ModelRunner):
    """Tells the check what vLLM's plug-in tells it."""

    def __init__(self, model, **options):
        with worker.passing_over():
            worker.add_model(lambda: model)
            super().__init__(model, **options)

    def _execute_model(self, schedule):
        counts = [count for _, count in schedule]
        rows = self._choose_graph(counts)[1]
        worker.begin_batch(lambda: Batch.of_requests(counts, graph_size=rows if self._has_graphs and rows <= 8 else 0))
        return super()._execute_model(schedule)

    def _sample_tokens(self, logits):
        tokens = super()._sample_tokens(logits)
        worker.end_batch()
        return tokens


@cache
def tokens_alone(build):
    return ModelRunner(build(), graphs=False).serve()


def serve_plugged_in(server, build, graphs):
    with msprobe_lite.attach(**server.options) as session:
        with worker.passing_over():
            model = build()
        tokens = PluggedInRunner(model, graphs=graphs).serve()
    return tokens, session.summary


def serve_with_debugger(server, build, graphs, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_ascend", ModuleType("vllm_ascend"))
    for option, value in server.options.items():
        monkeypatch.setenv(f"MSPROBE_{option.upper()}", str(value))
    debugger = AclGraphDumper() if graphs else PrecisionDebugger()
    with contextlib.closing(current_attachment()) as attachment:
        tokens = ModelRunner(build(), graphs=graphs, debugger=debugger).serve()
    return tokens, attachment.summary


def assert_clean(summary):
    assert [(each.operator, each.module, each.step, each.message) for each in summary.findings] == []
    assert (summary.gaps, summary.misuses, summary.outcome) == ((), (), "clean")


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("build", [qwen3_moe, deepseek_v3])
def test_a_healthy_model_is_clean_and_gives_the_same_tokens(server, build, graphs):
    expected = tokens_alone(build)
    tokens, summary = serve_plugged_in(server, build, graphs)
    assert tokens == expected
    assert_clean(summary)
    calls = msprobe_lite.load(server.out)
    # Three pieces of one size, and two full graphs.
    assert (calls.operator == "Graph.replay").sum() >= 5 * graphs
    assert ((calls.operator == "Compiled.Decoder") & (calls.step > 0)).any() == graphs


@pytest.mark.parametrize(("build", "graphs"), [(deepseek_v3, True), (qwen3_moe, False)])
def test_the_same_holds_under_the_debugger_that_the_runner_calls(server, build, graphs, monkeypatch):
    expected = tokens_alone(build)
    tokens, summary = serve_with_debugger(server, build, graphs, monkeypatch)
    assert tokens == expected
    assert_clean(summary)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_fault_is_blamed_on_its_operator_in_its_layer(server, workload):
    """A call is checked on the inputs that it had, so one run can have all of a workload's faults."""
    faults = {key: fault for key, fault in NPU_FAULTS.items() if fault.workload is workload}
    with contextlib.ExitStack() as stack:
        for key in faults:
            stack.enter_context(inject(key))
        _, summary = serve_plugged_in(server, *WORKLOADS[workload])
    modules = {each.operator.partition(".")[2]: each.module for each in summary.findings if each.status == "error"}
    assert modules.keys() == {name for fault in faults.values() for name in fault.operators}
    assert all(module.startswith("model.layers.") for name, module in modules.items() if name != "npu_top_k_top_p")


def test_a_compiler_that_is_wrong_is_found_in_a_batch_that_runs_as_replayed_pieces(server, monkeypatch):
    def wrong_backend(graph, inputs, backend=compilation._piecewise_backend):
        norm = next(node for node in graph.graph.nodes if "npu_add_rms_norm_bias" in str(node.target))
        norm.update_arg(1, norm.args[0])  # it adds the block's result to itself, and not to the residual
        return backend(graph, inputs)

    monkeypatch.setattr(compilation, "_piecewise_backend", wrong_backend)
    with msprobe_lite.attach(**server.options) as session:
        runner = PluggedInRunner(qwen3_moe(), graphs=True)
        runner.serve([(0, 6, 1)])
    assert (session.summary.wrong_operators, session.summary.gaps) == (["Compiled.Decoder"], ())


def test_without_a_plug_in_the_dummy_runs_and_the_captures_raise_no_alarm(server):
    expected = tokens_alone(deepseek_v3)
    with msprobe_lite.attach(**server.options) as session:
        runner = ModelRunner(deepseek_v3(), graphs=True, stale_value=1e4)
        assert runner.serve() == expected
    assert_clean(session.summary)
