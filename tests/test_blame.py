"""A wrong result is never lost to a fault of ours, a right one is not blamed, and every SKIP has its cause."""

import inspect
import math
from dataclasses import replace

import pytest
import torch
from hostile import damaged_calls
from references import answered, on_npu
from support import call_of, capturing, tampered
from test_gpu_calls import CALLS
from torch import nn
from torch.nn import functional

from msprobe_lite.bench_functions import Reference
from msprobe_lite.bench_functions.registry import REFERENCES
from msprobe_lite.capture.snapshots import snapshot_of
from msprobe_lite.compare import causes, check, checking, habits, pictures, policy, traps
from msprobe_lite.records.call import Call
from msprobe_lite.records.origin import Device
from msprobe_lite.records.policy import KnownIssue, Policy, Scope
from msprobe_lite.records.result import SkipCause, Status


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def broken(*_arguments, **_keywords):
    raise ZeroDivisionError("on purpose")


def assert_status(call, status):
    result = check(call)
    assert result.status is status, result.message
    return result


def assert_every_damage_is_an_error(call):
    for name, _, damaged in damaged_calls(call, check(call)):
        result = check(damaged)
        assert result.status is Status.ERROR, (call.op, name, result.message)


def test_plainly_wrong_outputs_of_a_gpus_calls_are_errors():
    smallest_last = sorted(CALLS, key=lambda call: -sum(getattr(each, "nbytes", 0) for each in call.arguments.values()))
    for call in list({call.op: call for call in smallest_last}.values())[::6]:
        assert_every_damage_is_an_error(call)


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
def test_plainly_wrong_outputs_that_a_rule_computes_with_are_errors(name, device):
    with capturing() as calls:
        OUTPUTS_THAT_RULES_READ[name](torch.randn(12, 12))
    call = on_npu(calls[-1]) if device == "npu" else calls[-1]
    assert_status(call, Status.PASS)
    assert_every_damage_is_an_error(call)


@pytest.mark.parametrize(
    "sabotage",
    [
        lambda patch: patch.setattr(causes, "_WHAT", (broken,)),
        lambda patch: patch.setattr(pictures, "_drawn", broken),
        lambda patch: patch.setattr(policy, "queue_standard", broken),
        lambda patch: patch.setattr(checking, "at_a_glance", broken),
        lambda patch: patch.setitem(habits._HABITS, "gelu", broken),
        lambda patch: patch.setitem(traps._TRAPS, "gelu", (broken,)),
    ],
    ids=["cause", "picture", "standard", "shortcut", "habit", "trap"],
)
def test_no_diagnosis_can_lose_an_error(monkeypatch, sabotage):
    call = on_npu(tampered(call_of(functional.gelu, torch.randn(9, 9)), lambda values: values + 1))
    sabotage(monkeypatch)
    assert "81 of 81 elements are off" in assert_status(call, Status.ERROR).message


def test_an_output_whose_rule_raises_hides_no_other_and_does_not_pass(monkeypatch):
    call = call_of(torch.sort, torch.randn(50))
    monkeypatch.setattr(checking.ties, "judge_indices", broken)
    skipped = assert_status(call, Status.SKIP)
    assert skipped.skip_cause is SkipCause.INTERNAL_ERROR and "ZeroDivisionError: on purpose" in skipped.message
    assert_status(tampered(call, lambda values: values + 1), Status.ERROR)


def test_a_member_of_a_list_that_cannot_be_judged_hides_no_other(monkeypatch):
    def refuses_pairs(input):
        return [-each if len(each) != 2 else broken() for each in input]

    call = call_of(torch._foreach_neg, [torch.randn(2), torch.randn(5)])
    monkeypatch.setitem(REFERENCES, "aten::_foreach_neg", Reference(refuses_pairs))
    assert assert_status(call, Status.SKIP).skip_cause is SkipCause.REFERENCE_FAILED
    assert_status(tampered(call, lambda values: values + 1, 1), Status.ERROR)


def test_each_skip_has_its_cause(monkeypatch):
    monkeypatch.setitem(REFERENCES, "mine::raises", Reference(broken))
    monkeypatch.setitem(REFERENCES, "mine::silent", Reference(lambda x: ()))
    x = torch.randn(1, 1, 4, 8)
    calls = {
        SkipCause.NO_REFERENCE: [answered("mine.unknown", x, x=x), answered("mine.silent", x, x=x)],
        SkipCause.REFERENCE_FAILED: [answered("mine.raises", x, x=x)],
        SkipCause.TOO_LARGE: [Call("aten.zeros.default", arguments={"size": [1 << 40]})],
        SkipCause.DROPOUT: [
            answered("aten._scaled_dot_product_flash_attention", x, query=x, key=x, value=x, dropout_p=0.1)
        ],
    }
    assert {cause: {check(call).skip_cause for call in group} for cause, group in calls.items()} == {
        cause: {cause} for cause in calls
    }
    assert "ZeroDivisionError: on purpose" in check(calls[SkipCause.REFERENCE_FAILED][0]).message
    excluded = check(call_of(torch.neg, x), policy=Policy(scope=Scope(exclude=("neg",))))
    assert excluded.skip_cause is SkipCause.EXCLUDED


