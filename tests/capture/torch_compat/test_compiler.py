"""`torch.compile` compiles and runs the same graphs whether or not the run is checked."""

import contextlib

import pytest
import torch
from functorch.experimental import control_flow
from helpers.calls import capturing
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.all_torch_versions, pytest.mark.slow]


STEPS = 5


class CountingBackend:
    """Runs each graph as it is, so it needs no C++ compiler."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, _inputs):
        self.graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])

        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        return run


class Broken(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def a_function(model, backend):
    loss = torch.compile(lambda x: x.tanh().square().mean(), backend=backend, fullgraph=True)
    return lambda x, step: loss(model(x))


def a_function_first_called_in_step_1(model, backend):
    loss = torch.compile(lambda x: x.tanh().square().mean(), backend=backend, fullgraph=True)
    return lambda x, step: loss(model(x)) if step else model(x).mean()


def the_model(model, backend):
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    return lambda x, step: compiled(x).mean()


def the_model_with_its_backward(model, backend):
    return the_model(model, aot_autograd(fw_compiler=backend))


def the_model_with_a_graph_break(model, backend):
    compiled = torch.compile(model.insert(1, Broken()), backend=backend)
    return lambda x, step: compiled(x).mean()


def nested_modules(model, backend):
    return the_model(model.append(Residual(Residual(nn.Tanh()))), backend)


def one_layer(model, backend):
    model[0] = torch.compile(model[0], backend=backend)
    return lambda x, step: model(x).mean()


def a_checkpointed_model(model, backend):
    compiled = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend=backend)
    return lambda x, step: compiled(x).mean()


def growing_batches(model, backend):
    compiled = torch.compile(model, backend=backend)
    return lambda x, step: compiled(x.repeat(step + 1, 1)).mean()


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def train(compile_part, checked_steps=None, outside=0):
    """Run STEPS steps under the controller, and `outside` steps before it starts and again after it stops."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, backend = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)), CountingBackend()
    optimizer, runs = torch.optim.SGD(model.parameters(), 0.1), []
    loss_of = compile_part(model, backend)

    def run(steps):
        for step in range(steps):
            loss_of(torch.randn(3, 4), step).backward()
            optimizer.step()
            runs.append(backend.runs)

    run(outside)
    with capturing(model, steps=checked_steps) if checked_steps else contextlib.nullcontext() as calls:
        run(STEPS)
    run(outside)
    return (backend.graphs, runs, [parameter.tolist() for parameter in model.parameters()]), calls


@pytest.mark.filterwarnings("ignore:.*boxed arguments")
@pytest.mark.parametrize(
    "compile_part",
    [
        a_function,
        a_function_first_called_in_step_1,
        the_model,
        the_model_with_its_backward,
        the_model_with_a_graph_break,
        nested_modules,
        one_layer,
        a_checkpointed_model,
        growing_batches,
    ],
)
def test_the_same_graphs_are_compiled_and_run_in_every_step(compile_part):
    plain, _ = train(compile_part)
    _, runs, _ = plain
    assert runs[-1] >= STEPS - 1
    for steps in (frozenset({0, 3}), frozenset({1, 2})):
        checked, calls = train(compile_part, steps)
        assert checked == plain
        assert {call.origin.step for call in calls.named("add_", "optimizer")} == steps
        assert [row for row in calls.not_passing() if row[0].startswith("aten.")] == []
        assert calls.tally.capture_faults == 0


@pytest.mark.parametrize("compile_part", [a_function, the_model, the_model_with_a_graph_break])
def test_attaching_and_closing_in_mid_run_compile_nothing_again(compile_part):
    if compile_part is the_model and "2.5" <= torch.__version__ < "2.6":
        pytest.skip("torch 2.5 compiles a module again when any global hook is added")
    assert train(compile_part, frozenset({0, 3}), outside=2)[0] == train(compile_part, outside=2)[0]


def test_a_compiled_training_step_runs_as_without_us():
    def train_compiled(context):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model, backend = nn.Linear(4, 2), CountingBackend()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @torch.compile(backend=backend)
        def step(x):
            model(x).tanh().mean().backward()
            optimizer.step()

        with context(model):
            for _ in range(STEPS):
                step(torch.randn(3, 4))
        return backend.graphs, backend.runs, model.weight.tolist()

    assert train_compiled(capturing) == train_compiled(contextlib.nullcontext)


def test_a_higher_order_operator_runs_and_is_reported_as_unseen():
    x = torch.ones(3)
    with capturing() as calls:
        got = control_flow.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
    assert (got.tolist(), calls.tally.unseen, calls.tally.capture_faults) == (x.sin().tolist(), ("compiled code",), 0)


def test_calls_are_checked_after_a_compiled_function_raises():
    def failing(x):
        x = x.sin()
        torch._dynamo.graph_break()
        raise KeyError(len(x))

    with capturing() as calls:
        with pytest.raises(KeyError):
            torch.compile(failing, backend=CountingBackend())(torch.ones(2))
        torch.ones(2).exp()
    assert len(calls.named("exp")) == 1


def test_calls_are_checked_when_compilation_is_switched_off():
    backend = CountingBackend()
    with torch._dynamo.config.patch(disable=True), capturing() as calls:
        torch.compile(lambda x: x.exp(), backend=backend)(torch.ones(2))
    assert (backend.graphs, len(calls.named("exp")), calls.tally.unseen) == ([], 1, ())
