"""The fast path passes most correct calls, and gives exactly the results of the full check."""

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.gpu_calls import CALLS, main_output
from torch.nn import functional

from msprobe_lite.compare import checking
from msprobe_lite.compare.fast_path import try_fast_path
from msprobe_lite.compare.replay.operator import CPU, Replay
from msprobe_lite.records.policy import Policy, Tolerance


def takes_fast_path(call, policy):
    replay = Replay(call, CPU)
    return not replay.is_random and bool(try_fast_path(replay, policy))


def assert_same_as_full_check(monkeypatch, calls, policy):
    quick = [checking.check(call, CPU, policy) for call in calls]
    monkeypatch.setattr(checking, "try_fast_path", lambda *_: None)
    # As text, in which NaN equals NaN.
    assert list(map(repr, quick)) == [repr(checking.check(call, CPU, policy)) for call in calls]


CHANGES = {
    "unchanged": (lambda values: values, 0.5),
    "a small gain": (lambda values: values * (1 + 2 * torch.finfo(values.dtype).eps), 0.1),
    "one step down": (lambda values: values.nextafter(values * 0), 0.1),
    "through fp16": (lambda values: values.half().to(values.dtype), 0.1),
}


@pytest.mark.slow
@pytest.mark.parametrize(("change", "min_share"), CHANGES.values(), ids=CHANGES)
def test_recorded_gpu_calls_get_the_results_of_the_full_check(monkeypatch, change, min_share):
    calls = [tampered(call, change) for call in CALLS[::2] if main_output(call).numel()]
    fast = [call for call in calls if takes_fast_path(call, Policy())]
    assert min_share < len(fast) / len(calls) < 1
    assert_same_as_full_check(monkeypatch, fast, Policy())


@pytest.mark.parametrize("policy", [Policy(), Policy(standard="msprobe"), Policy(two_way=True)])
def test_it_applies_the_standards_of_upstream_as_the_full_check_does(monkeypatch, policy):
    x = torch.randn(8, 8)
    # One step is within our bound, but over upstream's absolute threshold.
    one_step_off = tampered(call_of(torch.mul, torch.tensor([1.5]).bfloat16(), 1.0), lambda values: values + 2**-7)
    calls = [call_of(torch.mm, x, x), call_of(torch.flip, x, [0]), call_of(torch.exp, x.double()), one_step_off]
    assert all(takes_fast_path(call, policy) for call in calls)
    assert_same_as_full_check(monkeypatch, calls, policy)


@pytest.mark.parametrize(
    ("work", "policy"),
    [
        (lambda x: x.sort(), Policy()),
        (lambda x: x.exp(), Policy(tolerances=(Tolerance(("exp",), atol=1e-3),))),
        (lambda x: x.mul(1e6).half(), Policy()),
        (lambda x: functional.batch_norm(x, torch.zeros(8), torch.ones(8), training=True), Policy()),
    ],
    ids=["a rule without one", "a tolerance", "an overflow", "an undeclared write"],
)
def test_it_leaves_special_cases_to_the_full_check(work, policy):
    assert not takes_fast_path(call_of(work, torch.randn(8, 8)), policy)
