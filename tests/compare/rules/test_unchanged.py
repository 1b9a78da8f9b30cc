"""A call must not write memory beside its outputs."""

import pytest
import torch
from helpers.calls import call_of
from helpers.verdicts import assert_verdict

from msprobe_lite.records.result import Status
from msprobe_lite.testing.injection import _FaultyDevice


@pytest.mark.parametrize("view", [lambda matrix: matrix[:, 1], lambda matrix: matrix[1]])
def test_memory_beside_a_written_view_must_not_change(view):
    def writes_out_of_bounds(right, tensor, value):
        tensor.as_strided((6,), (1,)).fill_(value)
        return right(tensor, value)

    assert_verdict(call_of(view(torch.zeros(4, 4)).fill_, 1.0), Status.PASS)
    with _FaultyDevice({"fill_": writes_out_of_bounds}):
        call = call_of(view(torch.zeros(4, 4)).fill_, 1.0)
    assert_verdict(call, Status.ERROR, "of the memory beside `self`")


def test_interleaved_outputs_are_not_out_of_bounds_writes():
    matrix = torch.ones(4, 2)
    assert_verdict(call_of(torch._foreach_mul_, [matrix[:, 0], matrix[:, 1]], 2.0), Status.PASS)
