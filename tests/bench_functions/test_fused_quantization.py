"""Compares the references for norms and activations that quantise with kernels that round as an NPU's do."""

from functools import partial

import pytest
import torch
from helpers.references import call_with_result, expect, fails, passes, skips
from helpers.stand_ins import assert_samples_agree, expect_both_ways, int4_values, int8_rows
from torch.nn import functional

from msprobe_lite.records.result import Status


def add_norm(x1, x2, gamma, beta, epsilon, rounds):
    """With `rounds`, the sum, its normalised value and the product with the weight are each rounded to 16 bits."""
    step = (lambda values: values.to(x1.dtype).float()) if rounds else (lambda values: values)
    total = step(x1.float() + x2.float())
    rstd = 1 / (total.square().mean(-1, keepdim=True) + epsilon).sqrt()
    return step(step(total * rstd) * gamma.float()) + (0 if beta is None else beta.float()), rstd, total.to(x1.dtype)


def static_kernel(x1, x2, gamma, scales1, zero_points1, beta=None, scales2=None, zero_points2=None, **settings):
    y, _, total = add_norm(x1, x2, gamma, beta, settings.get("epsilon", 1e-6), settings.get("rounds", True))

    def quantized(scales, zeros):
        steps = y / scales.float() if settings.get("div_mode", True) else y * scales.float()
        return (steps + (0 if zeros is None else zeros.float())).half().round().clamp(-128, 127).to(torch.int8)

    return quantized(scales1, zero_points1), None if scales2 is None else quantized(scales2, zero_points2), total


def dynamic_kernel(x1, x2, gamma, smooth_scale1=1, smooth_scale2=None, beta=None, epsilon=1e-6, **settings):
    y, _, total = add_norm(x1, x2, gamma, beta, epsilon, settings.get("rounds", False))
    first, second = (
        int8_rows(y * smooth_scale1),
        (None, None) if smooth_scale2 is None else int8_rows(y * smooth_scale2),
    )
    return first[0], second[0], total, first[1], second[1]


def test_norms_that_quantize():
    assert_samples_agree("npu::npu_add_rms_norm_quant", static_kernel)
    assert_samples_agree("npu::npu_add_rms_norm_dynamic_quant", dynamic_kernel)


