"""A wrong shape, dtype or number of outputs is an error at any size."""

import random
from dataclasses import replace

import pytest
import torch
from hostile import LAYOUTS
from pieces import computed
from reproducers import drafted, exit_status, written
from slice_cases import FAMILIES
from support import Captured, call_of, capturing, tampered
from test_gpu_calls import CALLS
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from msprobe_lite.capture import screens
from msprobe_lite.capture.cutting import Cutter, choose_cuts
from msprobe_lite.capture.outlines import with_layout
from msprobe_lite.compare import check
from msprobe_lite.records.call import Blank, Call, Snapshot, leaves, map_leaves
from msprobe_lite.records.result import Result, SkipCause, Status
from msprobe_lite.testing.device import _FaultyDevice

aten = torch.ops.aten
# A piece may then take 4 kB, and a call that cannot be cut 128 kB.
SMALL_STEP = 1 << 21


def sent(call):
    calls = Captured()
    calls.send(call)
    return calls[0]


def sliced(name, spoil, work):
    def kernel(op, *args, **kwargs):
        return spoil(op(*args, **kwargs))

    with _FaultyDevice({name: kernel}), capturing(everything=False, step_bytes=SMALL_STEP) as calls:
        work()
    assert calls.one(name).pieces and not calls.tally.capture_faults
    return check(calls.one(name))


@pytest.mark.parametrize("fault", list(LAYOUTS)[1:])
@pytest.mark.parametrize("name", ["gelu", "mm", "_softmax"])
def test_a_sliced_call_with_the_wrong_layout_is_an_error(name, fault):
    x, weight = torch.randn(96, 64), torch.randn(64, 64)
    work = {"gelu": lambda: functional.gelu(x), "mm": lambda: x @ weight, "_softmax": lambda: x.softmax(-1)}[name]
    result = sliced(name, LAYOUTS[fault], work)
    wrong = LAYOUTS[fault](x)
    words = f"got shape {tuple(wrong.shape)}, expected (96, 64)" if wrong.shape != x.shape else "expected float32"
    assert result.status is Status.ERROR and words in result.message, result.message


@pytest.mark.parametrize("position", range(12))
def test_every_member_of_a_sliced_list_has_its_shape_judged(position):
    tensors = [torch.randn(2000) for _ in range(12)]
    result = sliced(
        "_foreach_neg",
        lambda right: [each[:-1] if at == position else each for at, each in enumerate(right)],
        lambda: torch._foreach_neg(tensors),
    )
    assert (result.status, result.message.endswith("got shape (1999,), expected (2000,)")) == (Status.ERROR, True)
    assert [each.label for each in result.outputs if each.status is Status.ERROR] == [f"output {position}"]


@pytest.mark.parametrize("length", [8, 2000], ids=["whole", "sliced"])
@pytest.mark.parametrize("spoil", [lambda right: right[:-1], lambda right: right * 2], ids=["short", "long"])
def test_a_list_of_the_wrong_length_is_an_error(length, spoil):
    tensors = [torch.randn(length) for _ in range(6)]
    wrong = {"_foreach_neg": lambda op, given: spoil(op(given))}
    with _FaultyDevice(wrong), capturing(everything=False, step_bytes=SMALL_STEP) as calls:
        torch._foreach_neg(tensors)
    assert bool(calls[-1].pieces) == (length > 8) and check(calls[-1]).status is Status.ERROR


