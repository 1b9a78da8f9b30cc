"""Windows in real training: they reach every call site, locate it correctly, and change nothing."""

import copy
import io
import itertools
import sys
import time
from collections import Counter

import pytest
import torch
from helpers.calls import NO_WINDOWS, capturing
from helpers.faulty_kernels import corrupting
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint

from msprobe_lite.capture import controller, kernel_capture, window_driver
from msprobe_lite.capture.sources import dispatcher
from msprobe_lite.capture.windows import cost
from msprobe_lite.capture.windows.rotation import Rotation
from msprobe_lite.capture.windows.window import Window
from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status
from msprobe_lite.testing.injection import _FaultyDevice

pytestmark = pytest.mark.all_torch_versions


@pytest.fixture(autouse=True)
def no_compiled_code():
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()


@pytest.fixture
def small_windows(monkeypatch):
    """Give every section a window of four calls in every step, whatever the clock says."""

    def plan(rotation, key, step, _step_seconds, suspects=(), *, expects_backward=False, **_):
        section = rotation._section(key, step)
        window = Window(section.next_visit(suspects), 4, expects_backward=expects_backward)
        rotation._payers[window] = section, True
        return window

    monkeypatch.setattr(Rotation, "plan", plan)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.pow(3)

    @staticmethod
    def backward(context, grad):
        return 3 * grad * context.saved_tensors[0].square()


