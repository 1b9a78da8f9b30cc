"""Defines the matmuls of which one or both operands are quantised."""

import torch

from msprobe_lite.bench_functions.quantization import quantized_matmul
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define
from msprobe_lite.operators.definitions.quantization.operands import (
    BFLOAT16,
    INT32,
    int4_words,
    int8,
    scales,
)
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import matmul


def _quant_matmul_samples(make: SampleMaker) -> Samples:
    batch, rows, columns = make.sizes(3)
    left, right = (make.integers(128, shape, torch.int8, start=-128) for shape in ((batch, rows, 32), (32, columns)))
    shapes = ((make.choice(1, columns),), (rows,), (batch, 1, columns))
    scale, token_scale, bias = (make.positive(*shape).to(make.statistic_dtype) / 64 for shape in shapes)
    optional = {"pertoken_scale": make.maybe(token_scale), "bias": make.maybe(bias)}
    yield Sample(left, right, scale, **optional, output_dtype=BFLOAT16)
    yield Sample(int8(make, rows, 32), right, scales(make, columns), output_dtype=INT32)


def _weight_quant_samples(make: SampleMaker) -> Samples:
    x, bias = (
        make.contiguous(5, 64),
        make.contiguous(24).to(torch.float16 if make.dtype == torch.float16 else make.statistic_dtype),
    )
    for weight, shape, group_size in (
        (int8(make, 64, 24), (1,), 0),
        (int8(make, 24, 64).T, (24,), 0),
        (int4_words(make, 24, 8).T, (1, 24), 0),
        (int4_words(make, 64, 3), (2, 24), 32),
    ):
        scale, offset = scales(make, *shape).to(make.dtype), (3 * make.contiguous(*shape)).round()
        yield Sample(x, weight, scale, make.maybe(offset), bias=make.maybe(bias), antiquant_group_size=group_size)


define(
    "npu::npu_quant_matmul",
    reference=Reference(quantized_matmul.quant_matmul, variants=quantized_matmul.scale_variants),
    slicing=matmul.quant_matmul,
    sample_inputs=_quant_matmul_samples,
)
define(
    "npu::npu_weight_quant_batchmatmul",
    confirmed="op-plugin's `test_npu_weight_quant_batchmatmul.py`",
    error=error_model.MATMUL,
    reference=Reference(quantized_matmul.weight_quant_batchmatmul),
    slicing=matmul.weight_quant_matmul,
    sample_inputs=_weight_quant_samples,
)
