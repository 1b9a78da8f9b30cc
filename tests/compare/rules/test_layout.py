"""A wrong shape, dtype or number of outputs is an error at any size."""

import random
from dataclasses import replace

import pytest
import torch
from helpers.calls import CapturedCalls, call_of, capturing, tampered
from helpers.gpu_calls import CALLS
from helpers.reproducers import exit_status, reproducer_of, write_script
from helpers.samples import SLICED_ON_CPU, run_reference, sliceable_calls
from helpers.verdicts import SMALL_STEP, assert_verdict, check_sliced
from helpers.wrong_outputs import WRONG_LAYOUTS
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from msprobe_lite.capture.snapshot import outliers
from msprobe_lite.capture.snapshot.call import attach_layouts
from msprobe_lite.capture.snapshot.sliced import Screens, SlicedSnapshot, choose_slicers
from msprobe_lite.compare.checking import check
from msprobe_lite.errors import SkipCause
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import Call, TensorLayout, TensorSnapshot
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.testing.injection import _FaultyDevice


def test_shape_and_dtype_come_before_values():
    call = call_of(torch.mul, torch.ones(2, 3).half(), torch.ones(2, 3))
    assert_verdict(tampered(call, lambda values: values.T), Status.ERROR, "got shape (3, 2), expected (2, 3)")
    assert_verdict(tampered(call, torch.Tensor.half), Status.ERROR, "got dtype float16, expected float32")


@pytest.mark.parametrize(
    ("work", "corrupt", "which"),
    [
        (lambda: torch.arange(9) / torch.full((9,), 2), torch.Tensor.long, 0),
        (lambda: torch.full((3,), 2**30, dtype=torch.int32).sum(), torch.Tensor.int, 0),
        (lambda: torch.ones(3) == torch.ones(3), torch.Tensor.float, 0),
        (lambda: torch.randn(9).topk(2), torch.Tensor.int, 1),
        (lambda: torch.var_mean(torch.randn(4, 9), 1), torch.Tensor.bfloat16, 1),
        (lambda: torch.rand(9), torch.Tensor.half, 0),
    ],
)
def test_a_wrong_dtype_cannot_hide_wrong_values(work, corrupt, which):
    assert_verdict(tampered(call_of(work), corrupt, which), Status.ERROR, "got dtype")


@pytest.mark.parametrize("fault", list(WRONG_LAYOUTS)[1:])
@pytest.mark.parametrize("name", ["gelu", "mm", "_softmax"])
@pytest.mark.slow
def test_a_sliced_call_with_the_wrong_layout_is_an_error(name, fault):
    x, weight = torch.randn(96, 64), torch.randn(64, 64)
    work = {"gelu": lambda: functional.gelu(x), "mm": lambda: x @ weight, "_softmax": lambda: x.softmax(-1)}[name]
    result = check_sliced(name, WRONG_LAYOUTS[fault], work)
    wrong = WRONG_LAYOUTS[fault](x)
    words = f"got shape {tuple(wrong.shape)}, expected (96, 64)" if wrong.shape != x.shape else "expected float32"
    assert result.status is Status.ERROR and words in result.message, result.message


@pytest.mark.parametrize("position", range(12))
@pytest.mark.slow
def test_every_member_of_a_sliced_list_has_its_shape_checked(position):
    tensors = [torch.randn(2000) for _ in range(12)]
    result = check_sliced(
        "_foreach_neg",
        lambda right: [each[:-1] if at == position else each for at, each in enumerate(right)],
        lambda: torch._foreach_neg(tensors),
    )
    assert (result.status, result.message.endswith("got shape (1999,), expected (2000,)")) == (Status.ERROR, True)
    assert [each.label for each in result.outputs if each.status is Status.ERROR] == [f"output {position}"]


@pytest.mark.parametrize("length", [8, 2000], ids=["whole", "sliced"])
@pytest.mark.parametrize("corrupt", [lambda right: right[:-1], lambda right: right * 2], ids=["short", "long"])
def test_a_list_of_the_wrong_length_is_an_error(length, corrupt):
    tensors = [torch.randn(length) for _ in range(6)]
    wrong = {"_foreach_neg": lambda op, given: corrupt(op(given))}
    with _FaultyDevice(wrong), capturing(sample_all=False, step_bytes=SMALL_STEP) as calls:
        torch._foreach_neg(tensors)
    assert bool(calls[-1].slices) == (length > 8) and check(calls[-1]).status is Status.ERROR


def through_codec(call):
    calls = CapturedCalls()
    calls.send(call)
    return calls[0]