@pytest.mark.parametrize(("dtype", "accepted"), [((), True), (("float32",), True), (("float16",), False)])
def test_a_known_issue_accepts_a_gap(dtype, accepted):
    call = answered("mine.unknown", torch.ones(3), x=torch.ones(3))
    result = check(call, policy=Policy(known_issues=(KnownIssue(operator=("unknown",), reason="later", dtype=dtype),)))
    assert (result.status, result.accepted, "accepted (later)" in result.message) == (Status.SKIP, accepted, accepted)


def test_a_callers_mistake_is_noted_whatever_the_status():
    x = torch.randn(1, 2, 4, 8)
    given = {"query": x, "key": x, "value": x, "head_num": 2, "input_layout": "BNSD", "scale": 0.3, "keep_prob": 0.1}
    result = check(answered("npu.npu_fusion_attention", [x], **given))
    assert result.status is Status.SKIP and "`keep_prob` is the share kept" in result.misuse
    outlined = check(Call("npu.npu_fusion_attention.default", outline={"keep_prob": 0.1}, unrecorded="too large"))
    assert outlined.misuse == result.misuse


def test_a_schemas_defaults_are_sent_and_bind_before_the_references(monkeypatch):
    library = torch.library.Library("blame", "DEF")
    library.define("scaled(Tensor x, float factor=3.0, bool fast=True) -> Tensor")
    library.impl("scaled", lambda x, factor=3.0, fast=True: x * factor, "CPU")
    monkeypatch.setitem(REFERENCES, "blame::scaled", Reference(lambda x, factor=2.0: x * factor))
    call = call_of(torch.ops.blame.scaled, torch.randn(5))
    assert call.defaults == {"factor": 3.0, "fast": True}
    assert_status(call, Status.PASS)
    assert_status(replace(call, defaults={}), Status.ERROR)


def _forms_of_optimizers():
    for name, kind in vars(torch.optim).items():
        parameters = inspect.signature(kind).parameters if isinstance(kind, type) else {}
        if "foreach" in parameters:
            forms = [{"foreach": False}, {"foreach": True}]
            forms += [form | {"capturable": True} for form in forms if "capturable" in parameters]
            forms += [{"fused": True}] * ("fused" in parameters)
            yield pytest.param(kind, forms, id=name)


@pytest.mark.parametrize(("kind", "forms"), list(_forms_of_optimizers()))
def test_no_optimizer_of_torch_gets_a_warning(kind, forms, monkeypatch):
    # The capturable forms are plain torch code, which only this list keeps off the CPU.
    monkeypatch.setattr(
        inspect.getmodule(kind.__mro__[-3]), "_get_capturable_supported_devices", lambda **_: ["cpu"], raising=False
    )
    for form in forms:
        weight = nn.Parameter(torch.randn(4, 4))
        weight.grad = torch.randn(4, 4).relu()
        optimizer = kind([weight], **form)
        with capturing() as calls:
            optimizer.step()
        assert calls and not calls.not_passing()


@pytest.mark.parametrize(
    ("work", "status"),
    [
        (lambda: torch.ones(3) / -0.0, Status.PASS),
        (lambda: torch.zeros(3) / 0.0, Status.WARNING),
        (lambda: torch.ones(3) / torch.zeros(3), Status.WARNING),
        (lambda: torch.full((3,), 300.0).half() * 300.0, Status.WARNING),
        (
            lambda: torch.addmm(torch.ones(2, 2).half(), *[torch.full((2, 2), 300.0).half()] * 2, beta=0.0),
            Status.WARNING,
        ),
    ],
)
def test_only_an_infinity_that_a_zero_scalar_asks_for_is_no_overflow(work, status):
    assert_status(call_of(work), status)


def _with(value, index):
    def change(values):
        values[index] = value

    return change


def test_a_nan_in_a_convolutions_input_may_spread_within_its_sample_but_not_be_lost():
    images = torch.randn(2, 1, 8, 8)
    images[0, 0, 0, 0] = math.nan
    call = call_of(functional.conv2d, images, torch.randn(1, 1, 3, 3))
    assert_status(call, Status.PASS)
    assert_status(tampered(call, _with(math.nan, (0, 0, 1, 1))), Status.PASS)
    assert_status(tampered(call, _with(math.nan, (1, 0, 1, 1))), Status.WARNING)
    assert_status(tampered(call, _with(0.0, (0, 0, 0, 0))), Status.ERROR)


def test_attention_may_skip_a_nan_that_its_mask_hides():
    query, value = torch.randn(1, 1, 6, 8), torch.randn(1, 1, 6, 8)
    right = functional.scaled_dot_product_attention(query, query, value, is_causal=True)
    value[..., -1, 0] = math.nan
    given = {"query": query, "key": query, "value": value, "is_causal": True}
    op = "aten._scaled_dot_product_efficient_attention"
    assert_status(answered(op, [right], **given), Status.ERROR)
    right[..., -1, 0] = math.nan
    assert_status(answered(op, [right], **given), Status.PASS)


