"""A piece of a call must equal its slice of the whole call, be small, and be cut without a look at any value."""

import random
import re
from functools import partial

import pytest
import torch
from pieces import FOREIGN, computed, operator, pieces_of_record, prove, random_indices, recorded_pieces, verdicts_of
from slice_cases import FAMILIES, call, packed, t
from test_gpu_calls import CALLS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from msprobe_lite.bench_functions import NotModelled
from msprobe_lite.bench_functions.dropout import unpacked
from msprobe_lite.capture.snapshots import stored_bytes
from msprobe_lite.compare import check
from msprobe_lite.operators.names import family
from msprobe_lite.operators.schemas import call_by_name
from msprobe_lite.operators.slicing import cuts, positions
from msprobe_lite.operators.slicing.registry import RULES
from msprobe_lite.records.call import Blank
from msprobe_lite.records.result import Status

MB = 1 << 20
# Sequence lengths and a list's scalars are on the host even when they are tensors.
ON_HOST = ("actual_seq_qlen", "actual_seq_kvlen", "scalars")


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_piece_equals_its_slice_of_the_whole_call(name):
    for _ in range(15):
        for op, arguments, due in FAMILIES[name]():
            try:
                given, estimates = prove(op, arguments)
            except Exception as error:
                raise AssertionError(f"{op}: {error}") from error
            if name == "lists":
                given = {re.sub(r"output \d", "n", label).translate(str.maketrans("012", "nnn")) for label in given}
            assert estimates, op
            assert {label for label in due if "?" not in label} <= given <= {label.strip("?") for label in due}, op
            assert min(estimates) > 0.4, op


@pytest.mark.parametrize("name", FAMILIES)
def test_no_rule_reads_a_value(name):
    def without_values(value):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), value)

    for op, real, _ in (case for _ in range(3) for case in FAMILIES[name]()):
        arguments = {name: value if name in ON_HOST else without_values(value) for name, value in real.items()}
        result, found = without_values(computed(op, real)), cuts(op, arguments, positions(op, arguments) - 1)
        assert found, op
        for cut in found:
            indices = without_values(random_indices(cut))
            piece = cut.arguments(arguments, indices)
            assert piece.keys() >= arguments.keys()
            assert all(each is None or each.is_meta for each in tree_leaves(cut.result(result, indices)))


def test_every_rule_has_a_case_and_every_foreign_name_a_schema():
    tried = {family(str(op)) for cases in FAMILIES.values() for op, _, _ in cases()}
    tried.add("bernoulli")  # which has a test of its own
    assert {RULES[name].plans for name in tried & RULES.keys()} == {rule.plans for rule in RULES.values()}
    assert {name for name in RULES if "::" in name} == {family(name) for name in FOREIGN}


