"""A random draw must fit its distribution and must not repeat."""

from dataclasses import replace

import pytest
import torch
from helpers.calls import call_of, capturing, tampered
from helpers.references import call_with_result, on_npu
from helpers.verdicts import add_at, assert_verdict, check_sliced

from msprobe_lite.capture.snapshot.host_copy import snapshot_of
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.result import Status

DRAWS = {
    "rand": lambda: torch.rand(20000),
    "randn": lambda: torch.randn(20000, dtype=torch.bfloat16),
    "normal_": lambda: torch.empty(20000).normal_(3, 0.02),
    "normal": lambda: torch.normal(torch.arange(20000.0), 2.0),
    "uniform_": lambda: torch.empty(20000, dtype=torch.float16).uniform_(-2, 5),
    "exponential_": lambda: torch.empty(20000).exponential_(2),
    "randint": lambda: torch.randint(3, 9, (20000,)),
    "random_": lambda: torch.empty(20000, dtype=torch.int64).random_(),
    "bernoulli": lambda: torch.bernoulli(torch.linspace(0, 1, 20000)),
    "randperm": lambda: torch.randperm(20000),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_operators_are_checked_by_their_distribution(name):
    call = call_of(DRAWS[name])
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, lambda values: torch.maximum(values, values.roll(1))), Status.ERROR)


def test_a_draw_that_repeats_itself_is_wrong():
    assert_verdict(tampered(call_of(torch.randn, 8192), lambda values: values[:2048].repeat(4)), Status.ERROR, "2,048")


def test_a_row_of_a_mask_that_was_never_drawn_is_wrong():
    call = call_of(torch.empty(200, 64).bernoulli_, 0.9)
    assert_verdict(tampered(call, lambda mask: mask.index_fill(0, torch.tensor(199), 0)), Status.ERROR, "in a row")


def test_reseeding_and_checkpointing_may_repeat_a_draw():
    with capturing() as calls:
        for _ in range(2):
            torch.manual_seed(5)
            torch.rand(5000)
        torch.rand(5000)
    assert [call.previous_draw is not None for call in calls] == [False, False, True]
    assert calls.not_passing() == []


def test_dropout_must_agree_with_its_own_mask():
    call = call_of(torch.native_dropout, torch.randn(5000), 0.25, True)
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, lambda values: values * 0.75), Status.ERROR, "0.75 times")
    assert_verdict(tampered(call, lambda mask: mask.roll(1), 1), Status.ERROR)


@pytest.mark.parametrize(
    ("work", "corrupt", "words"),
    [
        (lambda: torch.randn(4096), lambda values: values * 1.12, "times as widely"),
        (lambda: torch.randn(4096), lambda values: values.clamp(-2.5, 2.5), "all lie within"),
        (lambda: torch.randn(4096), add_at(7, -30), "standard deviations"),
        (lambda: torch.randperm(500), lambda _: torch.arange(500).roll(7), "not shuffled"),
        (lambda: torch.randn(500, 40).mul(3).softmax(1).multinomial(1), lambda x: torch.randint_like(x, 40), "it"),
        (lambda: torch.poisson(torch.full((4096,), 4.0)), lambda values: values + 2, "it"),
    ],
)
def test_subtle_faults_of_a_generator_are_found(work, corrupt, words):
    call = call_of(work)
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, corrupt), Status.ERROR, words)


def test_a_narrow_range_in_16_bits_is_no_false_alarm():
    assert_verdict(call_of(torch.empty(4096, dtype=torch.bfloat16).uniform_, 0.99, 1.01), Status.PASS)


def test_a_short_draw_that_comes_twice_is_wrong():
    with capturing() as calls:
        first = torch.randint(10, (60,))
        torch.randint(10, (60,))
    assert_verdict(calls[1], Status.PASS)
    assert_verdict(tampered(calls[1], lambda _: first), Status.ERROR, "advances too little")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128, torch.bfloat16])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.slow
def test_a_correct_draw_of_a_few_elements_passes(draw, dtype):
    for count in (1, 2, 3) * 10:
        assert_verdict(call_of(draw, count, dtype=dtype), Status.PASS)


def test_an_npu_may_draw_dropout_with_its_rate_in_bf16():
    def dropped(rate, kept):
        x, mask = torch.ones(1 << 18), torch.rand(1 << 18) < kept
        return call_with_result("aten.native_dropout", [x * mask / (1 - rate), mask], input=x, p=rate, train=True)

    # In bf16, 0.994 is 0.9922.
    call = dropped(0.006, 0.9921875)
    assert_verdict(call, Status.ERROR)
    assert_verdict(on_npu(call), Status.PASS)
    assert_verdict(on_npu(dropped(0.006, 0.99)), Status.ERROR)


def test_only_the_cuda_dropout_of_torch_may_share_half_of_its_numbers():
    numbers = torch.rand(2048, 12) < 0.5
    earlier, mask, x = numbers[:, :8].flatten(), numbers[:, 4:].flatten(), torch.ones(2048 * 8).bfloat16()
    call = call_with_result("aten.native_dropout", [x * mask * 2, mask], input=x, p=0.5, train=True)
    call = replace(call, device=DeviceInfo("cuda"), previous_draw=snapshot_of(earlier))
    assert "shares about 50% of its random numbers" in assert_verdict(call, Status.PASS).outputs[1].message
    assert_verdict(replace(call, previous_draw=snapshot_of(mask)), Status.ERROR)
    assert_verdict(replace(call, device=DeviceInfo("npu")), Status.WARNING)


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("randn", lambda: torch.randn(300, 300)),
        ("rand", lambda: torch.rand(90_000)),
        ("randint", lambda: torch.randint(3, 900, (300, 300))),
        ("normal", lambda: torch.normal(2.0, 3.0, (300, 300))),
        ("exponential_", lambda: torch.empty(300, 300).exponential_()),
    ],
)
@pytest.mark.slow
def test_a_large_draw_is_checked_in_slices(name, draw):
    assert check_sliced(name, lambda right: right, draw).status is Status.PASS
    assert check_sliced(name, lambda right: right.mul_(2), draw).status is Status.ERROR
