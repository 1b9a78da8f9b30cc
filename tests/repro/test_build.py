"""A reproducer exits with 1 on the faulty device, and with 0 on a healthy one."""

import pytest
import torch
from helpers.calls import call_of
from helpers.reproducers import (
    exit_status,
    exit_statuses,
    reproducer_of,
    write_script,
    wrong_calls,
    wrong_tanh,
)

from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.policy import Policy, Tolerance
from msprobe_lite.repro.build import build_reproducer
from msprobe_lite.testing import FAULTS, inject
from msprobe_lite.testing.injection import _FaultyDevice


@pytest.mark.slow
@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"F15b", "F21"}))
def test_each_fault_of_the_catalogue_is_reproduced(fault, tmp_path):
    for call in wrong_calls(fault):
        reproducer = reproducer_of(call)
        assert exit_statuses(reproducer, tmp_path, inject(fault)) == (1, 0), call.op
        assert "not_again" not in [name for _, _, name, _ in reproducer.data["expectations"]]


def test_the_bounds_are_those_of_the_config(tmp_path):
    def off_by(factor):
        return _FaultyDevice({"tanh": lambda kernel, x: kernel(x) * factor})

    loose = Policy(tolerances=(Tolerance(operator=("tanh",), rtol=1e-4),))
    script = write_script(build_reproducer(wrong_tanh(), loose), tmp_path)
    assert [exit_status(script, off_by(factor)) for factor in (1.00005, 1.001)] == [0, 1]
    assert exit_status(write_script(reproducer_of(wrong_tanh()), tmp_path), off_by(1.00005)) == 1


def test_a_call_that_is_correct_or_wrong_only_between_draws_is_refused():
    with pytest.raises(MsprobeError, match="it is within the bound"):
        reproducer_of(call_of(torch.tanh, torch.randn(5)))
    with pytest.raises(MsprobeError, match="a single draw"):
        reproducer_of(wrong_calls("F15b")[0])
