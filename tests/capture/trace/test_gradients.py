"""A loss or a gradient that is not finite gives a Warning, except in a loss scaler's routine skips."""

import gc
import math
import weakref

import pytest
import torch
from helpers.calls import capturing
from torch import nn

from msprobe_lite.capture.monitors.step_warnings import StepWarnings
from msprobe_lite.capture.step_policy import StepPolicy
from msprobe_lite.records.gaps import GRADIENT_CHECK_OP

UNCHECKED = {"sample_all": False, "steps": ()}


def warnings_in(calls):
    """Return the step of each Warning, and what it says is wrong."""
    assert not calls.tally.capture_faults
    rows = [call for call in calls if call.op == GRADIENT_CHECK_OP]
    return [(row.origin.step, row.verdict.message.partition(": ")[2]) for row in rows]


def with_gradient(tensor, factor):
    """Multiply the tensor's gradient by a factor, and leave its value alone."""
    tensor.register_hook(lambda grad: grad * factor)
    return tensor


def fit(model, steps, loss_of, update=None):
    optimizer = None if update else torch.optim.SGD(model.parameters(), 0.0)
    for step in range(steps):
        loss_of(step, model(torch.ones(3))).backward()
        (update or optimizer.step)()
        model.zero_grad()
        for parameter in model.parameters():
            parameter.data.nan_to_num_()


@pytest.mark.slow
@pytest.mark.parametrize("options", [UNCHECKED, {"sample_all": False}, {"sample_all": True}], ids=str)
@pytest.mark.parametrize("manual_update", [False, True])
@pytest.mark.parametrize("bad_step", [0, 3])
def test_a_gradient_in_the_first_or_the_very_last_step(options, manual_update, bad_step):
    model = nn.Linear(3, 1)
    with capturing(**options) as calls:
        fit(
            model,
            4,
            lambda step, y: with_gradient(y, math.nan if step == bad_step else 1),
            manual_update and (lambda: None),
        )
    assert warnings_in(calls) == [(bad_step, "its gradients are not finite")]


