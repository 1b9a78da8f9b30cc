"""Pushing and popping our mode leaves torch's mode stack in order, wherever it happens."""

import threading

import pytest
import torch
from helpers.calls import NO_WINDOWS, capturing
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from msprobe_lite.capture.torch_compat.versions import MODES_WORK_IN_INFERENCE
from msprobe_lite.testing import inject

pytestmark = pytest.mark.all_torch_versions


class UserMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True, scope="module")
def no_compiled_code():
    torch.compiler.reset()  # the module hooks stay while any compiled code exists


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
            calls.controller.stop()
            reach_a_boundary()
        assert_gone_at_the_next_boundary(calls)


def test_closing_under_a_users_mode():
    with capturing() as calls:
        with UserMode() as users:
            calls.controller.stop()
            reach_a_boundary()
            torch.ones(2).sin()
        assert "aten.sin.default" in users.seen
        assert_gone_at_the_next_boundary(calls)


def test_closing_inside_backward():
    x = torch.ones(2, requires_grad=True)
    with capturing() as calls:
        x.register_hook(lambda grad: calls.controller.stop())
        x.exp().sum().backward()
        assert_gone_at_the_next_boundary(calls)


def test_closing_on_another_thread():
    with capturing() as calls:
        thread = threading.Thread(target=lambda: (calls.controller.stop(), reach_a_boundary()))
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


def test_a_mode_below_ours_stays_and_does_not_see_our_copies():
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    with UserMode() as alone:
        for _ in range(3):
            model(x)
    with UserMode() as below, capturing(model, steps={0, 2}) as calls:
        for _ in range(3):
            model(x)
    assert below.seen == alone.seen
    assert [call.origin.step for call in calls] == [0, 2]


def test_outside_full_steps_and_windows_the_mode_is_off_the_stack():
    model, depths = nn.Linear(2, 2), []
    with capturing(model, **NO_WINDOWS):
        for _ in range(12):
            model(torch.ones(2))
            depths.append(depth())
    assert depths == [1, *[0] * 11]


@pytest.mark.slow
def test_compile_still_compiles_under_the_mode():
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
    assert calls.named("tanh")


@pytest.mark.slow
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


@pytest.mark.slow
def test_our_handler_is_not_compiled_between_two_graphs():
    graphs, eager_tanh = [], torch._dynamo.disable(lambda y: y.tanh(), recursive=False)

    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return eager_tanh(y).cos()

    try:
        with capturing(sample_all=False) as calls:
            torch.compile(broken, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(2))
    finally:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    operators = {getattr(node.target, "__name__", node.target) for graph in graphs for node in graph.graph.nodes}
    assert ("cos" in operators, "amax" in operators, calls.tally.capture_faults) == (True, False, 0)


@pytest.mark.skipif(not MODES_WORK_IN_INFERENCE, reason="in this torch, a mode breaks `.data` of an inference tensor")
def test_an_evaluation_under_inference_mode_is_checked_and_leaves_no_mode_behind():
    model = nn.Sequential(nn.Linear(2, 1), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with capturing(model, **NO_WINDOWS) as calls:
        for _ in range(3):
            model(torch.ones(2)).backward()
            optimizer.step()
        with torch.inference_mode():
            model(torch.ones(7, 2)).argmax()
        optimizer.step()
        assert depth() == 0
        with UserMode() as users:
            torch.ones(2)
    assert [call.origin.step for call in calls.named("tanh")] == [0, 3]
    assert calls.one("argmax").origin.step == 3
    assert users.seen == ["aten.ones.default"]


def test_the_users_modes_end_with_their_blocks_though_we_attached_inside_them():
    model, session = nn.Linear(2, 2), capturing(steps={0, 2})
    with UserMode() as outer:
        with UserMode() as inner:
            calls = session.__enter__()
        torch.ones(2)
    for _ in range(3):
        model(torch.zeros(2))
    session.__exit__(None, None, None)
    assert (len(outer.seen), len(inner.seen)) == (1, 0)
    assert [call.origin.step for call in calls.named("addmm")] == [0, 2]
    assert not getattr(torch.utils._python_dispatch, "_is_in_torch_dispatch_mode", False)


def test_a_fault_that_is_injected_after_attach_is_found_in_later_steps_too():
    model = nn.Sequential(nn.PReLU(), nn.Hardswish())
    with capturing(model, steps={0, 2}) as calls, inject("F01"):
        for _ in range(3):
            model(torch.full((2,), 3.0)).mul(0.25).sum().backward()
    assert [result[:2] for result in calls.not_passing()] == [("aten.hardswish_backward.default", "error")] * 2


def test_a_thread_that_outlives_the_session_loses_our_mode_at_its_next_module():
    depths, original, has_stopped = [], threading.Thread._bootstrap_inner, threading.Event()

    def work():
        has_stopped.wait()
        for _ in range(2):
            torch.ones(2).exp()
            nn.Identity()(None)
            depths.append(len(_get_current_dispatch_mode_stack()))

    with capturing():
        thread = threading.Thread(target=work)
        thread.start()
    has_stopped.set()
    thread.join()
    assert (depths, threading.Thread._bootstrap_inner) == ([0, 0], original)
    assert not nn.modules.module._global_forward_pre_hooks
