"""The user's tolerances and known issues apply where they match, and nowhere else."""

from dataclasses import replace

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.references import call_with_result
from helpers.verdicts import assert_verdict
from torch.nn import functional

from msprobe_lite.compare.checking import check
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.policy import KnownIssue, Policy, Tolerance
from msprobe_lite.records.result import Status


def tanh_gelu():
    x = torch.randn(500)
    return tampered(call_of(functional.gelu, x), lambda _: functional.gelu(x, approximate="tanh"))


@pytest.mark.parametrize(
    ("tolerance", "status"),
    [
        (Tolerance(("gelu",), atol=5e-4), Status.PASS),
        (Tolerance(("Aten.gel*",), ("float32",), atol=5e-4), Status.PASS),
        (Tolerance(("gelu",), atol=1e-4), Status.ERROR),
        (Tolerance(("gelu",), ("bfloat16",), atol=5e-4), Status.ERROR),
        (Tolerance(("silu",), atol=5e-4), Status.ERROR),
    ],
)
def test_a_tolerance_applies_to_its_operator_and_dtype(tolerance, status):
    assert_verdict(tanh_gelu(), status, policy=Policy(tolerances=(tolerance,)))


def test_a_tolerance_only_widens_unless_it_is_strict():
    call = call_of(torch.mm, *torch.randn(2, 64, 64))
    assert_verdict(call, Status.PASS, policy=Policy(tolerances=(Tolerance(("mm",), rtol=1e-7),)))
    assert_verdict(call, Status.ERROR, policy=Policy(tolerances=(Tolerance(("mm",), rtol=1e-7, strict=True),)))


def test_a_known_issue_is_accepted_only_in_its_module():
    policy = Policy(known_issues=(KnownIssue(("gelu",), "always tanh", module=("blocks.*.mlp",)),))
    known, elsewhere = (replace(tanh_gelu(), origin=Origin(module=module)) for module in ("blocks.3.mlp.act", "head"))
    assert_verdict(known, Status.WARNING, "accepted (always tanh): ", policy)
    assert_verdict(elsewhere, Status.ERROR, policy=policy)


@pytest.mark.parametrize(("dtype", "accepted"), [((), True), (("float32",), True), (("float16",), False)])
def test_a_known_issue_accepts_a_gap(dtype, accepted):
    call = call_with_result("mine.unknown", torch.ones(3), x=torch.ones(3))
    result = check(call, policy=Policy(known_issues=(KnownIssue(operator=("unknown",), reason="later", dtype=dtype),)))
    assert (result.status, result.accepted, "accepted (later)" in result.message) == (Status.SKIP, accepted, accepted)
