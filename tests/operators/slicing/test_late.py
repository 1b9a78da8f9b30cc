"""Tests the slices that are made after a call, on inputs that are long enough to need them."""

import random
from functools import cache

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture.kernel import kernel_of
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget
from msprobe_lite.capture.snapshot.host_copy import stored_bytes
from msprobe_lite.capture.snapshot.late import LateSnapshot
from msprobe_lite.compare.checking import check
from msprobe_lite.errors import MsprobeError, NotCapturable
from msprobe_lite.operators.registry import defined_specs, lookup
from msprobe_lite.operators.schema import argument_names, bind_arguments, call_by_name, with_defaults
from msprobe_lite.operators.slicing.arguments import BoundArguments, schema_info
from msprobe_lite.operators.slicing.late import buffers
from msprobe_lite.operators.slicing.late.rule import FinishedCall
from msprobe_lite.operators.slicing.plan import NotSliceable
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.repro.build import build_reproducer

aten = torch.ops.aten
MB = 1 << 20


@cache
def long(dtype=torch.float32, shape=(1031, 1021)):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 0.25).to(dtype)


def short(dtype=torch.float32):
    """Return a tensor that is long enough for a reduction. It is not dense."""
    return long(dtype)[:301, 1:]


def labels():
    return (long().flatten().abs() * 20).long()


def ctc_loss(*, padded, requires_grad=False):
    log_probs = long(shape=(30, 8, 4400)).log_softmax(2).requires_grad_(requires_grad)
    targets, lengths = (labels()[:48] + 1).view(8, 6), [6, 3, 5, 1, 6, 2, 4, 5]
    if padded:
        return functional.ctc_loss(log_probs, targets, torch.arange(23, 31), torch.tensor(lengths), reduction="none")
    return functional.ctc_loss(log_probs, targets.flatten()[: sum(lengths)], [30] * 8, lengths, reduction="none")


