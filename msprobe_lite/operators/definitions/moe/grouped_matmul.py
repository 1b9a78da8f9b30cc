"""Defines the matmuls that give each expert its own rows. The rows that belong to no group are not written."""

from functools import partial
from typing import Any

import torch

from msprobe_lite.bench_functions.moe import grouped_matmul
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.definitions.quantization.operands import (
    INT32,
    int4_words,
    int8,
    output_code,
    packed_scales,
    scales,
)
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules.moe import groups
from msprobe_lite.operators.spec import OpFlag

# The ends of four groups of nine rows. One is empty.
_ENDS = (2, 2, 8, 9)


def _grouped_matmul_samples(make: SampleMaker) -> Samples:
    x, weight, bias = make.tensor(7, 8), make.tensor(3, 8, 5), make.tensor(3, 5)
    # The same three groups as ends, as sizes, and as rows of number and size.
    for kind, listed_groups in enumerate([[2, 2, 7], [2, 0, 5], [[0, 2], [2, 5], [1, 0]]]):
        grouping = {"group_list": torch.tensor(listed_groups), "group_list_type": kind}
        yield Sample([x], [weight], bias=[bias], **grouping, split_item=3, group_type=0)
    yield Sample([x.T], [make.tensor(7, 5)], group_list=torch.tensor([2, 2, 7]), split_item=3, group_type=2)
    listed = {"bias": list(bias), "group_list": [2, 2, 7]}
    yield Sample([x], list(weight), **listed, split_item=2, group_type=-1).unsliceable()
    yield Sample([x], list(weight), **listed, split_item=1).unsliceable()
    yield Sample([x, make.tensor(3, 5, 16)], [make.tensor(8, 3), make.tensor(16, 2)], group_type=-1).unsliceable()
    yield Sample([x, x[:2]], list(weight[:2]), split_item=2).unsliceable()
    yield from _quantized_samples(make)


def _quantized_samples(make: SampleMaker) -> Samples:
    x, weight = int8(make, 9, 64), int8(make, 4, 64, 32)
    grouping: dict[str, Any] = {"group_list": torch.tensor(_ENDS), "split_item": 2, "group_type": 0}
    scale = scales(make, 4, 32).to(make.dtype if make.dtype == torch.bfloat16 else make.statistic_dtype)
    by_token: dict[str, Any] = {"per_token_scale": [scales(make, 9)], "output_dtype": output_code(make)}
    bias = [make.integers(9_000, (4, 32), torch.int32)]
    yield Sample([x], [weight], scale=[scale], bias=make.maybe(bias), **by_token, **grouping)
    yield Sample([x], [each.clone() for each in weight], scale=[each.clone() for each in scale], **by_token, **grouping)
    yield Sample([x], [weight], output_dtype=INT32, **grouping)
    yield Sample([x], [weight], scale=[packed_scales(make, 4, 32)], bias=bias, **grouping)
    for packed, shape in ((weight, (4, 32)), (int4_words(make, 4, 64, 4), (4, 2, 32))):
        steps, offset = scales(make, *shape).to(make.dtype), (3 * make.contiguous(*shape)).round()
        yield Sample([make.contiguous(9, 64)], [packed], antiquant_scale=[steps], antiquant_offset=[offset], **grouping)


def _add_samples(make: SampleMaker) -> Samples:
    for shape in ((4, 16, 32), (64, 32)):
        total = make.contiguous(*shape).to(make.statistic_dtype)
        yield Sample(total, make.contiguous(9, 16), make.contiguous(9, 32), torch.tensor(_ENDS))


def _swiglu_operands(make: SampleMaker) -> dict[str, Any]:
    return {
        "x": int8(make, 9, 64),
        "weight": int8(make, 4, 64, 128),
        "weight_scale": scales(make, 4, 128) / 2,
        "x_scale": scales(make, 9),
        "group_list": torch.tensor(_ENDS),
    }


def _swiglu_samples(make: SampleMaker, *, clips: bool = True) -> Samples:
    yield Sample(**_swiglu_operands(make))
    if clips:
        yield Sample(**_swiglu_operands(make), swiglu_limit=1.0)


