"""The bound rule passes a correct floating output in every form that it may take, and finds a wrong one."""

import math
from dataclasses import replace

import pytest
import torch
from helpers.calls import call_of, capturing, tampered
from helpers.verdicts import add_at, assert_verdict
from torch.nn import functional

from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.result import Status

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64])
def test_one_wrong_element_is_found_and_described(dtype):
    call = call_of(torch.mm, torch.randn(40, 64).to(dtype), torch.randn(64, 30).to(dtype))
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, add_at((7, 12), 4)), Status.ERROR, "1 of 1,200 elements is off, at [7, 12]: got ")


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.slow
def test_another_order_of_summation_passes(dtype):
    left, right = torch.randn(6, 20000).to(dtype), torch.randn(20000, 5).to(dtype)
    total = torch.zeros(6, 5)
    for column, row in zip(left.float().T, right.float(), strict=True):
        total += column[:, None] * row
    assert_verdict(tampered(call_of(torch.mm, left, right), lambda _: total.to(dtype)), Status.PASS)


def test_a_formula_that_cancels_in_its_tail_passes():
    x = torch.linspace(-12, 3, 500)
    call = tampered(call_of(functional.gelu, x), lambda _: 0.5 * x * (1 + (x / math.sqrt(2)).erf()))
    assert_verdict(call, Status.PASS)


@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.tensor(2.0).sqrt(),
        lambda: torch.randn(0, 3).exp(),
        lambda: torch.randn(3, 0) @ torch.randn(0, 2),
        lambda: torch.randn(6, 5).T[::2].cumsum(0),
        lambda: torch.randn(5, dtype=torch.complex64).conj().exp(),
        lambda: torch.fft.rfft(torch.randn(4, 33)),
        lambda: torch.randn(9).to(torch.float8_e4m3fn).float(),
        lambda: torch.cat([torch.randn(9).to(torch.float8_e5m2)] * 2),
        lambda: torch.arange(7) / 3,
        lambda: torch.equal(torch.ones(2), torch.ones(2)),
        lambda: torch.tensor([3, 1, 3]).unique(return_counts=True),
        lambda: (x := torch.randn(4)).add_(x.view(4)),
    ],
)
def test_unusual_tensors_are_checked(work):
    with capturing() as calls:
        work()
    assert calls.not_passing() == []
    last = calls[-1].result
    if getattr(last, "nbytes", 0):
        doubled = (last.values.to(torch.complex128 if last.dtype.is_complex else torch.float64) * 2 + 1).to(last.dtype)
        assert_verdict(tampered(calls[-1], lambda _: doubled), Status.ERROR)


@pytest.mark.parametrize(("value", "words"), [(math.nan, "got nan"), (math.inf, "got inf")])
def test_nan_and_infinity_must_match_in_place(value, words):
    call = call_of(torch.exp, torch.tensor([1.0, math.nan, math.inf, 2.0]))
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, add_at(0, value)), Status.ERROR, words)
    assert_verdict(tampered(call, torch.nan_to_num), Status.ERROR, "2 of 4")


def test_an_old_torch_may_use_the_other_slope_at_a_kink_of_hardswish():
    call = call_of(torch.ops.aten.hardswish_backward, torch.full((3,), 2.0), torch.tensor([-3.0, 0.0, 3.0]))
    inner = tampered(call, lambda _: torch.tensor([-1.0, 1.0, 3.0]))
    old = replace(inner, device=DeviceInfo(versions="torch 2.1.2, torch_npu 2.1.0"))
    assert_verdict(inner, Status.ERROR)
    assert_verdict(old, Status.PASS)
    assert_verdict(tampered(old, lambda _: torch.tensor([0.0, 1.0, 1.0])), Status.ERROR, "1 of 3")


def test_an_inaccurate_peer_does_not_explain_a_different_error():
    arguments = (torch.ones(2048, 4).bfloat16(), torch.zeros(2048, dtype=torch.long), 2, -1, False)
    assert_verdict(
        tampered(call_of(torch.ops.aten.embedding_dense_backward, *arguments), torch.zeros_like), Status.ERROR
    )


@pytest.mark.parametrize("work", [torch.relu, torch.Tensor.bfloat16, torch.sqrt, lambda x: x * 1e30])
def test_a_device_may_flush_subnormals(work):
    x = torch.tensor([1.0, 1e-39])
    assert_verdict(tampered(call_of(work, x), lambda _: work(x * torch.tensor([1.0, 0.0]))), Status.PASS)
