"""A call may pass on a NaN or an infinity of its inputs, but must not create or lose one."""

import math

import torch
from helpers.calls import call_of, capturing, tampered
from helpers.references import call_with_result
from helpers.verdicts import assert_verdict, set_at
from torch.nn import functional

from msprobe_lite.records.result import Status


def test_a_mask_must_stay_minus_infinity_but_an_overflow_may_become_nan():
    masked = call_of(torch.tensor([[1.0, -math.inf, 2.0]]).log_softmax, 1)
    for value in (math.nan, math.inf):
        assert_verdict(tampered(masked, lambda values, value=value: values.nan_to_num(neginf=value)), Status.ERROR)
    overflowed = call_of(torch.tensor([1.0, math.inf]).mean)
    assert_verdict(tampered(overflowed, lambda values: values * 0), Status.PASS)
    assert_verdict(tampered(overflowed, torch.neg), Status.ERROR)


def test_a_convolution_may_spread_a_nan_within_its_sample_but_not_lose_it():
    images = torch.randn(2, 1, 8, 8)
    images[0, 0, 0, 0] = math.nan
    call = call_of(functional.conv2d, images, torch.randn(1, 1, 3, 3))
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, set_at((0, 0, 1, 1), math.nan)), Status.PASS)
    assert_verdict(tampered(call, set_at((1, 0, 1, 1), math.nan)), Status.WARNING)
    assert_verdict(tampered(call, set_at((0, 0, 0, 0), 0.0)), Status.ERROR)


def test_attention_may_skip_a_nan_that_its_mask_hides():
    query, value = torch.randn(1, 1, 6, 8), torch.randn(1, 1, 6, 8)
    right = functional.scaled_dot_product_attention(query, query, value, is_causal=True)
    value[..., -1, 0] = math.nan
    given = {"query": query, "key": query, "value": value, "is_causal": True}
    op = "aten._scaled_dot_product_efficient_attention"
    assert_verdict(call_with_result(op, [right], **given), Status.ERROR)
    right[..., -1, 0] = math.nan
    assert_verdict(call_with_result(op, [right], **given), Status.PASS)


def test_a_mask_of_minus_infinity_does_not_allow_nan_in_the_gradients_of_attention():
    query = torch.randn(1, 1, 6, 8, requires_grad=True)
    with capturing() as calls:
        mask = torch.full((6, 6), -math.inf).triu(1)
        functional.scaled_dot_product_attention(query, query, query, mask).sum().backward()
    call = calls.one("_scaled_dot_product_flash_attention_for_cpu_backward")
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, set_at((0, 0, 1, 1), math.nan), 1), Status.ERROR)


def test_either_branch_is_correct_for_the_gradient_at_a_nan():
    call = call_of(torch.ops.aten.threshold_backward, torch.ones(3), torch.tensor([1.0, math.nan, -1.0]), 0)
    for value in (0.0, 1.0):
        assert_verdict(tampered(call, set_at(1, value)), Status.PASS)
    assert_verdict(tampered(call, set_at(2, 1.0)), Status.ERROR)


def test_an_elementwise_kernel_may_pass_a_nan_on_but_not_create_or_lose_one():
    call = call_of(torch.pow, torch.tensor([1.0, 2.0, 2.0]), torch.tensor([math.nan, math.nan, 2.0]))
    assert_verdict(tampered(call, set_at(0, math.nan)), Status.PASS)
    assert_verdict(tampered(call, set_at(1, 0.0)), Status.ERROR)
    assert_verdict(tampered(call, set_at(2, math.nan)), Status.ERROR)


def test_an_infinity_may_turn_only_its_own_row_of_a_norm_into_nan():
    x = torch.randn(2, 8)
    x[0, 0] = math.inf
    right = [functional.rms_norm(x, [8], eps=1e-6), (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()]
    call = call_with_result("npu.npu_rms_norm", right, input=x, gamma=torch.ones(8), epsilon=1e-6)
    assert_verdict(tampered(call, set_at(0, math.nan)), Status.PASS)
    assert_verdict(tampered(call, set_at(1, math.nan)), Status.ERROR)


def test_a_solver_is_checked_only_on_the_finite_matrices_of_a_batch():
    matrices = torch.randn(2, 4, 4)
    matrices[0, 0, 0] = math.nan
    call = call_of(torch.linalg.inv_ex, matrices)
    assert_verdict(tampered(call, set_at(0, 1.0)), Status.PASS)
    assert_verdict(tampered(call, set_at(1, 1.0)), Status.ERROR)


def test_only_the_finite_matrices_of_a_batch_have_specified_factors():
    matrices = torch.randn(2, 4, 4)
    matrices[0, 0, 0] = math.nan
    call = call_of(torch.linalg.lu, matrices)
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, set_at((1, 0, 0), math.nan), 2), Status.ERROR)
