"""`diff --values` finds the first step in which two runs differ, and never calls two healthy runs different."""

import functools
import math

import pytest
import torch
from helpers.pages import page_data, page_tensors
from helpers.ported_model import assert_agree, assert_differ, recording_values, run_values_of, stored, trace_of
from torch import nn

from msprobe_lite.records.trace import Series
from msprobe_lite.report.diff.values.compare import compare_run_values
from msprobe_lite.report.diff.values.result import FirstDifference
from msprobe_lite.report.html.values_page import compare_and_save

pytestmark = pytest.mark.slow
STEPS = 30
BATCHES = torch.randn(100, 8, 16, generator=torch.Generator().manual_seed(1))


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))


def fit(change=lambda **_: None, *, count=STEPS, dtype=torch.float32, autocast=False, parts=1, steps=(0,), **settings):
    """Return the recording of a training run. `change` may alter the model or the optimizer, or return a batch."""
    model = small_model().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 0.003} | settings)
    with recording_values(model, steps=steps, include=("Step.values",)) as recorded:
        for step in range(count):
            batch = change(step=step, model=model, optimizer=optimizer)
            for x in (batch if isinstance(batch, torch.Tensor) else BATCHES[step]).to(dtype).chunk(parts):
                with torch.autocast("cpu", enabled=autocast):
                    loss = nn.functional.mse_loss(model(x), x[:, :4].sin())
                (loss / parts).backward()
            optimizer.step()
            optimizer.zero_grad()
    return recorded


healthy = functools.cache(fit)


def diff_of(old, new, **repeats):
    return compare_run_values(*map(run_values_of, (old, new)), **{key: run_values_of(repeats[key]) for key in repeats})


def test_a_rerun_agrees_in_every_step():
    diff = diff_of(healthy(), fit())
    assert "step 0-29, rank 0" in assert_agree(diff) and "bit for bit" in diff.text
    assert (diff.agreed_steps, diff.settings, diff.first) == ([*range(STEPS)], [], None)


def test_another_precision_agrees_and_is_listed():
    diff = diff_of(healthy(), fit(autocast=True))
    assert "step 0-29" in assert_agree(diff) and diff.settings == [("autocast", None, "bfloat16")]


def test_micro_batches_are_joined():
    assert "step 0-29" in assert_agree(diff_of(healthy(), fit(parts=2)))


def test_another_schedule():
    diff = diff_of(
        healthy(), fit(lambda step, optimizer, **_: step == 20 and optimizer.param_groups[0].update(lr=1e-3))
    )
    assert_differ(diff, "the learning rate: step 20", "it is 0.003 in the old run and 0.001 in the new")
    assert diff.agreed_steps == [*range(20)] and (diff.first.role, diff.first.label) == ("setting", "learning rate")


@pytest.mark.parametrize("autocast", [False, True])
def test_another_data_order(autocast):
    diff = diff_of(healthy(), fit(lambda step, **_: BATCHES[step ^ 1 if step > 11 else step], autocast=autocast))
    assert_differ(diff, "the batch: step 12", "the same order")


@pytest.mark.parametrize("setting", [{"betas": (0.9, 0.95)}, {"weight_decay": 0.1}, {"eps": 1e-6}], ids=str)
def test_another_setting_of_the_optimizer(setting):
    diff, name = diff_of(healthy(), fit(**setting)), f"optimizer.{next(iter(setting))}"
    assert_differ(diff, f"a setting, {name}: step 0")
    assert [each.name for each in diff.settings] == [name]


def test_a_setting_that_only_chooses_kernels_is_listed_and_no_difference():
    assert "optimizer.foreach" in assert_agree(diff_of(healthy(), fit(foreach=True)))


def test_weights_that_lose_their_updates():
    old, new = (fit(count=100, lr=3e-4, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    assert_differ(diff_of(old, new), "dtype that optimizer updates", "loses small updates")


def test_a_weight_decay_that_no_setting_shows():
    diff = diff_of(healthy(), fit(lambda step, model, **_: step > 9 and model[2].weight.data.mul_(0.99).numel()))
    assert diff.exit_status == 1 and diff.first.step == 10, diff.text


def doubles_a_gradient_from(first_step):
    def change(step, model, **_):
        if step == first_step:
            model[2].weight.register_hook(lambda gradient: 2 * gradient)

    return change


@pytest.mark.parametrize("autocast", [False, True])
def test_a_late_fault_is_found_by_the_trace_and_named_by_the_values_of_its_step(autocast):
    diff = diff_of(healthy(), fit(doubles_a_gradient_from(17), autocast=autocast))
    assert_differ(diff, "the gradients of 2: step 17", "run both again with --steps 0,17")
    old, new = healthy(steps=(0, 17)), fit(doubles_a_gradient_from(17), autocast=autocast, steps=(0, 17))
    expected = FirstDifference(17, ("", 0), "gradient", "2", "Linear", "2.weight", pytest.approx(0.5, abs=0.02), True)
    assert diff_of(old, new).first == expected


def test_steps_that_were_not_compared_are_never_said_to_agree():
    diff = diff_of(healthy(), fit(count=10))
    assert "step 0-9, rank 0" in assert_agree(diff) and "not compared: step 10-29, which only the old run" in diff.text
    without_trace = run_values_of(healthy())
    without_trace.processes["", 0].chunks.clear()
    diff = compare_run_values(without_trace, run_values_of(healthy()))
    assert (diff.exit_status, diff.lines[0], diff.agreed_steps) == (2, "could not compare: step 1-29, rank 0", [0])


def test_chaotic_training_is_neither_different_nor_in_agreement():
    def run(order):
        torch.manual_seed(0)
        model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(16, 16), nn.ReLU())), nn.Linear(16, 4))
        optimizer = torch.optim.Adam(model.parameters(), 0.1, betas=(0.5, 0.9))
        with recording_values(model, steps=[0], include=("Step.values",)) as recorded:
            for step in range(150):
                x = BATCHES[step % 100] * (1 + order * 2.0**-23)
                optimizer.param_groups[0]["lr"] = 0.1 if step < 140 or order < 2 else 0.05
                nn.functional.mse_loss(model(x), x[:, :4].sin()).backward()
                optimizer.step()
                optimizer.zero_grad()
        return recorded

    diff = diff_of(old := run(0), run(1))
    assert diff.exit_status == 2 and "drifted apart" in diff.lines[0], diff.text
    assert diff.agreed_steps == [*range(diff.first.step)] and diff.first.step > 5
    assert_differ(diff_of(old, run(2)), "the learning rate: step 140")


