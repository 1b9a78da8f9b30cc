"""`watch`: a function or a module against its reference."""

import copy
import io
import random

import pytest
import torch
from helpers.files import read_csv, status_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import msprobe_lite as msprobe


@pytest.fixture
def rows(server):
    """Run some work while attached, and return its `Watch` rows as (phase, status, message)."""

    def rows(work, *model, **options):
        with msprobe.attach(*model, **server.options, **{"sample": "all", "include": "Watch.*"} | options) as session:
            work()
        assert not session.summary.tally.capture_faults
        return [
            (row["Phase"], status_of(row), row["Message"])
            for row in (read_csv(session.summary.files[0]) if session.summary.files else [])
        ]

    return rows


PASSES = [("forward", "pass", ""), ("backward", "pass", "")]


def plain_attention(query, key, value):
    scores = query @ key.mT / query.shape[-1] ** 0.5
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).triu(1)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1, dtype=torch.float32).to(query.dtype) @ value


def attend(dtype, **settings):
    def fused(query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, **settings)

    inputs = [torch.randn(2, 2, 24, 16, dtype=dtype, requires_grad=True) for _ in range(3)]
    msprobe.watch(fused, reference=plain_attention)(*inputs).square().sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_correct_kernel_with_wrong_arguments_is_an_error(rows, dtype):
    assert rows(lambda: attend(dtype, is_causal=True)) == PASSES
    for mistake in ({"is_causal": True, "scale": 1.0}, {}):
        assert [row[:2] for row in rows(lambda m=mistake: attend(dtype, **m))] == [
            ("forward", "error"),
            ("backward", "error"),
        ]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, fault):
        ctx.save_for_backward(x, gain)
        ctx.fault = fault
        return x * x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * 2 * x * gain, {"": grad * x * x, "halved": grad * x * x / 2, "lost": None}[ctx.fault], None


