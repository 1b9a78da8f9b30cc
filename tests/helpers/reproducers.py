"""Builds, writes and runs reproducers."""

import contextlib
import runpy
import sys
from unittest import mock

import pytest
import torch

from helpers.calls import call_of, capturing, tampered
from msprobe_lite.compare.checking import check
from msprobe_lite.config.command_options import ReproOptions
from msprobe_lite.records.policy import Policy
from msprobe_lite.repro.build import build_reproducer
from msprobe_lite.repro.reproduction import tensor_arguments
from msprobe_lite.repro.script import write_reproducer
from msprobe_lite.repro.trials import shrink_reproducer
from msprobe_lite.testing import FAULTS, inject

HEALTHY = contextlib.nullcontext()


def worst_of_each_operator(calls, operators):
    """Return the first call of the worst status, for each of these operators that has that status."""
    checked = [(check(call).status, call) for call in calls if call.op.split(".")[1] in operators]
    worst = max(status for status, _ in checked)
    return list({call.op: call for status, call in reversed(checked) if status is worst}.values())


def wrong_calls(fault):
    """Run the workload of a fault in the catalogue, and return one wrong call of each operator that it affects."""
    with inject(fault), capturing() as calls:
        FAULTS[fault].workload("cpu")
    return worst_of_each_operator(calls, FAULTS[fault].operators)


def wrong_tanh():
    return tampered(call_of(torch.tanh, torch.randn(5, 7)), lambda values: values * 1.001)


def reproducer_of(call):
    return build_reproducer(call, Policy())


def shrink(reproducer, fault=None):
    return shrink_reproducer(reproducer, Policy(), ReproOptions(shrink=True, fault=fault), lambda _line: None)


def shapes(reproducer):
    return [list(tensor.shape) for tensor in tensor_arguments(reproducer.call.arguments).values()]


def write_script(reproducer, folder):
    write_reproducer(folder / "repro.py", reproducer.call, reproducer.data, list(reproducer.notes))
    return folder / "repro.py"


def exit_status(script, device=HEALTHY, runs=2):
    """Run the script in this process, within the context `device`."""
    with device, mock.patch.object(sys, "argv", [script, "--runs", str(runs)]), pytest.raises(SystemExit) as end:
        runpy.run_path(str(script), run_name="__main__")
    return end.value.code


def exit_statuses(reproducer, folder, faulty_device):
    """Return the script's exit status on the faulty device, and on a healthy one."""
    script = write_script(reproducer, folder)
    return exit_status(script, faulty_device, runs=2000), exit_status(script)