class Recorder(TorchDispatchMode):
    """Keeps the last call that has a late slicing rule, and the size of the largest tensor that any call has made."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if lookup(op).late_slicing:
            self.call = op, bind_arguments(op, args, kwargs or {})
        self.largest = max([self.largest, *map(stored_bytes, [] if op.is_view else tensors_in(result))])
        return result


def call_in(function):
    with Recorder() as recorder:
        function()
    return recorder.call


def sliced(op, arguments, result, seed=0, device="cpu"):
    budget = SliceBudget(threshold=MB // 8, slice_bytes=MB // 8, max_bytes=MB * 2, rng=random.Random(seed))
    header = Call(str(op), device=DeviceInfo(device))
    call = CallSnapshot(header, arguments, kernel=kernel_of(op), slicing=budget, max_bytes=MB * 2).finish(result)
    assert call.slices
    return decode_call(bytearray(b"".join(encode_call(call, 1))))


REDUCTIONS = {
    "sum": lambda x: x.sum(),
    "sum in fp32, with its dimensions": lambda x: x.sum([0, 1], keepdim=True, dtype=torch.float32),
    "sum into out": lambda x: torch.sum(x, (0, 1), out=x.new_empty(())),
    "nansum": lambda x: x.where(x < 2, torch.nan).nansum(),
    "mean": lambda x: x.mean(),
    "var": lambda x: x.var(),
    "std": lambda x: x.std(correction=0),
    "var_mean": lambda x: torch.var_mean(x),
    "std_mean": lambda x: torch.std_mean(x),
    "dot": lambda x: x.flatten() @ x.flatten().relu(),
    "vdot": lambda x: x.flatten().vdot(x.flatten().relu()),
    "vector_norm": lambda x: torch.linalg.vector_norm(x),
    "infinity norm": lambda x: torch.linalg.vector_norm(x, torch.inf),
    "norm": lambda x: aten.norm.Scalar(x, 3),
    "logsumexp": lambda x: x.logsumexp((0, 1)),
    "foreach_norm": lambda x: torch._foreach_norm([x[0], x]),
    "amax": lambda x: x.amax(),
    "amin": lambda x: x.amin(),
    "aminmax": lambda x: x.aminmax(),
    "max": lambda x: x.max(),
    "min with its index": lambda x: x.flatten().min(0),
    "argmax": lambda x: x.argmax(),
    "argmin": lambda x: x.t().argmin(),
    "mse_loss": lambda x: functional.mse_loss(x, x.relu()),
    "smooth_l1_loss": lambda x: functional.smooth_l1_loss(x, x.relu(), reduction="sum"),
    "bce": lambda x: functional.binary_cross_entropy_with_logits(x, x.sigmoid(), pos_weight=x[0].abs()),
}
OTHERS = {
    "sum of flags": lambda: (short() > 0).sum(),
    "all": lambda: (short() > -9).all(),
    "any": lambda: (short() > 9).any(),
    "is_all_true": lambda: aten._is_all_true(short() > 0),
    "is_any_true": lambda: aten._is_any_true(short() > 0),
    "equal": lambda: short().equal(short().clone()),
    "count_nonzero": lambda: short().relu().count_nonzero(),
    "sum of long rows": lambda: long().expand(2, 5, -1, -1).sum((1, 2, 3)),
    "cumsum": lambda: long().flatten().cumsum(0),
    "cumsum of flags": lambda: (long() > 0).view(1, -1).cumsum(1),
    "sort": lambda: long(torch.bfloat16).flatten().sort(descending=True, stable=True),
    "topk": lambda: long().view(1, -1).topk(100),
    "unsorted topk": lambda: long(torch.bfloat16).flatten().topk(9000, largest=False, sorted=False),
    "unique": lambda: labels().unique(return_inverse=True, return_counts=True),
    "_unique": lambda: aten._unique(labels()),
    "bincount": lambda: labels().bincount(),
    "bincount with weights": lambda: labels().bincount(long(torch.float64).flatten()),
    "nonzero": lambda: long().t().relu().nonzero(),
    "masked_select": lambda: long().masked_select(long()[0] > 0),
    "index by a mask": lambda: long()[long() > 0],
    "index": lambda: long().t()[torch.arange(1021), -labels()[:1021]],
    "_unsafe_index": lambda: aten._unsafe_index(long().flatten(), [labels()]),
    "masked_scatter": lambda: long().masked_scatter(long()[:, :1] > 0, -long()),
    "masked_scatter_backward": lambda: aten.masked_scatter_backward(long(), long()[:, :1] > 0, [1031, 1021]),
    "_chunk_cat": lambda: aten._chunk_cat([long()[0], long()], 0, 4),
    "ctc_loss": lambda: ctc_loss(padded=True),
    "ctc_loss, with flat targets": lambda: ctc_loss(padded=False),
    "ctc_loss_backward": lambda: ctc_loss(padded=False, requires_grad=True).backward(torch.ones(8)),
    "roll": lambda: long().view(1, -1).roll(-7, 1),
    "roll of all elements": lambda: long().t().roll(3),
    "unique flags": lambda: (long() > 9).unique(),
    "cat": lambda: torch.cat([long(torch.bfloat16).flatten(), long()[0], long().flatten()]),
}
if hasattr(aten, "_foreach_max"):
    REDUCTIONS["foreach_max"] = lambda x: torch._foreach_max([x[0], x])
if hasattr(aten, "_foreach_powsum"):
    REDUCTIONS["powsum"] = lambda x: aten.linalg__powsum(x, 2)
    REDUCTIONS["foreach_powsum"] = lambda x: aten._foreach_powsum([x[0], x], 2)
CASES = OTHERS | {
    f"{name} of {dtype}": lambda reduce=reduce, dtype=dtype: reduce(short(dtype))
    for name, reduce in REDUCTIONS.items()
    for dtype in (torch.float32, torch.bfloat16)
}


def wrong(value):
    if isinstance(value, bool) or value.dtype == torch.bool:
        return value ^ True
    return value * 1.1 if value.is_floating_point() else value + 1


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_correct_output_passes_and_each_wrong_output_is_an_error(name):
    op, arguments = call_in(CASES[name])
    result = call_by_name(op, arguments)
    for seed in range(3):
        verdict = check(sliced(op, arguments, result, seed))
        assert verdict.status is Status.PASS, verdict.message
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    unspecified = lookup(op).unspecified_outputs(with_defaults(op, arguments))
    for position, output in enumerate(outputs):
        if position not in unspecified and (isinstance(output, bool) or output.numel()):
            spoiled = [*outputs[:position], wrong(output), *outputs[position + 1 :]]
            call = sliced(op, arguments, spoiled if isinstance(result, list | tuple) else spoiled[0])
            assert check(call).status is Status.ERROR, position


@pytest.mark.slow
def test_every_rule_has_a_case():
    ruled = {spec.late_slicing for name, spec in defined_specs().items() if hasattr(aten, name.partition("::")[2])}
    # `buffers.split` returns nothing, and has the test below.
    assert ruled - {None, buffers.split} == {lookup(call_in(case)[0]).late_slicing for case in CASES.values()}


def fsdp_calls():
    """Yield each of FSDP's copies with the tensors that it writes."""
    pytest.importorskip("torch.distributed.fsdp._fully_shard")
    fsdp, shards = torch.ops.fsdp, [long()[0], long().flatten()]
    sizes = [len(shard) for shard in shards]
    gathered, parts = torch.zeros(2 * sum(sizes), dtype=torch.bfloat16), [torch.zeros(2, size) for size in sizes]
    if "all_gather_output" in argument_names(fsdp.all_gather_copy_in.default):
        yield lambda: fsdp.all_gather_copy_in(shards, gathered, sizes, sum(sizes), 1), [gathered]
    buffer = torch.cat(shards * 2).view(2, -1)
    yield lambda: fsdp.split_with_sizes_copy(buffer, sizes, dim=1, out=parts), parts
    yield lambda: torch.split_with_sizes_copy(buffer, sizes, 1, out=parts), parts
    scattered = torch.zeros(4, 256 + 258 * 1021)
    yield lambda: fsdp.chunk_cat([long(torch.bfloat16)[0], long(torch.bfloat16)], 0, 4, out=scattered), [scattered]


