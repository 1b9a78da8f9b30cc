"""Where the values of two runs part, and that healthy ones do not."""

import functools
import math

import pytest
import torch
from ports import (
    MISTAKES,
    WIDTH,
    WORDS,
    assert_agree,
    assert_part,
    compared,
    keeping,
    loss_of,
    model_of,
    setting,
    stored,
    tokens_of,
    trained,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from msprobe_lite.records.values import positions
from msprobe_lite.report.values.comparing import compare_values


@functools.cache
def healthy(precision="float32", **options):
    return trained(model_of(), precision=precision, **options)


@pytest.fixture
def beside(tmp_path):
    return functools.partial(compared, tmp_path)


def ran(model, *inputs, loss=lambda output: output.float().square().mean()):
    with keeping(model) as kept:
        loss(model(*inputs)).backward()
    return kept


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_blamed_on_its_module(beside, mistake, precision):
    change, where, words = MISTAKES[mistake]
    assert_part(beside(healthy(), trained(model_of(change), precision=precision)), where, words)


@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "float16"])
def test_a_deep_model_agrees_with_itself_in_another_precision(beside, precision):
    text = assert_agree(beside(*(trained(model_of(layers=16), precision=each) for each in ("float32", precision))))
    assert (
        "228 weights" in text
        and "notes" not in text
        and "could hide" not in text
        and "a fault that does less can pass" in text
    )


def test_healthy_runs_agree_while_their_weights_drift(beside):
    assert "step 0-3" in assert_agree(beside(healthy(steps=4), healthy("autocast", steps=4)))


def test_a_drift_that_the_sample_of_a_weight_misses_is_no_fault(beside):
    def run(flips):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
        optimizer, inputs = torch.optim.Adam(model.parameters(), 1e-3), torch.randn(8, 64)
        unsampled = sorted(set(range(64 * 64)) - set(positions(64 * 64)))
        with keeping(model, steps=range(2)) as kept:
            for _ in range(2):
                model(inputs).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                model[0].weight.data.view(-1)[unsampled[::97]] += 2e-3 * flips
        return kept

    assert "step 0-1" in assert_agree(beside(run(False), run(True)))


def test_an_epsilon_shows_as_a_gain_or_else_is_mentioned(beside):
    def run(eps, dtype):
        torch.manual_seed(0)
        return ran(nn.Sequential(nn.LayerNorm(64, eps)).to(dtype), 2 * torch.randn(16, 64).to(dtype))

    assert_part(beside(run(1e-5, torch.float32), run(1e-6, torch.float32)), "the outputs of 0 (", "all to one side")
    text = assert_agree(beside(run(1e-5, torch.bfloat16), run(1e-6, torch.bfloat16)))
    assert "`eps` is 1e-05 in the old run and 1e-06 in the new, in 0" in text


def test_other_data_is_told_by_a_single_token_outside_the_sample(beside):
    tokens = tokens_of(rows=64)
    other = tokens.clone()
    other[0, 0] = (other[0, 0] + 1) % WORDS
    old, new = (trained(model_of(), tokens=each) for each in (tokens, other))
    assert_part(beside(old, new), "the inputs of the model (Model)", "sums to")
    assert_part(beside(old, healthy()), "the inputs of the model (Model)", "[64, 24] in the old run and int64 [4, 24]")


def test_another_loss_is_outside_the_model(beside):
    model = model_of()
    with keeping(model) as halved:
        (loss_of(model, tokens_of()) / 2).backward()
    assert_part(beside(healthy(), halved), "the code outside the modules", "0.5 times")


def test_a_loss_scale_is_allowed_for(beside):
    model = model_of()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 1024.0)
    with keeping(model) as scaled:
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, tokens_of())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    assert "scales its loss by 1024" in assert_agree(beside(healthy(), scaled))


def test_a_nan_in_one_run(beside):
    spoilt = trained(model_of(setting("layers.1.between", torch.sqrt)))
    assert_part(beside(healthy(), spoilt), "the own code of layers.1 (", "NaN or inf in 0 sampled elements of the old")


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (lambda parameters, lr: torch.optim.AdamW(parameters, 2 * lr), "moves its weights 2 times as far"),
        (functools.partial(torch.optim.AdamW, maximize=True), "in other directions"),
        (
            lambda parameters, lr: torch.optim.AdamW([*parameters][1:], lr),
            "only the old run changes `embedding.weight`",
        ),
    ],
)
def test_another_update(beside, optimizer, words):
    new = trained(model_of(), steps=2, optimizer=optimizer)
    assert_part(beside(healthy(steps=2), new), "the optimizer's update", words)


