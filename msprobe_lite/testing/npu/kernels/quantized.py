"""Implements W8A8: quantization, alone or fused with a norm or an activation, and the int8 matmul."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.casts import DTYPES
from msprobe_lite.testing.npu.kernels.primitives import tiled_matmul, to_fp32, unwritten
from msprobe_lite.testing.npu.kernels.vector import rms_norm
from msprobe_lite.testing.npu.registration import kernel

_INT8 = 1
# By their ScalarType codes: int8, qint8, quint8 and qint32.
_QUANTIZED_DTYPES = {_INT8: torch.int8, 12: torch.int8, 13: torch.uint8, 14: torch.int32}
_DYNAMIC = 1


def _to_integers(values: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Round to even and saturate. The vector unit reaches 8 bits only by way of fp16, and turns a NaN into 0."""
    rounded = (values.half() if dtype.itemsize == 1 else values).round().nan_to_num(0)
    return rounded.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each fp32 row in int8, and its scale."""
    largest = rows.abs().amax(-1, keepdim=True)
    return _to_integers(rows * (127 / largest)), largest.squeeze(-1) * (1 / 127)


def _scale_and_shift(values: Tensor, scales: Tensor, zero_points: Tensor | None, div_mode: bool) -> Tensor:
    scaled = values / to_fp32(scales) if div_mode else values * to_fp32(scales)
    return scaled if zero_points is None else scaled + zero_points.float()


@kernel("npu_dynamic_quant")
def dynamic_quant(input: Tensor, dst_type: int | None) -> tuple[Tensor, Tensor]:
    """Return each row in int8, and its scale."""
    if dst_type not in (None, _INT8):
        raise NotImplementedError("the simulated npu_dynamic_quant gives only int8")
    return quantize_rows(to_fp32(input))


@kernel("npu_quantize")
def quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    """Quantize with a scale and zero point for each index of an axis: one of the last two, without `div_mode`."""
    if dtype not in _QUANTIZED_DTYPES or scales.dim() != 1:
        raise NotImplementedError("the simulated npu_quantize takes flat scales, and gives 8 or 32 bits")
    axis = axis if div_mode or axis == -2 else -1
    values = _scale_and_shift(to_fp32(input).movedim(axis, -1), scales, zero_points, div_mode)
    return _to_integers(values, _QUANTIZED_DTYPES[dtype]).movedim(-1, axis).contiguous()


def _add_and_normalize(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return the normalized sum in fp32, and the sum."""
    total = to_fp32(x1) + to_fp32(x2)
    normed = rms_norm(total, gamma, epsilon)[0]
    return normed if beta is None else normed + to_fp32(beta), total.to(x1.dtype)


@kernel("npu_add_rms_norm_quant")
def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    div_mode: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalized sum in int8, an unused second result, and the sum."""
    normed, total = _add_and_normalize(x1, x2, gamma, beta, epsilon)
    return (
        _to_integers(_scale_and_shift(normed, scales1, zero_points1, div_mode)),
        unwritten(x1.shape, torch.int8),
        total,
    )


@kernel("npu_add_rms_norm_dynamic_quant")
def add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    smooth_scale1: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    output_mask: list[bool] | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the normalized sum in int8, the sum, and each row's scale. The second of each pair is unused."""
    if output_mask not in (None, [True, False]):
        raise NotImplementedError("the simulated npu_add_rms_norm_dynamic_quant has only its first output")
    normed, total = _add_and_normalize(x1, x2, gamma, beta, epsilon)
    rows, scales = quantize_rows(normed if smooth_scale1 is None else normed * to_fp32(smooth_scale1))
    return rows, unwritten((), torch.int8), total, scales, unwritten((), torch.float32)


def swiglu_of_halves(rows: Tensor, limit: float = 0.0, slope: float = 1.0, shift: float = 0.0) -> Tensor:
    """Activate the first half of each fp32 row, and multiply it by the second. A positive `limit` clamps both."""
    gate, value = rows.chunk(2, -1)
    if limit > 0:
        gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    return gate / (1 + (-slope * gate).exp()) * (value + shift)


@kernel("_C_ascend::npu_dequant_swiglu_quant")
def dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[Tensor, Tensor]:
    """Scale an int32 product, activate it, and quantize each row. In vllm-ascend, both modes split a row in halves."""
    if quant_mode != _DYNAMIC:
        raise NotImplementedError("the simulated npu_dequant_swiglu_quant quantizes only dynamically")
    rows = x.float()
    if weight_scale is not None and activation_scale is not None:
        rows = rows * weight_scale * activation_scale.view(-1, 1)
    return quantize_rows(swiglu_of_halves(rows, *((clamp_limit, glu_alpha, glu_bias) if swiglu_mode else ())))


@kernel("npu_quant_matmul")
def quant_matmul(
    x1: Tensor, x2: Tensor, scale: Tensor, pertoken_scale: Tensor | None, bias: Tensor | None, output_dtype: int | None
) -> Tensor:
    """Multiply int8 matrices in int32, and apply the scales and the bias. An int32 result is not scaled."""
    if output_dtype is None or output_dtype == _INT8 or not scale.is_floating_point():
        raise NotImplementedError("the simulated npu_quant_matmul takes a float `scale`, and does not give int8")
    total = tiled_matmul(x1.int(), x2.int())
    if bias is not None and bias.dtype == torch.int32:
        total, bias = total + bias, None
    if (dtype := DTYPES[output_dtype]) == torch.int32:
        return total
    factor = to_fp32(scale) if pertoken_scale is None else pertoken_scale[:, None] * to_fp32(scale)
    return (total * factor + (0 if bias is None else to_fp32(bias))).to(dtype)