def _swiglu_list_samples(make: SampleMaker) -> Samples:
    for sample in _swiglu_samples(make):
        lists = {name: [each.clone() for each in sample.kwargs[name]] for name in ("weight", "weight_scale")}
        yield Sample(**sample.kwargs | lists)


def _swiglu_v2_samples(make: SampleMaker, *, clips: bool = True) -> Samples:
    for sample in _swiglu_samples(make, clips=clips):
        operands = sample.kwargs | {name: [sample.kwargs[name]] for name in ("weight", "weight_scale")}
        yield Sample(**operands)
        yield Sample(**operands | {"group_list": torch.tensor([2, 0, 6, 1])}, group_list_type=1)


define(
    "npu::npu_grouped_matmul",
    confirmed="op-plugin's `test_npu_grouped_matmul.py`",
    flags=OpFlag.UNWRITTEN_GAPS | OpFlag.RETURNS_LIST,
    error=error_model.MATMUL,
    reference=Reference(grouped_matmul.grouped_matmul, variants=grouped_matmul.scale_variants),
    slicing=groups.grouped_matmul,
    sample_inputs=_grouped_matmul_samples,
)
define(
    "npu::npu_grouped_matmul_add_",
    confirmed="op-plugin's `test_npu_grouped_matmul_add.py`",
    error=error_model.MATMUL,
    reference=Reference(grouped_matmul.grouped_matmul_add_, writes={"input", "self"}),
    slicing=groups.grouped_matmul_add,
    sample_inputs=_add_samples,
)

_WITH_SWIGLU: dict[str, Any] = {"flags": OpFlag.UNWRITTEN_GAPS, "slicing": groups.grouped_matmul_swiglu_quant}
# The third output is an offset, which these never compute.
_FIRST_VERSION: dict[str, Any] = _WITH_SWIGLU | {
    "reference": Reference(grouped_matmul.grouped_matmul_swiglu_quant),
    "unspecified": (2,),
}
_FIRST_SCHEMA = (
    "(Tensor x, {0} weight, {0} weight_scale, Tensor x_scale, Tensor group_list, *, Tensor? bias=None, "
    "Tensor? offset=None, float swiglu_limit=0.0) -> (Tensor output, Tensor output_scale, Tensor output_offset)"
)
define(
    "npu::npu_grouped_matmul_swiglu_quant",
    confirmed="op-plugin's `test_npu_grouped_matmul_swiglu_quant.py`",
    **_FIRST_VERSION,
    sample_inputs=partial(_swiglu_samples, clips=False),
)
define_each(
    "_C_ascend::grouped_matmul_swiglu_quant",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz",
    schema=_FIRST_SCHEMA.format("Tensor"),
    **_FIRST_VERSION,
    sample_inputs=_swiglu_samples,
)
define(
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list",
    confirmed="vllm-ascend's `test_gmm_swiglu_quant_weight_nz_tensor_list.py`",
    schema=_FIRST_SCHEMA.format("Tensor[]"),
    **_FIRST_VERSION,
    sample_inputs=_swiglu_list_samples,
)
define(
    "npu::npu_grouped_matmul_swiglu_quant_v2",
    confirmed="op-plugin's `test_npu_grouped_matmul_swiglu_quant_v2.py`",
    **_WITH_SWIGLU,
    reference=Reference(grouped_matmul.grouped_matmul_swiglu_quant_v2),
    sample_inputs=partial(_swiglu_v2_samples, clips=False),
)
define(
    "_C_ascend::grouped_matmul_swiglu_quant_v2",
    schema=(
        "(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale, Tensor group_list, "
        "Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, Tensor? bias=None, int? dequant_mode=0, "
        "int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=0, bool transpose_weight=False, "
        "int group_list_type=0, int[2] tuning_config=[], float swiglu_limit=0.0) "
        "-> (Tensor output, Tensor output_scale)"
    ),
    **_WITH_SWIGLU,
    reference=Reference(grouped_matmul.clipped_grouped_matmul_swiglu_quant_v2),
    sample_inputs=_swiglu_v2_samples,
)