def big(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def real_size():
    logits, tokens = big(8192, 50257, dtype=torch.float32), big(8192, dtype=torch.int64)
    weights, hidden = [big(32000, 2048, dtype=torch.float32) for _ in range(4)], big(4, 2048, 2048)
    q, k, statistic = big(4, 32, 2048, 64), big(4, 4, 2048, 64), big(4, 32, 2048, 8, dtype=torch.float32)
    cache, rstd = [big(9000, 128, 1024) for _ in range(2)], big(4, 2048, 1, dtype=torch.float32)
    yield call("mm", big(8192, 32000), big(32000, 2048))
    yield call("matmul_backward", big(4, 2048, 32000), hidden, big(2048, 32000), [True, True])
    yield call("_to_copy", big(8, 1024, 50257), dtype=torch.float32)
    yield call("_log_softmax_backward_data", logits, big(8192, 50257), 1, torch.float32)
    yield call("nll_loss_forward", logits, tokens, None, 1, -100)
    yield call("nll_loss_backward", big(), logits, tokens, None, 1, -100, big())
    yield call("embedding", weights[0], tokens)
    yield call("embedding_dense_backward", big(8192, 2048, dtype=torch.float32), tokens, 32000, -1, False)
    yield call("_fused_adamw_", *([each] for each in weights), [], [big()], lr=0.1)
    yield call("npu.npu_rms_norm_backward", hidden, big(4, 2048, 2048), big(2048), rstd)
    yield call("_scaled_dot_product_flash_attention_backward", q, q, k, k, q, big(4, 32, 2048, dtype=torch.float32))
    saved = {"softmax_max": statistic, "softmax_sum": statistic, "attention_in": q}
    mask = {"atten_mask": big(2048, 2048, dtype=torch.bool), "sparse_mode": 2}
    yield call("npu.npu_fusion_attention_grad", q, k, k, q, 32, "BNSD", **saved, **mask)
    paging = {"block_table": big(64, 40, dtype=torch.int32), "actual_seq_lengths_kv": [4000] * 64}
    yield call(
        "npu.npu_fused_infer_attention_score", big(64, 1, 4096), *cache, **paging, num_heads=32, num_key_value_heads=8
    )
    written = big(8192, 8, 128), big(8192, 8, 128), *(each.view(9000, 128, 8, 128) for each in cache)
    yield call("atb._npu_reshape_and_cache", *written, tokens)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        made = [] if op.is_view else [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.largest = max([self.largest, *map(stored_bytes, made)])
        return result


@pytest.mark.parametrize(
    ("op", "arguments", "_"), list(real_size()), ids=lambda value: str(value)[:48] if hasattr(value, "tags") else ""
)
def test_calls_of_real_size_give_small_pieces_without_large_temporaries(op, arguments, _):
    found = cuts(op, arguments)
    assert found
    for cut in found:
        counts = cut.counts_within(4 * MB)
        indices = {axis: big(count, dtype=torch.int64) for axis, count in counts.items() if count < cut.axes[axis]}
        with Allocations() as allocations:
            piece = cut.arguments(arguments, indices)
        inputs = {id(each): stored_bytes(each) for each in tree_leaves(piece) if isinstance(each, torch.Tensor)}
        assert max(allocations.largest, sum(inputs.values())) <= cut.nbytes(counts) <= 8.1 * MB


def test_the_budget_is_used_and_kept():
    (cut,) = cuts(*call("bmm", big(6, 4096, 512), big(6, 512, 9000))[:2])
    for limit in (MB // 8, MB, 16 * MB):
        counts = cut.counts_within(limit)
        assert 0.85 * limit < cut.nbytes(counts) <= limit
        assert counts["batch0"] == 6 and 0.3 < counts["row"] / counts["column"] < 3
    assert cut.counts_within(20_000) == dict.fromkeys(cut.axes, 3)
    assert cut.counts_within(1) == dict.fromkeys(cut.axes, 1)
    assert cut.counts_within(1 << 40) == cut.axes


def doubtful():
    x, shared = t(6, 6), t(4, 4)
    freed = t(4, 4)
    freed.untyped_storage().resize_(0)
    yield call("sum.dim_IntList", x, [])
    yield call("sum", x)
    yield call("roll", x, [1])
    yield call("equal", x, x)
    yield call("where", x > 0)
    yield call("addbmm_", t(1), t(2, 4, 3), t(2, 3, 5))
    yield call("relu", torch.nested.nested_tensor([t(2, 3), t(4, 3)]))
    yield call("mse_loss", x, x)
    yield call("add.Tensor", x, t(5))
    yield call("add.Tensor", t(0, 6), t(6))
    yield call("add.Tensor", x.to_sparse(), x)
    yield call("zeros_like", freed)
    yield call("copy_", x[1:], x[:-1])
    yield call("addmm_", x, x, t(6, 6))
    yield call("_foreach_add_.Scalar", [shared, shared], 1)
    yield call("_foreach_add_.List", [t(4, 4), shared], [shared, t(4, 4)])
    yield call("index.Tensor", t(6, 6, 3), [x > 0])
    yield call("nll_loss_forward", x, torch.arange(6), t(6), 1, -100)
    yield call("_scaled_mm", t(4, 256), t(256, 256), t(4, 2), t(2, 2))
    yield call("npu.npu_dropout_backward", t(8, 5), packed(t(8, 5) > 0), 0.5)
    yield call("npu.npu_fusion_attention", *[t(2, 2, 4, 4)] * 3, 2, "BNSD", dropout_mask=t(8).byte())
    yield call("linalg_inv", t(3, 4, 4))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_what_is_in_doubt_is_not_cut():
    assert [str(op) for op, arguments, _ in doubtful() if cuts(op, arguments)] == []


def test_a_piece_is_new_and_keeps_what_is_shared_and_expanded():
    x = t(6, 5)
    op, arguments, _ = call("addcmul_", x, x.view_as(x), t(1, 5).expand(6, 5))
    (cut,), indices, memo = cuts(op, arguments), {"axis0": torch.tensor([4, 1])}, {}
    before = cut.arguments(arguments, indices)
    kept = before["self"].clone()
    result = call_by_name(op, arguments)
    assert before["self"] is before["tensor1"] and torch.equal(before["self"], kept)
    assert before["tensor2"].shape == (2, 5) and before["tensor2"].stride(0) == 0
    assert cut.arguments(arguments, indices, memo)["self"] is cut.result(result, indices, memo)


def test_a_result_of_the_wrong_shape_is_not_indexed():
    (cut,) = cuts(*call("mm", t(6, 3), t(3, 5))[:2])
    blank = cut.result(t(4, 5), {"row": torch.tensor([5])})
    assert (type(blank), blank.shape) == (Blank, (4, 5))


def test_fp8_is_gathered_bit_for_bit():
    x = t(6, 4).to(torch.float8_e4m3fn)
    (cut,) = cuts(operator("clone"), {"self": x})
    assert torch.equal(cut.arguments({"self": x}, {"axis0": torch.tensor([5, 0])})["self"].float(), x.float()[[5, 0]])


@pytest.mark.parametrize("pack", [packed, torch.clone])
def test_a_dropout_mask_is_cut_as_its_output_is(pack):
    x, mask = t(7, 24), t(7, 24) > 0
    (cut,) = cuts(*call("native_dropout", x, 0.5, True)[:2])
    output, own = cut.result((x * mask, pack(mask)), {"axis0": torch.tensor([6, 2]), "axis1": torch.tensor([2, 0])})
    assert output.shape == (2, 16) and torch.equal(unpacked(own, output.shape), output != 0)


def test_a_piece_of_a_cache_write_is_as_unspecified_as_the_call():
    twice, key = torch.tensor([5, 2, 5]), t(3, 2, 4)
    for op, arguments, _ in (
        call("atb._npu_reshape_and_cache", key, key, t(3, 4, 2, 4), t(3, 4, 2, 4), twice),
        call("npu.npu_scatter_nd_update", t(9, 2, 4), twice[:, None], key),
    ):
        (cut,) = cuts(op, arguments)
        with pytest.raises(NotModelled, match="twice"):
            computed(op, cut.arguments(arguments, {"token": torch.tensor([0, 1])}))


@pytest.mark.parametrize(("flags", "status"), [(True, Status.PASS), (False, Status.ERROR)])
def test_a_window_shows_whether_its_infinity_was_flagged(flags, status):
    grads = [torch.full((64, 8), torch.inf)]
    op, arguments, _ = call("_amp_foreach_non_finite_check_and_unscale_", grads, torch.zeros(1), torch.ones(1))

    def kernel():
        arguments["found_inf"].fill_(flags)

    (piece,) = recorded_pieces(op, arguments, 512, kernel)
    assert {each.label: each.status for each in check(piece).outputs}["found_inf"] is status


@pytest.mark.parametrize(("chance", "status"), [(0.9, Status.PASS), (0.8, Status.ERROR)])
def test_a_window_of_a_draw_is_judged_by_its_distribution(chance, status):
    op, arguments, _ = call("bernoulli_.float", torch.zeros(400, 300), 0.9)
    (piece,) = recorded_pieces(op, arguments, MB // 8, lambda: arguments["self"].bernoulli_(chance))
    assert piece.result.values.numel() < 20_000 and check(piece).status is status


def rewritten(dtype):
    """Calls whose pieces hold tensors that were computed, and not only gathered."""
    scores, target = torch.randn(700, 90).to(dtype), torch.randint(90, (700,))
    yield call("mse_loss_backward", torch.tensor(3.0, dtype=dtype), scores, torch.randn_like(scores), 1)
    yield call("nll_loss_forward", scores.log_softmax(1), target, None, 1, 5)
    yield call("embedding_dense_backward", scores, target, 200, 5, False)
    yield call("embedding", scores, target)
    yield call("native_dropout", scores.view(-1, 40), 0.3, True)
    yield call("npu.npu_cross_entropy_loss_backward", torch.tensor([3.0], dtype=dtype), scores.log_softmax(1), target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("gain", "status"), [(1, Status.PASS), (1.1, Status.ERROR)])
def test_a_rewritten_piece_is_judged_as_its_call_would_be(dtype, gain, status):
    def kernel(op, arguments):
        if op.namespace == "aten":
            result = call_by_name(op, arguments)
        else:
            result = computed(op, arguments | {name: arguments[name].float() for name in ("grad_loss", "log_prob")})
            result = result.to(dtype)
        return (result[0] * gain, *result[1:]) if isinstance(result, tuple) else result * gain

    for op, arguments, _ in rewritten(dtype):
        (piece,) = recorded_pieces(op, arguments, 40_000, partial(kernel, op, arguments))
        assert max(output.status for output in verdicts_of(piece)) is status, op


def test_pieces_of_calls_recorded_on_a_gpu_raise_no_false_alarm():
    pieces = [
        piece
        for recorded in CALLS
        for most in (1, 3)
        for piece in pieces_of_record(recorded, lambda cut, most=most: {a: min(n, most) for a, n in cut.axes.items()})
    ]
    doubts = [(piece.op, each.message) for piece in pieces for each in verdicts_of(piece) if each.status > Status.PASS]
    assert len(pieces) > 200
    assert [doubt for doubt in doubts if "explained by TF32" not in doubt[1]] == []