def test_weights_that_are_far_apart_after_training_prove_nothing(beside):
    def late(change=None):
        model = model_of(change)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        with keeping(model, steps=[1]) as kept:
            for step in range(2):
                loss_of(model, tokens_of(step)).backward()
                optimizer.step()
        return kept

    assert_agree(beside(late(), late()))
    verdict = beside(late(), late(MISTAKES["transposed weight"][0]))
    assert verdict.exit_status == 2 and "far apart already" in verdict.text


def with_dropout(seed, change=None):
    model = model_of(change)
    model.layers[0].attention.dropout = 0.1
    torch.manual_seed(seed)
    return trained(model)


def test_other_draws_are_said_and_not_blamed(beside):
    verdict = beside(with_dropout(1), with_dropout(2))
    assert verdict.exit_status == 2 and "layers.0.attention (Attention) draws other random numbers" in verdict.text
    assert "model.eval()" in verdict.text


def test_draws_excuse_nothing_else(beside):
    for mistake, seed in (("missing mask", 1), ("transposed weight", 2), ("other epsilon", 2)):
        change, where, words = MISTAKES[mistake]
        assert_part(beside(with_dropout(1), with_dropout(seed, change)), where, words)
    assert_part(beside(healthy(), with_dropout(1)), "layers.0.attention (", "`dropout` is 0.0 in the old run and 0.1")


class FusedMixer(nn.Module):
    def __init__(self, mixer, activation):
        super().__init__()
        self.first, self.bias, self.down, self.activation = mixer.up.weight, mixer.up.bias, mixer.down, activation

    def forward(self, x):
        return self.down(self.activation(functional.linear(x, self.first, self.bias)))


@pytest.mark.parametrize("activation", [functional.silu, functional.relu])
def test_a_fused_module_is_judged_by_what_it_gives(beside, activation):
    model = model_of()
    model.layers[1].mixer = FusedMixer(model.layers[1].mixer, activation)
    verdict = beside(healthy(), trained(model))
    assert "FusedMixer takes the place of Mixer in layers.1.mixer" in verdict.text
    assert "only the old run calls layers.1.mixer.up, layers.1.mixer.act;" in verdict.text
    if activation is functional.silu:
        assert_agree(verdict)
    else:
        assert_part(verdict, "the own code of layers.1.mixer (Mixer in the old run, FusedMixer in the new)", "relu")


class Masked(nn.Module):
    """One run hides by True and the other by False, as sdpa and an NPU's attention do."""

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


def test_a_mask_in_another_form_counts_only_if_the_outputs_part(beside):
    scores = torch.randn(20, 20, requires_grad=True)
    plain, other_form, inverted = (ran(Masked(*flips), scores) for flips in ((0, 0), (1, 1), (1, 0)))
    assert "in inner, `mask` (bool [20, 20]) differs in 256 of 256" in assert_agree(beside(plain, other_form))
    assert_part(beside(plain, inverted), "at the inputs of inner (", "but then the outputs of inner part")


def test_weights_that_only_one_run_ties(beside):
    tied, untied = model_of(), model_of()
    tied.head.weight = tied.embedding.weight
    untied.head.weight.data = untied.embedding.weight.data.clone()
    words = "only the old run ties `head.weight` to `embedding.weight`"
    assert_part(beside(trained(tied), trained(untied)), "the gradients of the weights of embedding", words)


def _wrap_layers(model):
    model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))


CHECKPOINTS = {
    "reentrant": setting("call", functools.partial(checkpoint, use_reentrant=True)),
    "not reentrant": setting("call", functools.partial(checkpoint, use_reentrant=False)),
    "wrapper": _wrap_layers,
}


@pytest.mark.parametrize("how", CHECKPOINTS)
def test_checkpointing_changes_nothing_and_hides_nothing(beside, how):
    model = model_of(CHECKPOINTS[how])
    assert "notes" not in assert_agree(beside(healthy(), trained(model)))
    change, where, words = MISTAKES["wrong backward"]
    model = model_of(change)
    CHECKPOINTS[how](model)
    assert_part(beside(healthy(), trained(model)), where, words)


def test_a_model_that_is_not_given_or_is_wrapped_has_the_same_names(beside):
    model = nn.DataParallel(model_of(MISTAKES["missing mask"][0]))
    with keeping() as kept:
        loss_of(model, tokens_of()).backward()
    assert_part(beside(healthy(), kept), *MISTAKES["missing mask"][1:])


def test_each_micro_batch_has_its_data_compared(beside):
    def accumulated(*seeds):
        model = model_of()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with keeping(model) as kept:
            for seed in seeds:
                loss_of(model, tokens_of(seed)).backward()
            optimizer.step()
        return kept

    assert_agree(beside(accumulated(0, 1, 2), accumulated(0, 1, 2)))
    assert_part(beside(accumulated(0, 1, 2), accumulated(0, 1, 3)), "the inputs of the model (Model, pass 3)")
    assert "3 outermost calls in the old run, and 2" in assert_agree(beside(accumulated(0, 1, 2), accumulated(0, 1)))


