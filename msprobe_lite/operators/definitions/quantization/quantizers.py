"""Defines the operators that only quantise."""

import torch

from msprobe_lite.bench_functions.quantization import quantizers
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import quantization
from msprobe_lite.operators.spec import OpFlag


def _quantize_samples(make: SampleMaker) -> Samples:
    steps = make.probabilities(3).to(make.statistic_dtype) / 4
    for code in (12, 13, 14):  # qint8, quint8 and qint32
        yield Sample(9 * make.tensor(4, 3, 50), steps, make.integers(20, (3,), torch.int32), code)


def _dynamic_quant_samples(make: SampleMaker) -> Samples:
    x = make.tensor(*make.shape(1, 2), 32)
    yield Sample(x)
    yield Sample(x, smooth_scales=make.positive(32))


define("npu::npu_quantize", reference=Reference(quantizers.quantize), sample_inputs=_quantize_samples)
define(
    "npu::npu_dynamic_quant",
    flags=OpFlag.ELEMENTWISE,
    error=error_model.NO_CANCELLATION,
    reference=Reference(quantizers.dynamic_quant),
    slicing=quantization.dynamic_quant,
    sample_inputs=_dynamic_quant_samples,
)