def test_an_error_that_grows_gradually_beyond_a_quarter_is_no_agreement(tmp_path):
    class Disturbed(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.size = size

        def forward(self, x):
            return x + self.size * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))

    def run(size):
        model = nn.Sequential(nn.Linear(16, 16), *(Disturbed(size * 2**layer) for layer in range(18)))
        nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
        with recording_values(model) as recorded, torch.no_grad():
            model(BATCHES[0])
        return recorded

    diff = diff_of(old := run(0), new := run(1e-5))
    assert diff.exit_status == 2 and "over 25% apart" in diff.text and not diff.agreed_steps
    assert "within rounding error" not in diff.text
    compare_and_save(stored(tmp_path, old), stored(tmp_path, new), page := tmp_path / "page.html")
    tensors = page_tensors(page_data(page.read_text()))
    assert {each["verdict"] for each in tensors if each["error"] > 0.25} == {"drifted"}


def test_a_difference_must_exceed_that_between_two_runs_of_one_command():
    def noisy(seed, fault=1.0):
        generator = torch.Generator().manual_seed(seed)

        def spoil(gradient):
            return gradient * (fault + 0.01 * torch.randn((), generator=generator))

        return fit(lambda step, model, **_: step or model[2].weight.register_hook(spoil), count=5)

    old, again, new = noisy(0), noisy(1), noisy(2)
    assert diff_of(old, new).exit_status == 1
    assert_agree(diff_of(old, new, old_again=again))
    assert_agree(diff_of(new, old, new_again=again))
    assert_differ(diff_of(old, noisy(2, fault=2.0), old_again=again), "the gradients of the weights of 2")


def serve(change=lambda step, model: None, steps=(0,), count=20):
    model = small_model()
    with recording_values(model, steps=steps, include=("Step.values",)) as recorded, torch.no_grad():
        for step in range(count):
            change(step, model)
            model(BATCHES[step])
    return recorded


def test_a_permuted_output_is_found_although_it_has_the_same_norm():
    def permute(step, model):
        if step == 7:
            model[2].register_forward_hook(lambda _module, _args, output: output.roll(1, 0))

    assert_differ(diff_of(serve(), serve(permute)), "the output of the model: step 7", "the elements differ by about")


def test_a_module_that_misses_reloaded_weights_is_named():
    def reload(is_stale):
        def change(step, model):
            if step == 6:
                model[2].weight.mul_(1.1)
                old_weight = model[2].weight / 1.1
                if is_stale:
                    model[2].forward = lambda x: nn.functional.linear(x, old_weight, model[2].bias)

        return serve(change, steps=range(20))

    diff = diff_of(reload(False), reload(True))
    assert diff.first[:5] == (6, ("", 0), "output", "2", "Linear") and diff.agreed_steps == [*range(6)]


@pytest.mark.parametrize("position", [1, 2])
def test_a_module_whose_call_one_run_hides_is_named(position):
    def hide(step, model):
        forward = model[position].forward
        model[position]._compiled_call_impl = lambda x: 1.1 * forward(x)  # what `Module.compile` sets

    plain, hidden = serve(count=1), serve(hide, count=1)
    for diff in (diff_of(plain, hidden), diff_of(hidden, plain)):
        assert_differ(diff, f"the outputs of {position} (")
        assert diff.first[2:5] == ("output", str(position), type(small_model()[position]).__name__)


def test_weights_that_are_reloaded_come_round():
    def scale_unused_weight(factor):
        def change(step, model):
            if step == 0:
                model[1].spare = nn.Parameter(torch.ones(4, 4))
            model[1].spare.mul_(factor if step == 3 else 1)

        return serve(change)

    assert_differ(diff_of(scale_unused_weight(1), scale_unused_weight(2)), "the weights of 1: step 16")


def test_a_generation_that_picks_another_token_is_no_difference():
    def generate(noise):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 9))
        model[1].register_forward_hook(lambda _module, _args, output: output * (1 + noise))
        with recording_values(model, steps=[0]) as recorded, torch.no_grad():
            for step in range(9):
                model(torch.tensor([step if step < 5 or not noise else 0]))
        return recorded

    diff = diff_of(generate(0), generate(1e-6))
    assert (diff.exit_status, diff.first.step) == (2, 5) and "different tokens" in diff.text


def test_queries_on_a_trace():
    good, bad = trace_of(healthy()), fit(lambda step, **_: BATCHES[step] * (1e30 if step == 4 else 1), count=6)
    assert good.first_unequal(trace_of(fit(count=3))) is None and good.first_non_finite() is None
    assert good.first_unequal(trace_of(bad)) == (4, Series("batch"))
    assert trace_of(bad).first_non_finite() == (4, Series("loss"))
    assert trace_of(bad).first_unequal(trace_of(bad)) is None and math.isnan(trace_of(bad).loss(5))
