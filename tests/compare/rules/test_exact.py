"""Data movement and integers must be exact, except where correct devices differ."""

import torch
from helpers.calls import call_of, tampered
from helpers.verdicts import add_at, assert_verdict

from msprobe_lite.records.result import Status


def test_movement_and_integers_are_exact():
    one_ulp = tampered(call_of(torch.cat, [torch.rand(3), torch.rand(2)]), lambda values: values.nextafter(values + 1))
    assert_verdict(one_ulp, Status.ERROR, "5 of 5")
    assert_verdict(tampered(call_of(torch.add, torch.tensor([2**60]), 1), add_at(0, -1)), Status.ERROR)


def test_an_unsorted_topk_may_come_in_any_order():
    call = call_of(torch.randn(3, 20).topk, 4, sorted=False)
    flipped = tampered(call, lambda values: values.flip(1), 0)
    assert_verdict(tampered(flipped, lambda indices: indices.flip(1), 1), Status.PASS)
    assert_verdict(flipped, Status.ERROR)


def test_any_of_the_values_scattered_to_one_element_is_correct():
    call = call_of(torch.zeros(3).index_put_, (torch.tensor([1, 1]),), torch.tensor([4.0, 5.0]))
    for value, status in ((4, Status.PASS), (5, Status.PASS), (9, Status.ERROR), (0, Status.ERROR)):
        assert_verdict(tampered(call, lambda _, value=value: torch.tensor([0.0, value, 0.0])), status)
