"""Reproducers of the faults of fused operators."""

import pytest
from helpers.calls import capturing_everything
from helpers.reproducers import exit_status, reproducer_of, worst_of_each_operator, write_script

from msprobe_lite import MsprobeError
from msprobe_lite.testing import NPU_FAULTS, inject

pytestmark = pytest.mark.npu_sim

# Serving takes long, so of its faults only these run: a hidden write, tiled weights, and a task of a full graph.
FAULTS = [key for key in NPU_FAULTS if (key < "N40" and key != "N30") or key in ("N41", "N48", "N57")]


def wrong_calls(fault):
    operators = NPU_FAULTS[fault].operators
    with inject(fault), capturing_everything(sample_all=True, include=tuple(operators)) as calls:
        NPU_FAULTS[fault].workload("npu")
    return worst_of_each_operator(calls, operators)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_reproduced(fault, tmp_path):
    for call in wrong_calls(fault):
        script = write_script(reproducer_of(call), tmp_path)
        assert (exit_status(script, inject(fault)), exit_status(script)) == (1, 0), call.op


def test_a_mask_that_contradicts_its_output_is_refused():
    with pytest.raises(MsprobeError, match="cannot test a single draw"):
        reproducer_of(wrong_calls("N30")[0])
