"""`msprobe-lite diff`."""

import contextlib
import re

import pytest
import torch
from helpers.calls import call_of, capturing, tampered
from helpers.results import make_result, write_run
from typer.testing import CliRunner

from msprobe_lite.cli.commands import app
from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status
from msprobe_lite.testing import FAULTS, inject

pytestmark = pytest.mark.oldest_dependencies

PASSING, WRONG = make_result(), make_result(status=Status.ERROR)


def diff(folder, old, new):
    """Return each heading of the report with the operator below it, and the exit status."""
    stores = [str(write_run(folder / name, *results).path) for name, results in {"old": old, "new": new}.items()]
    done = CliRunner().invoke(app, ["diff", *stores], catch_exceptions=False)
    return re.findall(r"^(\w.*)\n  Aten\.(\w+)", done.stdout, re.MULTILINE), done.exit_code


@pytest.mark.parametrize(
    ("old", "new", "change", "status"),
    [
        ([make_result(bound_used=0.3)], [make_result(bound_used=0.55)], None, 0),
        ([make_result(bound_used=0.001)], [make_result(bound_used=0.01)], None, 0),
        ([PASSING], [make_result(bound_used=0.3)], "lost accuracy", 0),
        ([make_result(max_error=1e-7)], [make_result(bound_used=0.7, max_error=5e-7)], "lost accuracy", 0),
        ([make_result(max_error=1e-7)], [make_result(bound_used=0.7, max_error=1.2e-7)], None, 0),
        ([make_result(max_error=1e-7)], [make_result(max_error=1e-4)], None, 0),
        ([PASSING], [make_result(status=Status.WARNING)], "has a new Warning", 0),
        ([PASSING], [PASSING, make_result(bound_used=0.7, shape=(9,))], None, 0),
        ([PASSING], [WRONG], "became wrong", 1),
        ([PASSING], [make_result(status=Status.ERROR, shape=(9,))], "wrong, and not checked before", 1),
        ([WRONG], [make_result(status=Status.ERROR, module="other")], "still wrong", 1),
        ([WRONG], [make_result(status=Status.WARNING, accepted=True)], "still wrong", 0),
        ([WRONG], [make_result(module="other")], "fixed", 0),
        ([WRONG], [make_result(shape=(9,))], "not checked again", 2),
        ([WRONG], [make_result(dtype="float16")], "not checked again", 2),
        ([WRONG, make_result("add")], [make_result(status=Status.SKIP), make_result("add")], "not checked again", 2),
        ([PASSING], [make_result("add")], None, 2),
    ],
)
def test_diff_names_the_change(tmp_path, old, new, change, status):
    assert diff(tmp_path, old, new) == ([(change, "mm")] if change else [], status)


def test_a_bias_within_the_bound_is_a_loss_of_accuracy(tmp_path):
    call = call_of(torch.mul, 1 + 0.4 * torch.rand(4096), 1 + 0.4 * torch.rand(4096))
    biased = check(tampered(call, lambda values: (values.view(torch.int32) + 1).view(torch.float32)))
    assert biased.status is Status.WARNING
    assert diff(tmp_path, [check(call)], [biased]) == ([("lost accuracy", "mul")], 0)


@pytest.mark.slow
def test_a_fix_is_the_only_change_between_runs_on_different_data(tmp_path):
    def results(seed, fault):
        torch.manual_seed(seed)
        with fault, capturing() as calls:
            FAULTS["F01"].workload("cpu")
        return [check(call) for call in calls]

    faulty, healthy = results(0, inject("F01")), results(1, contextlib.nullcontext())
    assert diff(tmp_path, faulty, healthy) == ([("fixed", "hardswish_backward")], 0)
