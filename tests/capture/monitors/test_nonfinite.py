"""The NaN screen names a call only if that call's inputs were finite."""

import inspect
import math

import pytest
import torch
from helpers.calls import capturing
from helpers.faulty_kernels import corrupting
from torch import nn

from msprobe_lite.capture.monitors import min_max, nonfinite
from msprobe_lite.capture.sampling.sampler import Sampler
from msprobe_lite.capture.torch_compat import compiler
from msprobe_lite.operators.registry import lookup
from msprobe_lite.testing.injection import _FaultyDevice

NON_FINITE = [math.nan, math.inf, -math.inf]


@pytest.fixture(autouse=True, params=["host", "device"])
def screen_on(request, monkeypatch):
    """Capture no call. Only the host screens a call's inputs again after a NaN, so "device" turns that off."""
    monkeypatch.setattr(Sampler, "should_capture", lambda *_: False)
    monkeypatch.setattr(compiler, "has_compiled_code", lambda: False)
    if request.param == "device":
        monkeypatch.setattr(min_max.MinMaxBuffers, "is_finite_on_host", lambda *_: True)
    return request.param


def screening(*models, **options):
    return capturing(*models, sample_all=False, **{"steps": range(100)} | options)


def blamed(calls):
    assert not calls.tally.capture_faults
    return [call.op.split(".")[1] for call in calls if call.op.startswith("aten.")]


def set_first(value):
    return lambda tensor: tensor.view(-1)[:1].fill_(value)


def training(foreach=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4), nn.LayerNorm(4))
    optimizer, batch = torch.optim.AdamW(model.parameters(), foreach=foreach), torch.randn(6, 4)

    def step():
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()

    return model, optimizer, batch, step


@pytest.mark.slow
@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("place", ["batch", "weight", "bias", "buffer", "state"])
def test_a_value_from_before_the_step_blames_no_call(place, value):
    model, optimizer, batch, step = training(foreach=value != math.inf)
    with screening(model) as calls:
        step()
        model[1].train(place != "buffer")
        state = optimizer.state[model[3].weight]["exp_avg"]
        tensors = {"batch": batch, "weight": model[3].weight, "bias": model[0].bias, "buffer": model[1].running_mean}
        tensors.get(place, state).detach().numpy().flat[0] = value
        step()
        step()
    assert not model[3].weight.isfinite().all()
    assert blamed(calls) == []


@pytest.mark.slow
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["addmm", "tanh_backward", "_foreach_addcdiv_", "_foreach_add_"])
def test_the_source_is_named_and_none_of_the_calls_after_it(name, value):
    model, _, _, step = training()
    times = []

    def kernel(right, *args, **kwargs):
        result = right(*args, **kwargs)
        if not times:
            times.append(set_first(value)(args[0][0] if result is None else result))
        return result

    with _FaultyDevice({name: kernel}), screening(model) as calls:
        step()
        step()
    assert blamed(calls) == [name]


def test_a_minus_infinity_is_named_once_it_has_become_a_nan():
    x = torch.tensor([0.0, 1.0])
    with screening() as calls:
        x.reciprocal().nan_to_num().neg().mul(2).exp()  # the first makes +inf, and `mul` makes -inf, which does no harm
        x * (x.log() + 1)
    assert blamed(calls) == ["reciprocal", "log"]
    assert calls[-1].verdict.message.startswith("-inf first appears")


def test_a_nan_after_a_mask_blames_no_call_and_has_the_call_captured():
    x, hidden = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.bool)
    with screening() as calls:
        x.masked_fill(hidden, -math.inf).softmax(-1)
    signatures = calls.controller._pipeline._sampler._signatures
    assert (blamed(calls), [each.op for each in signatures if each.forced_site == 0]) == ([], ["aten._softmax.default"])


def test_infinities_that_an_optimizer_makes_on_purpose_are_no_finding():
    model, scalars = nn.Linear(2, 2), [torch.tensor(-1.0), torch.tensor(-2.0)]
    with screening(model) as calls:
        model(torch.ones(2)).sum().backward()
        torch.optim.RAdam(model.parameters(), foreach=True).step()
        torch._foreach_div_(scalars, [torch.tensor(0.0)] * 2)
    assert (scalars[0], blamed(calls)) == (-math.inf, [])


