"""Compares the references for normalisations with torch's own and with their definitions."""

import pytest
import torch
from helpers.references import (
    Formula,
    assert_reference_gives,
    call_with_result,
    expect,
    for_each,
    gradients,
    randn,
    reference,
)
from torch.nn import functional
from torch.testing import assert_close

from msprobe_lite.records.result import Status


def rms_norm(x, gamma, eps=1e-6):
    dims = tuple(range(-gamma.dim(), 0))
    return [functional.rms_norm(x, gamma.shape, gamma, eps), 1 / (x.pow(2).mean(dims, keepdim=True) + eps).sqrt()]


def layer_norm(x, shape, weight, bias, eps):
    variance, mean = torch.var_mean(x, tuple(range(-len(shape), 0)), correction=0, keepdim=True)
    return (x - mean) / (variance + eps).sqrt() * (1 if weight is None else weight) + (0 if bias is None else bias)


def group_norm_silu(x, weight, bias, group, eps):
    out, *statistics = torch.native_group_norm(x, weight, bias, *x.shape, group, eps)
    return [functional.silu(out), *statistics]


def rms_norm_backward(dy, x, gamma, rstd):
    return gradients(lambda x, gamma: rms_norm(x, gamma)[0], dy, x, gamma)


@for_each(
    Formula("npu::npu_rms_norm", rms_norm, fp32_outputs=(1,)),
    Formula("npu::npu_rms_norm_backward", rms_norm_backward, fp32_outputs=(1,)),
    Formula("npu::npu_add_rms_norm", lambda a, b, gamma: [*rms_norm(a + b, gamma), a + b], fp32_outputs=(1,)),
    Formula("npu::npu_layer_norm_eval", layer_norm),
    Formula("npu::npu_group_norm_silu", group_norm_silu),
)
def test_the_reference_agrees_with_an_independent_formula(formula, device):
    formula.assert_agrees(device)


def test_torchs_fused_rms_norm_and_its_gradients():
    x, weight, grad = randn(3, 5, 4), randn(4), randn(3, 5, 4)
    expected, arguments = (
        functional.rms_norm(x, [4], weight, 0.01),
        {"input": x, "normalized_shape": [4], "weight": weight},
    )
    out, rstd = reference("aten._fused_rms_norm", **arguments, eps=0.01)
    assert_close(out, expected)
    grads = reference("aten._fused_rms_norm_backward", **arguments, grad_out=grad, rstd=rstd, output_mask=[True, True])
    assert_close(grads, torch.autograd.grad(expected, (x, weight), grad))


def test_an_fp32_gamma_may_scale_a_16_bit_input(device):
    x, gamma = torch.randn(3, 5, 16).bfloat16(), torch.randn(16)
    out, rstd = rms_norm(x.float(), gamma)
    expect(Status.PASS, call_with_result("npu.npu_rms_norm", [out.bfloat16(), rstd], input=x, gamma=gamma), device)


def test_the_comparison_with_a_formula_notices_one_wrong_element_and_a_missing_output():
    op, arguments, (out, rstd) = next(Formula("npu::npu_rms_norm", rms_norm).calls(torch.float32))
    with pytest.raises(AssertionError, match="lacks output 2"):
        assert_reference_gives([out, rstd, out], op, arguments, "cpu", torch.float32)
    out[0, 0, 0] += 1e-4
    with pytest.raises(AssertionError, match="output 0"):
        assert_reference_gives([out, rstd], op, arguments, "cpu", torch.float32)
