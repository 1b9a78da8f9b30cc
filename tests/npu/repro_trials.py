"""Reproducers of the faults of fused operators."""

import pytest
import trials  # noqa: F401 (it simulates the NPU)
from reproducers import drafted, exit_status, worst_of_each_operator, written
from support import capturing

from msprobe_lite.testing import NPU_FAULTS, inject


@pytest.mark.parametrize("fault", NPU_FAULTS)
def test_each_fault_is_reproduced(fault, tmp_path):
    operators = NPU_FAULTS[fault].operators
    with inject(fault), capturing(include=tuple(operators)) as calls:
        NPU_FAULTS[fault].workload("npu")
    for call in worst_of_each_operator(calls, operators):
        script = written(drafted(call), tmp_path)
        assert (exit_status(script, inject(fault)), exit_status(script)) == (1, 0), call.op
