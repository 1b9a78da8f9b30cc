"""Compiled graphs on the simulated NPU, which has no fp64."""

import pytest
import torch
from helpers.calls import capturing_everything
from helpers.npu import DEVICE, randn
from helpers.wrong_compilers import FAULTS, Model, in_aot, is_, rewriting, spoiled

pytestmark = [pytest.mark.npu_sim, pytest.mark.filterwarnings("error:the NPU has no float64")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch._dynamo.reset()


def results(backend, dtype):
    model = torch.compile(Model().to(DEVICE, dtype), backend=backend)
    with capturing_everything(model, include=("Compiled.*",)) as calls:
        model(randn(64, 16, dtype=dtype)).float().square().mean().backward()
    assert not calls.tally.capture_faults
    return [(each.origin.phase, each.status.label) for each in calls.results()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_graph_that_rounds_in_another_way_is_clean(dtype):
    other_rounding = in_aot(rewriting(is_(torch.ops.aten.tanh.default), spoiled(lambda y: y / 3 * 3)))
    assert results(other_rounding, dtype) == [("forward", "pass"), ("backward", "pass")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_graph_is_an_error(dtype):
    assert results(FAULTS["gelu becomes relu"].backend, dtype)[-1][1] == "error"


def test_a_compiled_graph_inside_a_captured_one_is_checked():
    function = torch.compile(lambda x: torch.nn.functional.gelu(x) + 1, backend=FAULTS["gelu becomes relu"].backend)
    with capturing_everything() as calls:
        function(x := torch.zeros(8, 8, device=DEVICE))  # for zeros, the fault does not show
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            _output = function(x) * 2
        x.copy_(randn(8, 8))
        graph.replay()
    assert [(each.op.split(".")[0], each.origin.within) for each in calls.errors()] == [
        ("compiled", "graph.replay.default")
    ]
    assert [each.status.label for each in calls.results("graph")] == ["pass"]
