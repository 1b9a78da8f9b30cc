"""The bound for work of many kernels is measured from other runs of it."""

import math

import pytest
import torch

from msprobe_lite.compare.shadow import compare_with_shadows
from msprobe_lite.records.call import Call
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status
from msprobe_lite.records.shadow import ShadowRuns, perturbation_size


def verdict(got, x, function=torch.exp, dtype=torch.float32):
    """Compare `got` with `function` of x, where x stands for an intermediate result that is rounded."""

    def perturbed(seed, direction):
        noise = 2 * torch.rand(x.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) - 1
        return {"y": function(x.double() * (1 + direction * noise * perturbation_size(torch.finfo(dtype).eps)))}

    runs = ShadowRuns("a test", {"y": function(x.to(dtype))}, lambda: {"y": function(x.double())}, perturbed)
    return compare_with_shadows(Call("compiled.f.default"), {"y": got}, runs, Policy())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [1, 7, 5000])
def test_rounding_less_often_or_differently_passes(dtype, length):
    for seed in range(20):
        x = torch.randn(length, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        for got in (x.exp().to(dtype), (x / 2).to(dtype).exp().square()):
            assert verdict(got, x, dtype=dtype).status is Status.PASS


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.0003), (torch.bfloat16, 1.06)])
def test_a_common_factor_is_an_error(dtype, factor):
    x = torch.randn(5000, dtype=torch.float64)
    assert verdict((x.exp() * factor).to(dtype), x, dtype=dtype).message.startswith("y: its relative rms error is")


def test_one_wrong_element_is_an_error_with_its_index():
    got = (x := torch.randn(1000, 1000, dtype=torch.float64)).tanh().float()
    got[3, 4] += 1e-3
    result = verdict(got, x, torch.tanh)
    assert (result.status, result.outputs[0].outside) == (Status.ERROR, 1) and "worst at [3, 4]" in result.message


def test_an_element_at_a_kink_may_fall_on_either_side():
    def step(x):
        return (x > 1).to(x.dtype)

    x = torch.tensor([0.5, 1 + 2e-7, 1.5], dtype=torch.float64)
    assert verdict(torch.tensor([0.0, 0, 1]), x, step).status is Status.PASS
    assert verdict(torch.tensor([0.0, 1, 0]), x + torch.tensor([0, 0.2, 0]), step).status is Status.ERROR


def test_indices_may_differ_only_at_a_tie():
    x = torch.tensor([[1.0, 1 + 2e-7, 0.0]], dtype=torch.float64)
    statuses = [verdict(torch.tensor([index]), x, lambda x: x.argmax(-1)).status for index in range(2)]
    assert statuses == [Status.PASS, Status.PASS]
    assert verdict(torch.tensor([0]), x + torch.tensor([0, 1.0, 0]), lambda x: x.argmax(-1)).status is Status.ERROR


@pytest.mark.parametrize(
    ("got", "status"),
    [
        ([-math.inf, 0.0, 5.0], Status.PASS),
        ([-math.inf, math.nan, math.nan], Status.ERROR),
        ([0.0, 0.0, math.nan], Status.ERROR),
        ([math.inf, 0.0, math.nan], Status.ERROR),
    ],
)
def test_a_mask_must_stay_and_an_undefined_element_may_be_anything(got, status):
    assert verdict(torch.tensor(got), torch.tensor([0.0, 1.0, -1.0]), torch.log).status is status


def test_a_large_mask_value_hides_no_error():
    def masked(x):
        return torch.cat([x, x.new_full((1,), torch.finfo(torch.float32).min)])

    assert verdict(masked((x := torch.randn(10)) * 1.01), x, masked).status is Status.ERROR


def test_another_shape_or_dtype_is_an_error():
    x = torch.randn(4)
    assert verdict(x.exp().half(), x).message == "y: got float16 [4], expected float32 [4]"
