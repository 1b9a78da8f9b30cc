"""Multiplies matrices of which one or both are quantised."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantization.rounding import (
    INT4_PER_WORD,
    INTEGER_DTYPES,
    round_to_integer,
    unpack_int4,
)
from msprobe_lite.bench_functions.quantization.small_floats import MX_BLOCK, MX_SCALE_CODE, mx_scaled
from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, require_defaults

_FLOAT16, _FLOAT32, _BFLOAT16 = 5, 6, 15
# The values with which these arguments of a matmul say that its scales are MX scales, or say nothing.
MX_SETTINGS: dict[str, list[Any]] = {
    "group_sizes": [[], [0, 0, 0], [1, 1, MX_BLOCK]],
    "x1_scale_dtype": [MX_SCALE_CODE],
    "x2_scale_dtype": [MX_SCALE_CODE],
}

TRUNCATED_SCALE = "the scale is truncated to its upper 19 bits"
FULL_SCALE = "the scale is used whole"


def scale_variants(arguments: dict[str, Any]) -> list[str]:
    """List both precisions of the scale, for the calls in which torch_npu packs it into a shorter float.

    The documented formula uses the full scale.
    """
    dtype = arguments.get("output_dtype")
    is_unpacked = dtype in (_BFLOAT16, torch.bfloat16) or INTEGER_DTYPES.get(dtype) == torch.int32
    return [TRUNCATED_SCALE, FULL_SCALE] if arguments.get("pertoken_scale") is None and not is_unpacked else []


def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | torch.dtype | None = None,
    *,
    variant: str = FULL_SCALE,
) -> Tensor | PartialOutput:
    """Multiply int8 matrices to a float, int8 or int32, with scales for the tensor, channels or tokens."""
    if x1.dtype != torch.int8 or x2.dtype != torch.int8:
        raise NotModelled("the reference models `x1` and `x2` only in int8")
    if scale.numel() != scale.shape[-1] or (pertoken_scale is not None and pertoken_scale.dim() != 1):
        raise NotModelled("the reference does not model a `scale` or `pertoken_scale` by groups")
    return rescale(integer_matmul(x1, x2), scale, offset, pertoken_scale, bias, output_dtype, variant)


def integer_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return the product in fp64. That is exact, and a GPU has no integer matmul."""
    return left.double() @ right.double()


def scaled_matmul(left: Tensor, right: Tensor, left_scale: Tensor | None, right_scale: Tensor | None) -> Tensor:
    """Multiply two matrices that have no scales, MX scales, or scales for the whole or for each row and column."""
    if left_scale is not None and right_scale is not None and right_scale.dim() == 3:
        return mx_scaled(left, left_scale, -1) @ mx_scaled(right, right_scale, -2)
    is_int8 = left.dtype == right.dtype == torch.int8 and right_scale is not None
    if not (is_int8 or (left.is_floating_point() and right.is_floating_point())):
        raise NotModelled("the reference models two float operands, or two int8 operands with a scale")
    product = integer_matmul(left, right) if is_int8 else left @ right
    for scale, shape in ((left_scale, (len(left), 1)), (right_scale, (1, right.shape[1]))):
        if scale is not None:
            if not scale.is_floating_point() or (scale.numel() > 1 and scale.shape not in (shape, (max(shape),))):
                raise NotModelled("the reference does not model a packed scale, or a scale for each tile")
            product = product * (scale.view(shape) if scale.numel() > 1 else scale.view(()))
    return product


def rescale(
    total: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    token_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | torch.dtype | None,
    variant: str,
) -> Tensor | PartialOutput:
    """Scale the sums of an integer matmul. An integer bias comes before the scales, a float one after."""
    if bias is not None and not bias.is_floating_point():
        total, bias = total + bias, None
    integer_dtype = torch.int8 if output_dtype is None else INTEGER_DTYPES.get(output_dtype)
    if integer_dtype == torch.int32 and offset is None and token_scale is None and bias is None:
        return total.to(torch.int32)  # the scale is not applied
    to_int8 = integer_dtype == torch.int8
    to_float = output_dtype in (_FLOAT16, _FLOAT32, _BFLOAT16) or getattr(output_dtype, "is_floating_point", False)
    if scale is None or not (to_int8 or to_float):
        raise NotModelled(f"the reference does not model `output_dtype` = {output_dtype} with these scales")
    if offset is not None and not (to_int8 and scale.is_floating_point()):
        raise NotModelled("the reference models `offset` only with a float scale and an int8 result")
    if not scale.is_floating_point():
        scale, offset = unpack_scale(scale)
    if variant == TRUNCATED_SCALE:
        scale = (scale.float().view(torch.int32) & -(1 << 13)).view(torch.float32).to(scale.dtype)
        offset = None if offset is None else offset.round().clamp(-256, 255)
    result = total.to(scale.dtype) * scale
    if token_scale is not None:
        result = result * token_scale[:, None]
    if bias is not None:
        result = result + bias
    return round_to_integer(torch.int8, result, offset) if to_int8 else result


def unpack_scale(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack the result of `npu_trans_quant_param`: an fp32 scale in bits 0 to 31, and an offset in bits 37 to 45."""
    packed = packed.long()
    return packed.int().view(torch.float32).double(), (((packed >> 37) + 256) % 512 - 256).double()


def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
) -> Tensor:
    """Multiply floats by int8 or packed int4 weights, with scales for the tensor, channels or groups, to a float."""
    require_defaults(inner_precise=(inner_precise, 0))
    output = x @ dequantize_weight(weight, x.shape[-1], antiquant_scale, antiquant_offset, antiquant_group_size)
    return output if bias is None else output + bias


def dequantize_weight(weight: Tensor, inner: int, scale: Tensor, offset: Tensor | None, group_size: int) -> Tensor:
    """Return `(weight + offset) * scale` with `inner` rows. Each row of `scale` serves `group_size` of them, or all."""
    if weight.dtype not in (torch.int8, torch.int32) or not scale.is_floating_point():
        raise NotModelled("the reference models only an int8 or int4 `weight` with a float `antiquant_scale`")
    if weight.dtype == torch.int32:
        weight = unpack_int4(weight, 0 if len(weight) * INT4_PER_WORD == inner else 1)

    def for_each_row(values: Tensor) -> Tensor:
        is_grouped = values.dim() == 2 and len(values) > 1
        return values.repeat_interleave(group_size, 0)[:inner] if is_grouped else values

    return (weight if offset is None else weight + for_each_row(offset)) * for_each_row(scale)
