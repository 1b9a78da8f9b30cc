"""Defines the norms and activations that quantise their result."""

from functools import partial

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantization import quantized_norms, quantized_swiglu
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define
from msprobe_lite.operators.definitions.quantization.operands import (
    scales,
)
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import norms
from msprobe_lite.operators.slicing.rules.moe import groups
from msprobe_lite.operators.spec import OpFlag


def _norm_operands(make: SampleMaker) -> list[Tensor]:
    return [make.contiguous(6, 64), make.contiguous(6, 64), make.contiguous(64)]


def _add_rms_norm_quant_samples(make: SampleMaker) -> Samples:
    # With bf16, the scales and the zero points are bf16 too.
    dtypes = (make.dtype,) * 2 if make.dtype == torch.bfloat16 else (make.statistic_dtype, torch.int32)
    first, second = ((4 * scales(make, 64)).to(dtypes[0]) for _ in range(2))
    zeros = make.integers(9, (64,), start=-9).to(dtypes[1])
    yield Sample(*_norm_operands(make), first, None)
    yield Sample(*_norm_operands(make), first, zeros, make.contiguous(64), second, zeros.flip(0), epsilon=0.1)
    yield Sample(*_norm_operands(make), 1 / first, zeros, div_mode=False)


def _add_rms_norm_dynamic_quant_samples(make: SampleMaker) -> Samples:
    yield Sample(*_norm_operands(make), output_mask=[True, False])
    smoothing = {"smooth_scale1": make.positive(64), "smooth_scale2": make.positive(64)}
    yield Sample(*_norm_operands(make), **smoothing, beta=make.contiguous(64), epsilon=0.1)


def _dequant_swiglu_quant_samples(make: SampleMaker, *, clip_modes: tuple[int, ...]) -> Samples:
    x, dynamic = make.integers(30_000, (9, 128), torch.int32, start=-30_000), {"quant_mode": 1}
    one = {"weight_scale": scales(make, 1, 128), "activation_scale": scales(make, 9, 1)}
    yield Sample(x, **one, **dynamic, activate_left=True)
    yield Sample(
        x,
        **one,
        bias=make.integers(9_000, (128,), torch.int32),
        quant_scale=8 * scales(make, 1),
        quant_offset=make.contiguous(1).to(make.statistic_dtype),
    )
    yield Sample(make.contiguous(9, 128), **dynamic, quant_scale=64 * scales(make, 1, 64), activate_left=False)
    grouped = one | {"weight_scale": scales(make, 4, 128), "group_index": torch.tensor([2, 0, 6, 1])}
    yield Sample(x, **grouped, **dynamic, quant_scale=64 * scales(make, 4, 64), activate_left=True)
    for mode in clip_modes:
        yield Sample(x, **grouped, **dynamic, swiglu_mode=mode, clamp_limit=2.0, glu_alpha=1.702, glu_bias=1.0)


define(
    "npu::npu_add_rms_norm_quant",
    confirmed="op-plugin's `test_npu_add_rms_norm_quant.py`",
    error=error_model.QUANTIZED_NORM,
    reference=Reference(quantized_norms.add_rms_norm_quant),
    slicing=norms.quantized_norm,
    unspecified=quantized_norms.unused_quantized_outputs,
    sample_inputs=_add_rms_norm_quant_samples,
)
define(
    "npu::npu_add_rms_norm_dynamic_quant",
    confirmed="op-plugin's `test_npu_add_rms_norm_dynamic_quant.py`",
    error=error_model.QUANTIZED_NORM,
    reference=Reference(quantized_norms.add_rms_norm_dynamic_quant),
    slicing=norms.quantized_norm,
    unspecified=quantized_norms.unused_quantized_outputs,
    sample_inputs=_add_rms_norm_dynamic_quant_samples,
)

# The rows that belong to no group are not written.
define(
    "npu::npu_dequant_swiglu_quant",
    confirmed="op-plugin's `test_npu_dequant_swiglu_quant.py`",
    flags=OpFlag.UNWRITTEN_GAPS,
    reference=Reference(quantized_swiglu.dequant_swiglu_quant),
    slicing=groups.swiglu_quant,
    sample_inputs=partial(_dequant_swiglu_quant_samples, clip_modes=(1, 2)),
)
define(
    "_C_ascend::npu_dequant_swiglu_quant",
    confirmed="vllm-ascend's `test_dequant_swiglu_quant.py`",
    schema=(
        "(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, "
        "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=True, "
        "int quant_mode=0, int swiglu_mode=0, float clamp_limit=0.0, float glu_alpha=1.0, float glu_bias=0.0) "
        "-> (Tensor y, Tensor scale)"
    ),
    flags=OpFlag.UNWRITTEN_GAPS,
    reference=Reference(quantized_swiglu.dequant_swiglu_quant_of_halves),
    slicing=groups.swiglu_quant,
    sample_inputs=partial(_dequant_swiglu_quant_samples, clip_modes=(1,)),
)