@pytest.mark.slow
def test_fsdps_copies_are_checked_in_the_buffers_that_they_write():
    for function, written in fsdp_calls():
        op, arguments = call_in(function)
        result = call_by_name(op, arguments)
        assert {check(sliced(op, arguments, result, seed)).status for seed in range(6)} == {Status.PASS}, op
        for tensor in written:
            tensor.copy_(tensor.roll(1, -1))
        assert check(sliced(op, arguments, result)).status is Status.ERROR, op


def test_a_fault_that_the_partial_results_share_shows_in_a_block():
    class WrongNorms(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {}) * 1.01 if op is norm else op(*args, **kwargs or {})

    norm = aten.linalg_vector_norm.default
    snapshot = LateSnapshot.if_needed(kernel_of(norm), {"self": short()}, MB, random.Random(0))
    with WrongNorms():
        snapshot.copy_outputs(norm(short()))
    verdict = check(snapshot.to_call(Call(str(norm))))
    assert verdict.status is Status.ERROR and verdict.message.startswith("the result for one block of output 0")


def test_terms_that_cancel_within_each_block_raise_no_false_alarm():
    rows = functional.layer_norm(long(shape=(1024, 512)) * 100, [512])
    for dtype in (torch.float32, torch.bfloat16):
        x = rows.to(dtype)
        in_another_order = x.float().t().contiguous().sum(1).cumsum(0)[-1].to(dtype)
        assert check(sliced(aten.sum.default, {"self": x}, in_another_order)).status is Status.PASS


def test_only_a_cpu_may_drift_as_torchs_cpu_norm_does():
    x, op = long(), aten.linalg_vector_norm.default
    drifted = (x.double().norm() * 0.9995).float()
    statuses = [check(sliced(op, {"self": x}, drifted, device=device)).status for device in ("cpu", "npu")]
    assert statuses == [Status.PASS, Status.ERROR]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("op", [aten.sum.default, aten.amax.default, aten.linalg_vector_norm.default], ids=str)
def test_a_value_that_is_not_finite_must_reach_the_output(op, value):
    x = short().clone()
    x[150, 7] = value
    assert check(sliced(op, {"self": x}, op(x))).status is not Status.ERROR
    assert check(sliced(op, {"self": x}, op(short()))).status is Status.ERROR


def test_a_sort_that_loses_an_element_is_an_error():
    x = long().flatten()
    values, indices = (torch.cat([each[1:], each[-1:]]) for each in x.sort())
    assert check(sliced(aten.sort.default, {"self": x}, (values, indices), seed=5)).status is Status.ERROR


def test_an_output_of_the_wrong_shape_is_never_read_out_of_range():
    with pytest.raises((NotSliceable, NotCapturable)):
        sliced(aten.cat.default, {"tensors": [long().flatten()] * 2}, long()[0])
    assert check(sliced(aten.sum.default, {"self": short()}, short().sum().view(1))).status is Status.ERROR


def test_a_reduction_of_real_size_reads_no_value_and_makes_no_large_tensor():
    logits = torch.empty(65536, 32000, dtype=torch.bfloat16, device="meta")
    for function in (logits.mean, logits.amax, lambda: functional.mse_loss(logits[:2048], logits[:2048])):
        op, arguments = call_in(function)
        rule = lookup(op).late_slicing
        call = FinishedCall(op, BoundArguments(schema_info(op), arguments), [function()], random.Random(0))
        with Recorder() as recorder:
            slices = list(rule.slices(call))
        assert recorder.largest <= 32 * MB and sum(map(stored_bytes, tensors_in(slices))) < MB


def test_repro_says_why_partial_results_give_no_script():
    with pytest.raises(MsprobeError, match="only the results for the blocks"):
        build_reproducer(sliced(aten.amax.default, {"self": short()}, short().amax() + 1), Policy())
