"""How the controller feeds the check of the gradients, and what it does on an unchecked step."""

import math

import pytest
import torch
from helpers.calls import NO_WINDOWS, capturing
from torch import nn

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.all_torch_versions


def gradient_rows(calls):
    return [check(call) for call in calls if call.op.startswith("step.")]


@pytest.mark.parametrize(("name", "module"), [("weight", "0"), ("bias", "")])
def test_gradients_are_checked_in_every_step_and_a_warning_selects_the_next(caplog, name, module):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with capturing(model, **NO_WINDOWS) as calls:
        for step in range(9):
            optimizer.zero_grad()
            model(torch.ones(3)).backward()
            getattr(model[0], name).grad[1] = math.inf if step == 5 else 0.0
            optimizer.step()
            getattr(model[0], name).data.nan_to_num_()
    (row,) = gradient_rows(calls)
    assert (row.status, row.origin.step, row.origin.module) == (Status.WARNING, 5, module)
    assert 'steps="5"' in caplog.text and row.message in caplog.text
    assert {call.origin.step for call in calls.named("addmm")} == {0, 6}


def test_chained_optimizers_and_sparse_gradients_name_their_step():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1))
    optimizers = [torch.optim.SGD(part.parameters(), 0.0) for part in reversed(model)]
    with capturing(model, sample_all=False) as calls:
        for step in range(4):
            model.zero_grad()
            model(torch.tensor([1])).backward()
            model[0].weight.grad._values().mul_(math.nan if step == 3 else 1)
            for optimizer in optimizers:
                optimizer.step()
    assert [(row.origin.step, row.origin.module) for row in gradient_rows(calls)] == [(3, "0")]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("gain", "rows"), [(100.0, 0), (math.nan, 1)])
def test_a_loss_scalers_skips_are_routine_until_no_scale_helps(fused, gain, rows):
    model, scaler = nn.Linear(8, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with capturing(model, sample_all=False) as calls:
        for _ in range(24):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                scaler.scale(model(torch.ones(8)).float() * gain).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 1000
    assert len(gradient_rows(calls)) == rows


@pytest.mark.parametrize("sample_all", [False, True])
def test_a_lazy_module_may_be_converted_before_it_has_its_weights(sample_all):
    with capturing(sample_all=sample_all) as calls:
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).double()
        model(torch.randn(3, 2).double()).sum().backward()
    assert calls.is_clean() and calls.named("addmm") and not calls.tally.capture_faults


def test_an_unchecked_step_runs_its_modules_without_hooks():
    torch.compiler.reset()  # the hooks stay while any compiled code exists
    model, hooked = nn.Sequential(nn.Linear(2, 1), nn.Tanh()), []
    model[1].register_forward_hook(lambda *_: hooked.append(bool(nn.modules.module._global_forward_hooks)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with capturing(model, sample_all=False, steps={0, 2}) as calls:
        for _ in range(4):
            model(torch.ones(2)).backward()
            optimizer.step()
    assert hooked == [True, False, True, False]
    assert [(call.origin.step, call.origin.module) for call in calls.named("tanh")] == [(0, "1"), (2, "1")]
