"""Upstream's standards, against the verdicts and figures that mindstudio-probe 8.1.2 gave."""

import json

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.files import DATA

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.checking import check
from msprobe_lite.compare.standards.three_way import start_standard
from msprobe_lite.operators.upstream_standards import standard_for
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status

CASES = {case["id"]: case for case in map(json.loads, (DATA / "standards.jsonl").read_text().splitlines())}
# Where upstream has a bug, the verdict that it should have given.
CORRECTED = {
    "binary-nan-both": True,
    "binary-int8": True,
    "abs-bf16-small-rounded": True,
    "ulp-bf16-same-as-gpu": True,
    "bench-fp16-small": True,
    "bench-fp32-nan-only-npu": False,
}


def standard_result(case):
    def tensor(side, dtype):
        values = [float(value) if isinstance(value, str) else value for value in case[side]]
        return torch.tensor(values, dtype=getattr(torch, case[dtype].removeprefix("torch.")))

    name = standard_for(f"aten.{case['api_name']}.default")
    sides = tensor("npu", "dtype"), tensor("cpu", "cpu_dtype"), lambda: tensor("gpu", "dtype")
    return start_standard(name, *sides, BatchedRead())()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case["upstream_bug"]])
def test_verdict_and_figures_match(name):
    case, got = CASES[name], standard_result(CASES[name])
    if case["status"] == "SKIP":
        assert got is None
        return
    assert (got.name, got.passed) == (case["standard"], case["status"] == "pass")
    expected = case["npu_metrics"] | {"within_thousandth": case["npu_metrics"].get("within_1e-3")}
    expected |= case["ratios"] if got.name == "benchmark" else {"ulp_share_ratio": case["ratios"].get("ulp_share")}
    assert got.figures == pytest.approx({key: float(expected[key]) for key in got.figures}, 1e-5, 1e-9, nan_ok=True)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["upstream_bug"]])
def test_the_bugs_of_upstream_are_not_reproduced(name):
    assert standard_result(CASES[name]).passed == CORRECTED[name]


def test_the_standards_decide_only_when_asked():
    # 200 ulps off near 1 is wrong, but upstream's floor lets it pass.
    call = tampered(call_of(torch.exp, torch.rand(64)), lambda values: values * (1 + 200 * 2**-23))
    ours, theirs = check(call), check(call, "cpu", Policy(standard="msprobe"))
    assert (ours.status, theirs.status) == (Status.ERROR, Status.PASS)
    assert ours.outputs[0].standard == theirs.outputs[0].standard

    # Two bfloat16 steps is within our bound, but over upstream's absolute threshold.
    call = tampered(call_of(torch.mul, torch.tensor([1.5]).bfloat16(), 1.0), lambda values: values + 2**-7)
    ours, theirs = check(call), check(call, "cpu", Policy(standard="msprobe"))
    assert (ours.status, theirs.status) == (Status.PASS, Status.ERROR)
    assert "absolute_threshold standard (rel_fail_rate)" in theirs.message
