"""`diff --values` finds where two runs first differ, and finds nothing between two correct runs."""

import functools
import math

import pytest
import torch
from helpers.ported_model import (
    MISTAKES,
    VOCABULARY,
    WIDTH,
    assert_agree,
    assert_differ,
    compare_values,
    compared,
    loss_of,
    model_of,
    recording_values,
    setting,
    stored,
    tokens_of,
    trained,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from msprobe_lite.records.module_values import sample_positions

pytestmark = pytest.mark.slow


@functools.cache
def healthy(precision="float32", **options):
    return trained(model_of(), precision=precision, **options)


@pytest.fixture
def diff_of(tmp_path):
    return functools.partial(compared, tmp_path)


def without_trace(recorded):
    return list(recorded)


def one_pass(model, *inputs, loss=lambda output: output.float().square().mean()):
    with recording_values(model) as recorded:
        loss(model(*inputs)).backward()
    return recorded


@pytest.mark.parametrize("seed", range(3))
def test_an_embedding_with_small_elements_may_drift_further_than_the_other_weights(diff_of, seed):
    def run(change=None, **options):
        return trained(model_of(change, layers=2, seed=seed), steps=3, **options)

    def scale_after_an_update(model):
        factors = iter([1.0, 1.1, 1.1])
        model.embedding.forward = lambda tokens: functional.embedding(tokens, model.embedding.weight) * next(factors)

    assert_agree(diff_of(old := run(), run(precision="autocast")))
    assert_differ(diff_of(old, run(scale_after_an_update)), "the outputs of embedding (Embedding): step 1")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_blamed_on_its_module(diff_of, mistake, precision):
    change, where, words = MISTAKES[mistake]
    assert_differ(diff_of(healthy(), trained(model_of(change), precision=precision)), where, words)


@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "float16"])
def test_a_deep_model_agrees_with_itself_in_another_precision(diff_of, precision):
    text = assert_agree(diff_of(*(trained(model_of(layers=16), precision=each) for each in ("float32", precision))))
    assert (
        "228 weights" in text
        and "notes" not in text
        and "could hide" not in text
        and "a smaller fault can pass" in text
    )


def test_a_wrong_factor_on_a_weak_branch_is_found_by_its_small_gradient(diff_of):
    class Branches(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.strong, self.weak, self.scale = nn.Linear(32, 32), nn.Linear(32, 32), scale

        def forward(self, x):
            return self.strong(x) + self.scale * self.weak(x)

    def run(scale, dtype):
        torch.manual_seed(0)
        return one_pass(nn.Sequential(Branches(scale), nn.Linear(32, 32)).to(dtype), torch.randn(64, 32).to(dtype))

    assert_agree(diff_of(old := run(0.001, torch.float32), run(0.001, torch.bfloat16)))
    assert_differ(diff_of(old, run(0.004, torch.bfloat16)), "the code of 0 (Branches)", "`scale` is 0.001")


def test_healthy_runs_agree_while_their_weights_drift(diff_of):
    assert "step 0-3" in assert_agree(diff_of(healthy(steps=4), healthy("autocast", steps=4)))


def test_a_drift_that_the_sample_of_a_weight_misses_is_no_fault(diff_of):
    def run(flips):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
        optimizer, inputs = torch.optim.Adam(model.parameters(), 1e-3), torch.randn(8, 64)
        unsampled = sorted(set(range(64 * 64)) - set(sample_positions(64 * 64)))
        with recording_values(model, steps=range(2)) as recorded:
            for _ in range(2):
                model(inputs).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                model[0].weight.data.view(-1)[unsampled[::97]] += 2e-3 * flips
        return recorded

    assert "step 0-1" in assert_agree(diff_of(run(False), run(True)))


def test_a_different_epsilon_shows_as_a_gain_or_in_a_note(diff_of):
    def run(eps, dtype):
        torch.manual_seed(0)
        return one_pass(nn.Sequential(nn.LayerNorm(64, eps)).to(dtype), 2 * torch.randn(16, 64).to(dtype))

    assert_differ(
        diff_of(run(1e-5, torch.float32), run(1e-6, torch.float32)), "the outputs of 0 (", "all in one direction"
    )
    text = assert_agree(diff_of(run(1e-5, torch.bfloat16), run(1e-6, torch.bfloat16)))
    assert "`eps` is 1e-05 in the old run and 1e-06 in the new, in 0" in text


def test_one_different_token_outside_the_sample_is_found(diff_of):
    tokens = tokens_of(rows=64)
    other = tokens.clone()
    other[0, 0] = (other[0, 0] + 1) % VOCABULARY
    old, new = (trained(model_of(), tokens=each) for each in (tokens, other))
    assert_differ(diff_of(old, new), "the inputs of the model (Model)", "sums to")
    assert_differ(
        diff_of(old, healthy()), "the inputs of the model (Model)", "[64, 24] in the old run and int64 [4, 24]"
    )


def test_a_different_loss_is_blamed_on_the_code_outside_the_model(diff_of):
    model = model_of()
    with recording_values(model) as halved:
        (loss_of(model, tokens_of()) / 2).backward()
    assert_differ(diff_of(healthy(), halved), "the code outside the modules", "0.5 times")


def test_a_loss_scale_is_divided_out(diff_of):
    model = model_of()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 1024.0)
    with recording_values(model) as scaled:
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, tokens_of())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    assert "scales its loss by 1024" in assert_agree(diff_of(healthy(), scaled))