class Block(nn.Module):
    """Has two branches, arithmetic between its modules, and a derivative of its own."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm, self.drop = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.1)

    def forward(self, x):
        left = self.left(x).sigmoid()
        return self.norm(x + self.drop(left * Cube.apply(self.right(x).tanh())))


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.blocks, self.reentrant = nn.Linear(4, 8), nn.ModuleList(Block() for _ in range(3)), reentrant

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def train(model, steps, passes=1, rows=lambda step: 5):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.Adam(model.parameters(), foreach=False), []
    for step in range(steps):
        for _ in range(passes):
            loss = model(torch.randn(rows(step), 4)).cos().mean()
            loss.backward()
            losses.append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
        optimizer.step()
        optimizer.zero_grad()
    return losses


def sites_of(calls):
    """Leave out the first gradient, which torch 2.1 makes after we have been told that the backward pass starts."""
    return Counter(
        (call.op, call.origin.phase, call.origin.module, call.origin.source)
        for call in calls
        if "ones_like" not in call.op
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reentrant", "passes"),
    [*(pytest.param(None, passes, marks=pytest.mark.newest_torch_only) for passes in (1, 2)), (True, 1), (False, 1)],
)
def test_windows_reach_every_call_site_and_change_no_bit(small_windows, reentrant, passes):
    plain, steps = Model(reentrant), 42 * passes
    whole, windowed = copy.deepcopy(plain), copy.deepcopy(plain)
    with capturing(whole) as everything:
        train(whole, 3, passes)
    with capturing(windowed, sample_all=False) as calls:
        losses = train(windowed, steps, passes)
    assert losses == train(plain, steps, passes)
    assert all(map(torch.equal, plain.parameters(), windowed.parameters()))
    later = [call for call in calls if call.origin.step]
    expected, found = sites_of(call for call in everything if call.origin.step == 1), sites_of(later)
    assert (expected.keys() - found.keys(), found.keys() - expected.keys()) == (set(), set())
    assert max(Counter(call.origin.step for call in later).values()) <= 35 * passes
    assert (calls.tally.capture_faults, calls.tally.window_steps, calls.tally.watched_steps) == (0, steps - 1, steps)
    assert calls.tally.rotations >= 1
    assert {check(call).status for call in later[::7]} == {Status.PASS}


def test_the_first_step_captures_every_call_site():
    model = Model()
    with capturing(model) as everything:
        train(model, 1)
    with capturing(model, sample_all=False) as calls:
        train(model, 1)
    assert sites_of(calls) == sites_of(everything)
    assert calls.tally.coverage[2] == calls.tally.coverage[3] == len(calls)
    captured, seen = calls.tally.module_coverage["blocks.2.left"]
    assert captured == seen == sum(call.origin.module == "blocks.2.left" for call in calls)


def test_the_allowance_checks_every_call_of_a_short_run(monkeypatch):
    # With the real clock, one pause of this process would count as our cost, and make the next window smaller.
    clock = itertools.count(time.perf_counter(), 20e-6).__next__
    for module in (time, cost, dispatcher, kernel_capture, window_driver):
        monkeypatch.setattr(module, "perf_counter", clock)
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    with capturing(model, sample_all=False) as calls:
        train(model, 12)
    for name in ("tanh", "tanh_backward", "cos", "linalg_vector_norm", "addcdiv_"):
        assert {call.origin.step for call in calls.named(name)} == set(range(12)), name


def test_a_fault_that_starts_late_in_one_module_is_found_there(small_windows):
    model, wrong = Model(), []
    model.blocks[1].register_forward_pre_hook(lambda *_: wrong.append(len(wrong) >= 5))
    model.blocks[2].register_forward_pre_hook(lambda *_: wrong.append(False))
    device = _FaultyDevice({"sigmoid": corrupting(lambda y: y.mul_(1.1 if wrong and wrong[-1] else 1))})
    with device, capturing(model, sample_all=False) as calls:
        train(model, 25)
    assert {call.origin.module for call in calls.named("sigmoid") if check(call).status is Status.ERROR} == {"blocks.1"}


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
def test_decoding_has_windows_and_mostly_no_mode(small_windows, block):
    if block is torch.inference_mode and torch.__version__ < "2.5":
        pytest.skip("needs torch 2.5")
    model, modes = Model().eval(), []
    model.blocks[2].norm.register_forward_hook(lambda *_: modes.append(len(_get_current_dispatch_mode_stack())))
    with capturing(model, sample_all=False) as calls, block():
        for _ in range(30):
            model(torch.ones(1, 4))
    modules = {call.origin.module for call in calls if call.origin.step > 1}
    assert modules >= {f"blocks.{n}{part}" for n in range(3) for part in ("", ".left", ".right", ".norm")}
    assert sum(modes) < 12 and not calls.tally.capture_faults


def test_an_inference_block_inside_a_window_leaves_torch_working(small_windows):
    class Nested(Block):
        def forward(self, x):
            x = self.left(x).exp().log().abs().sqrt()
            with torch.inference_mode():
                x = self.right(x).sin().cos().sin().cos()
            return self.norm(x)

    model = Nested()
    with capturing(model, sample_all=False) as calls:
        for _ in range(12):
            with torch.inference_mode():
                result = model(torch.ones(8))
            assert torch.ones(2).sum() == 2
    with torch.no_grad():
        assert torch.equal(result, model(torch.ones(8))) and not calls.tally.capture_faults


def test_a_mode_of_the_users_inside_the_model_sees_what_it_would_without_us(small_windows):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    class WithMode(Model):
        def forward(self, x):
            x = self.blocks[0](self.first(x))
            with Counting():
                x = self.blocks[1](x)
            return self.blocks[2](x)

    model, seen = WithMode(), []
    train(model, 25)
    plain, seen = [op for op in seen if op is not torch.ops.aten.detach.default], []
    with capturing(model, sample_all=False) as calls:
        train(model, 25)
    assert [op for op in seen if op is not torch.ops.aten.detach.default] == plain
    assert "blocks.1.left" in {call.origin.module for call in calls if call.origin.step}


def test_another_shape_is_checked_in_the_step_in_which_it_comes():
    model = Model()
    with capturing(model, **NO_WINDOWS) as calls:
        train(model, 12, rows=lambda step: 3 if step in (7, 9) else 5)
    assert {call.origin.step for call in calls.named("sigmoid")} == {0, 7}
    assert {call.origin.step for call in calls.named("sigmoid_backward")} == {0, 7}


def test_the_last_batch_of_a_long_evaluation_is_checked():
    model = Model()
    with capturing(model, **NO_WINDOWS) as calls:
        train(model, 2)
        with torch.no_grad():
            for rows in [6] * 40 + [2]:
                model.eval()(torch.ones(rows, 4))
    assert [call.result.shape[0] for call in calls.named("sigmoid") if call.origin.step][-1] == 2


@pytest.mark.parametrize("sample_all", [False, True])
@pytest.mark.parametrize(
    "operator",
    [torch.prod, torch.cumprod, torch.Tensor.cumprod_, lambda x, dim: x[1:].cumprod_(dim)],
    ids=["prod", "cumprod", "in place", "in place on a view"],
)
def test_a_gradient_whose_formula_changes_under_a_mode_keeps_its_bits(operator, sample_all):
    def gradients():
        torch.manual_seed(0)
        model = nn.Linear(32, 32)
        for _ in range(3):
            operator(model(torch.rand(32, 32)).sigmoid() + 0.5, 1).sum().backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
        return model.weight.grad

    with capturing(sample_all=sample_all) as calls:
        checked = gradients()
    assert torch.equal(checked, gradients()) and calls.named("sigmoid_backward")


def test_a_call_with_invalid_arguments_raises_its_own_error_and_is_no_fault_of_ours():
    with capturing(sample_all=False, step_bytes=1 << 17) as calls, pytest.raises(RuntimeError, match="at least 2 dim"):
        torch.ones(4096).triu()
    assert calls.tally.capture_faults == 0


def test_a_model_that_raised_keeps_working_and_saves_nothing_of_ours():
    model, file = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), io.BytesIO()
    with capturing(model, sample_all=False, steps={0, 3}) as calls:
        train(model, 2)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(5, 9))
        assert torch_module._global_forward_hooks
        torch.save(model, file)
        train(model, 2)
    assert b"msprobe" not in file.getvalue() and not model._forward_hooks
    assert {call.origin.step for call in calls.named("tanh")} == {0, 3}
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded(torch.ones(4)).shape == (3,)


def test_collectives_are_captured_in_the_steps_on_which_all_ranks_agree(monkeypatch):
    monkeypatch.setattr(controller._Environment, "world_size", lambda _: 2)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
        model.register_forward_hook(
            lambda _module, _args, output: torch.distributed.all_reduce(output.detach().clone())
        )
        with capturing(model, sample_all=False) as calls:
            train(model, 13)
    finally:
        torch.distributed.destroy_process_group()
    assert [call.origin.step for call in calls.named("allreduce_")] == [0, 10]
    assert {call.origin.step for call in calls.named("tanh")} == set(range(13)) - {10}