@pytest.mark.parametrize("manual_update", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_loss_whose_gradients_are_finite(value, manual_update):
    model = nn.Linear(3, 1)
    with capturing(model, **UNCHECKED) as calls:
        fit(model, 6, lambda step, y: y + (value if step in (2, 3) else 0), manual_update and (lambda: None))
    assert warnings_in(calls) == [(2, f"its loss is {value}")]


def test_the_advice_depends_on_whether_the_step_was_checked(caplog):
    model = nn.Linear(3, 1)
    with capturing(model, sample_all=False, steps={0}):
        fit(model, 3, lambda step, y: y + (0 if step == 1 else math.nan))
    checked, unchecked = caplog.messages
    assert "look at the batch" in checked and 'steps="2"' in unchecked


def test_a_loop_with_neither_a_module_nor_a_backward_call():
    weight = torch.zeros(2, requires_grad=True)
    with capturing(**UNCHECKED) as calls:
        for _ in range(50):
            torch.autograd.grad(weight.sqrt().sum(), weight)
        assert len(calls.controller._copy_queue._waiting) < 40
    assert warnings_in(calls) == [(0, "its gradients are not finite")]


def main_grad(parameter, values):
    parameter.main_grad, parameter.grad = values, torch.zeros_like(values)


@pytest.mark.parametrize(
    ("dtype", "assign"),
    [
        (torch.complex64, lambda parameter, values: setattr(parameter, "grad", (1j * values).conj())),
        (torch.float32, lambda parameter, values: setattr(parameter, "grad", values.to_sparse())),
        (torch.float32, main_grad),
    ],
    ids=["complex", "sparse", "main_grad"],
)
def test_gradients_of_other_kinds(dtype, assign):
    parameter = nn.Parameter(torch.ones(2, 2, dtype=dtype))
    optimizer = torch.optim.SGD([parameter], 0.0, foreach=False)
    with capturing(**UNCHECKED) as calls:
        for step in range(3):
            parameter.grad = torch.ones_like(parameter)
            if step:
                assign(parameter, torch.full((2, 2), math.inf if step == 2 else 1.0))
            optimizer.step()
    assert warnings_in(calls) == [(2, "its gradients are not finite")]


def test_a_dtensors_gradient(tmp_path):
    tensors = pytest.importorskip("torch.distributed.tensor")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = tensors.init_device_mesh("cpu", (1,))
        parameter = nn.Parameter(tensors.distribute_tensor(torch.ones(2, 2), mesh, [tensors.Shard(0)]))
        optimizer = torch.optim.SGD([parameter], 0.0)
        with capturing(**UNCHECKED) as calls:
            for step in range(3):
                with_gradient(parameter * 1, math.nan if step == 2 else 1).sum().backward()
                optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    assert warnings_in(calls) == [(2, "its gradients are not finite")]


@pytest.mark.parametrize(("value", "expected"), [(math.nan, [(3, "the model's output has a NaN")]), (-math.inf, [])])
def test_a_later_batch_of_an_evaluation(value, expected):
    model = nn.Linear(3, 1)
    with capturing(model, **UNCHECKED) as calls:
        fit(model, 3, lambda step, y: y)
        with torch.no_grad():
            model.weight.fill_(1)
            for batch in (1.0, 1.0, value):
                model(torch.full((3,), batch))
    assert warnings_in(calls) == expected


def test_a_loss_module_without_gradients():
    with capturing(**UNCHECKED) as calls, torch.inference_mode():
        nn.MSELoss()(torch.full((2,), 1e30), torch.zeros(2))
    assert warnings_in(calls) == [(0, "its loss is inf")]


def scaled_run(bad, steps, fused, first_scaled=0, **options):
    """Train with a loss scaler and return the Warnings. The gradients are NaN in the steps in `bad`."""
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu", **options)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with capturing(model, sample_all=False, steps={0}, exclude=("mul",)) as calls:
        for step in range(steps):
            optimizer.zero_grad()
            loss = with_gradient(model(torch.ones(3)), math.nan if step in bad else 1)
            if step < first_scaled:
                loss.backward()
                optimizer.step()
            else:
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    return warnings_in(calls)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_never_recovers_is_reported_outside_checked_steps(fused):
    at_lowest_scale = [(5, "its gradients are not finite even at a loss scale of 1")]
    assert scaled_run(range(5, 99), 30, fused, first_scaled=2) == at_lowest_scale
    cut_short = [(5, "its gradients are not finite, and the loss scaler has skipped every update since")]
    assert scaled_run(range(5, 99), 11, fused, first_scaled=2) == cut_short


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_routine_skips_give_no_warning(fused):
    assert scaled_run(range(8), 8, fused) == []
    assert scaled_run({0, 1, *range(4, 10), 12}, 13, fused) == []
    assert scaled_run({2, 5}, 8, fused, init_scale=0.5) == []


def test_a_scaled_loss_that_overflows_is_routine():
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with capturing(model, **UNCHECKED) as calls:
        scaler.scale(loss := model(torch.ones(3)).half() + 100).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.scale(loss).isinf() and warnings_in(calls) == []


@pytest.mark.parametrize(("bad", "expected"), [({0, 1, 5}, 0), (range(3, 99), 1)])
def test_a_loop_that_skips_updates_by_itself_is_reported_if_it_never_recovers(bad, expected):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with capturing(model, **UNCHECKED) as calls:
        for step in range(10):
            optimizer.zero_grad()
            with_gradient(model(torch.ones(3)), math.inf if step in bad else 1).backward()
            if model.weight.grad.isfinite().all():
                optimizer.step()
    assert len(warnings_in(calls)) == expected


def test_no_parameter_is_kept_while_a_step_is_open():
    gc.disable()
    try:
        with capturing(**UNCHECKED) as calls:
            calls.controller.mark_step(None)
            model = nn.Linear(3, 1)
            fit(model, 1, lambda step, y: y)
            storage = weakref.ref(model.weight.untyped_storage())
            del model
            assert storage() is None
    finally:
        gc.enable()


def test_torch_is_left_as_it_was_and_exceptions_pass():
    def functions():
        return [*filter(callable, [*vars(torch.autograd).values(), *vars(torch.amp.GradScaler).values()])]

    before, x = functions(), torch.ones(1, requires_grad=True)
    with capturing(**UNCHECKED), pytest.raises(ZeroDivisionError):
        (y := x * 2).register_hook(lambda grad: 1 / 0)
        y.backward()
    assert functions() == before


def test_a_whole_step_may_run_under_autocast():
    model = nn.Linear(3, 1).half()
    model.weight.grad, model.bias.grad = torch.ones(1, 3).half(), torch.full((1,), math.inf).half()
    with capturing(**UNCHECKED) as calls, torch.autocast("cpu", torch.bfloat16):
        torch.optim.SGD(model.parameters(), 0.0).step()
    assert warnings_in(calls) == [(0, "its gradients are not finite")]


@pytest.mark.parametrize(("name", "steps_with_warning"), [("bias", 8), ("weight", 2)])
def test_short_gradients_are_read_in_every_step_and_large_ones_in_turn(monkeypatch, name, steps_with_warning):
    monkeypatch.setattr(StepPolicy, "gradient_bytes", lambda _: 8 * 8 * 4)
    monkeypatch.setattr(StepWarnings, "hold", lambda _, found, _cleared_by: steps.append(found.step.number))
    model, steps = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with capturing(model, sample_all=False, steps=()):
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.ones(8)).sum().backward()
            getattr(model[2], name).grad[1] = math.inf
            optimizer.step()
            getattr(model[2], name).data.nan_to_num_()
    assert len(steps) == steps_with_warning
