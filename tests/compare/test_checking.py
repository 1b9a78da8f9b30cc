"""A failure in the check never hides a wrong result, and every SKIP has its cause."""

import pytest
import torch
from helpers.calls import call_of, capturing, tampered
from helpers.gpu_calls import CALLS
from helpers.references import call_with_result, on_npu
from helpers.user_references import forget_references  # noqa: F401
from helpers.verdicts import assert_verdict, raise_error
from helpers.wrong_outputs import calls_with_wrong_outputs
from torch.nn import functional

from msprobe_lite.compare import fast_path
from msprobe_lite.compare.checking import check
from msprobe_lite.compare.diagnosis import patterns, plot_data
from msprobe_lite.compare.merging import merge_again
from msprobe_lite.compare.rules.indices import TiedIndicesRule
from msprobe_lite.compare.standards import verdict
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.user_references import bench
from msprobe_lite.records.call import Call
from msprobe_lite.records.policy import Policy, Scope
from msprobe_lite.records.result import OutputResult, Status


def assert_each_wrong_output_is_an_error(call):
    for name, wrong in calls_with_wrong_outputs(call, check(call)):
        result = check(wrong)
        assert result.status is Status.ERROR, (call.op, name, result.message)


@pytest.mark.slow
def test_grossly_wrong_outputs_of_recorded_gpu_calls_are_errors():
    smallest_last = sorted(CALLS, key=lambda call: -sum(getattr(each, "nbytes", 0) for each in call.arguments.values()))
    for call in list({call.op: call for call in smallest_last}.values())[::6]:
        assert_each_wrong_output_is_an_error(call)


OUTPUTS_THAT_RULES_READ = {
    "pivots": lambda x: torch.linalg.lu_factor(x),
    "factors": lambda x: torch.linalg.svd(x),
    "unsorted": lambda x: x.topk(2, sorted=False),
    "mode": lambda x: x.mode(),
    "pooling": lambda x: functional.max_pool2d(x[None], 2, return_indices=True),
    "dropout": lambda x: torch.native_dropout(x, 0.5, True),
    "choices": lambda x: x.abs().multinomial(3),
    "permutation": lambda x: torch.randperm(9),
    "statistics": lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5),
}


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("name", OUTPUTS_THAT_RULES_READ)
@pytest.mark.slow
def test_grossly_wrong_outputs_that_a_rule_computes_with_are_errors(name, device):
    with capturing() as calls:
        OUTPUTS_THAT_RULES_READ[name](torch.randn(12, 12))
    call = on_npu(calls[-1]) if device == "npu" else calls[-1]
    assert_verdict(call, Status.PASS)
    assert_each_wrong_output_is_an_error(call)


GELU = "aten.gelu.default"


@pytest.mark.parametrize(
    "break_step",
    [
        lambda patch: patch.setattr(patterns, "_WHAT", (raise_error,)),
        lambda patch: patch.setattr(plot_data, "_compute_plot_data", raise_error),
        lambda patch: patch.setattr(verdict, "start_standard", raise_error),
        lambda patch: patch.setattr(fast_path, "_quick_verdicts", raise_error),
        lambda patch: patch.setitem(vars(lookup(GELU)), "npu", NpuBehavior(deviation=raise_error)),
        lambda patch: patch.setitem(vars(lookup(GELU)), "npu", NpuBehavior(argument_checks=(raise_error,))),
    ],
    ids=["cause", "plot data", "standard", "fast path", "deviation", "argument check"],
)
def test_a_failure_in_an_optional_step_does_not_lose_an_error(monkeypatch, break_step):
    call = on_npu(tampered(call_of(functional.gelu, torch.randn(9, 9)), lambda values: values + 1))
    break_step(monkeypatch)
    assert "81 of 81 elements are off" in assert_verdict(call, Status.ERROR).message


def test_an_output_whose_rule_raises_hides_no_other_and_does_not_pass(monkeypatch):
    call = call_of(torch.sort, torch.randn(50))
    monkeypatch.setattr(TiedIndicesRule, "check", raise_error)
    skipped = assert_verdict(call, Status.SKIP)
    assert skipped.skip_cause is SkipCause.INTERNAL_ERROR and "ZeroDivisionError: on purpose" in skipped.message
    wrong = assert_verdict(tampered(call, lambda values: values + 1), Status.ERROR)
    assert wrong.skip_cause is SkipCause.INTERNAL_ERROR
    assert [(type(output), output.status) for output in wrong.outputs] == [
        (OutputResult, Status.ERROR),
        (OutputResult, Status.SKIP),
    ]
    # Without the wrong output, the skipped one decides.
    with pytest.raises(CannotCheck, match="on purpose") as raised:
        merge_again(call, wrong, [wrong.outputs[1]])
    assert raised.value.cause is SkipCause.INTERNAL_ERROR


def test_a_member_of_a_list_that_cannot_be_checked_hides_no_other():
    def refuses_pairs(input):
        return [-each if len(each) != 2 else raise_error() for each in input]

    call = call_of(torch._foreach_neg, [torch.randn(2), torch.randn(5)])
    bench("aten::_foreach_neg")(refuses_pairs)
    assert assert_verdict(call, Status.SKIP).skip_cause is SkipCause.REFERENCE_FAILED
    assert_verdict(tampered(call, lambda values: values + 1, 1), Status.ERROR)


def test_each_skip_has_its_cause():
    bench("mine::raises")(raise_error)
    bench("mine::silent")(lambda x: ())
    x = torch.randn(1, 1, 4, 8)
    calls = {
        SkipCause.NO_REFERENCE: [call_with_result("mine.unknown", x, x=x), call_with_result("mine.silent", x, x=x)],
        SkipCause.REFERENCE_FAILED: [call_with_result("mine.raises", x, x=x)],
        SkipCause.TOO_LARGE: [Call("aten.zeros.default", arguments={"size": [1 << 40]})],
        SkipCause.DROPOUT: [
            call_with_result("aten._scaled_dot_product_flash_attention", x, query=x, key=x, value=x, dropout_p=0.1)
        ],
    }
    assert {cause: {check(call).skip_cause for call in group} for cause, group in calls.items()} == {
        cause: {cause} for cause in calls
    }
    assert "ZeroDivisionError: on purpose" in check(calls[SkipCause.REFERENCE_FAILED][0]).message
    excluded = check(call_of(torch.neg, x), policy=Policy(scope=Scope(exclude=("neg",))))
    assert excluded.skip_cause is SkipCause.EXCLUDED


def test_a_mistake_of_the_caller_is_noted_whatever_the_status():
    x = torch.randn(1, 2, 4, 8)
    given = {"query": x, "key": x, "value": x, "head_num": 2, "input_layout": "BNSD", "scale": 0.3, "keep_prob": 0.1}
    result = check(call_with_result("npu.npu_fusion_attention", [x], **given))
    assert result.status is Status.SKIP and "`keep_prob` is the share kept" in result.misuse
    without_values = check(
        Call("npu.npu_fusion_attention.default", full_arguments={"keep_prob": 0.1}, skip_reason="too large")
    )
    assert without_values.misuse == result.misuse


def test_a_list_that_updates_one_tensor_twice_is_skipped():
    weight = torch.ones(3)
    assert_verdict(call_of(torch._foreach_add_, [weight, weight], 1.0), Status.SKIP, "twice")