def sliced_call(op, arguments, result, **options):
    rng, spec = random.Random(0), lookup(str(op))
    slicers = [
        (slicer, slicer.nbytes({}) // 3)
        for slicer, _ in choose_slicers(spec.slicing, op, arguments, 1 << 30, 1 << 30, rng)
    ]
    snapshot = SlicedSnapshot(slicers, arguments, 1 << 30, rng, torch.device("cpu"))
    snapshot.copy_outputs(result, Screens(spec.matmul_operands, True, **options))
    return through_codec(snapshot.to_call(Call(str(op))))


@pytest.mark.parametrize("name", SLICED_ON_CPU)
@pytest.mark.slow
def test_no_slicing_rule_hides_a_wrong_shape_or_gathers_from_it(name):
    for op, arguments in sliceable_calls(name):
        right = run_reference(op, tree_map_only(torch.Tensor, torch.clone, arguments))
        without_values = check(through_codec(attach_layouts(Call(str(op), skip_reason="too large"), arguments, right)))
        assert without_values.status is Status.SKIP, (op, without_values.message)
        first = next((value for _, value in leaves(right)), None)
        if not isinstance(first, torch.Tensor) or not first.dim():
            continue
        healthy = check(sliced_call(op, arguments, right))
        if healthy.status is not Status.PASS or not any(each.label.endswith("output 0") for each in healthy.outputs):
            continue  # it writes its arguments, which are left as they were here, or this output is not specified
        for change in (-1, 1):
            wrong = first.new_ones(len(first) + change, *first.shape[1:])
            result = map_leaves(lambda value, old=first, new=wrong: new if value is old else value, right)
            verdict = check(sliced_call(op, arguments, result))
            assert verdict.status is Status.ERROR, (op, change, verdict.message)


aten = torch.ops.aten


def test_a_screen_that_raises_loses_no_slice(monkeypatch):
    monkeypatch.setattr(outliers, "find_extreme", lambda output: 1 / 0)
    x, faults = torch.randn(9, 9), []
    call = sliced_call(aten.neg.default, {"self": x}, x * 2, on_error=faults.append)
    assert check(call).status is Status.ERROR and [type(fault) for fault in faults] == [ZeroDivisionError]


HUGE = torch.empty(1, dtype=torch.bfloat16).expand(1 << 20, 1 << 20)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (torch.empty((), dtype=torch.bfloat16), ""),
        (torch.empty(1, dtype=torch.bfloat16), "got shape (1,), expected ()"),
        (torch.empty(()), "got dtype float32, expected bfloat16"),
        (None, "got None, expected a tensor of shape ()"),
    ],
)
def test_a_call_too_large_to_send_has_its_layout_checked(result, words):
    call = Call("aten.linalg_vector_norm.default")
    call = replace(call, verdict=Result.skipped(call.op, call.origin, "too large", SkipCause.TOO_LARGE))
    verdict = check(through_codec(attach_layouts(call, {"self": HUGE}, result)))
    assert (verdict.status, verdict.message) == ((Status.ERROR, words) if words else (Status.SKIP, "too large"))
    assert verdict.skip_cause is SkipCause.TOO_LARGE


def test_a_shape_that_depends_on_values_is_not_guessed():
    call = attach_layouts(
        Call("aten.nonzero.default", skip_reason="too large"), {"self": HUGE}, torch.ones(7, 2).long()
    )
    assert check(through_codec(call)).status is Status.SKIP


@pytest.mark.slow
def test_the_layouts_of_recorded_gpu_calls_give_no_false_alarm():
    def to_layout(value):
        is_tensor = isinstance(value, TensorSnapshot)
        return (
            TensorLayout(value.dtype, value.shape, value.strides, 0, value.storage, value.device)
            if is_tensor
            else value
        )

    for call in CALLS:
        layouts, result = map_leaves(to_layout, [call.arguments, call.result])
        verdict = check(
            Call(call.op, device=call.device, full_arguments=layouts, result=result, skip_reason="too large")
        )
        assert verdict.status is Status.SKIP, (call.op, verdict.message)


def test_a_call_whose_values_have_no_rule_still_has_its_shape_checked():
    call = call_of(torch.nn.functional.rrelu, torch.randn(6), training=True)
    assert (check(call).status, check(call).skip_cause) == (Status.SKIP, SkipCause.NO_REFERENCE)
    assert check(tampered(call, lambda values: values[:5])).message.endswith("got shape (5,), expected (6,)")


@pytest.mark.parametrize(("corrupt", "status"), [(torch.clone, Status.SKIP), (torch.Tensor.double, Status.ERROR)])
def test_a_call_that_cannot_be_sliced_is_sent_without_values(corrupt, status):
    x = torch.randn(100_000)
    with (
        _FaultyDevice({"sum": lambda op, x: corrupt(op(x))}),
        capturing(sample_all=False, step_bytes=SMALL_STEP) as calls,
    ):
        x.sum()
    result = check(calls.one("sum"))
    assert (result.status, result.skip_cause) == (status, SkipCause.TOO_LARGE)


@pytest.mark.parametrize("fault", ["too short", "transposed", "fp64"])
@pytest.mark.slow
def test_the_wrong_layout_of_a_sliced_call_is_reproduced_at_full_size(fault, tmp_path):
    device, x = _FaultyDevice({"gelu": lambda op, x: WRONG_LAYOUTS[fault](op(x))}), torch.randn(96, 64)
    with device, capturing(sample_all=False, step_bytes=SMALL_STEP) as calls:
        functional.gelu(x)
    reproducer = reproducer_of(calls.one("gelu"))
    script = write_script(reproducer, tmp_path)
    assert (reproducer.call.arguments["self"].shape, exit_status(script, device), exit_status(script)) == (
        (96, 64),
        1,
        0,
    )