@pytest.mark.parametrize(("fault", "words"), [("halved", "0.5 times"), ("lost", "all zero")])
def test_a_wrong_gradient_is_named(rows, fault, words):
    square = msprobe.watch(Square.apply, reference=lambda x, gain, _: x.square() * gain)
    x, gain = torch.randn(5, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    forward, backward = rows(lambda: square(x, gain, fault).sum().backward())
    assert (forward[1], backward[1]) == ("pass", "error")
    assert backward[2].startswith("the gradient of `gain`: ")
    assert words in backward[2]
    assert rows(lambda: square(x, gain, "").sum().backward()) == PASSES
    assert rows(lambda: torch.autograd.grad(square(x, gain, "lost").sum(), x)) == PASSES


def test_a_function_without_a_backward_is_an_error(rows):
    raw = msprobe.watch(lambda x: x.detach().exp(), reference=torch.exp)
    ((_, status, message),) = rows(lambda: raw(torch.randn(4, requires_grad=True)))
    assert (status, "needs a backward" in message) == ("error", True)
    assert rows(lambda: raw(torch.randn(4))) == PASSES[:1]


class Norm(nn.Module):
    def __init__(self, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(32) + 0.5), eps

    def forward(self, x):
        return self.weight * (x.float() * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


class FusedNorm(Norm):
    def forward(self, x):
        return functional.rms_norm(x, [32], self.weight, self.eps)


def block(norm):
    return nn.Sequential(norm, nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 32))


def fit(model, autocast=False, through=lambda model, x: model(x)):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        x = torch.randn(16, 32, requires_grad=True)
        with torch.autocast("cpu", enabled=autocast):
            loss = (x + through(model, x + through(model, x))).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [*model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_module_used_twice_is_checked_with_its_own_weights_and_not_disturbed(rows, autocast):
    plain, reference = block(FusedNorm()), block(Norm())
    watched, before, ends = msprobe.watch(copy.deepcopy(plain), reference), copy.deepcopy(reference.state_dict()), []
    found = rows(lambda: ends.extend(fit(watched, autocast)), watched)
    assert sorted(found) == sorted(PASSES * 4)
    assert all(map(torch.equal, ends, fit(plain, autocast)))
    assert all(map(torch.equal, before.values(), reference.state_dict().values()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(rows, reentrant):
    norm = msprobe.watch(FusedNorm(), reference=Norm.forward)
    found = rows(lambda: fit(norm, through=lambda model, x: checkpoint(model, x, use_reentrant=reentrant)), norm)
    assert {status for _, status, _ in found} == {"pass"}
    assert found.count(PASSES[1]) == 4


def test_another_epsilon_is_an_error_and_auto_checks_a_signature_once(rows):
    norm = msprobe.watch(FusedNorm(1e-3), reference=Norm())
    assert [row[:2] for row in rows(lambda: fit(norm), norm, sample="auto")] == [
        ("forward", "error"),
        ("backward", "error"),
    ]


def test_a_deep_copy_is_watched_and_saving_leaves_the_module_watched(rows):
    norm = msprobe.watch(FusedNorm(1e-3), reference=Norm())
    torch.save(norm, io.BytesIO())
    for module in (norm, copy.deepcopy(norm)):
        assert [row[:2] for row in rows(lambda m=module: m(torch.randn(4, 32)))] == [("forward", "error")]


def test_written_inputs_and_several_outputs(rows):
    def reference(x, residual):
        residual += x
        return {"normed": functional.layer_norm(residual, [8]), "best": x.argmax()}

    def forgetful(x, residual):
        return {"normed": functional.layer_norm(residual + x, [8]), "best": x.argmax()}

    assert rows(lambda: msprobe.watch(reference, reference)(torch.randn(8), residual=torch.randn(8))) == PASSES[:1]
    ((_, status, message),) = rows(lambda: msprobe.watch(forgetful, reference)(torch.randn(8), torch.randn(8)))
    assert (status, message.partition(":")[0]) == ("error", "residual")


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [
        (lambda x, _: functional.dropout(x), None, "draws random numbers"),
        (lambda x, _: x.exp(), io.BytesIO(), "BytesIO"),
        (lambda x, _: (y := x.exp(), y.sin()), None, "computed from another"),
    ],
)
def test_what_cannot_be_checked_says_why(rows, function, argument, reason):
    x = torch.randn(8, requires_grad=True)
    _, status, message = rows(lambda: msprobe.watch(function, function)(x, argument))[-1]
    assert (status, reason in message) == ("SKIP", True)


def test_a_reference_that_raises_does_not_reach_the_user(rows):
    ((_, status, message),) = rows(lambda: msprobe.watch(torch.exp, lambda x: 1 / 0)(torch.ones(2)))
    assert (status, "division by zero" in message) == ("SKIP", True)


def test_a_tolerance_from_the_config_file(rows, tmp_path):
    rough = msprobe.watch(reference=functional.gelu, name="gelu")(lambda x: functional.gelu(x, approximate="tanh"))
    (tmp_path / "a.toml").write_text('[[tolerance]]\noperator = "Watch.gelu"\natol = 1e-3\n')
    assert rows(lambda: rough(torch.randn(99)))[0][1] == "error"
    assert rows(lambda: rough(torch.randn(99)), config=tmp_path / "a.toml")[0][1] == "pass"


def test_a_reference_that_does_not_fit_is_refused_at_once():
    with pytest.raises(msprobe.MsprobeError, match=r"`weight` of shape \(2, 2\)"):
        msprobe.watch(FusedNorm(), reference=nn.Linear(2, 2))
    with pytest.raises(msprobe.MsprobeError, match="needs reference="):
        msprobe.watch(torch.exp)


def test_a_reference_leaves_no_trace_on_the_module_its_hooks_or_pythons_generator(rows):
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(4, 4)

        def forward(self, x):
            self.aux = (scores := self.gate(x)).square().mean()
            return scores.tanh()

    router, fired = msprobe.watch(Router(), reference=Router.forward), []
    router.gate.register_forward_hook(lambda *_: fired.append(None))
    assert rows(lambda: router(torch.randn(3, 4)).sum().backward()) == PASSES
    assert (router.aux.dtype, router.aux.requires_grad, len(fired)) == (torch.float32, True, 1)

    state, noisy = random.getstate(), msprobe.watch(torch.exp, lambda x: x.exp() + 0 * random.random())
    assert (rows(lambda: noisy(torch.ones(2)))[0][1], random.getstate()) == ("SKIP", state)


def test_hooks_that_the_user_adds_later_are_not_blamed_on_the_module(rows):
    norm = msprobe.watch(FusedNorm(), reference=Norm())
    norm.register_forward_pre_hook(lambda _, args: (args[0] + 1,))

    def work():
        for _ in range(2):
            (y := norm(torch.randn(2, 32))).register_hook(lambda grad: grad * 0.1)
            y.sum().backward()

    assert rows(work) == PASSES


def test_a_gradient_that_goes_around_the_module_is_a_skip(rows):
    linear = msprobe.watch(nn.Linear(4, 4), reference=nn.Linear.forward)
    assert [row[1] for row in rows(lambda: linear(torch.randn(2, 3, 4)).relu_().sum().backward())] == ["pass", "SKIP"]