def test_norms_with_a_bias_or_a_weight_around_one():
    def with_bias(x1, x2, gamma, beta=None, epsilon=1e-6):
        y, rstd, total = add_norm(x1, x2, gamma, beta, epsilon, True)
        return y.to(x1.dtype), rstd, total

    def gemma(gamma, epsilon=1e-6, **named):
        (x,) = named.values()
        rstd = (x.float().square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
        return (x * rstd * (gamma.float() + 1)).to(x.dtype), rstd

    assert_samples_agree("_C_ascend::npu_add_rms_norm_bias", with_bias)
    for namespace in ("npu", "_C_ascend"):
        assert_samples_agree(f"{namespace}::npu_gemma_rms_norm", gemma)


def large_norm(dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    x1, x2, gamma, beta = (
        torch.randn(shape, generator=generator).to(dtype) for shape in [(128, 1024)] * 2 + [1024] * 2
    )
    return {"x1": x1, "x2": x2, "gamma": gamma, "beta": beta}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rounds", [False, True])
def test_rounding_to_16_bits_on_the_way_is_allowed_and_truncation_is_not(rounds, dtype):
    op, arguments = "npu.npu_add_rms_norm_dynamic_quant", large_norm(dtype)
    expect_both_ways(Status.PASS, op, dynamic_kernel(**arguments, rounds=rounds), **arguments)
    op, static = "npu.npu_add_rms_norm_quant", arguments | {"scales1": torch.full((1024,), 0.03), "zero_points1": None}
    steps, _, total = static_kernel(**static, rounds=rounds)
    expect_both_ways(Status.PASS, op, (steps, steps, total), **static)
    truncated = (add_norm(*arguments.values(), 1e-6, rounds)[0] / 0.03).clamp(-128, 127).to(torch.int8)
    expect_both_ways(Status.ERROR, op, (truncated, steps, total), **static)


def test_a_scale_that_is_off_by_less_than_the_bound_is_found_by_its_lean():
    op, arguments = "npu.npu_add_rms_norm_quant", large_norm() | {"zero_points1": None}
    result = static_kernel(**arguments, scales1=torch.full((1024,), 0.03 / 1.008), rounds=False)
    call = call_with_result(op, result, **arguments, scales1=torch.full((1024,), 0.03))
    expect(Status.ERROR, call, words="a scale may be slightly off")

    op, arguments = "npu.npu_add_rms_norm_dynamic_quant", large_norm()
    _, _, total, scale, _ = dynamic_kernel(**arguments)
    steps = (add_norm(*arguments.values(), 1e-6, False)[0] / scale[:, None] * (126 / 127)).round().to(torch.int8)
    expect(Status.ERROR, call_with_result(op, (steps, None, total, scale, None), **arguments), words="of the rows")


def test_a_rows_scale_has_the_roundings_of_its_largest_element():
    x1, x2, gamma = torch.tensor([[2.65625, 0.671875], [0.3828125, 1.3515625], [1.3359375, 1.5]]).bfloat16()
    arguments = {"x1": x1[None], "x2": x2[None], "gamma": gamma}
    result = dynamic_kernel(**arguments, rounds=True)
    passes(call_with_result("npu.npu_add_rms_norm_dynamic_quant", result, **arguments))


def test_padded_rows_raise_no_alarm():
    op, arguments = "npu.npu_add_rms_norm_dynamic_quant", large_norm() | {"beta": None}
    for name in ("x1", "x2"):
        arguments[name][1:100], arguments[name][100:] = arguments[name][0], 0
    steps, _, total, scale, _ = dynamic_kernel(**arguments, rounds=True)
    for scale_of_zeros in (0, 1):
        scale[100:] = scale_of_zeros
        passes(call_with_result(op, (steps, None, total, scale, None), **arguments))
    scale[100:] = torch.nan
    fails(call_with_result(op, (steps, None, total, scale, None), **arguments))


def swiglu_kernel(x, interleaving_mode, quant_mode=0, swiglu_mode=0, **given):
    sizes = given["group_index"].tolist() if "group_index" in given else [len(x)]
    groups = [group for group, size in enumerate(sizes) for _ in range(size)]
    x = (x + given.get("bias", 0)).float()
    if "weight_scale" in given:
        x = x * given["weight_scale"][groups] * given["activation_scale"]
    gate, up = x.chunk(2, 1) if given.get("activate_left", interleaving_mode is None) else x.chunk(2, 1)[::-1]
    if swiglu_mode == interleaving_mode:
        gate, up = x[:, ::2], x[:, 1::2]
    y = functional.silu(gate) * up
    if swiglu_mode:
        gate, up = gate.clamp(max=given["clamp_limit"]), up.clamp(-given["clamp_limit"], given["clamp_limit"])
        y = gate / (1 + (-given["glu_alpha"] * gate).exp()) * (up + given["glu_bias"])
    if quant_mode:
        return int8_rows(y * (given["quant_scale"][groups] if "quant_scale" in given else 1))
    return (y / given["quant_scale"] + given["quant_offset"]).round().clamp(-128, 127).to(torch.int8), None


def test_dequant_swiglu_quant_in_both_namespaces():
    assert_samples_agree("npu::npu_dequant_swiglu_quant", partial(swiglu_kernel, interleaving_mode=1))
    assert_samples_agree("_C_ascend::npu_dequant_swiglu_quant", partial(swiglu_kernel, interleaving_mode=None))


def test_a_limit_of_zero_clips_nothing():
    arguments = {"x": torch.randint(-999, 999, (4, 64)).int(), "weight_scale": torch.rand(1, 64), "quant_mode": 1}
    arguments["activation_scale"] = torch.rand(4, 1) / 9
    result = swiglu_kernel(**arguments, interleaving_mode=None)
    passes(call_with_result("_C_ascend.npu_dequant_swiglu_quant", result, **arguments, swiglu_mode=1))
    skips(call_with_result("npu.npu_dequant_swiglu_quant", result, **arguments, dst_type=292), "dst_type")


def test_clipped_swiglu():
    def kernel(x, group_index=None, dim=-1, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
        gate, up = (x.float()[..., ::2], x.float()[..., 1::2]) if interleaved else x.float().chunk(2, dim)
        gate = gate.clamp(max=limit)
        return (gate / (1 + (-alpha * gate).exp()) * (up.clamp(-limit, limit) + bias)).to(x.dtype)

    assert_samples_agree("npu::npu_clipped_swiglu", kernel)


def test_weights_that_are_dequantized_to_16_bits():
    def kernel(x, weight, antiquant_scale, antiquant_offset, bias, antiquant_group_size):
        if weight.dtype == torch.int32:
            weight = int4_values(weight) if len(weight) == 64 else int4_values(weight.T).T
        groups = 2 if antiquant_group_size else 1
        offset = 0 if antiquant_offset is None else antiquant_offset.view(groups, 1, -1)
        weight = ((weight.view(groups, -1, 24).to(x.dtype) + offset) * antiquant_scale.view(groups, 1, -1)).flatten(
            0, 1
        )
        return (x.float() @ weight.float() + (0 if bias is None else bias)).to(x.dtype)

    assert_samples_agree("npu::npu_weight_quant_batchmatmul", kernel)


def test_packing_int4():
    def kernel(weight):
        return (weight[:, ::2] & 15 | weight[:, 1::2] << 4).to(torch.uint8).view(torch.int32)

    assert_samples_agree("npu::npu_convert_weight_to_int4pack", kernel, [torch.float16])


def test_geglu_and_its_gradient():
    def kernel(input, dim=-1, approximate=1, activate_left=False):
        left, right = input.chunk(2, dim)
        gelu = functional.gelu(left if activate_left else right, approximate=["none", "tanh"][approximate])
        return gelu * (right if activate_left else left), gelu

    def gradient(grad_output, input, gelu, **settings):
        x = input.float().requires_grad_()
        kernel(x, **settings)[0].backward(grad_output.float())
        return x.grad.to(input.dtype)

    assert_samples_agree("npu::npu_geglu", kernel)
    assert_samples_agree("npu::npu_geglu_grad", gradient)
