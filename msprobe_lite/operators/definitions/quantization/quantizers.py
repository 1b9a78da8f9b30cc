"""Defines the operators that only quantise."""

import torch

from msprobe_lite.bench_functions.quantization import quantizers
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import quantization
from msprobe_lite.operators.spec import OpFlag, OpKind


def _quantize_samples(make: SampleMaker) -> Samples:
    steps = make.probabilities(3).to(make.statistic_dtype) / 4
    for code in (12, 13, 14):  # qint8, quint8 and qint32
        yield Sample(9 * make.tensor(4, 3, 50), steps, make.integers(20, (3,), torch.int32), code)
    steps, zeros = make.positive(50).to(make.statistic_dtype), make.contiguous(50).to(make.statistic_dtype).round()
    yield Sample(9 * make.contiguous(6, 50), steps, zeros, 12, -1, False)


def _int4_pack_samples(make: SampleMaker) -> Samples:
    yield Sample(make.integers(8, (16, 64), torch.int32, start=-8))


def _dynamic_quant_samples(make: SampleMaker) -> Samples:
    x = make.tensor(*make.shape(1, 2), 32)
    yield Sample(x)
    yield Sample(x, smooth_scales=make.positive(32))


define(
    "npu::npu_quantize",
    reference=Reference(quantizers.quantize),
    slicing=quantization.quantize,
    sample_inputs=_quantize_samples,
)
define(
    "npu::npu_dynamic_quant",
    flags=OpFlag.ELEMENTWISE,
    error=error_model.NO_CANCELLATION,
    reference=Reference(quantizers.dynamic_quant),
    slicing=quantization.dynamic_quant,
    sample_inputs=_dynamic_quant_samples,
)
define(
    "npu::npu_convert_weight_to_int4pack",
    confirmed="op-plugin's `test_npu_convert_weight_to_int4pack.py`",
    kind=OpKind.EXACT,
    reference=Reference(quantizers.convert_weight_to_int4pack),
    slicing=quantization.int4_pack,
    sample_inputs=_int4_pack_samples,
)
