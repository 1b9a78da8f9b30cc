"""The demo, and a reproducer of the fault that it finds."""

import pytest
from helpers.processes import run

pytestmark = [pytest.mark.e2e, pytest.mark.oldest_dependencies]


def test_the_demo_and_a_reproducer_of_its_fault(tmp_path):
    done = run("msprobe-lite", "demo", "--out", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    order = ["simulated", "no wrong operator", "1 wrong operator", "error   Aten.hardswish_backward", "As expected"]
    assert sorted(order, key=done.stdout.index) == order

    options = {"cwd": tmp_path, "env": {"CUDA_VISIBLE_DEVICES": ""}}
    done = run(
        "msprobe-lite", "repro", ".", "hardswish_backward", "--shrink", "--simulate", "--fault", "F01", **options
    )
    assert done.returncode == 0 and "self: bfloat16 [1]: [3.0]" in done.stdout, done
    launcher = ("python", "-m", "msprobe_lite.testing", "--simulate")
    assert [run(*launcher, *fault, "repro.py", **options).returncode for fault in (("--fault", "F01"), ())] == [1, 0]
