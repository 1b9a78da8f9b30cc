"""The traps in joining and leaving torch's stack of dispatch modes."""

import threading

import pytest
import torch
from support import capturing
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack


class Theirs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


def depth():
    return len(_get_current_dispatch_mode_stack())


def reach_a_boundary():
    nn.Identity()(None)


def assert_gone_at_the_next_boundary(calls):
    assert torch.ones(2).cos().shape == (2,)
    assert not calls.named("cos")
    reach_a_boundary()
    assert depth() == 0
    assert not nn.modules.module._global_forward_pre_hooks


def test_closing_inside_inference_mode():
    with capturing() as calls:
        with torch.inference_mode():
            calls.watcher.stop()
            reach_a_boundary()
        assert_gone_at_the_next_boundary(calls)


def test_closing_under_a_mode_of_theirs():
    with capturing() as calls:
        with Theirs() as theirs:
            calls.watcher.stop()
            reach_a_boundary()
            torch.ones(2).sin()
        assert "aten.sin.default" in theirs.seen
        assert_gone_at_the_next_boundary(calls)


def test_closing_inside_backward():
    x = torch.ones(2, requires_grad=True)
    with capturing() as calls:
        x.register_hook(lambda grad: calls.watcher.stop())
        x.exp().sum().backward()
        assert_gone_at_the_next_boundary(calls)


def test_closing_on_another_thread():
    with capturing() as calls:
        thread = threading.Thread(target=lambda: (calls.watcher.stop(), reach_a_boundary()))
        thread.start()
        thread.join()
        assert_gone_at_the_next_boundary(calls)


def test_a_session_wholly_inside_inference_mode():
    with torch.inference_mode(), capturing() as calls:
        torch.ones(2).sin()
    assert calls.named("sin")
    assert_gone_at_the_next_boundary(calls)


def test_a_session_that_outlives_the_inference_mode_it_began_in():
    session = capturing()
    with torch.inference_mode():
        calls = session.__enter__()
    nn.Tanh()(torch.ones(2))
    session.__exit__(None, None, None)
    assert calls.named("tanh")


def test_steps_that_end_inside_inference_mode():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with capturing(model, steps={0, 2}) as calls:
        with torch.inference_mode():
            for _ in range(4):
                model(x)
        model(x)
        assert depth() == 0
    assert [call.origin.step for call in calls] == [0, 2]


def test_a_mode_beneath_us_stays_and_does_not_see_our_copies():
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    with Theirs() as alone:
        for _ in range(3):
            model(x)
    with Theirs() as beneath, capturing(model, steps={0, 2}) as calls:
        for _ in range(3):
            model(x)
    assert beneath.seen == alone.seen
    assert [call.origin.step for call in calls] == [0, 2]


def test_on_unwatched_steps_the_mode_is_off_the_stack():
    model, depths = nn.Linear(2, 2), []
    with capturing(model, everything=False):
        for _ in range(12):
            model(torch.ones(2))
            depths.append(depth())
    assert depths == [1, *[0] * 9, 1, 0]


def test_compile_still_compiles_and_the_summary_says_what_went_unseen():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    try:
        with capturing(model) as calls:
            got = compiled(x)
    finally:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    assert len(graphs) == 1
    assert torch.equal(got, model(x))
    assert calls.tally.unseen == ("compiled code",)


@pytest.mark.filterwarnings("ignore")
def test_higher_order_operators_and_function_transforms_run():
    x, model = torch.ones(3, 2), nn.Linear(2, 1)
    expected = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
    try:
        with capturing(model, steps={0, 2}) as calls:
            assert torch.equal(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x.sin())
            for _ in range(4):
                assert torch.equal(torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x), expected)
    finally:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    assert calls.tally.capture_faults == 0


def test_an_unwatched_step_runs_its_modules_without_hooks():
    model, hooked = nn.Sequential(nn.Linear(2, 1), nn.Tanh()), []
    model[1].register_forward_hook(lambda *_: hooked.append(bool(nn.modules.module._global_forward_hooks)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with capturing(model, everything=False, steps={0, 2}) as calls:
        for _ in range(4):
            model(torch.ones(2)).backward()
            optimizer.step()
    assert hooked == [True, False, True, False]
    assert [(call.origin.step, call.origin.module) for call in calls.named("tanh")] == [(0, "1"), (2, "1")]


def test_our_handler_is_not_compiled_between_two_graphs():
    graphs, eager_tanh = [], torch._dynamo.disable(lambda y: y.tanh(), recursive=False)

    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return eager_tanh(y).cos()

    try:
        with capturing(everything=False) as calls:
            torch.compile(broken, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(2))
    finally:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    operators = {getattr(node.target, "__name__", node.target) for graph in graphs for node in graph.graph.nodes}
    assert ("cos" in operators, "amax" in operators, calls.tally.capture_faults) == (True, False, 0)


def test_an_evaluation_under_inference_mode_is_watched_and_leaves_no_mode_behind():
    model = nn.Sequential(nn.Linear(2, 1), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with capturing(model, everything=False) as calls:
        for _ in range(3):
            model(torch.ones(2)).backward()
            optimizer.step()
        with torch.inference_mode():
            model(torch.ones(7, 2))
            assert depth() == 0
        with Theirs() as theirs:
            torch.ones(2)
    assert [call.origin.step for call in calls.named("tanh")] == [0, 3]
    assert theirs.seen == ["aten.ones.default"]
