"""Compares the references for dropout with a loop over the bits of its mask."""

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    Formula,
    call_with_result,
    expect,
    for_each,
    in_every_dtype,
    pack_mask,
)

from msprobe_lite.records.result import Status


def keeps(mask, like):
    if mask.dtype == torch.bool:
        return mask
    bits = [byte >> place & 1 for byte in mask.tolist() for place in range(8)]
    return torch.tensor(bits[: like.numel()]).view(like.shape)


@for_each(
    Formula("npu::npu_dropout_backward", lambda grad, mask, p: grad * keeps(mask, grad) / (1 - p)),
    Formula("aten::native_dropout_backward.default", lambda grad, mask, scale: grad * keeps(mask, grad) * scale),
)
def test_the_reference_agrees_with_an_independent_formula(formula, device):
    formula.assert_agrees(device)


@in_every_dtype
def test_a_rate_of_0_must_return_the_input(dtype, device):
    x = torch.randn(3, 5, 16).to(dtype)
    call = call_with_result("npu._npu_dropout", [x.clone(), pack_mask(x == x)], input=x, p=0.0)
    expect(Status.PASS, call, device)
    expect(Status.ERROR, tampered(call, lambda values: values * 1.25), device)


@in_every_dtype
@pytest.mark.parametrize("op", ["npu._npu_dropout", "aten.native_dropout"])
def test_dropout_with_a_packed_mask(op, dtype, device):
    x, keep = torch.randn(50, 101).to(dtype), torch.rand(50, 101) < 0.75
    arguments = {"input": x, "p": 0.25} | ({"train": True} if op.startswith("aten") else {})

    def dropped(keep, mask, scale=1 / 0.75):
        return call_with_result(op, [(x.double() * keep * scale).to(dtype), pack_mask(mask)], **arguments)

    expect(Status.PASS, dropped(keep, keep), device)
    for call in (dropped(~keep, ~keep), dropped(keep, keep.roll(1)), dropped(keep, keep, 1)):
        expect(Status.ERROR, call, device)
