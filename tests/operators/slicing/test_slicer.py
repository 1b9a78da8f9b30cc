"""Tests the `Slicer`: a slice stays within its budget, is refused when in doubt, and is checked like the whole call.

tests/operators/test_specs.py compares the slices of every operator with its whole call.
"""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers.gpu_calls import CALLS
from helpers.references import pack_mask
from helpers.samples import overloads, run_reference
from helpers.slices import (
    assert_slice_matches,
    equal_nan,
    labelled_outputs,
    random_indices,
    random_position,
    slicers_of,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from msprobe_lite.bench_functions.dropout import unpack_mask
from msprobe_lite.bench_functions.results import NotModelled
from msprobe_lite.capture.snapshot.host_copy import snapshot_of, stored_bytes
from msprobe_lite.capture.snapshot.sliced import SlicedSnapshot
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.schema import bind_arguments, call_by_name
from msprobe_lite.operators.slicing.plan import SlicePlan
from msprobe_lite.operators.slicing.slicer import slicers_for
from msprobe_lite.records.call import Call, TensorLayout, TensorSnapshot
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves, map_leaves

MB = 1 << 20


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def call(name, *args, **kwargs):
    """Return an operator and its arguments by name. `name` is as `mm`, `add_.Tensor` or `npu.npu_linear`."""
    path = name if name.startswith(("npu.", "atb.")) else f"aten.{name}"
    (op,) = overloads(path if path.count(".") == 2 else f"{path}.default")
    return op, bind_arguments(op, args, kwargs)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def capture_slices(op, arguments, budget, run):
    """Call `run` once, and return one slice for each slicer, as a call of its own."""
    shares = [(slicer, budget) for slicer in slicers_of(op, arguments, random_position(op, arguments))]
    snapshot = SlicedSnapshot(shares, arguments, 1 << 30, random.Random(0), torch.device("cpu"))
    snapshot.copy_outputs(run(), None)
    slices = snapshot.to_call(Call(str(op))).slices
    return [Call(str(op), arguments=each.arguments, result=each.result, mutated=each.mutated) for each in slices]


def slices_of_recorded(recorded, most):
    """Yield the slices, of at most `most` indices an axis, that a client could have sent for a recorded call."""
    (op,), live = overloads(recorded.op), {}

    def to_tensor(value):
        return live.setdefault(value, value.tensor()) if isinstance(value, TensorSnapshot) else value

    final = {
        value: recorded.mutated.get(label, value)
        for label, value in leaves(recorded.arguments)
        if isinstance(value, TensorSnapshot)
    }
    before, result = map_leaves(to_tensor, recorded.arguments), map_leaves(to_tensor, recorded.result)
    after = map_leaves(
        lambda value: to_tensor(final[value]) if isinstance(value, TensorSnapshot) else value, recorded.arguments
    )
    for slicer in slicers_of(op, before, random_position(op, before)):
        indices = random_indices(slicer, {axis: min(length, most) for axis, length in slicer.axes.items()})
        cache, snapshots = {}, {}

        def to_snapshot(value, snapshots=snapshots):
            if not torch.is_tensor(value):
                return value
            snapshot = replace(snapshot_of(value), device=recorded.device.type, storage=len(snapshots))
            return snapshots.setdefault(id(value), (value, snapshot))[1]

        arguments = map_leaves(to_snapshot, slicer.slice_arguments(before, indices))
        later = dict(leaves(map_leaves(to_snapshot, slicer.slice_arguments(after, indices, cache))))
        mutated = {
            label: later[label]
            for label, value in leaves(arguments)
            if isinstance(value, TensorSnapshot) and not equal_nan(value.values, later[label].values)
        }
        outputs = map_leaves(to_snapshot, slicer.slice_result(result, indices, cache))
        yield replace(recorded, arguments=arguments, result=outputs, mutated=mutated, previous_draw=None)


def verdicts_of(sliced):
    """Return the verdicts of the outputs that a slice produces."""
    result = check(sliced)
    absent = {label for label, value in labelled_outputs(sliced.result).items() if value is None}
    assert result.outputs, result.message
    return [output for output in result.outputs if output.label not in absent]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def real_size_calls():
    logits, tokens = meta(8192, 50257, dtype=torch.float32), meta(8192, dtype=torch.int64)
    weights, hidden = [meta(32000, 2048, dtype=torch.float32) for _ in range(4)], meta(4, 2048, 2048)
    q, k, statistic = meta(4, 32, 2048, 64), meta(4, 4, 2048, 64), meta(4, 32, 2048, 8, dtype=torch.float32)
    cache, rstd = [meta(9000, 128, 1024) for _ in range(2)], meta(4, 2048, 1, dtype=torch.float32)
    yield call("mm", meta(8192, 32000), meta(32000, 2048))
    yield call("matmul_backward", meta(4, 2048, 32000), hidden, meta(2048, 32000), [True, True])
    yield call("_to_copy", meta(8, 1024, 50257), dtype=torch.float32)
    yield call("_log_softmax_backward_data", logits, meta(8192, 50257), 1, torch.float32)
    yield call("nll_loss_forward", logits, tokens, None, 1, -100)
    yield call("nll_loss_backward", meta(), logits, tokens, None, 1, -100, meta())
    yield call("embedding", weights[0], tokens)
    yield call("embedding_dense_backward", meta(8192, 2048, dtype=torch.float32), tokens, 32000, -1, False)
    yield call("_fused_adamw_", *([each] for each in weights), [], [meta()], lr=0.1)
    yield call("npu.npu_rms_norm_backward", hidden, meta(4, 2048, 2048), meta(2048), rstd)
    yield call("_scaled_dot_product_flash_attention_backward", q, q, k, k, q, meta(4, 32, 2048, dtype=torch.float32))
    saved = {"softmax_max": statistic, "softmax_sum": statistic, "attention_in": q}
    mask = {"atten_mask": meta(2048, 2048, dtype=torch.bool), "sparse_mode": 2}
    yield call("npu.npu_fusion_attention_grad", q, k, k, q, 32, "BNSD", **saved, **mask)
    paging = {"block_table": meta(64, 40, dtype=torch.int32), "actual_seq_lengths_kv": [4000] * 64}
    yield call(
        "npu.npu_fused_infer_attention_score", meta(64, 1, 4096), *cache, **paging, num_heads=32, num_key_value_heads=8
    )
    written = meta(8192, 8, 128), meta(8192, 8, 128), *(each.view(9000, 128, 8, 128) for each in cache)
    yield call("atb._npu_reshape_and_cache", *written, tokens)
    table, lengths = meta(64, 40, dtype=torch.int32), meta(64, dtype=torch.int32)
    step, on_host = meta(64, 32, 128), torch.full((64,), 4000, dtype=torch.int32)
    yield call("atb._npu_paged_attention", step, *written[2:], 8, 32, 0.1, table, on_host, meta(64, 32, 128))
    latent, rope = (meta(9000, 128, 1, width) for width in (512, 64))
    yield call("npu.npu_gather_pa_kv_cache", latent, rope, table, lengths, meta(65536, 1, 512), meta(65536, 1, 64))
    sparse = {"block_table": table, "actual_seq_lengths_query": lengths, "actual_seq_lengths_kv": lengths}
    sparse |= {"query_rope": meta(8192, 128, 64), "key_rope": rope, "layout_query": "TND", "layout_kv": "PA_BSND"}
    chosen = meta(8192, 1, 2048, dtype=torch.int32)
    yield call("npu.npu_sparse_flash_attention", meta(8192, 128, 512), latent, latent, chosen, 0.1, **sparse)
    steps = {"beta": meta(64, 32), "actual_seq_lengths": lengths, "ssm_state_indices": lengths}
    keys = meta(64, 16, 128)
    yield call("npu.npu_recurrent_gated_delta_rule", keys, keys, step, meta(2000, 32, 128, 128), **steps)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        made = [] if op.is_view else [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.largest = max([self.largest, *map(stored_bytes, made)])
        return result


@pytest.mark.parametrize(
    ("op", "arguments"), list(real_size_calls()), ids=lambda value: str(value)[:48] if hasattr(value, "tags") else ""
)
def test_calls_of_real_size_give_small_slices_without_large_temporaries(op, arguments):
    found = slicers_of(op, arguments)
    assert found
    for slicer in found:
        counts = slicer.counts_within(4 * MB)
        indices = {axis: meta(count, dtype=torch.int64) for axis, count in counts.items() if count < slicer.axes[axis]}
        with Allocations() as allocations:
            sliced = slicer.slice_arguments(arguments, indices)
        inputs = {id(each): stored_bytes(each) for each in tree_leaves(sliced) if isinstance(each, torch.Tensor)}
        assert max(allocations.largest, sum(inputs.values())) <= slicer.nbytes(counts) <= 8.1 * MB


def test_the_budget_is_used_and_kept():
    (slicer,) = slicers_of(*call("bmm", meta(6, 4096, 512), meta(6, 512, 9000)))
    for limit in (MB // 8, MB, 16 * MB):
        counts = slicer.counts_within(limit)
        assert 0.85 * limit < slicer.nbytes(counts) <= limit
        assert counts["batch0"] == 6 and 0.3 < counts["row"] / counts["column"] < 3
    assert slicer.counts_within(20_000) == dict.fromkeys(slicer.axes, 3)
    assert slicer.counts_within(1) == dict.fromkeys(slicer.axes, 1)
    assert slicer.counts_within(1 << 40) == slicer.axes


def unsliceable_calls():
    x, shared = randn(6, 6), randn(4, 4)
    freed = randn(4, 4)
    freed.untyped_storage().resize_(0)
    yield call("sum.dim_IntList", x, [])
    yield call("sum", x)
    yield call("roll", x, [1])
    yield call("equal", x, x)
    yield call("where", x > 0)
    yield call("addbmm_", randn(1), randn(2, 4, 3), randn(2, 3, 5))
    yield call("relu", torch.nested.nested_tensor([randn(2, 3), randn(4, 3)]))
    yield call("mse_loss", x, x)
    yield call("add.Tensor", x, randn(5))
    yield call("add.Tensor", randn(0, 6), randn(6))
    yield call("add.Tensor", x.to_sparse(), x)
    yield call("zeros_like", freed)
    yield call("copy_", x[1:], x[:-1])
    yield call("addmm_", x, x, randn(6, 6))
    yield call("_foreach_add_.Scalar", [shared, shared], 1)
    yield call("_foreach_add_.List", [randn(4, 4), shared], [shared, randn(4, 4)])
    yield call("index.Tensor", randn(6, 6, 3), [None, randn(6, 3) > 0])
    yield call("nll_loss_forward", x.half(), torch.arange(6), randn(6).half(), 1, -100)
    yield call("_scaled_mm", randn(4, 256), randn(256, 256), randn(4, 2), randn(2, 2))
    yield call("npu.npu_dropout_backward", randn(8, 5), pack_mask(randn(8, 5) > 0), 0.5)
    yield call("npu.npu_fusion_attention", *[randn(2, 2, 4, 4)] * 3, 2, "BNSD", dropout_mask=randn(8).byte())
    yield call("linalg_inv", randn(3, 4, 4))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_call_that_no_rule_covers_for_certain_is_not_sliced():
    assert [str(op) for op, arguments in unsliceable_calls() if slicers_of(op, arguments)] == []


def test_a_slice_is_a_copy_that_keeps_aliases_and_broadcasts():
    x = randn(6, 5)
    op, arguments = call("addcmul_", x, x.view_as(x), randn(1, 5).expand(6, 5))
    (slicer,), indices, cache = slicers_of(op, arguments), {"axis0": torch.tensor([4, 1])}, {}
    before = slicer.slice_arguments(arguments, indices)
    kept = before["self"].clone()
    result = call_by_name(op, arguments)
    assert before["self"] is before["tensor1"] and torch.equal(before["self"], kept)
    assert before["tensor2"].shape == (2, 5) and before["tensor2"].stride(0) == 0
    assert slicer.slice_arguments(arguments, indices, cache)["self"] is slicer.slice_result(result, indices, cache)


def test_a_tagged_pointwise_operator_needs_no_definition_to_be_sliced():
    produced, _ = assert_slice_matches(*call("frexp.Tensor", randn(4, 5)), position=0, number=0)
    assert produced == {"output 0", "output 1"}


def test_a_result_of_the_wrong_shape_is_not_indexed():
    (slicer,) = slicers_of(*call("mm", randn(6, 3), randn(3, 5)))
    layout = slicer.slice_result(randn(4, 5), {"row": torch.tensor([5])})
    assert (type(layout), layout.shape) == (TensorLayout, (4, 5))


def test_fp8_is_gathered_bit_for_bit():
    x = randn(6, 4).to(torch.float8_e4m3fn)
    (slicer,) = slicers_of(torch.ops.aten.clone.default, {"self": x})
    assert torch.equal(
        slicer.slice_arguments({"self": x}, {"axis0": torch.tensor([5, 0])})["self"].float(), x.float()[[5, 0]]
    )


@pytest.mark.parametrize("pack", [pack_mask, torch.clone])
def test_a_dropout_mask_is_sliced_like_its_output(pack):
    x, mask = randn(7, 24), randn(7, 24) > 0
    (slicer,) = slicers_of(*call("native_dropout", x, 0.5, True))
    output, sliced_mask = slicer.slice_result(
        (x * mask, pack(mask)), {"axis0": torch.tensor([6, 2]), "axis1": torch.tensor([2, 0])}
    )
    assert output.shape == (2, 16) and torch.equal(unpack_mask(sliced_mask, output.shape), output != 0)


def test_a_slice_of_a_cache_write_is_as_unspecified_as_the_call():
    twice, key = torch.tensor([5, 2, 5]), randn(3, 2, 4)
    op, arguments = call("npu.npu_scatter_nd_update", randn(9, 2, 4), twice[:, None], key)
    (slicer,) = slicers_of(op, arguments)
    with pytest.raises(NotModelled, match="not specified"):
        run_reference(op, slicer.slice_arguments(arguments, {"chosen": torch.tensor([0, 1])}))


@pytest.mark.parametrize(("flags", "status"), [(True, Status.PASS), (False, Status.ERROR)])
def test_a_slice_shows_whether_its_infinity_was_flagged(flags, status):
    grads = [torch.full((64, 8), torch.inf)]
    op, arguments = call("_amp_foreach_non_finite_check_and_unscale_", grads, torch.zeros(1), torch.ones(1))

    def kernel():
        arguments["found_inf"].fill_(flags)

    (sliced,) = capture_slices(op, arguments, 512, kernel)
    assert {each.label: each.status for each in check(sliced).outputs}["found_inf"] is status


@pytest.mark.parametrize(("chance", "status"), [(0.9, Status.PASS), (0.8, Status.ERROR)])
def test_a_slice_of_a_draw_is_checked_by_its_distribution(chance, status):
    op, arguments = call("bernoulli_.float", torch.zeros(400, 300), 0.9)
    (sliced,) = capture_slices(op, arguments, MB // 8, lambda: arguments["self"].bernoulli_(chance))
    assert sliced.result.values.numel() < 20_000 and check(sliced).status is status


def calls_with_computed_inputs(dtype):
    """Yield calls whose slices hold tensors that were computed, and not only gathered."""
    scores, target = torch.randn(700, 90).to(dtype), torch.randint(90, (700,))
    yield call("mse_loss_backward", torch.tensor(3.0, dtype=dtype), scores, torch.randn_like(scores), 1)
    yield call("nll_loss_forward", scores.log_softmax(1), target, None, 1, 5)
    yield call("embedding_dense_backward", scores, target, 200, 5, False)
    yield call("embedding", scores, target)
    yield call("native_dropout", scores.view(-1, 40), 0.3, True)
    yield call("npu.npu_cross_entropy_loss_backward", torch.tensor([3.0], dtype=dtype), scores.log_softmax(1), target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("gain", "status"), [(1, Status.PASS), (1.1, Status.ERROR)])
def test_a_slice_with_computed_inputs_gets_the_verdict_of_its_call(dtype, gain, status):
    def kernel(op, arguments):
        if op.namespace == "aten":
            result = call_by_name(op, arguments)
        else:
            result = run_reference(
                op, arguments | {name: arguments[name].float() for name in ("grad_loss", "log_prob")}
            )
            result = result.to(dtype)
        return (result[0] * gain, *result[1:]) if isinstance(result, tuple) else result * gain

    for op, arguments in calls_with_computed_inputs(dtype):
        (sliced,) = capture_slices(op, arguments, 40_000, partial(kernel, op, arguments))
        assert max(output.status for output in verdicts_of(sliced)) is status, op


@pytest.mark.slow
def test_slices_of_calls_recorded_on_a_gpu_raise_no_false_alarm():
    slices = [each for recorded in CALLS for most in (1, 3) for each in slices_of_recorded(recorded, most)]
    alarms = [
        (each.op, verdict.message) for each in slices for verdict in verdicts_of(each) if verdict.status > Status.PASS
    ]
    assert len(slices) > 200
    assert [alarm for alarm in alarms if "explained by TF32" not in alarm[1]] == []


@pytest.mark.parametrize(("limit", "columns"), [(1, 1), (MB // 8, 85)])
def test_a_count_that_the_plan_gives_is_kept_whatever_the_budget(limit, columns):
    def rule(args):
        yield SlicePlan({"self": ("row",), "mat2": (None, "column")}, [("row", "column")], counts={"row": 32})

    (slicer,) = slicers_for(rule, *call("mm", meta(4096, 512), meta(512, 9000)))
    assert slicer.counts_within(limit) == {"row": 32, "column": columns}
    assert slicer.min_bytes == slicer.nbytes({"row": 32, "column": 1})


def test_an_output_that_only_a_fixed_axis_could_enlarge_does_not_raise_the_counts():
    def rule(args):
        inputs = {"self": ("batch", "row"), "mat2": ("batch",)}
        yield SlicePlan(inputs, [("batch", "row")], counts={"row": 32})

    (slicer,) = slicers_for(rule, *call("bmm", meta(8, 4096, 64), meta(8, 64, 2048)))
    assert slicer.counts_near(MB // 8, 2 * MB) == {"batch": 1, "row": 32}
