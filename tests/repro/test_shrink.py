"""Shrinking a reproducer on the device."""

import pytest
from helpers.reproducers import (
    exit_statuses,
    reproducer_of,
    shapes,
    shrink,
    wrong_calls,
)

from msprobe_lite.repro.trials import CannotShrink
from msprobe_lite.testing import inject

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("F03", [[1], [1]]),
        ("F04", [[2, 2]] * 3),  # the least that can be transposed
        ("F07", [[1, 1], [1, 1]]),  # only on backward's thread
        ("F12", [[1, 1], [1]]),
        ("F16", [[1, 1, 1]]),
        ("F22", [[1], []]),  # the scalar keeps its offset
        ("F23", [[512, 2]]),  # it needs that many rows
    ],
)
def test_shrinking_keeps_just_what_the_fault_needs(fault, expected, tmp_path):
    reproducer = min(map(reproducer_of, wrong_calls(fault)), key=lambda each: each.call.op)
    small = shrink(reproducer, fault)
    assert (shapes(small), exit_statuses(small, tmp_path, inject(fault))) == (expected, (1, 0))


def test_a_shrunk_case_is_clearly_wrong():
    (call,) = (call for call in wrong_calls("F06") if call.op == "aten.sum.dim_IntList")
    small = shrink(reproducer_of(call), "F06")
    assert small.call.arguments["self"].values.numel() < 600 and small.checked.faults[0].bound_used >= 3


def test_shrinking_on_a_healthy_device_says_so():
    with pytest.raises(CannotShrink, match="cpu gave no such wrong result"):
        shrink(reproducer_of(wrong_calls("F11")[0]), None)