def test_the_calls_of_a_shared_module_are_told_apart(beside):
    def run(between):
        model = model_of(setting("layers.1.between", between))
        model.layers[1].mixer = model.layers[0].mixer
        return trained(model)

    assert_part(beside(run(torch.positive), run(torch.tanh)), "at the inputs of layers.0.mixer (Mixer, call 2 of 2)")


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


def test_a_router_that_rounding_tips_is_no_fault_and_hides_none(beside):
    def run(precision, change=None):
        model = model_of(change)
        model.layers[0].mixer = Experts()
        return trained(model, precision=precision, tokens=tokens_of(rows=32))

    assert "rounding tipped a choice" in assert_agree(beside(run("float32"), run("bfloat16")))
    change, where, words = MISTAKES["code between modules"]
    assert_part(beside(run("float32"), run("bfloat16", change)), where, words)


def test_slopes_that_jump_and_gradients_that_cancel(beside):
    def run(dtype):
        torch.manual_seed(0)
        stages = ((nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(5))
        model = nn.Sequential(*(layer for stage in stages for layer in stage), nn.MaxPool2d(2), nn.Conv2d(8, 2, 1))
        return ran(model.to(dtype), torch.randn(4, 8, 12, 12).to(dtype))

    for dtype in (torch.float64, torch.bfloat16):
        assert_agree(beside(run(torch.float32), run(dtype)))


class Leftover(nn.Module):
    """`query` gets a gradient that is all rounding and lies in few elements, as in attention among equal values."""

    def __init__(self, leftover):
        super().__init__()
        torch.manual_seed(0)
        self.value, self.query, self.leftover = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), leftover

    def forward(self, hidden):
        return self.value(hidden) + self.query(hidden) * self.leftover * (torch.arange(WIDTH) == 5)


@pytest.mark.parametrize("factor", [1.2, -3, 100])
def test_what_is_made_of_a_cancelled_gradient_may_differ_as_it_does(beside, factor):
    hidden = torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(0)).requires_grad_()
    assert_agree(beside(*(ran(Leftover(1e-9 * each), hidden) for each in (1, factor))))


class Padded(nn.Module):
    """The first rows are wholly masked. One kernel gives them zeros, and another the mean of the values."""

    def __init__(self, gives_zeros):
        super().__init__()
        self.gives_zeros = gives_zeros

    def forward(self, hidden):
        seen = torch.ones(40, 40, dtype=torch.bool).tril() & (torch.arange(40) >= 5)
        mask = seen if self.gives_zeros else ~seen * torch.finfo().min
        return functional.scaled_dot_product_attention(hidden, hidden, hidden, mask)


def test_a_gap_in_few_elements_of_attention_points_to_padding(beside):
    hidden = torch.randn(1, 2, 40, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    verdict = beside(ran(Padded(True), hidden), ran(Padded(False), hidden))
    assert_part(verdict, "the outputs of the model (Padded)", "try a batch without padding")
    assert "the gap lies in 32 of 256 sampled elements" in verdict.text
    assert "the gap lies in" not in beside(healthy(), trained(model_of(MISTAKES["missing mask"][0]))).text


def test_the_rank_where_it_begins_is_named(tmp_path):
    """A wrong gradient reaches every rank's weights."""
    late, early = (trained(model_of(MISTAKES[name][0])) for name in ("wrong gradient of a weight", "wrong backward"))
    verdict = compare_values(stored(tmp_path, healthy(), healthy(), healthy()), stored(tmp_path, late, early))
    assert_part(verdict, "passes back: step 0, rank 1", "only the old run has rank 2")


def test_runs_that_cannot_be_compared(beside):
    stranger = nn.Sequential(nn.Linear(2, 2))
    with keeping(nn.ModuleDict({"other": stranger})) as unrelated:
        stranger(torch.ones(2))
    cases = {
        "the old run has step 0 of rank 0\n  the new run has step 1 of rank 0": healthy(steps=2)[1:],
        "the new run has no values": trained(model_of(), exclude=("Step.values",)),
        "no module's outputs are in both runs": unrelated,
    }
    for words, new in cases.items():
        verdict = beside(healthy(), new)
        assert verdict.exit_status == 2 and words in verdict.text, verdict.text


def test_names_cannot_steer_the_terminal(beside):
    def run(scale):
        torch.manual_seed(0)
        model = nn.Sequential()
        model.add_module("\x1b[2J", nn.Linear(4, 4))
        model[0].weight.data *= scale
        return ran(model, torch.ones(4))

    assert_part(verdict := beside(run(1), run(math.pi)), "the weights of")
    assert "\x1b" not in verdict.text
