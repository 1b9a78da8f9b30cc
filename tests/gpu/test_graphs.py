"""Compiled graphs, CUDA graphs and Triton launches inside them, on a real GPU."""

import pytest
import torch
from helpers.calls import capturing_everything
from helpers.models import have_same_bits
from helpers.wrong_compilers import FAULTS, Model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    # Otherwise inductor chooses a reduction's kernel by timing. Dynamo resets inductor's own switch to this one.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch._dynamo.reset()


def train(mode, dropout):
    torch._dynamo.reset()
    model = torch.nn.Sequential(Model(), torch.nn.Dropout(dropout)).cuda()
    compiled, optimizer = torch.compile(model, mode=mode), torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            compiled(torch.randn(64, 16, device="cuda")).float().square().mean().backward()
        optimizer.step()
    return [*model.parameters()]


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_inductor_is_clean_and_keeps_its_bits(mode, dropout):
    with capturing_everything() as calls:
        got = train(mode, dropout)
    assert have_same_bits(got, train(mode, dropout))
    assert calls.is_clean() and {each.origin.phase for each in calls.results("compiled")} == {"forward", "backward"}


def test_dropout_of_channels_and_convolutions_in_tf32_are_clean():
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 32, 7, 2), nn.BatchNorm2d(32), nn.Dropout2d(0.3), nn.Conv2d(32, 8, 3)).cuda()
    with capturing_everything(model) as calls:
        torch.compile(model)(torch.randn(6, 3, 64, 64, device="cuda")).square().mean().backward()
    assert [each.status.label for each in calls.results("compiled")] == ["pass", "pass"]


def replays(function, change=lambda model: None):
    model, x = Model().cuda().requires_grad_(False), torch.randn(8, 16, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        function(model, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = function(model, x)
    change(model)
    return [(x.normal_(), graph.replay(), output.clone())[2] for _ in range(4)]


def with_triton(model, x):
    from helpers.triton_kernels import rms_norm

    return model(rms_norm(x, model.block.norm.weight))


FUNCTIONS = {
    "eager": lambda model, x: model(x),
    "dropout": lambda model, x: torch.dropout(model(x), 0.5, True),
    "triton": with_triton,
    "compiled": torch.compile(lambda model, x: model(x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_is_clean_and_keeps_its_bits(name):
    with capturing_everything() as calls:
        got = replays(FUNCTIONS[name])
    assert have_same_bits(got, replays(FUNCTIONS[name]))
    assert calls.is_clean() and calls.results("graph") and any(call.origin.within for call in calls)


def test_a_replaced_weight_is_named():
    with capturing_everything() as calls:
        replays(FUNCTIONS["eager"], lambda model: setattr(model.head.weight, "data", model.head.weight * 2))
    assert [each.message.partition(",")[0] for each in calls.errors()] == ["the graph uses `head.weight`"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_graph_is_narrowed_down_to_its_node(name):
    fault, model = FAULTS[name], Model().cuda()
    with fault.context(), capturing_everything(model) as calls:
        torch.compile(model, backend=fault.backend)(torch.randn(8, 16, device="cuda")).square().mean().backward()
    (error,) = calls.errors()
    assert error.origin.phase == fault.phase and f"`{fault.node}`" in error.message.partition(";")[0], error.message
