"""A checkpoint that recomputes other values is named, with the cause. Rounding and other reruns are no findings."""

import contextlib
import random
from functools import partial

import pytest
import torch
from helpers.invariants import assert_first_names, findings_of, fit, named
from torch import nn
from torch.utils.checkpoint import checkpoint

from msprobe_lite.records.invariants import Invariant


class Replay(torch.autograd.Function):
    """A framework's own checkpoint, which restores the generator only on request, and never autocast."""

    @staticmethod
    def forward(ctx, function, restores, x):
        ctx.function, ctx.state = function, generator_of(x).get_state() if restores else None
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        generator = generator_of(x)
        state = generator.get_state()
        generator.set_state(state if ctx.state is None else ctx.state)
        with torch.enable_grad():
            y = ctx.function(x)
        generator.set_state(state)
        torch.autograd.backward(y, grad.to(y.dtype))
        return None, None, x.grad


class CheckpointFunction(Replay):
    pass


def generator_of(tensor):
    return torch.default_generator if tensor.is_cpu else torch.cuda.default_generators[tensor.device.index]


KINDS = {
    "reentrant": lambda function, x, restores=True: checkpoint(
        function, x, use_reentrant=True, preserve_rng_state=restores
    ),
    "non-reentrant": lambda function, x, restores=True: checkpoint(
        function, x, use_reentrant=False, preserve_rng_state=restores
    ),
    "own": lambda function, x, restores=True: CheckpointFunction.apply(function, restores, x),
}


class Model(nn.Module):
    def __init__(self, run, *blocks):
        super().__init__()
        self.run, self.blocks, self.head = run, nn.ModuleList(blocks), nn.Linear(16, 4)

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x)


class Scaled(nn.Module):
    def __init__(self, scale_of=lambda self, x: self.scale):
        super().__init__()
        self.proj, self.scale, self.scale_of = nn.Linear(16, 16), 1.0, scale_of
        self.register_buffer("level", torch.ones(()))

    def forward(self, x):
        return torch.tanh(self.proj(x) * self.scale_of(self, x))


def block(**more):
    return named(proj=nn.Linear(16, 16), **more, squash=nn.Tanh())


def generator_not_restored(run, is_faulty, device):
    return fit(Model(partial(run, restores=not is_faulty), block(drop=nn.Dropout(0.1))), device=device)


def dropout_comes_last(run, is_faulty, device):
    last = named(proj=nn.Linear(16, 16), drop=nn.Dropout(0.1))
    return fit(Model(partial(run, restores=not is_faulty), last), device=device)


def function_without_modules(run, is_faulty, device):
    def body(layer, x):
        return run(lambda x: nn.functional.dropout(x @ layer.weight, 0.2).tanh(), x, restores=not is_faulty)

    return fit(Model(body, nn.Linear(16, 16)), device=device)


def generator_of_its_own(run, is_faulty, device):
    def noise(self, x):
        generator = own if is_faulty else torch.Generator(device).manual_seed(1)
        return torch.rand(x.shape, generator=generator, device=device)

    own = torch.Generator(device).manual_seed(1)
    return fit(Model(run, Scaled(noise)), device=device)


def flag_reset_before_backward(run, is_faulty, device):
    model = Model(run, block(), Scaled())

    def forward(x):
        model.blocks[1].scale = 0.5
        return model(x)

    def reset(step):
        model.blocks[1].scale = 1.0 if is_faulty and step >= 4 else 0.5

    return fit(model, 6, device=device, forward=forward, after_forward=reset)


def buffer_updated_by_forward(run, is_faulty, device):
    def delayed_scale(self, x):
        level = self.level.clone()
        if is_faulty:
            self.level.mul_(0.98)
        return level

    return fit(Model(run, Scaled(delayed_scale)), device=device)


def closure_over_the_loop(run, is_faulty, device):
    class Looping(Model):
        def forward(self, x):
            for layer in self.blocks:
                x = run((lambda x: layer(x)) if is_faulty else layer, x)  # noqa: B023
            return self.head(x)

    return fit(Looping(run, block(), block()), device=device)


FAULTS = {
    generator_not_restored: ("blocks.0.drop (Dropout)", "step 0", "other random numbers"),
    dropout_comes_last: ("blocks.0.drop (Dropout)", "random numbers"),
    function_without_modules: ("Model", "random numbers"),
    generator_of_its_own: ("blocks.0 (Scaled)", "a generator of its own"),
    flag_reset_before_backward: ("blocks.1 (Scaled)", "step 4", "`scale` was 0.5 and is now 1.0"),
    buffer_updated_by_forward: ("blocks.0 (Scaled)", "buffer `level`"),
    closure_over_the_loop: ("runs blocks.1 (Sequential) in place of blocks.0",),
}


