"""The trace has the right numbers for every step, and keeps nothing of the user's."""

import gc
import math
import weakref

import pytest
import torch
from helpers.ported_model import recording_values, trace_of
from torch import nn

from msprobe_lite.capture.step_policy import StepPolicy
from msprobe_lite.capture.trace.checksums import SignedSums
from msprobe_lite.records.trace import ALL_VECTORS, VECTORS, Series, is_traced

ONLY_VALUES = {"steps": [0], "include": ("Step.values",)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 4)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(4)))

    def forward(self, tokens, weights=None):
        return self.layers(self.table(tokens))


def squares(*tensors):
    return pytest.approx(sum(tensor.double().square().sum().item() for tensor in tensors), rel=1e-5)


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_the_readings_are_those_of_plain_torch(has_optimizer):
    model, expected = Model(), []
    optimizer = has_optimizer and torch.optim.SGD(model.parameters(), 0.1)
    with recording_values(model, **ONLY_VALUES) as recorded:
        for step in range(3):
            model.zero_grad()
            loss = model(torch.tensor([1, 2, step]), weights=torch.tensor([3.0, -4.0])).square().sum()
            loss.backward()
            gradients = {name: each.grad.clone() for name, each in model.named_parameters()}
            expected.append((loss.item(), gradients, [each.detach().clone() for each in model.layers[2].parameters()]))
            optimizer and optimizer.step()
    trace = trace_of(recorded)
    for step, (loss, gradients, _) in enumerate(expected):
        numbers = {series: reading.numbers for series, reading in trace.steps[step].items()}
        assert numbers[Series("batch")] == (3 + step,) and numbers[Series("batch", "", "weights")] == (25, -1)
        matrices = (gradients[f"layers.2.{at}.weight"] for at in (0, 1))
        assert numbers[Series("gradient", "layers.2")][0] == squares(*matrices)
        biases = (each for name, each in gradients.items() if "bias" in name)
        assert numbers[Series("gradient", "", ALL_VECTORS)][0] == squares(*biases)
        point = [*trace.curve()][step]
        assert (point.loss, point.gradient_norm**2) == (loss, squares(*gradients.values()))
        assert point.learning_rate == (0.1 if has_optimizer else None)
    assert trace.steps[0][Series("weight", "layers.2", VECTORS)].numbers[0] == squares(*expected[0][2][1::2])
    assert trace.settings["dtype of the weights"] == "float32" and trace.settings["version of torch"]


def test_runs_with_different_budgets_read_the_same_modules_in_a_step(monkeypatch):
    def modules_read(max_bytes):
        monkeypatch.setattr(StepPolicy, "gradient_bytes", lambda _: max_bytes)
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with recording_values(model, **ONLY_VALUES) as recorded:
            for _ in range(8):
                model(torch.tensor([1])).sum().backward()
                optimizer.step()
        steps = trace_of(recorded).steps.values()
        return [{each.module for each in readings if each.role == "gradient" and not each.label} for readings in steps]

    few, more = modules_read(100), modules_read(400)
    assert all(map(set.issubset, few, more)) and sum(map(len, few)) == len(set().union(*few)) == 5
    assert sum(map(len, more)) == 20


def test_a_loss_scale_is_divided_out_and_a_skipped_step_is_not_non_finite():
    model, scaler, losses = Model(), torch.amp.GradScaler("cpu", 2.0**127), []
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with recording_values(model, **ONLY_VALUES) as recorded:
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(loss := 100 * model(torch.tensor([1])).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update(4.0 if losses else None)
            scaler._scale.fill_(4.0)
            losses.append(loss.item())
    trace = trace_of(recorded)
    assert [*map(trace.has_skipped_update, (0, 1))] == [True, False] and trace.first_non_finite() is None
    assert trace.loss(1) == losses[1]


def test_the_trace_and_the_gradient_check_are_turned_off_separately():
    def run(excluded):
        model = Model()
        with recording_values(model, steps=[0], exclude=(excluded,)) as recorded:
            (math.nan * model(torch.tensor([1])).sum()).backward()
        return trace_of(recorded).first_non_finite(), recorded.tally.sent

    assert run("Step.gradients") == ((0, Series("loss")), 0)
    assert run("Step.values") == (None, 1)


def test_no_tensor_of_the_users_is_kept():
    gc.disable()
    try:
        with recording_values(steps=[]), torch.no_grad():
            model, tokens = Model(), torch.tensor([1])
            output = model(tokens)
            references = [weakref.ref(each.untyped_storage()) for each in (model.table.weight, tokens, output)]
            del model, tokens, output
            assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [1000, 999, 3 << 18])
def test_signed_sums_estimate_a_difference_and_do_not_depend_on_the_layout(count):
    sums, generator = SignedSums(), torch.Generator().manual_seed(0)
    tensors = torch.randn(20, count, generator=generator)
    energy = sum(sums.launch(each)[0].square().sum() for each in tensors) / tensors[:, : 1 << 18].square().sum()
    assert 0.4 < energy < 2
    matrix = tensors[:, :50]
    assert torch.equal(*sums.launch(matrix.T.contiguous().T), *sums.launch(matrix.contiguous()))


def test_a_very_long_run_is_thinned_out():
    assert all(map(is_traced, range(0, 1 << 17, 997)))
    assert [sum(map(is_traced, range(start, start + 64))) for start in (1 << 17, 1 << 18, 1 << 20)] == [32, 16, 4]
