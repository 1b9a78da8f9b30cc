"""Defines the steps before and after latent attention."""

from functools import partial

from msprobe_lite.bench_functions.serving import latent
from msprobe_lite.operators import error_model
from msprobe_lite.operators.attention.paging import SlotWrites
from msprobe_lite.operators.define import define
from msprobe_lite.operators.definitions.serving.rope import tables
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.serving import latent as latent_slicing
from msprobe_lite.operators.spec import Amplifier, OpFlag

# The kernels take only DeepSeek's widths.
_LATENT, _ROPE = 512, 64


def _rmsnorm_rope_cache_samples(make: SampleMaker) -> Samples:
    for mode, batch, length in (("PA", 4, 1), ("PA_NZ", 1, 3)):
        slots = make.permutation(3 * 16)[: batch * length]
        slots[0] = -1  # a padding token
        inputs = make.contiguous(batch, 1, length, _LATENT + _ROPE), make.contiguous(_LATENT)
        caches = (make.contiguous(3, 16, 1, width) for width in (_ROPE, _LATENT))
        options = {"cache_mode": mode, "is_output_kv": mode == "PA"}
        yield Sample(*inputs, *tables(make, batch, 1, length, _ROPE), slots, *caches, **options)


def _transposed_matmul_samples(make: SampleMaker) -> Samples:
    rows, weight = make.choice(3, 5), make.contiguous(4, 32, 16)
    yield Sample(make.contiguous(4, rows, 32), weight, perm_y=[1, 0, 2])
    yield Sample(make.contiguous(rows, 4, 32), weight, perm_x1=[1, 0, 2], perm_x2=[0, 1, 2], perm_y=[1, 0, 2])
    yield Sample(make.contiguous(4, rows, 32), weight, batch_split_factor=2).unsliceable()


def _matmul_into_samples(make: SampleMaker) -> Samples:
    rows, heads = make.sizes(2)
    yield Sample(make.contiguous(rows, heads, 32), make.contiguous(heads, 32, 16), make.contiguous(rows, heads, 16))


def _merge_samples(make: SampleMaker) -> Samples:
    for update_type in (0, 1):
        parts, rows = make.sizes(2)
        logsumexps = [make.contiguous(rows).to(make.statistic_dtype) for _ in range(parts)]
        yield Sample(logsumexps, [make.contiguous(rows, 16) for _ in range(parts)], update_type)


_LATENT_WRITES = SlotWrites(
    slots="index",
    caches=("k_cache", "ckv_cache"),
    applies=lambda arguments: arguments.get("cache_mode") in latent.PAGED_MODES,
)
define(
    "npu::npu_kv_rmsnorm_rope_cache",
    reference=Reference(latent.kv_rmsnorm_rope_cache, writes={"k_cache", "ckv_cache"}),
    paging=_LATENT_WRITES,
    slicing=partial(latent_slicing.rmsnorm_rope_cache, writes=_LATENT_WRITES),
    unspecified=lambda arguments: () if arguments.get("is_output_kv") else (2, 3),
    # The caches hold whatever earlier calls have left there.
    flags=OpFlag.UNWRITTEN_GAPS,
    sample_inputs=_rmsnorm_rope_cache_samples,
    confirmed="op-plugin's `test_npu_kv_rms_norm_rope_cache.py`",
)
define(
    "npu::npu_transpose_batchmatmul",
    error=error_model.MATMUL,
    reference=Reference(latent.transpose_batchmatmul),
    slicing=latent_slicing.transposed_matmul,
    sample_inputs=_transposed_matmul_samples,
    confirmed="op-plugin's `test_npu_transpose_batchmatmul.py`",
)
_MATMUL_INTO = "(Tensor tensor_a, Tensor tensor_b, Tensor tensor_c, str? format_mode=None, str? quant_mode=None) -> ()"
define(
    "_C_ascend::batch_matmul_transpose",
    schema=_MATMUL_INTO,
    error=error_model.MATMUL,
    reference=Reference(latent.batch_matmul_transpose, writes={"tensor_c"}),
    slicing=latent_slicing.matmul_into,
    sample_inputs=_matmul_into_samples,
    confirmed="vllm-ascend's `test_batch_matmul_transpose.py`",
)
# sgl-kernel-npu defines its operators in torch_npu's namespace.
define("npu::batch_matmul_transpose", like="_C_ascend::batch_matmul_transpose", schema=_MATMUL_INTO)
define(
    "npu::npu_attention_update",
    flags=OpFlag.ATTENTION | OpFlag.UNWRITTEN_GAPS,
    amplifies=Amplifier.SOFTMAX,
    screened_outputs=1,
    reference=Reference(latent.attention_update),
    slicing=latent_slicing.merged_parts,
    sample_inputs=_merge_samples,
    confirmed="op-plugin's `test_npu_attention_update.py`",
)
