"""The demo, and a reproducer of the fault that it finds."""

import re
import shlex

import pytest
from helpers.processes import run

pytestmark = [pytest.mark.e2e, pytest.mark.oldest_dependencies]


def test_the_demo_and_a_reproducer_of_its_fault(tmp_path):
    done = run("msprobe-lite", "demo", "--out", tmp_path, env={"MSPROBE_SERVER": "unix:/no/such/socket"})
    assert (done.returncode, done.stderr) == (0, "")
    order = ["simulated", "no wrong operator", "1 wrong operator", "error   Aten.hardswish_backward"]
    order += ["error   Compiled.Classifier", "the cause is a wrong custom backward", "As expected"]
    assert sorted(order, key=done.stdout.index) == order

    options = {"cwd": tmp_path, "env": {"CUDA_VISIBLE_DEVICES": ""}}
    done = run(*shlex.split(re.search("msprobe-lite repro .* --shrink.*", done.stdout)[0]), **options)
    assert done.returncode == 0 and "self: bfloat16 [1]: [3.0]" in done.stdout, done
    launcher = ("python", "-m", "msprobe_lite.testing", "--simulate")
    assert done.stdout.endswith(f"run: {shlex.join(launcher)} --fault F01 repro.py\n")
    assert [run(*launcher, *fault, "repro.py", **options).returncode for fault in (("--fault", "F01"), ())] == [1, 0]