@pytest.mark.parametrize("foreach", [False, True])
def test_the_unused_branch_of_a_capturable_optimizer_is_no_finding(foreach, monkeypatch):
    radam = inspect.getmodule(torch.optim.RAdam)
    monkeypatch.setattr(radam, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    model = nn.Linear(2, 2)
    optimizer = torch.optim.RAdam(model.parameters(), foreach=foreach, capturable=True)
    with screening(model) as calls:
        for _ in range(6):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    assert blamed(calls) == []


def test_a_finite_view_says_nothing_about_the_rest_of_its_storage():
    flat = torch.tensor([1.0, 1.0, math.nan, 1.0])
    with screening() as calls:
        flat[:2].mul_(2)
        flat[:2].exp()
        flat[2:].sin()
        flat.cos()
        (-flat[:2]).sqrt()
    assert blamed(calls) == ["sqrt"]


def test_memory_that_is_used_again_is_screened_again():
    x, nans = torch.ones(4), bytearray(torch.full((4,), math.nan).numpy().tobytes())
    with screening() as calls:
        for _ in range(20):
            x.exp()
            torch.frombuffer(nans, dtype=torch.float32).sin()
    assert blamed(calls) == []


def test_a_call_that_is_left_out_may_have_written_its_arguments():
    x = torch.ones(4)
    with screening(exclude=("sqrt_",)) as calls:
        x.neg().sqrt_().sin()
    assert blamed(calls) == []


def test_a_write_by_an_unseen_kernel_blames_no_call(screen_on, monkeypatch):
    x = torch.ones(4)
    with screening() as calls:
        made = torch.zeros(4)
        made.numpy()[0] = math.nan
        made.sin()
        monkeypatch.setattr(compiler, "has_compiled_code", lambda: screen_on == "device")
        made = x.exp()
        made.numpy()[0] = math.nan
        made.cos()
    assert blamed(calls) == []


def test_gradients_from_an_unchecked_pass_blame_no_call(monkeypatch):
    monkeypatch.setattr(Sampler, "is_budget_spent", True)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = [torch.ones(2), torch.ones(2), torch.full((2,), math.nan)]
    with screening(model) as calls:
        model(batches[0]).sum().backward()
        model.weight.grad.mul_(1)
        for batch in batches[1:]:
            model(batch).sum().backward()
        optimizer.step()
    assert model.weight.isnan().all() and blamed(calls) == []


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e5m2])
def test_inputs_of_other_dtypes_count_too(dtype):
    x = torch.tensor([math.nan, 1.0]).to(dtype)
    with screening() as calls:
        x.abs() if x.is_complex() else x.float()
    assert blamed(calls) == []


def test_a_cast_into_unwritten_memory_is_named():
    into, large = torch.full((2,), math.nan, dtype=torch.float16), torch.full((2,), 1e6)
    with screening() as calls:
        into.copy_(large)
    assert blamed(calls) == ["copy_"]


def test_the_source_is_found_across_full_buffers(monkeypatch):
    monkeypatch.setattr(min_max, "_SLOTS", 3)
    x = torch.ones(4)
    with _FaultyDevice({"tanh": corrupting(set_first(math.nan))}), screening() as calls:
        for name in ["sin"] * 4 + ["tanh"] + ["cos"] * 7:
            x = getattr(x, name)()
    assert blamed(calls) == ["tanh"]


def test_each_weight_is_screened_once_in_a_step(monkeypatch):
    model, _, batch, step = training()
    screened, screen = [], nonfinite.NonFiniteMonitor._screen_inputs
    monkeypatch.setattr(
        nonfinite.NonFiniteMonitor,
        "_screen_inputs",
        lambda self, tensors: screened.extend(tensors) or screen(self, tensors),
    )
    with screening(model):
        step()
    addresses = [tensor.data_ptr() for tensor in screened]
    assert [addresses.count(each.data_ptr()) for each in (batch, *model.parameters())] == [1] * 9


def test_outputs_that_a_kernel_leaves_unwritten_are_not_screened():
    gating = "npu.npu_moe_gating_top_k.default"
    assert [lookup(gating).unscreened_outputs({"out_flag": flag}) for flag in (False, True)] == [{2}, set()]
    assert lookup("fsdp.all_gather_copy_in.default").unscreened_outputs({}) & {0, 1} == {1}


def test_a_nan_that_a_torch_npu_collective_receives_blames_no_call():
    def receive(tensor):
        tensor.numpy()[0] = math.nan
        return tensor.new_zeros(0)

    library = torch.library.Library("npu_custom_dist", "FRAGMENT")
    library.define("receive(Tensor tensor) -> Tensor")
    library.impl("receive", receive, "CPU")
    with screening() as calls:
        buffer = torch.ones(4).exp()
        torch.ops.npu_custom_dist.receive(buffer)
        buffer.sin()
    library._destroy()
    assert blamed(calls) == []


def test_a_call_without_tensors_has_nothing_to_check():
    with screening() as calls:
        torch.ops.aten.promote_types(torch.float16, torch.int64)
    assert (calls.tally.passed_over, calls.tally.not_sampled) == ({"no arithmetic": 1}, 0)
