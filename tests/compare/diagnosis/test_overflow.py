"""The call in which an overflow begins gets a Warning, unless the infinity is intended."""

import math

import pytest
import torch
from helpers.calls import call_of, capturing
from helpers.verdicts import assert_verdict

from msprobe_lite.records.result import Status


def test_the_call_where_an_overflow_begins_is_reported_and_those_after_it_are_not():
    x = torch.tensor([1.0, 300.0]).half()
    with capturing() as calls:
        x.square().add(1)
    assert_verdict(calls[0], Status.WARNING, "finite inputs become inf here")
    assert_verdict(calls[1], Status.PASS)


def test_a_deliberate_mask_is_not_an_overflow():
    scores, lowest = torch.randn(4, 4), torch.full((4, 4), torch.finfo(torch.float32).min).triu(1)
    with capturing() as calls:
        scores.masked_fill(lowest < 0, -math.inf).softmax(-1)
        (lowest + lowest).log_softmax(-1)
        lowest.half()
        torch.full((2,), -math.inf)
        (lowest == 0).float().log()
    assert calls.not_passing() == []


@pytest.mark.parametrize(
    ("work", "status"),
    [
        (lambda: torch.ones(3) / -0.0, Status.PASS),
        (lambda: torch.zeros(3) / 0.0, Status.WARNING),
        (lambda: torch.ones(3) / torch.zeros(3), Status.WARNING),
        (lambda: torch.full((3,), 300.0).half() * 300.0, Status.WARNING),
        (
            lambda: torch.addmm(torch.ones(2, 2).half(), *[torch.full((2, 2), 300.0).half()] * 2, beta=0.0),
            Status.WARNING,
        ),
    ],
)
def test_only_an_infinity_from_a_zero_scalar_is_not_an_overflow(work, status):
    assert_verdict(call_of(work), status)


def test_a_nan_that_is_copied_onto_itself_is_passed_on():
    x = torch.tensor([1.0, torch.nan])
    assert_verdict(call_of(x.copy_, x), Status.PASS)