def test_a_nan_in_only_one_run_is_a_difference(diff_of):
    with_nan = trained(model_of(setting("layers.1.between", torch.sqrt)))
    assert_differ(diff_of(healthy(), with_nan), "the code of layers.1 (", "NaN or inf in 0 sampled elements of the old")


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (lambda parameters, lr: torch.optim.AdamW(parameters, 2 * lr), "moves its weights 2 times as far"),
        (functools.partial(torch.optim.AdamW, maximize=True), "in different directions"),
        (
            lambda parameters, lr: torch.optim.AdamW([*parameters][1:], lr),
            "only the old run changes `embedding.weight`",
        ),
    ],
)
def test_a_different_optimizer_update_is_found(diff_of, optimizer, words):
    new = trained(model_of(), steps=2, optimizer=optimizer)
    assert_differ(diff_of(without_trace(healthy(steps=2)), new), "the optimizer's update", words)


def test_runs_whose_trained_weights_are_far_apart_cannot_be_compared(diff_of):
    def late(change=None):
        model = model_of(change)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        with recording_values(model, steps=[1]) as recorded:
            for step in range(2):
                loss_of(model, tokens_of(step)).backward()
                optimizer.step()
        return recorded

    assert_agree(diff_of(late(), late()))
    diff = diff_of(without_trace(late()), late(MISTAKES["transposed weight"][0]))
    assert diff.exit_status == 2 and "far apart already" in diff.text


def with_dropout(seed, change=None):
    model = model_of(change)
    model.layers[0].attention.dropout = 0.1
    torch.manual_seed(seed)
    return trained(model)


def test_different_random_numbers_are_reported_and_not_blamed(diff_of):
    diff = diff_of(with_dropout(1), with_dropout(2))
    assert diff.exit_status == 2 and "layers.0.attention (Attention) draws different random numbers" in diff.text
    assert "model.eval()" in diff.text


def test_random_numbers_hide_no_other_mistake(diff_of):
    for mistake, seed in (("missing mask", 1), ("transposed weight", 2), ("other epsilon", 2)):
        change, where, words = MISTAKES[mistake]
        assert_differ(diff_of(with_dropout(1), with_dropout(seed, change)), where, words)
    assert_differ(
        diff_of(healthy(), with_dropout(1)), "layers.0.attention (", "`dropout` is 0.0 in the old run and 0.1"
    )


class FusedMixer(nn.Module):
    def __init__(self, mixer, activation):
        super().__init__()
        self.first, self.bias, self.down, self.activation = mixer.up.weight, mixer.up.bias, mixer.down, activation

    def forward(self, x):
        return self.down(self.activation(functional.linear(x, self.first, self.bias)))


@pytest.mark.parametrize("activation", [functional.silu, functional.relu])
def test_a_fused_module_is_compared_by_its_outputs(diff_of, activation):
    model = model_of()
    model.layers[1].mixer = FusedMixer(model.layers[1].mixer, activation)
    diff = diff_of(healthy(), trained(model))
    assert "FusedMixer replaces Mixer in layers.1.mixer" in diff.text
    assert "only the old run calls layers.1.mixer.up, layers.1.mixer.act;" in diff.text
    if activation is functional.silu:
        assert_agree(diff)
    else:
        assert_differ(diff, "the code of layers.1.mixer (Mixer in the old run, FusedMixer in the new)", "relu")


