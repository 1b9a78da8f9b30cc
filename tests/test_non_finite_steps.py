"""A loss or a gradient that is not finite leaves a Warning, a loss scaler's routine skips aside."""

import gc
import math
import weakref

import pytest
import torch
from support import capturing
from torch import nn

from msprobe_lite.records.gaps import GRADIENT_CHECK

UNWATCHED = {"everything": False, "steps": ()}


def traces(calls):
    """The step of each Warning, and what it says is wrong."""
    assert not calls.tally.capture_faults
    rows = [call for call in calls if call.op == GRADIENT_CHECK]
    return [(row.origin.step, row.verdict.message.partition(": ")[2].partition(";")[0]) for row in rows]


def with_gradient(tensor, factor):
    """Leaves the loss finite."""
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


@pytest.mark.parametrize("selection", [UNWATCHED, {"everything": False}, {"everything": True}], ids=str)
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("bad_step", [0, 3])
def test_a_gradient_in_the_first_or_the_very_last_step(selection, by_hand, bad_step):
    model = nn.Linear(3, 1)
    with capturing(**selection) as calls:
        fit(model, 4, lambda step, y: with_gradient(y, math.nan if step == bad_step else 1), by_hand and (lambda: None))
    assert traces(calls) == [(bad_step, "its gradients are not finite")]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_loss_whose_gradients_are_finite(value, by_hand):
    model = nn.Linear(3, 1)
    with capturing(model, **UNWATCHED) as calls:
        fit(model, 6, lambda step, y: y + (value if step in (2, 3) else 0), by_hand and (lambda: None))
    assert traces(calls) == [(2, f"its loss is {value}")]


def test_the_advice_depends_on_whether_the_step_was_watched():
    model = nn.Linear(3, 1)
    with capturing(model, everything=False, steps={0}) as calls:
        fit(model, 3, lambda step, y: y + (0 if step == 1 else math.nan))
    watched, unwatched = (call.verdict.message for call in calls if call.op == GRADIENT_CHECK)
    assert "look at the batch" in watched and 'steps="2"' in unwatched


def test_a_loop_with_neither_a_module_nor_a_backward_call():
    weight = torch.zeros(2, requires_grad=True)
    with capturing(**UNWATCHED) as calls:
        for _ in range(50):
            torch.autograd.grad(weight.sqrt().sum(), weight)
        assert len(calls.watcher._recorder.courier._waiting) < 40
    assert traces(calls) == [(0, "its gradients are not finite")]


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
    with capturing(**UNWATCHED) as calls:
        for step in range(3):
            parameter.grad = torch.ones_like(parameter)
            if step:
                assign(parameter, torch.full((2, 2), math.inf if step == 2 else 1.0))
            optimizer.step()
    assert traces(calls) == [(2, "its gradients are not finite")]


def test_a_dtensors_gradient(tmp_path):
    tensors = pytest.importorskip("torch.distributed.tensor")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = tensors.init_device_mesh("cpu", (1,))
        parameter = nn.Parameter(tensors.distribute_tensor(torch.ones(2, 2), mesh, [tensors.Shard(0)]))
        optimizer = torch.optim.SGD([parameter], 0.0)
        with capturing(**UNWATCHED) as calls:
            for step in range(3):
                with_gradient(parameter * 1, math.nan if step == 2 else 1).sum().backward()
                optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    assert traces(calls) == [(2, "its gradients are not finite")]


@pytest.mark.parametrize(("value", "expected"), [(math.nan, [(3, "the model's output has a NaN")]), (-math.inf, [])])
def test_a_later_batch_of_an_evaluation(value, expected):
    model = nn.Linear(3, 1)
    with capturing(model, **UNWATCHED) as calls:
        fit(model, 3, lambda step, y: y)
        with torch.no_grad():
            model.weight.fill_(1)
            for batch in (1.0, 1.0, value):
                model(torch.full((3,), batch))
    assert traces(calls) == expected


def test_a_loss_module_without_gradients():
    with capturing(**UNWATCHED) as calls, torch.inference_mode():
        nn.MSELoss()(torch.full((2,), 1e30), torch.zeros(2))
    assert traces(calls) == [(0, "its loss is inf")]


def scaled_run(bad, steps, fused, first_scaled=0, **options):
    """The gradients are NaN in the passes that `bad` holds."""
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu", **options)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with capturing(model, everything=False, steps={0}, exclude=("mul",)) as calls:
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
    return traces(calls)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_never_recovers_though_no_watched_step_saw_it(fused):
    hopeless = [(5, "its gradients are not finite even at a loss scale of 1")]
    assert scaled_run(range(5, 99), 30, fused, first_scaled=2) == hopeless
    cut_short = [(5, "its gradients are not finite, and the loss scaler has skipped every update since")]
    assert scaled_run(range(5, 99), 11, fused, first_scaled=2) == cut_short


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_routine_skips_leave_nothing(fused):
    assert scaled_run(range(8), 8, fused) == []
    assert scaled_run({0, 1, *range(4, 10), 12}, 13, fused) == []
    assert scaled_run({2, 5}, 8, fused, init_scale=0.5) == []


def test_a_scaled_loss_that_overflows_is_routine():
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with capturing(model, **UNWATCHED) as calls:
        scaler.scale(loss := model(torch.ones(3)).half() + 100).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.scale(loss).isinf() and traces(calls) == []


@pytest.mark.parametrize(("bad", "expected"), [({0, 1, 5}, 0), (range(3, 99), 1)])
def test_a_loop_that_skips_updates_by_itself_is_reported_if_it_never_recovers(bad, expected):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with capturing(model, **UNWATCHED) as calls:
        for step in range(10):
            optimizer.zero_grad()
            with_gradient(model(torch.ones(3)), math.inf if step in bad else 1).backward()
            if model.weight.grad.isfinite().all():
                optimizer.step()
    assert len(traces(calls)) == expected


def test_no_parameter_is_kept_while_a_step_is_open():
    gc.disable()
    try:
        with capturing(**UNWATCHED) as calls:
            calls.watcher.mark_step(None)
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
    with capturing(**UNWATCHED), pytest.raises(ZeroDivisionError):
        (y := x * 2).register_hook(lambda grad: 1 / 0)
        y.backward()
    assert functions() == before


def test_a_whole_step_may_run_under_autocast():
    model = nn.Linear(3, 1).half()
    model.weight.grad, model.bias.grad = torch.ones(1, 3).half(), torch.full((1,), math.inf).half()
    with capturing(**UNWATCHED) as calls, torch.autocast("cpu", torch.bfloat16):
        torch.optim.SGD(model.parameters(), 0.0).step()
    assert traces(calls) == [(0, "its gradients are not finite")]
