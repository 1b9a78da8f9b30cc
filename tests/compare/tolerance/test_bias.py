"""Faults that stay within every element's bound are found when the elements are tested together."""

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.references import call_with_result
from helpers.verdicts import assert_verdict

from msprobe_lite.records.result import Status


def test_a_gain_within_every_bound_is_found():
    call = call_of(torch.mm, torch.randn(64, 64).bfloat16(), torch.randn(64, 64).bfloat16())
    assert_verdict(tampered(call, lambda values: values.float().mul(1.012).bfloat16()), Status.ERROR, "times their")


def test_rounding_always_toward_zero_is_a_warning():
    a, b = torch.randn(2, 2000).bfloat16()
    truncated = ((a.float() * b.float()).view(torch.int32) & -65536).view(torch.float32).bfloat16()
    assert_verdict(tampered(call_of(torch.mul, a, b), lambda _: truncated), Status.WARNING, "always toward zero")


@pytest.mark.parametrize("rate", [0.3, 0.4, 0.45])
def test_a_scalar_rounded_to_the_output_dtype_is_not_a_bias_but_truncation_is(rate):
    x, mask = torch.randn(4096).bfloat16(), torch.ones(4096, dtype=torch.bool)
    kept = torch.tensor(1 - rate).bfloat16()

    def scaled(values):
        return call_with_result("aten.native_dropout_backward", values, grad_output=x, mask=mask, scale=1 / (1 - rate))

    for values in (x / kept, x * (1 / kept), x * torch.tensor(1 / (1 - rate)).bfloat16()):
        assert_verdict(scaled(values), Status.PASS)
    if rate == 0.4:
        return  # a product with 5/3 has so few remainders that a rounded scale gives the truncated values
    truncated = ((x.float() / (1 - rate)).view(torch.int32) & -65536).view(torch.float32).bfloat16()
    assert "toward zero" in assert_verdict(scaled(truncated), Status.WARNING).message
