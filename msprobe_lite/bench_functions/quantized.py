"""Quantises tensors to integers, and multiplies int8 matrices."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, require_defaults

# Newer schemas pass a ScalarType as its code. The quantised types are stored as plain integers.
_INTEGERS: dict[object, torch.dtype] = {
    **dict.fromkeys([0, 13, torch.uint8, torch.quint8], torch.uint8),
    **dict.fromkeys([1, 12, torch.int8, torch.qint8], torch.int8),
    **dict.fromkeys([3, 14, torch.int32, torch.qint32], torch.int32),
}
_FLOAT16, _FLOAT32, _BFLOAT16 = 5, 6, 15

_TRUNCATED_SCALE = "the scale is truncated to its upper 19 bits"
_FULL_SCALE = "the scale is used whole"


def round_to_integer(dtype: torch.dtype, term: Tensor, offset: Tensor | None = None) -> PartialOutput:
    """Round `term + offset` and saturate it. A value within rounding error of a tie may go to either integer."""
    limits = torch.iinfo(dtype)
    shift = term.new_zeros(()) if offset is None else offset
    exact = (term + shift).double().clamp(limits.min, limits.max)
    nearest = exact.nan_to_num(0).round().to(dtype)
    # A kernel may pass through fp16 on its way to 8 bits.
    roundoff = torch.finfo(torch.float16).eps if limits.bits == 8 else 4 * torch.finfo(torch.float32).eps
    tolerance = 0.5 + roundoff * (term.abs().clamp(max=2.0**limits.bits) + shift.abs())

    def resolve_ties(got: Tensor) -> Tensor:
        if got.shape != nearest.shape or got.is_floating_point():
            return got
        near = (got.to(exact.device) - exact).abs() <= tolerance
        return torch.where(near.to(got.device), nearest.to(got), got)

    return PartialOutput(nearest, resolve_ties, ignored=exact.isnan())


def quantize_rows(values: Tensor) -> tuple[PartialOutput, Tensor]:
    """Quantise each row symmetrically to int8, and return the rows and their scales."""
    scale = values.abs().amax(-1) / 127
    return round_to_integer(torch.int8, values / scale[..., None]), scale


def dynamic_quant(
    input: Tensor,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | torch.dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[PartialOutput, Tensor]:
    """Quantise each token to int8, with smoothing for all rows or for each group."""
    require_defaults(quant_mode=(quant_mode, "pertoken"), dst_type_max=(dst_type_max, 0.0))
    if dst_type is not None and _INTEGERS.get(dst_type) != torch.int8:
        raise NotModelled(f"the reference does not model `dst_type` = {dst_type}")
    if smooth_scales is not None and group_index is not None:
        rows = torch.arange(input.shape[:-1].numel(), device=input.device)
        smooth_scales = smooth_scales[torch.searchsorted(group_index.long(), rows, right=True)].view_as(input)
    return quantize_rows(input if smooth_scales is None else input * smooth_scales)


def quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: int | torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> PartialOutput:
    """Quantise to int8, or with `div_mode` to uint8 or int32 too, for the whole tensor or along an axis."""
    target = _INTEGERS.get(dtype)
    if target is None or (target != torch.int8 and not div_mode):  # there, int32 stands for packed int4
        raise NotModelled(f"the reference does not model `dtype` = {dtype}")
    axis = axis if div_mode else min(axis, -1)

    def along_axis(values: Tensor) -> Tensor:
        trailing = input.dim() - 1 - axis % input.dim()
        return (values if values.dim() > 1 else values.reshape(-1, *[1] * trailing)).to(input.dtype)

    term = input / along_axis(scales) if div_mode else input * along_axis(scales)
    return round_to_integer(target, term, None if zero_points is None else along_axis(zero_points))


def scale_variants(arguments: dict[str, Any]) -> list[str]:
    """List both precisions of the scale, for the calls in which torch_npu packs it into a shorter float.

    The documented formula uses the full scale.
    """
    to_bfloat16 = arguments.get("output_dtype") in (_BFLOAT16, torch.bfloat16)
    return [_TRUNCATED_SCALE, _FULL_SCALE] if arguments.get("pertoken_scale") is None and not to_bfloat16 else []


def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | torch.dtype | None = None,
    *,
    variant: str = _FULL_SCALE,
) -> Tensor | PartialOutput:
    """Multiply int8 matrices to a float or to int8, with packed or plain scales for the tensor, channels or tokens."""
    if x1.dtype != torch.int8 or x2.dtype != torch.int8:
        raise NotModelled("the reference models `x1` and `x2` only in int8")
    to_int8 = output_dtype is None or _INTEGERS.get(output_dtype) == torch.int8
    to_float = output_dtype in (_FLOAT16, _FLOAT32, _BFLOAT16) or getattr(output_dtype, "is_floating_point", False)
    if not to_int8 and not to_float:
        raise NotModelled(f"the reference does not model `output_dtype` = {output_dtype}")
    if scale.numel() != scale.shape[-1] or (pertoken_scale is not None and pertoken_scale.dim() != 1):
        raise NotModelled("the reference does not model a `scale` or `pertoken_scale` by groups")
    if offset is not None and not (to_int8 and scale.is_floating_point()):
        raise NotModelled("the reference models `offset` only with a float scale and an int8 result")
    if not scale.is_floating_point():
        scale, offset = _unpack_scale(scale)
    if variant == _TRUNCATED_SCALE:
        scale = (scale.float().view(torch.int32) & -(1 << 13)).view(torch.float32).to(scale.dtype)
        offset = None if offset is None else offset.round().clamp(-256, 255)

    total = x1.double() @ x2.double()  # exact, and a GPU has no integer matmul
    if bias is not None and not bias.is_floating_point():
        total, bias = total + bias, None
    result = total.to(scale.dtype) * scale
    if pertoken_scale is not None:
        result = result * pertoken_scale[:, None]
    if bias is not None:
        result = result + bias
    return round_to_integer(torch.int8, result, offset) if to_int8 else result


def _unpack_scale(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack the result of `npu_trans_quant_param`: an fp32 scale in bits 0 to 31, and an offset in bits 37 to 45."""
    packed = packed.long()
    return packed.int().view(torch.float32).double(), (((packed >> 37) + 256) % 512 - 256).double()
