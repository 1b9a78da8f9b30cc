"""Where steps end, and how long a step that does not end is checked."""

import pytest
import torch
from helpers.calls import NO_WINDOWS, capturing
from torch import nn

from msprobe_lite.capture.sampling.sampler import FRAME_BYTES

pytestmark = pytest.mark.all_torch_versions


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))


def learn(model):
    model(torch.ones(2, 3)).sum().backward()


def steps_of(calls, name):
    return [call.origin.step for call in calls.named(name)]


@pytest.mark.parametrize("given", [True, False])
def test_gradient_accumulation_is_one_step(model, given):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with capturing(*[model] * given) as calls:
        for _ in range(2):
            learn(model)
            learn(model)
            optimizer.step()
    assert steps_of(calls, "tanh") == steps_of(calls, "tanh_backward") == [0, 0, 1, 1]
    assert (calls.tally.steps, calls.tally.watched_steps) == (2, 2)


@pytest.mark.parametrize("given", [True, False])
def test_without_an_optimizer_a_step_ends_at_the_next_forward_and_includes_its_backward(model, given):
    with capturing(*[model] * given) as calls:
        for _ in range(3):
            nn.MSELoss()(model(torch.ones(2, 3)), torch.ones(2, 1)).backward()
    assert steps_of(calls, "tanh") == steps_of(calls, "tanh_backward") == [0, 1, 2]


@pytest.mark.parametrize("sample_all", [True, False])
def test_what_follows_the_last_update_is_checked_and_is_no_step(model, sample_all):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with capturing(sample_all=sample_all) as calls:
        for _ in range(2):
            learn(model)
            optimizer.step()
        torch.ones(2).sinh()
    assert calls.named("sinh") and (calls.tally.steps, calls.tally.watched_steps) == (2, 2)


def test_chained_optimizers_share_a_step(model):
    optimizers = [torch.optim.SGD(model[0].parameters(), lr=0.1), torch.optim.Adam(model[2].parameters())]
    with capturing(model, steps={1}) as calls:
        for _ in range(3):
            learn(model)
            for optimizer in optimizers:
                optimizer.step()
    assert steps_of(calls, "tanh") == [1]
    assert steps_of(calls, "addcdiv_") == [1, 1]


def test_an_optimizer_inside_another_steps_once(model):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(model.parameters(), {})
            self.inner = inner

        def step(self):
            self.inner.step()

    optimizer = Wrapper(torch.optim.SGD(model.parameters(), lr=0.1))
    with capturing(model) as calls:
        for _ in range(2):
            learn(model)
            optimizer.step()
    assert steps_of(calls, "tanh") == [0, 1]


def test_optimizers_that_step_inside_backward(model):
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    with capturing(model) as calls:
        learn(model)
        learn(model)
    assert steps_of(calls, "tanh_backward") == [0, 1]


def test_an_optimizer_that_raised_does_not_hide_later_steps(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with capturing(model) as calls:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(2):
            learn(model)
            optimizer.step()
    assert steps_of(calls, "tanh") == [0, 1]
    assert {call.origin.phase for call in calls.named("ones")} <= {"forward", "optimizer"}


def test_optimizers_with_closures(model):
    optimizers = [torch.optim.SGD(model[position].parameters(), lr=0.1) for position in (0, 2)]
    with capturing(model) as calls:
        for optimizer in optimizers * 2:
            optimizer.step(lambda: learn(model))
    assert steps_of(calls, "tanh") == [0, 1, 2, 3]
    assert {call.origin.phase for call in calls.named("ones")} == {"forward"}
    assert {call.origin.phase for call in calls.named("add_")} >= {"optimizer"}


@pytest.mark.parametrize(("at_start", "expected"), [(True, [100, 100, 101, 101]), (False, [0, 0, 1, 1])])
def test_marking_steps_by_hand_turns_detection_off(model, at_start, expected):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with capturing(model) as calls:
        for step in (100, 101):
            if at_start:
                calls.controller.mark_step(step)
            learn(model)
            learn(model)
            optimizer.step()
            if not at_start:
                calls.controller.mark_step(None)
    assert steps_of(calls, "tanh") == expected


def test_a_step_that_the_scaler_never_ends_stops_when_its_budget_is_spent(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with capturing(model, **NO_WINDOWS, repeat_share=30 * FRAME_BYTES / 10**9) as calls:
        for _ in range(50):
            learn(model)
        assert torch._C._len_torch_dispatch_stack() == 0
        optimizer.step()
    assert 1 <= len(calls.named("tanh")) < 10
    assert calls.named("add_", "optimizer")


@pytest.mark.parametrize("validates", [False, True])
def test_a_step_is_checked_until_its_backward_however_many_forwards_come_first(model, validates):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with capturing(model, sample_all=False, repeat_share=0, max_step_calls=40) as calls:
        with torch.no_grad():
            for _ in range(30 * validates):
                model(torch.ones(2, 3))
        (model(torch.ones(2, 3)) - model(torch.zeros(2, 3))).sum().backward()
        optimizer.step()
    assert steps_of(calls, "tanh_backward") == [0]
