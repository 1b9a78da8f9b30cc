"""Quantises tensors to integers."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantization.rounding import (
    INT4_PER_WORD,
    INTEGER_DTYPES,
    quantize_rows,
    require_int8,
    round_to_integer,
)
from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, require_defaults


def dynamic_quant(
    input: Tensor,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | torch.dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[PartialOutput, PartialOutput]:
    """Quantise each token to int8, with smoothing for all rows or for each group."""
    require_defaults(quant_mode=(quant_mode, "pertoken"), dst_type_max=(dst_type_max, 0.0))
    require_int8(dst_type=dst_type)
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
    target = INTEGER_DTYPES.get(dtype)
    if target is None or (target != torch.int8 and not div_mode):  # there, int32 stands for packed int4
        raise NotModelled(f"the reference does not model `dtype` = {dtype}")
    axis = axis if div_mode else min(axis, -1)

    def along_axis(values: Tensor) -> Tensor:
        trailing = input.dim() - 1 - axis % input.dim()
        return (values if values.dim() > 1 else values.reshape(-1, *[1] * trailing)).to(input.dtype)

    term = input / along_axis(scales) if div_mode else input * along_axis(scales)
    return round_to_integer(target, term, None if zero_points is None else along_axis(zero_points))


def convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Pack each eight int4 values of a row into an int32, with the first in the lowest bits."""
    require_defaults(inner_k_tiles=(inner_k_tiles, 0))
    if weight.is_floating_point():
        raise NotModelled("the reference does not model a float `weight`, which is packed as fp4")
    nibbles = torch.unflatten(weight.long() & 15, -1, (-1, INT4_PER_WORD))
    return (nibbles << torch.arange(0, 32, 4, device=weight.device)).sum(-1).int()
