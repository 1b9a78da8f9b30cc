"""A model on any thread is checked like one on the thread that attached."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.calls import capturing_everything
from helpers.models import have_same_bits, small_model, train, wrong_kernel
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

pytestmark = pytest.mark.all_torch_versions


def on_a_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)))
    thread.start()
    thread.join()
    return results[0]


def in_a_pool(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def in_an_async_server(function, *args):
    async def handle():
        return await asyncio.to_thread(function, *args)

    return asyncio.run(handle())


def places(calls):
    return {
        (call.op, call.origin.phase, call.origin.module)
        for call in calls
        if call.origin.step == 0 and "rand" not in call.op
    }


@pytest.mark.parametrize("start", [on_a_thread, in_a_pool, in_an_async_server])
def test_training_on_another_thread_gives_the_rows_and_the_bits_of_the_main_thread(start):
    with capturing_everything(model := small_model()) as expected:
        values = train(model)
    with capturing_everything(model := small_model()) as calls:
        got = start(train, model)
    assert have_same_bits(got, values)
    assert places(calls) == places(expected)
    assert ("aten.gelu_backward.default", "backward", "act") in places(calls)
    assert calls.is_clean() and calls.tally.steps == 3


@pytest.mark.parametrize("start", [on_a_thread, in_a_pool])
def test_a_wrong_kernel_on_another_thread_is_found_in_a_late_step(start):
    with capturing_everything(model := small_model()) as calls:
        start(train, model, 5)
        with wrong_kernel("gelu_backward"):
            start(train, model, 5)
    assert {(each.op, each.origin.module) for each in calls.errors()} == {("aten.gelu_backward.default", "act")}


def test_a_pool_from_before_the_start_is_checked_and_keeps_no_mode():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with capturing_everything(model := small_model()) as calls:
            train(model)
            pool.submit(nn.functional.silu, torch.ones(3)).result()
            pool.submit(model, torch.ones(5, 16)).result()
        assert pool.submit(_get_current_dispatch_mode_stack).result() == []
    assert calls.one("silu") and any(call.arguments["self"].shape == (5, 32) for call in calls.named("gelu"))


@pytest.mark.parametrize("start", [on_a_thread, in_a_pool])
def test_a_thread_that_only_calls_functions_is_checked_outside_full_steps(start):
    with capturing_everything(model := small_model(), overhead=1e-9) as calls:
        train(model)
        with wrong_kernel("silu"):
            start(lambda: [nn.functional.silu(torch.ones(3)) for _ in range(50)])
    assert [each.op for each in calls.errors()] == ["aten.silu.default"]


def test_a_thread_that_only_prepares_batches_is_left_alone():
    with capturing_everything() as calls:
        on_a_thread(lambda: torch.stack([*torch.randn(8, 8)[torch.randperm(8)]]).double())
    assert not calls


def test_passes_that_overlap_are_checked_to_their_ends():
    """Each thread's start ends the step of the one before, which is still in its first layer."""
    barrier = threading.Barrier(3)

    class Meeting(nn.Module):
        def forward(self, x):
            barrier.wait(30)
            return x

    model = nn.Sequential(nn.Linear(16, 16), Meeting(), nn.Tanh(), nn.Linear(16, 2))
    with capturing_everything(model, overhead=1e-9) as calls, ThreadPoolExecutor(3) as pool:
        list(pool.map(torch.no_grad()(model), [torch.ones(rows, 16) for rows in (1, 40, 300)]))
    assert {(call.arguments["self"].shape[0], call.origin.module) for call in calls.named("tanh")} == {
        (1, "2"),
        (40, "2"),
        (300, "2"),
    }
    assert calls.is_clean()


@pytest.mark.slow
@pytest.mark.parametrize("sample_all", [False, True])
def test_models_that_train_at_the_same_time_keep_their_bits_and_their_modules(sample_all):
    expected, models = train(small_model(), 25), [small_model() for _ in range(3)]
    with capturing_everything(*models, sample_all=sample_all) as calls, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda model: train(model, 25), models))
    assert all(have_same_bits(each, expected) for each in results)
    assert {call.origin.module for call in calls.named("gelu_backward")} - {""} == {"0.act", "1.act", "2.act"}
    assert calls.is_clean()
