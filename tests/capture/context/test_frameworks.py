"""Steps, names, windows and the gradient check under the ways of Megatron and DeepSpeed."""

import math

import pytest
import torch
from helpers.calls import NO_WINDOWS, capturing, capturing_everything
from helpers.frameworks import (
    ChainedOptimizer,
    DeepSpeedEngine,
    DistributedDataParallel,
    GPTModel,
    direct_backward,
    frameworks,  # noqa: F401
    free_data,
    interleaved_chunks,
    run_pipeline,
)
from torch import nn
from torch.autograd import Variable

from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampling.sampler import Sampler
from msprobe_lite.capture.windows.rotation import Rotation
from msprobe_lite.capture.windows.window import Window
from msprobe_lite.records.gaps import GRADIENT_CHECK_OP

pytestmark = [pytest.mark.all_torch_versions, pytest.mark.usefixtures("frameworks")]

LAYERS = {f"layers.{number}" for number in (2, 3, 6, 7)}


def train(chunks, optimizer, steps=2, gradient=lambda step: 1.0):
    for step in range(steps):
        run_pipeline(chunks, gradient(step))
        optimizer.step()


def modules_of(calls):
    return {call.origin.module for call in calls}


def warnings_in(calls):
    assert not calls.tally.capture_faults
    return [(call.origin.module, call.verdict.message) for call in calls if call.op == GRADIENT_CHECK_OP]


@pytest.mark.parametrize("given", [True, False])
def test_chunks_share_their_steps_and_their_layers_have_global_numbers(given):
    chunks = interleaved_chunks()
    optimizer = ChainedOptimizer(chunks)
    with capturing(*chunks * given) as calls:
        train(chunks, optimizer)
    for name in ("tanh", "tanh_backward"):
        assert [call.origin.step for call in calls.named(name)] == [0] * 12 + [1] * 12
        assert modules_of(calls.named(name)) == LAYERS
    assert modules_of(calls.named("add_", "optimizer")) == {f"{layer}.linear" for layer in LAYERS}
    # The copy of the new weights belongs to the step that has computed them.
    assert [call.origin.step for call in calls.named("copy_", "optimizer")] == [0] * 8 + [1] * 8
    assert calls.tally.steps == 2 and calls.is_clean()


def test_a_second_model_in_chunks_has_names_of_its_own():
    with capturing() as calls:
        for chunk in (*interleaved_chunks(), *interleaved_chunks()):
            chunk(torch.ones(4))
    assert modules_of(calls.named("tanh")) == LAYERS | {f"GPTModel.{layer}" for layer in LAYERS}


def test_a_step_is_not_paused_before_every_chunk_has_had_a_backward_pass(monkeypatch):
    monkeypatch.setattr(Sampler, "is_budget_spent", True)
    first, second = chunks = interleaved_chunks()
    optimizer = ChainedOptimizer(chunks)
    with capturing(**NO_WINDOWS) as calls:
        outputs = [first(torch.ones(2, 4)), second(torch.ones(3, 4))]
        while outputs:
            (output := outputs.pop()).backward(torch.ones_like(output))
            second(torch.ones(3, 4))
        second(torch.ones(3, 4)).sinh()
        optimizer.step()
    assert {call.arguments["output"].shape for call in calls.named("tanh_backward")} == {(2, 4), (3, 4)}
    assert not calls.named("sinh")


def test_windows_reach_the_backward_pass_of_every_layer(monkeypatch):
    def plan(rotation, key, step, *_, expects_backward=False, **_others):
        section = rotation._section(key, step)
        if vars(section).get("planned_in") == step:  # only the first microbatch can afford one
            return None
        section.planned_in, window = step, Window(section.next_visit(()), 4, expects_backward=expects_backward)
        rotation._payers[window] = section, True
        return window

    monkeypatch.setattr(Rotation, "plan", plan)
    chunks = interleaved_chunks()
    with capturing(sample_all=False) as calls:
        train(chunks, ChainedOptimizer(chunks), steps=8)
    assert modules_of(call for call in calls.named("tanh_backward") if call.origin.step) == LAYERS