@pytest.mark.all_torch_versions
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_a_fault_is_named_and_its_twin_is_clean(program, kind, device):
    assert_first_names(findings_of(program, KINDS[kind], True, device), Invariant.RECOMPUTATION, *FAULTS[program])
    assert findings_of(program, KINDS[kind], False, device) == []


def under_autocast(run, device):
    model = Model(run, block(drop=nn.Dropout(0.1)))
    return fit(model, device=device, forward=torch.autocast(device, torch.bfloat16)(model.forward))


def test_autocast_that_is_not_restored(device):
    findings = findings_of(under_autocast, lambda function, x: Replay.apply(function, True, x), device)
    assert_first_names(findings, Invariant.RECOMPUTATION, "proj (Linear)", "autocast was bfloat16 and is now off")
    assert findings_of(under_autocast, KINDS["reentrant"], device) == []
    assert findings_of(under_autocast, KINDS["non-reentrant"], device) == []


def sums_in_any_order(run, dtype, device):
    class Atomic(nn.Linear):
        def forward(self, x):
            order = random.sample(range(16), 16)
            return x[:, order] @ self.weight[:, order].T

    layers = named(a=Atomic(16, 16), norm=nn.BatchNorm1d(16), drop=nn.Dropout(0.1), b=Atomic(16, 16))
    model = Model(run, layers).to(dtype)
    return fit(model, 2, device=device, forward=lambda x: model(x.to(dtype)))


def tokens_in_any_order_with_spare_rows(run, dtype, device):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.sorted, self.padded = block(), block()

        def forward(self, x):
            order = torch.tensor(random.sample(range(8), 8), device=device)
            x = self.sorted(x[order])[order.argsort()]
            spare = torch.tensor([[random.random() for _ in range(16)] for _ in range(24)]).to(x)
            return self.padded(torch.cat([x, spare]))[:8]

    model = Model(run, Experts()).to(dtype)
    return fit(model, 2, device=device, forward=lambda x: model(x.to(dtype)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("program", [sums_in_any_order, tokens_in_any_order_with_spare_rows])
def test_kernels_that_are_not_deterministic_are_no_finding(program, dtype, kind, device):
    assert findings_of(program, KINDS[kind], dtype, device) == []


@pytest.mark.parametrize("outer", KINDS)
@pytest.mark.parametrize("inner", KINDS)
def test_nested_checkpoints(outer, inner):
    def program(is_faulty):
        middle = Model(partial(KINDS[inner], restores=not is_faulty), block(drop=nn.Dropout(0.2)))
        middle.head = nn.Linear(16, 16)
        return fit(Model(KINDS[outer], middle), 2)

    assert findings_of(program, False) == []
    assert_first_names(findings_of(program, True), Invariant.RECOMPUTATION, "blocks.0.blocks.0.drop")


def test_several_passes_before_the_first_backward_and_two_backward_passes():
    def program(run):
        model = Model(run, block(drop=nn.Dropout(0.2)))
        losses = [model(torch.randn(8, 16, requires_grad=True)).sum() for _ in range(3)]
        for loss in losses * 2:
            loss.backward(retain_graph=True)
        return [weight.grad for weight in model.parameters()]

    for run in KINDS.values():
        assert findings_of(program, run) == []
        assert findings_of(program, partial(run, restores=False))


def test_a_backward_that_runs_modules_on_other_inputs_is_no_recomputation():
    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, field, x):
            ctx.field, ctx.end = field, x + field(x)
            return ctx.end.clone()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                end = ctx.end.requires_grad_()
                return None, grad + torch.autograd.grad(ctx.field(end), end, grad)[0]

    assert findings_of(lambda: fit(Model(Adjoint.apply, block()))) == []


def test_an_exception_in_a_region_leaves_no_trace():
    def program():
        for run in KINDS.values():
            with contextlib.suppress(ZeroDivisionError):
                fit(Model(run, Scaled(lambda self, x: 1 / 0)))
        return generator_not_restored(KINDS["own"], False, "cpu")

    assert findings_of(program) == []


def test_exclude_turns_it_off():
    assert findings_of(generator_not_restored, KINDS["own"], True, "cpu", exclude=("Invariant.recomputation",)) == []
