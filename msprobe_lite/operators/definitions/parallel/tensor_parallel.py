"""Defines the matmuls that are fused with the collectives of tensor parallelism."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.parallel import tensor_parallel
from msprobe_lite.operators import error_model
from msprobe_lite.operators.collectives import Collective
from msprobe_lite.operators.define import define
from msprobe_lite.operators.definitions.quantization.operands import int8, mx_operands, output_code, scales
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules.parallel import fused_collectives


def _unless_gathered(arguments: Arguments) -> tuple[int, ...]:
    return (2,) if arguments.get("gather_output", True) else (1, 2)


def _operands(make: SampleMaker, takes_fp8: bool) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    yield make.contiguous(8, 256), make.contiguous(256, 16), {}
    if takes_fp8:
        left, right, settings = mx_operands(make, 8, 256, 16)
        yield left, right, settings | {"y_dtype": output_code(make)}
    else:
        dtype = torch.float16 if make.dtype == torch.float16 else torch.bfloat16
        settings = {"x1_scale": scales(make, 8, 1), "x2_scale": scales(make, 1, 16), "output_dtype": dtype}
        yield int8(make, 8, 256), int8(make, 256, 16), settings


def _samples(make: SampleMaker, *, takes_fp8: bool = False) -> Samples:
    for left, right, settings in _operands(make, takes_fp8):
        yield Sample(left, right, "group", 1, **settings)


def _all_reduce_samples(make: SampleMaker) -> Samples:
    addends = {"bias": make.contiguous(16), "x3": make.contiguous(2, 4, 16)}
    yield Sample(make.contiguous(2, 4, 64), make.contiguous(64, 16), "group", **addends)
    by_scale = {"dequant_scale": scales(make, 16), "pertoken_scale": scales(make, 8)}
    yield Sample(int8(make, 8, 64), int8(make, 64, 16), "group", **by_scale)


define(
    "npu::npu_mm_reduce_scatter_base",
    confirmed="op-plugin's `test_mm_reduce_scatter_base.py`",
    collective=Collective("reduce_scatter", "input", shared=("input", "x2", "x1_scale", "x2_scale")),
    error=error_model.SUM_OF_RANKS,
    reference=Reference(tensor_parallel.mm_reduce_scatter),
    slicing=fused_collectives.mm_reduce_scatter,
    sample_inputs=_samples,
)
define(
    "npu::npu_quant_mm_reduce_scatter",
    confirmed="op-plugin's `test_quant_mm_reduce_scatter.py`",
    like="npu::npu_mm_reduce_scatter_base",
    unspecified=(1,),
    sample_inputs=partial(_samples, takes_fp8=True),
)
define(
    "npu::npu_all_gather_base_mm",
    confirmed="op-plugin's `test_all_gather_base_mm.py`",
    collective=Collective("all_gather", "input", shared=("input", "x1_scale")),
    error=error_model.MATMUL,
    reference=Reference(tensor_parallel.all_gather_mm),
    slicing=fused_collectives.all_gather_mm,
    unspecified=_unless_gathered,
    sample_inputs=_samples,
)
define(
    "npu::npu_all_gather_quant_mm",
    confirmed="op-plugin's `test_all_gather_quant_mm.py`",
    like="npu::npu_all_gather_base_mm",
    sample_inputs=partial(_samples, takes_fp8=True),
)
define(
    "npu::npu_mm_all_reduce_base",
    confirmed="op-plugin's `test_mm_all_reduce_base.py`",
    collective=Collective("all_reduce", "x1", shared=("x1", "x2", "bias", "x3", "dequant_scale", "pertoken_scale")),
    error=error_model.SUM_OF_RANKS,
    reference=Reference(tensor_parallel.mm_all_reduce),
    slicing=fused_collectives.mm_all_reduce,
    sample_inputs=_all_reduce_samples,
)
