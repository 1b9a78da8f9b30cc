"""Compares the references for quantisation with torch's fake quantisation and with integer arithmetic."""

import struct

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    call_with_result,
    fails,
    in_fp32_and_bf16,
    ints,
    passes,
    reference,
    skips,
)
from torch.testing import assert_close


@in_fp32_and_bf16
@pytest.mark.parametrize("grouped", [False, True])
def test_dynamic_quant(grouped, dtype):
    x, smoothing = torch.randn(2, 16, 256, dtype=dtype), torch.rand(3, 256, dtype=dtype)
    x[0, 0] = 0
    smoothed = x.float() * (smoothing[[0] * 5 + [2] * 27].view_as(x) if grouped else 1)
    top = smoothed.abs().amax(-1)
    steps = (smoothed * (127 / top[..., None])).nan_to_num(0)
    arguments = {"input": x} | ({"smooth_scales": smoothing, "group_index": ints([5, 5, 32])} if grouped else {})
    for correct in (steps.round(), steps.half().round()):
        passes(call_with_result("npu.npu_dynamic_quant", (correct.to(torch.int8), top / 127), **arguments))
    fails(call_with_result("npu.npu_dynamic_quant", (steps.trunc().to(torch.int8), top / 127), **arguments))
    fails(call_with_result("npu.npu_dynamic_quant", (steps.round().to(torch.int8), top / 120), **arguments))


@pytest.mark.parametrize(("code", "dtype"), [(12, torch.int8), (13, torch.uint8), (14, torch.int32)])
def test_quantize_along_an_axis(code, dtype):
    x, scales, zeros = 9 * torch.randn(4, 3, 50), torch.rand(3) / 4 + 0.05, ints([3, 0, 20])
    limits = torch.iinfo(dtype)
    faked = torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, max(limits.min, -9999), min(limits.max, 9999))
    steps = (faked / scales[:, None]).round() + zeros[:, None]
    passes(call_with_result("npu.npu_quantize", steps.to(dtype), input=x, scales=scales, zero_points=zeros, dtype=code))
    fails(call_with_result("npu.npu_quantize", steps.to(dtype), input=x, scales=scales, zero_points=None, dtype=code))


def test_a_tie_may_go_either_way_but_no_further():
    def call(*steps):
        arguments = {"input": torch.tensor([[1.25, 1.1, 500.0]]), "scales": torch.full((3,), 2.0), "zero_points": None}
        return call_with_result(
            "npu.npu_quantize", torch.tensor([steps], dtype=torch.int8), **arguments, dtype=12, div_mode=False
        )

    passes(call(2, 2, 127))
    passes(call(3, 2, 127))
    for steps in [(4, 2, 127), (2, 3, 127), (2, 2, 126)]:
        fails(call(*steps))


def int8_operands():
    x1, x2 = torch.randint(-128, 128, (16, 512)), torch.randint(-128, 128, (512, 24))
    return {"x1": x1.to(torch.int8), "x2": x2.to(torch.int8)}, x1 @ x2


@pytest.mark.parametrize(("code", "dtype"), [(5, torch.float16), (15, torch.bfloat16)])
@pytest.mark.parametrize("integer_bias", [False, True])
def test_quant_matmul_by_token(integer_bias, code, dtype):
    (arguments, total), scale, by_token = int8_operands(), torch.rand(24) / 100, torch.rand(16) / 100
    bias = torch.randint(-99999, 99999, (24,)).int() if integer_bias else torch.randn(24)
    factor = scale * by_token[:, None]
    result = ((total + bias) * factor if integer_bias else total * factor + bias).to(dtype)
    arguments |= {"scale": scale, "pertoken_scale": by_token, "output_dtype": code}
    passes(call_with_result("npu.npu_quant_matmul", result, **arguments, bias=bias))
    fails(call_with_result("npu.npu_quant_matmul", result, **arguments))
    skips(call_with_result("npu.npu_quant_matmul", total.int(), **arguments | {"output_dtype": 3}), "output_dtype")
    passes(
        call_with_result("npu.npu_quant_matmul", total.int(), **arguments | {"output_dtype": 3, "pertoken_scale": None})
    )


@pytest.mark.parametrize("packed", [False, True])
def test_quant_matmul_with_a_scale_of_19_bits(packed):
    (arguments, total), scale = int8_operands(), torch.rand(24) / 1000
    bits = [struct.unpack("I", struct.pack("f", each))[0] >> 13 << 13 for each in scale.tolist()]
    truncated = torch.tensor([struct.unpack("f", struct.pack("I", each))[0] for each in bits])
    words = torch.tensor(bits) | 1 << 46
    call = call_with_result(
        "npu.npu_quant_matmul",
        (total * truncated).half(),
        **arguments,
        scale=words if packed else scale,
        output_dtype=5,
    )
    assert "19 bits" in passes(call).message
    arguments |= {"scale": words | (-7 & 511) << 37} if packed else {"scale": scale, "offset": torch.tensor([-7.0])}
    call = call_with_result(
        "npu.npu_quant_matmul", (total * truncated - 7).round().clamp(-128, 127).to(torch.int8), **arguments
    )
    passes(call)
    fails(tampered(call, lambda steps: steps.clamp(max=126) + 1))


def test_quant_matmul_adds_up_exactly():
    (arguments, total), scale = int8_operands(), torch.ones(1, dtype=torch.float64)
    assert_close(
        reference("npu.npu_quant_matmul", **arguments, scale=scale, output_dtype=15), total.double(), rtol=0, atol=0
    )
