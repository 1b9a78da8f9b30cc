"""The caller and the reference decide how a function is checked. Its name does not."""

import math

import pytest
import torch
from helpers.references import call_with_result

from msprobe_lite.compare.checking import check_function
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import RuleName, Status


def result_of(name, function, x, got, **options):
    call = call_with_result(f"watch.{name}", [got], x=x)
    return check_function(call, lambda tensors, _context: [function(tensors["x"])], None, Policy(), ["y"], **options)


def test_the_exact_rule_applies_on_request():
    x = torch.randn(4, 4)
    one_ulp_off = x.T.nextafter(x.T + 1)
    results = [
        result_of("f", torch.t, x, got, exact=exact)
        for got, exact in [(one_ulp_off, False), (one_ulp_off, True), (x.T, True)]
    ]
    assert [(result.status, result.outputs[0].rule) for result in results] == [
        (Status.PASS, RuleName.BOUND),
        (Status.ERROR, RuleName.EXACT),
        (Status.PASS, RuleName.EXACT),
    ]


@pytest.mark.parametrize("name", ["f", "attention"])
@pytest.mark.parametrize(("function", "status"), [(torch.softmax, Status.PASS), (torch.cumsum, Status.ERROR)])
def test_only_a_function_with_a_softmax_may_spread_a_nan_as_attention_does(name, function, status):
    x = torch.randn(2, 4)
    x[0, 0] = math.nan
    assert result_of(name, lambda x: function(x, -1), x, torch.full((2, 4), math.nan)).status is status


@pytest.mark.slow
def test_a_function_may_cancel_in_16_bits_where_a_row_of_its_reference_is_zero():
    def query_gradient(query, key, value, grad, *, from_output):
        weights = (query @ key.T / 8).masked_fill(torch.ones(32, 32).triu(1).bool(), -math.inf).softmax(-1)
        weight_grads = grad @ value.T
        # Flash attention takes this sum from the rounded output, so its first row does not cancel exactly.
        row_sums = (grad * (weights @ value) if from_output else weights * weight_grads).sum(-1, keepdim=True)
        return [weights * (weight_grads - row_sums) @ key / 8]

    def reference(tensors, _context):
        return query_gradient(**tensors, from_output=False)

    for seed in range(30):
        torch.manual_seed(seed)
        inputs = dict(zip(("query", "key", "value", "grad"), torch.randn(4, 32, 64).bfloat16(), strict=True))
        call = call_with_result("watch.f", query_gradient(**inputs, from_output=True), **inputs)
        assert check_function(call, reference, None, Policy(), ["y"]).status is Status.PASS