class Masked(nn.Module):
    """One run masks with True and the other with False, as sdpa and an NPU's attention do."""

    def __init__(self, flips_outside, flips_inside):
        super().__init__()
        self.flips_outside, self.inner = flips_outside, self.Inner()
        self.inner.flips = torch.logical_not if flips_inside else torch.clone

    class Inner(nn.Module):
        def forward(self, scores, mask):
            return scores.masked_fill(self.flips(mask), -9).softmax(-1)

    def forward(self, scores):
        mask = torch.ones(scores.shape, dtype=torch.bool).triu(1)
        return self.inner(scores, ~mask if self.flips_outside else mask)


def test_a_mask_in_another_form_counts_only_if_the_outputs_differ(diff_of):
    scores = torch.randn(20, 20, requires_grad=True)
    plain, other_form, inverted = (one_pass(Masked(*flips), scores) for flips in ((0, 0), (1, 1), (1, 0)))
    assert "in inner, `mask` (bool [20, 20]) differs in 256 of 256" in assert_agree(diff_of(plain, other_form))
    assert_differ(diff_of(plain, inverted), "at the inputs of inner (", "but the outputs of inner then differ")


def test_weights_that_only_one_run_ties_are_named(diff_of):
    tied, untied = model_of(), model_of()
    tied.head.weight = tied.embedding.weight
    untied.head.weight.data = untied.embedding.weight.data.clone()
    words = "only the old run ties `head.weight` to `embedding.weight`"
    assert_differ(diff_of(trained(tied), trained(untied)), "the gradients of the weights of embedding", words)


def _wrap_layers(model):
    model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))


CHECKPOINTS = {
    "reentrant": setting("call", functools.partial(checkpoint, use_reentrant=True)),
    "not reentrant": setting("call", functools.partial(checkpoint, use_reentrant=False)),
    "wrapper": _wrap_layers,
}


@pytest.mark.parametrize("how", CHECKPOINTS)
def test_checkpointing_changes_nothing_and_hides_nothing(diff_of, how):
    model = model_of(CHECKPOINTS[how])
    assert "notes" not in assert_agree(diff_of(healthy(), trained(model)))
    change, where, words = MISTAKES["wrong backward"]
    model = model_of(change)
    CHECKPOINTS[how](model)
    assert_differ(diff_of(healthy(), trained(model)), where, words)


def test_a_model_that_is_not_given_or_is_wrapped_has_the_same_names(diff_of):
    model = nn.DataParallel(model_of(MISTAKES["missing mask"][0]))
    with recording_values() as recorded:
        loss_of(model, tokens_of()).backward()
    assert_differ(diff_of(healthy(), recorded), *MISTAKES["missing mask"][1:])


def test_each_micro_batch_has_its_data_compared(diff_of):
    def accumulated(*seeds):
        model = model_of()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with recording_values(model) as recorded:
            for seed in seeds:
                loss_of(model, tokens_of(seed)).backward()
            optimizer.step()
        return recorded

    assert_agree(diff_of(accumulated(0, 1, 2), accumulated(0, 1, 2)))
    assert_differ(diff_of(accumulated(0, 1, 2), accumulated(0, 1, 3)), "the inputs of the model (Model, pass 3)")
    assert_differ(diff_of(accumulated(0, 1, 2), accumulated(0, 1)), "the batch", "288 elements in the old run and 192")


def test_the_calls_of_a_shared_module_are_told_apart(diff_of):
    def run(between):
        model = model_of(setting("layers.1.between", between))
        model.layers[1].mixer = model.layers[0].mixer
        return trained(model)

    assert_differ(diff_of(run(torch.positive), run(torch.tanh)), "at the inputs of layers.0.mixer (Mixer, call 2 of 2)")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 8), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))

    def forward(self, hidden):
        rows = hidden.flatten(0, 1)
        shares, chosen = self.router(rows).softmax(-1).topk(2)
        output = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            row, slot = torch.where(chosen == number)
            output = output.index_add(0, row, expert(rows[row]) * shares[row, slot, None])
        return output.view_as(hidden)