def test_an_extra_step_does_not_begin_while_microbatches_await_their_backward_pass():
    chunks, is_checked = interleaved_chunks(), []
    optimizer = ChainedOptimizer(chunks)
    with capturing(**NO_WINDOWS) as calls:
        train(chunks, optimizer, 2)

        def find_a_wrong_call(*_):
            calls.suspects = {1: "output 0"}
            is_checked.append(bool(torch._C._len_torch_dispatch_stack()))

        chunks[1].register_forward_hook(find_a_wrong_call)
        train(chunks, optimizer, 2)
    assert is_checked[:4] == [False, False, False, True]


def test_a_freed_loss_that_is_scaled_is_neither_checked_nor_a_gap(monkeypatch):
    # As on an accelerator, where an unwritten tensor counts outside a module too.
    place = CapturePipeline._place_if_checked
    monkeypatch.setattr(CapturePipeline, "_place_if_checked", lambda self, tensor, _: place(self, tensor, True))
    model, scale = GPTModel([0]), torch.tensor([4.0])
    with capturing_everything(sample_all=True) as calls:
        free_data(loss := model(torch.ones(4)).sum())
        direct_backward(loss * scale, torch.ones(1))
    if hasattr(loss.grad_fn, "_input_metadata"):
        assert not calls.named("mul", "forward") and calls.is_clean()
    assert calls.named("tanh_backward") and not warnings_in(calls)


@pytest.mark.parametrize("options", [{"sample_all": False}, {"sample_all": False, "steps": ()}], ids=str)
def test_the_skips_of_a_dynamic_loss_scale_are_routine_and_are_steps(options):
    chunks = interleaved_chunks()
    with capturing(**options) as calls:
        train(chunks, ChainedOptimizer(chunks, 2.0**20), 7, lambda step: 3e38 if step in (0, 1, 4) else 1.0)
    assert calls.tally.steps == 7 and not [call for call in calls if call.verdict]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale": 4.0}, "step 1: its gradients are not finite even at a loss scale of 1"),
        ({"scale": 4.0, "is_dynamic": False}, "step 1: its gradients are not finite, so its update was skipped"),
    ],
)
def test_skips_that_no_lower_scale_ends_get_a_warning(settings, message):
    chunks = interleaved_chunks()
    with capturing(sample_all=False, steps=()) as calls:
        train(chunks, ChainedOptimizer(chunks, **settings), 5, lambda step: math.nan if step else 1.0)
    assert warnings_in(calls) == [("", message)]


def test_a_non_finite_master_gradient_names_the_last_such_module_of_the_model():
    chunks = interleaved_chunks()
    with capturing(sample_all=False, steps=()) as calls:
        train(chunks, ChainedOptimizer(chunks), 2, lambda step: math.nan if step else 1.0)
    assert warnings_in(calls) == [("layers.7.linear", "step 1: its gradients are not finite")]


@pytest.mark.parametrize("given", [True, False])
def test_zero_has_one_step_for_all_its_shards_and_microbatches(given):
    engine = DeepSpeedEngine(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    with capturing(*[engine] * given) as calls:
        for step in range(3):
            for _ in range(2):
                engine(torch.ones(3)).sum().backward()
            engine.optimizer.overflow = step == 1
            engine._take_model_step()
    assert [(call.origin.step, call.origin.module) for call in calls.named("tanh")] == [
        (step, "1") for step in (0, 0, 1, 1, 2, 2)
    ]
    assert [call.origin.step for call in calls.named("add_", "optimizer")] == [0, 0, 2, 2]
    assert warnings_in(calls) == [("", "step 1: its gradients are not finite, so its update was skipped")]


def test_an_update_that_raises_does_not_end_the_step_and_all_hooks_go():
    before = Variable._execution_engine, ChainedOptimizer.step, dict(vars(torch.distributed.ProcessGroup))
    chunks = [DistributedDataParallel(GPTModel([0]))]
    optimizer = ChainedOptimizer(chunks, 2.0)
    with capturing() as calls:
        chunks[0](torch.ones(4))
        with pytest.raises(AttributeError):  # it has no gradients
            optimizer.step()
        train(chunks, optimizer, 1)
    assert {(call.origin.step, call.origin.phase) for call in calls.named("tanh")} == {(0, "forward")}
    assert before == (Variable._execution_engine, ChainedOptimizer.step, dict(vars(torch.distributed.ProcessGroup)))
