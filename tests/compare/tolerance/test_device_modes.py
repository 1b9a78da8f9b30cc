"""A numeric mode turns an error into a Warning, but only if the device has declared it."""

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.verdicts import add_at, assert_verdict, with_mode

from msprobe_lite.records.result import Status


def test_reduced_precision_is_a_warning_only_if_declared():
    left, right = torch.randn(2, 64, 64)
    call = call_of(torch.mm, left, right)
    reduced = tampered(call, lambda _: left.half().float() @ right.half().float())
    assert_verdict(reduced, Status.ERROR, "as if computed with about 10 fraction bits")
    assert_verdict(with_mode(reduced, "reduced convolutions"), Status.ERROR)
    assert_verdict(with_mode(reduced, "reduced products"), Status.WARNING, "explained by THE SWITCH")
    assert_verdict(with_mode(call, "reduced products"), Status.PASS)
    assert_verdict(with_mode(tampered(reduced, add_at((1, 1), 2)), "reduced products"), Status.ERROR)


@pytest.mark.parametrize("work", [lambda x: x.half(), lambda x: x.div(1e3).half().square()])
def test_saturation_is_a_warning_only_if_declared(work):
    call = tampered(call_of(work, torch.tensor([1.0, 9e5])), torch.nan_to_num)
    assert_verdict(call, Status.ERROR, "got 65504, expected inf")
    assert_verdict(with_mode(call, "saturation"), Status.WARNING, "explained by THE SWITCH")
