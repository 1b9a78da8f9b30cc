"""Defines the operators that quantise blocks of values, most of them for the Ascend 950."""

from functools import partial

import torch

from msprobe_lite.bench_functions.quantization import block_quantizers
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules import quantization

# The codes by which torch_npu names the small floats.
_E5M2, _E4M3, _E2M1, _E1M2 = 291, 292, 296, 297


def _rstd_unless_training(arguments: Arguments) -> tuple[int, ...]:
    inputs = [arguments[name] for name in ("x", "x1", "x2") if name in arguments]
    return () if all(getattr(each, "requires_grad", False) for each in inputs) else (1 + len(inputs),)


def _values(make: SampleMaker, *shape: int) -> torch.Tensor:
    """Return values of several orders of magnitude."""
    return make.contiguous(*shape) * (2 * make.contiguous(*shape)).exp2()


def _mx_samples(make: SampleMaker) -> Samples:
    for dst_type, round_mode in ((_E4M3, "rint"), (_E2M1, "rint"), (_E2M1, "floor"), (_E1M2, "round")):
        yield Sample(_values(make, 3, 128), dst_type=dst_type, round_mode=round_mode)
    yield Sample(_values(make, 2, 3, 80), dst_type=_E5M2, scale_alg=1)
    yield Sample(_values(make, 128, 6), axis=0, dst_type=_E2M1)


def _tile_samples(make: SampleMaker) -> Samples:
    yield Sample(_values(make, 128, 64), dst_type=_E4M3)
    yield Sample(_values(make, 2, 40, 96), dst_type=_E2M1)


def _grouped_samples(make: SampleMaker) -> Samples:
    for dst_type, scale_alg in ((_E5M2, 0), (_E4M3, 1)):
        ends = torch.tensor([20, 20, 120, 150], dtype=torch.int32)
        yield Sample(_values(make, 150, 8), ends, dst_type=dst_type, scale_alg=scale_alg)


def _dual_level_samples(make: SampleMaker) -> Samples:
    yield Sample(_values(make, 3, 1024))
    yield Sample(_values(make, 3, 640), smooth_scale=make.positive(640))


def _norm_samples(make: SampleMaker, inputs: int = 1) -> Samples:
    for dst_type, beta in ((_E4M3, None), (_E2M1, make.contiguous(96))):
        operands = (make.contiguous(5, 96) for _ in range(inputs))
        yield Sample(*operands, make.contiguous(96), beta=beta, dst_type=dst_type)


def _block_samples(make: SampleMaker) -> Samples:
    yield Sample(_values(make, 3, 256))
    yield Sample(_values(make, 130, 256), dst_type=_E4M3, row_block_size=128)


define(
    "npu::npu_dynamic_mx_quant",
    confirmed="CANN's `dynamic_mx_quant/tests/assets/golden.py`",
    reference=Reference(block_quantizers.mx_quant),
    slicing=quantization.mx_quant,
    sample_inputs=_mx_samples,
)
define(
    "npu::npu_dynamic_mx_quant_with_dual_axis",
    confirmed="CANN's `dynamic_mx_quant_with_dual_axis/tests/assets/golden.py`",
    reference=Reference(block_quantizers.mx_quant_with_dual_axis),
    slicing=quantization.mx_quant_of_tiles,
    sample_inputs=_tile_samples,
)
define(
    "npu::npu_grouped_dynamic_mx_quant",
    confirmed="CANN's `grouped_dynamic_mx_quant/tests/assets/golden.py`",
    reference=Reference(block_quantizers.grouped_mx_quant),
    slicing=quantization.grouped_mx_quant,
    sample_inputs=_grouped_samples,
)
define(
    "npu::npu_dynamic_block_mx_quant",
    confirmed="CANN's `dynamic_block_mx_quant/tests/assets/golden.py`",
    reference=Reference(block_quantizers.block_mx_quant),
    slicing=quantization.mx_quant_of_tiles,
    sample_inputs=_tile_samples,
)
define(
    "npu::npu_dynamic_dual_level_mx_quant",
    confirmed="op-plugin's `test_npu_dynamic_dual_level_mx_quant.py`",
    reference=Reference(block_quantizers.dual_level_mx_quant),
    slicing=quantization.dual_level_mx_quant,
    sample_inputs=_dual_level_samples,
)
define(
    "npu::npu_rms_norm_dynamic_mx_quant",
    reference=Reference(block_quantizers.rms_norm_mx_quant),
    slicing=quantization.norm_mx_quant,
    unspecified=_rstd_unless_training,
    sample_inputs=_norm_samples,
)
define(
    "npu::npu_add_rms_norm_dynamic_mx_quant",
    reference=Reference(block_quantizers.add_rms_norm_mx_quant),
    slicing=quantization.norm_mx_quant,
    unspecified=_rstd_unless_training,
    sample_inputs=partial(_norm_samples, inputs=2),
)
define(
    "npu::npu_dynamic_block_quant",
    confirmed="CANN's `dynamic_block_quant/tests/assets/golden.py`",
    reference=Reference(block_quantizers.block_quant),
    slicing=quantization.block_quant,
    sample_inputs=_block_samples,
)
