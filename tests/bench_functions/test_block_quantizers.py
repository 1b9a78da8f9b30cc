"""Compares the references for block quantisation with torch's own fp8 casts, and with a search for the nearest fp4."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from helpers.references import call_with_result, expect, fails, passes, skips
from helpers.stand_ins import assert_samples_agree, expect_both_ways

from msprobe_lite.records.result import Status

FP8 = {291: torch.float8_e5m2, 292: torch.float8_e4m3fn}
FP4 = {296: [0, 0.5, 1, 1.5, 2, 3, 4, 6], 297: [step / 4 for step in range(8)]}
MX = "npu.npu_dynamic_mx_quant"


def largest(dst_type):
    return torch.finfo(FP8[dst_type]).max if dst_type in FP8 else FP4[dst_type][-1]


def cast(values, dst_type, round_mode="rint"):
    values = values.float().clamp(-largest(dst_type), largest(dst_type))
    if dst_type in FP8:
        return values.to(FP8[dst_type])
    grid, magnitude = torch.tensor(FP4[dst_type]), values.abs()[..., None]
    below, above = (grid <= magnitude).sum(-1) - 1, (grid < magnitude).sum(-1)
    lead = (magnitude[..., 0] - grid[below]) - (grid[above] - magnitude[..., 0])
    goes_up = {"rint": (lead > 0) | (lead == 0) & (above % 2 == 0), "round": lead >= 0, "floor": values < 0}[round_mode]
    codes = torch.where(goes_up, above, below) + 8 * values.signbit()
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def exponents(maxima, dst_type, scale_alg=0):
    if scale_alg:
        return (maxima.double() / largest(dst_type)).log2().ceil().clamp(min=-127).float()
    return (maxima.double().log2().floor() - int(math.log2(largest(dst_type)))).clamp(min=-127).float()


def block_maxima(values, size, dim):
    """Return the maximum of each element's block."""
    return torch.cat([block.abs().amax(dim, True).expand_as(block) for block in values.float().split(size, dim)], dim)


def stored(powers, dim):
    """Return the bytes of the scales, given the exponent of each element."""
    pairs = [pair.movedim(dim, -1)[..., ::32] for pair in powers.split(64, dim)]
    padded = [torch.cat([pair, torch.full_like(pair, 99)], -1)[..., :2] + 127 for pair in pairs]
    return torch.stack(padded, dim % powers.dim()).to(torch.uint8)


def mx_kernel(input, dst_type, axis=-1, round_mode="rint", scale_alg=0):
    powers = exponents(block_maxima(input, 32, axis), dst_type, scale_alg)
    return cast(input.double() / powers.double().exp2(), dst_type, round_mode), stored(powers, axis)


def tile_kernel(input, dst_type):
    powers = exponents(block_maxima(block_maxima(input, 32, -1), 32, -2), dst_type)
    return cast(input / powers.exp2(), dst_type), stored(powers, -1), stored(powers, -2)


def grouped_kernel(x, group_index, **settings):
    ends, elements = [0, *group_index.tolist()], []
    scales = torch.full((len(x) // 64 + len(group_index), x.shape[1], 2), 9, dtype=torch.uint8)
    for group, (start, end) in enumerate(pairwise(ends)):
        if end > start:
            rows, pairs = mx_kernel(x[start:end], axis=0, **settings)
            scales[start // 64 + group :][: len(pairs)] = pairs
            elements.append(rows.view(torch.uint8))
    return torch.cat(elements).view(rows.dtype), scales


def dual_level_kernel(input, smooth_scale=1):
    values = input * smooth_scale
    outer = block_maxima(values, 512, -1) / 6
    elements, inner = mx_kernel((values / outer).to(input.dtype), 296)
    return elements, outer[..., ::512].contiguous(), inner


def norm_kernel(gamma, beta, dst_type, **inputs):
    total = sum(inputs.values())
    y = (total.float() * (total.float().square().mean(-1, True) + 1e-6).rsqrt()) * gamma + (0 if beta is None else beta)
    elements, scales = mx_kernel(y.to(total.dtype), dst_type)
    return elements, *[total] * (len(inputs) - 1), scales, None


def block_kernel(x, dst_type=1, row_block_size=1):
    scale = block_maxima(block_maxima(x, 128, -1), row_block_size, -2) / (127 if dst_type == 1 else largest(dst_type))
    steps = x * (1 / scale)
    elements = steps.round().to(torch.int8) if dst_type == 1 else cast(steps, dst_type)
    return elements, scale[::row_block_size, ::128].contiguous()


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("dynamic_mx_quant", mx_kernel),
        ("dynamic_mx_quant_with_dual_axis", lambda **given: (*mx_kernel(**given), *mx_kernel(**given, axis=-2))),
        ("grouped_dynamic_mx_quant", grouped_kernel),
        ("dynamic_block_mx_quant", tile_kernel),
        ("dynamic_dual_level_mx_quant", dual_level_kernel),
        ("rms_norm_dynamic_mx_quant", norm_kernel),
        ("add_rms_norm_dynamic_mx_quant", norm_kernel),
        ("dynamic_block_quant", block_kernel),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_samples(name, kernel):
    assert_samples_agree(f"npu::npu_{name}", kernel)


@pytest.mark.parametrize("dst_type", [292, 296])
def test_one_step_of_one_element_is_an_error(dst_type):
    x = torch.randn(64, 512, dtype=torch.bfloat16)
    elements, scales = mx_kernel(x, dst_type)
    expect_both_ways(Status.PASS, MX, (elements, scales), input=x, dst_type=dst_type)
    elements.view(torch.uint8)[-1, -1] ^= 1
    expect_both_ways(Status.ERROR, MX, (elements, scales), input=x, dst_type=dst_type)


def test_blocks_of_zeros_are_checked_and_blocks_with_a_nan_are_not():
    x = torch.randn(2, 64, dtype=torch.bfloat16)
    x[0, :32] = 0
    elements, scales = mx_kernel(x, 292)
    call = partial(call_with_result, MX, input=x, dst_type=292)
    x[1, 3], scales[1, 0, 0] = torch.nan, 255
    passes(call((elements, scales)))
    skips(call((elements, scales), scale_alg=2), "scale_alg")
    elements.view(torch.uint8)[0, 0] = 1
    fails(call((elements, scales)))


def test_a_norm_may_round_before_it_quantizes_but_must_use_its_weight():
    op, x, gamma = "npu.npu_add_rms_norm_dynamic_mx_quant", torch.randn(2, 64, 1024).bfloat16(), 1 + torch.rand(1024)
    arguments = {"x1": x[0], "x2": x[1], "gamma": gamma.bfloat16(), "beta": None, "dst_type": 292}
    expect_both_ways(Status.PASS, op, norm_kernel(**arguments), **arguments)
    result = norm_kernel(**arguments | {"gamma": gamma * 1.02})
    expect(Status.ERROR, call_with_result(op, result, **arguments))