def test_a_mask_of_minus_infinity_excuses_no_nan_in_attentions_gradients():
    query = torch.randn(1, 1, 6, 8, requires_grad=True)
    with capturing() as calls:
        mask = torch.full((6, 6), -math.inf).triu(1)
        functional.scaled_dot_product_attention(query, query, query, mask).sum().backward()
    call = calls.one("_scaled_dot_product_flash_attention_for_cpu_backward")
    assert_status(call, Status.PASS)
    assert_status(tampered(call, _with(math.nan, (0, 0, 1, 1)), 1), Status.ERROR)


def test_either_branch_is_right_for_the_gradient_at_a_nan():
    call = call_of(torch.ops.aten.threshold_backward, torch.ones(3), torch.tensor([1.0, math.nan, -1.0]), 0)
    for value in (0.0, 1.0):
        assert_status(tampered(call, _with(value, 1)), Status.PASS)
    assert_status(tampered(call, _with(1.0, 2)), Status.ERROR)


def test_a_pointwise_kernel_may_pass_a_nan_on_but_not_make_or_lose_one():
    call = call_of(torch.pow, torch.tensor([1.0, 2.0, 2.0]), torch.tensor([math.nan, math.nan, 2.0]))
    assert_status(tampered(call, _with(math.nan, 0)), Status.PASS)
    assert_status(tampered(call, _with(0.0, 1)), Status.ERROR)
    assert_status(tampered(call, _with(math.nan, 2)), Status.ERROR)


def test_an_infinity_may_spoil_its_own_row_of_a_norm_and_no_other():
    x = torch.randn(2, 8)
    x[0, 0] = math.inf
    right = [functional.rms_norm(x, [8], eps=1e-6), (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()]
    call = answered("npu.npu_rms_norm", right, input=x, gamma=torch.ones(8), epsilon=1e-6)
    assert_status(tampered(call, _with(math.nan, 0)), Status.PASS)
    assert_status(tampered(call, _with(math.nan, 1)), Status.ERROR)


def test_a_solver_is_judged_only_on_the_finite_matrices_of_a_batch():
    matrices = torch.randn(2, 4, 4)
    matrices[0, 0, 0] = math.nan
    call = call_of(torch.linalg.inv_ex, matrices)
    assert_status(tampered(call, _with(1.0, 0)), Status.PASS)
    assert_status(tampered(call, _with(1.0, 1)), Status.ERROR)


def test_only_the_finite_matrices_of_a_batch_have_specified_factors():
    matrices = torch.randn(2, 4, 4)
    matrices[0, 0, 0] = math.nan
    call = call_of(torch.linalg.lu, matrices)
    assert_status(call, Status.PASS)
    assert_status(tampered(call, _with(math.nan, (1, 0, 0)), 2), Status.ERROR)


@pytest.mark.parametrize("rate", [0.3, 0.4, 0.45])
def test_a_scalar_rounded_to_the_tensors_dtype_is_no_bias_but_truncation_is(rate):
    x, mask = torch.randn(4096).bfloat16(), torch.ones(4096, dtype=torch.bool)
    kept = torch.tensor(1 - rate).bfloat16()

    def scaled(values):
        return answered("aten.native_dropout_backward", values, grad_output=x, mask=mask, scale=1 / (1 - rate))

    for values in (x / kept, x * (1 / kept), x * torch.tensor(1 / (1 - rate)).bfloat16()):
        assert_status(scaled(values), Status.PASS)
    if rate == 0.4:
        return  # a product with 5/3 has so few remainders that a rounded scale gives the truncated values
    truncated = ((x.float() / (1 - rate)).view(torch.int32) & -65536).view(torch.float32).bfloat16()
    assert "toward zero" in assert_status(scaled(truncated), Status.WARNING).message


def test_an_npu_may_draw_dropout_with_its_rate_in_bf16():
    def dropped(rate, kept):
        x, mask = torch.ones(1 << 18), torch.rand(1 << 18) < kept
        return answered("aten.native_dropout", [x * mask / (1 - rate), mask], input=x, p=rate, train=True)

    # In bf16, 0.994 is 0.9922.
    call = dropped(0.006, 0.9921875)
    assert_status(call, Status.ERROR)
    assert_status(on_npu(call), Status.PASS)
    assert_status(on_npu(dropped(0.006, 0.99)), Status.ERROR)


def test_only_torchs_own_cuda_dropout_may_share_half_of_its_numbers():
    numbers = torch.rand(2048, 12) < 0.5
    earlier, mask, x = numbers[:, :8].flatten(), numbers[:, 4:].flatten(), torch.ones(2048 * 8).bfloat16()
    call = answered("aten.native_dropout", [x * mask * 2, mask], input=x, p=0.5, train=True)
    call = replace(call, device=Device("cuda"), earlier_draw=snapshot_of(earlier))
    assert "shares about 50% of its random numbers" in assert_status(call, Status.PASS).outputs[1].message
    assert_status(replace(call, earlier_draw=snapshot_of(mask)), Status.ERROR)
    assert_status(replace(call, device=Device("npu")), Status.WARNING)