def test_a_routing_that_rounding_changes_is_no_fault_and_hides_none(diff_of):
    def run(precision, change=None):
        model = model_of(change)
        model.layers[0].mixer = Experts()
        return trained(model, precision=precision, tokens=tokens_of(rows=32))

    assert "rounding changed a selection" in assert_agree(diff_of(run("float32"), run("bfloat16")))
    change, where, words = MISTAKES["code between modules"]
    assert_differ(diff_of(run("float32"), run("bfloat16", change)), where, words)


def test_kinks_and_cancelling_gradients_are_within_the_tolerance(diff_of):
    def run(dtype):
        torch.manual_seed(0)
        stages = ((nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(5))
        model = nn.Sequential(*(layer for stage in stages for layer in stage), nn.MaxPool2d(2), nn.Conv2d(8, 2, 1))
        return one_pass(model.to(dtype), torch.randn(4, 8, 12, 12).to(dtype))

    for dtype in (torch.float64, torch.bfloat16):
        assert_agree(diff_of(run(torch.float32), run(dtype)))


class CancellingGradient(nn.Module):
    """`query` gets a gradient that is only rounding error, in a few elements, as in attention among equal values."""

    def __init__(self, residue):
        super().__init__()
        torch.manual_seed(0)
        self.value, self.query, self.residue = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), residue

    def forward(self, hidden):
        return self.value(hidden) + self.query(hidden) * self.residue * (torch.arange(WIDTH) == 5)


@pytest.mark.parametrize("factor", [1.2, -3, 100])
def test_a_gradient_that_is_only_rounding_error_may_differ_freely(diff_of, factor):
    hidden = torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(0)).requires_grad_()
    assert_agree(diff_of(*(one_pass(CancellingGradient(1e-9 * each), hidden) for each in (1, factor))))


class Padded(nn.Module):
    """The first rows are fully masked. One kernel gives them zeros, and another the mean of the values."""

    def __init__(self, gives_zeros):
        super().__init__()
        self.gives_zeros = gives_zeros

    def forward(self, hidden):
        seen = torch.ones(40, 40, dtype=torch.bool).tril() & (torch.arange(40) >= 5)
        mask = seen if self.gives_zeros else ~seen * torch.finfo().min
        return functional.scaled_dot_product_attention(hidden, hidden, hidden, mask)


def test_a_difference_in_few_elements_of_attention_points_to_padding(diff_of):
    hidden = torch.randn(1, 2, 40, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    diff = diff_of(one_pass(Padded(True), hidden), one_pass(Padded(False), hidden))
    assert_differ(diff, "the outputs of the model (Padded)", "try a batch without padding")
    assert "the difference is in 32 of 256 sampled elements" in diff.text
    assert "the difference is in" not in diff_of(healthy(), trained(model_of(MISTAKES["missing mask"][0]))).text


def test_the_rank_where_it_begins_is_named(tmp_path):
    """A wrong gradient reaches every rank's weights."""
    late, early = (trained(model_of(MISTAKES[name][0])) for name in ("wrong gradient of a weight", "wrong backward"))
    diff = compare_values(stored(tmp_path, healthy(), healthy(), healthy()), stored(tmp_path, late, early))
    assert_differ(diff, "passes back: step 0, rank 1", "only the old run has rank 2")


def test_runs_that_cannot_be_compared(diff_of):
    other_model = nn.Sequential(nn.Linear(2, 2))
    with recording_values(nn.ModuleDict({"other": other_model})) as unrelated:
        other_model(torch.ones(2))
    cases = {
        "the old run has step 0 of rank 0\n  the new run has step 1 of rank 0": healthy(steps=2)[1:],
        "the new run has no values": trained(model_of(), exclude=("Step.values",)),
        "no module's outputs are in both runs": unrelated,
    }
    for words, new in cases.items():
        diff = diff_of(healthy(), new)
        assert diff.exit_status == 2 and words in diff.text, diff.text


def test_control_characters_in_names_are_escaped(diff_of):
    def run(scale):
        torch.manual_seed(0)
        model = nn.Sequential()
        model.add_module("\x1b[2J", nn.Linear(4, 4))
        model[0].weight.data *= scale
        return one_pass(model, torch.ones(4))

    assert_differ(diff := diff_of(run(1), run(math.pi)), "the weights of")
    assert "\x1b" not in diff.text