def in_pieces(op, arguments, result, **options):
    turn = random.Random(0)
    cuts = [(cut, cut.nbytes({}) // 3) for cut, _ in choose_cuts(op, arguments, 1 << 30, 1 << 30, turn)]
    cutter = Cutter(cuts, arguments, 1 << 30, turn, torch.device("cpu"))
    cutter.queue_after(str(op), result, screens_products=True, screens_extremes=True, **options)
    return sent(cutter.finished(Call(str(op))))


@pytest.mark.parametrize("name", FAMILIES)
def test_no_slicing_rule_hides_a_wrong_shape_or_gathers_from_it(name):
    random.seed(0)
    for op, arguments, _ in FAMILIES[name]():
        right = computed(op, tree_map_only(torch.Tensor, torch.clone, arguments))
        outlined = check(sent(with_layout(Call(str(op), unrecorded="too large"), arguments, right)))
        assert outlined.status is Status.SKIP, (op, outlined.message)
        first = next((value for _, value in leaves(right)), None)
        if not isinstance(first, torch.Tensor) or not first.dim():
            continue
        healthy = check(in_pieces(op, arguments, right))
        if healthy.status is not Status.PASS or not any(each.label.endswith("output 0") for each in healthy.outputs):
            continue  # it writes its arguments, which are left as they were here, or this output is not specified
        for change in (-1, 1):
            wrong = first.new_ones(len(first) + change, *first.shape[1:])
            result = map_leaves(lambda value, old=first, new=wrong: new if value is old else value, right)
            verdict = check(in_pieces(op, arguments, result))
            assert verdict.status is Status.ERROR, (op, change, verdict.message)


def test_a_screen_that_raises_loses_no_piece(monkeypatch):
    monkeypatch.setattr(screens, "extreme_of", lambda output: 1 / 0)
    x, faults = torch.randn(9, 9), []
    call = in_pieces(aten.neg.default, {"self": x}, x * 2, on_fault=faults.append)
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
def test_a_call_too_large_to_send_has_its_layout_judged(result, words):
    call = Call("aten.linalg_vector_norm.default")
    call = replace(call, verdict=Result.skipped(call.op, call.origin, "too large", SkipCause.TOO_LARGE))
    verdict = check(sent(with_layout(call, {"self": HUGE}, result)))
    assert (verdict.status, verdict.message) == ((Status.ERROR, words) if words else (Status.SKIP, "too large"))
    assert verdict.skip_cause is SkipCause.TOO_LARGE


def test_a_shape_that_depends_on_values_is_not_guessed():
    call = with_layout(Call("aten.nonzero.default", unrecorded="too large"), {"self": HUGE}, torch.ones(7, 2).long())
    assert check(sent(call)).status is Status.SKIP


def test_the_outlines_of_a_real_gpus_calls_give_no_false_alarm():
    def blank(value):
        is_tensor = isinstance(value, Snapshot)
        return Blank(value.dtype, value.shape, value.strides, 0, value.storage, value.device) if is_tensor else value

    for call in CALLS:
        outline, result = map_leaves(blank, [call.arguments, call.result])
        verdict = check(Call(call.op, device=call.device, outline=outline, result=result, unrecorded="too large"))
        assert verdict.status is Status.SKIP, (call.op, verdict.message)


def test_a_call_whose_values_have_no_rule_still_has_its_shape_judged():
    call = call_of(torch.binomial, torch.full((6,), 9.0), torch.rand(6))
    assert (check(call).status, check(call).skip_cause) == (Status.SKIP, SkipCause.NO_REFERENCE)
    assert check(tampered(call, lambda values: values[:5])).message.endswith("got shape (5,), expected (6,)")


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("randn", lambda: torch.randn(300, 300)),
        ("rand", lambda: torch.rand(90_000)),
        ("randint", lambda: torch.randint(3, 900, (300, 300))),
        ("normal", lambda: torch.normal(2.0, 3.0, (300, 300))),
        ("exponential_", lambda: torch.empty(300, 300).exponential_()),
    ],
)
def test_a_large_draw_is_judged_in_slices(name, draw):
    assert sliced(name, lambda right: right, draw).status is Status.PASS
    assert sliced(name, lambda right: right.mul_(2), draw).status is Status.ERROR


@pytest.mark.parametrize(("spoil", "status"), [(torch.clone, Status.SKIP), (torch.Tensor.double, Status.ERROR)])
def test_an_uncuttable_call_is_sent_as_an_outline(spoil, status):
    x = torch.randn(100_000)
    with (
        _FaultyDevice({"sum": lambda op, x: spoil(op(x))}),
        capturing(everything=False, step_bytes=SMALL_STEP) as calls,
    ):
        x.sum()
    result = check(calls.one("sum"))
    assert (result.status, result.skip_cause) == (status, SkipCause.TOO_LARGE)


@pytest.mark.parametrize("fault", ["too short", "transposed", "fp64"])
def test_a_sliced_calls_wrong_layout_is_reproduced_at_full_size(fault, tmp_path):
    device, x = _FaultyDevice({"gelu": lambda op, x: LAYOUTS[fault](op(x))}), torch.randn(96, 64)
    with device, capturing(everything=False, step_bytes=SMALL_STEP) as calls:
        functional.gelu(x)
    draft = drafted(calls.one("gelu"))
    script = written(draft, tmp_path)
    assert (draft.call.arguments["self"].shape, exit_status(script, device), exit_status(script)) == ((96, 64), 1, 0)
