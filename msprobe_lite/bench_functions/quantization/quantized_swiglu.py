"""Computes SwiGLUs that quantise their result."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.activations import clipped_gate, gate_and_value
from msprobe_lite.bench_functions.quantization.rounding import quantize_rows, require_int8, round_to_integer
from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, Unspecified, leading_rows, require_defaults

_Quantized = tuple[PartialOutput, PartialOutput | Unspecified]
# The values of `swiglu_mode`.
_PLAIN, _CLIPPED_INTERLEAVED, _CLIPPED_HALVES = 0, 1, 2


def dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: int | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> _Quantized:
    """Scale int32 sums, apply a plain or clipped SwiGLU, and quantise to int8. Each group has its own scales."""
    require_int8(dst_type=dst_type)
    require_defaults(round_mode=(round_mode, 0), activate_dim=(activate_dim, -1))
    if swiglu_mode not in (_PLAIN, _CLIPPED_INTERLEAVED, _CLIPPED_HALVES):
        raise NotModelled(f"the reference does not model `swiglu_mode` = {swiglu_mode}")
    if group_index is not None and (x.dim() != 2 or group_index.dim() != 1 or bias is not None):
        raise NotModelled("the reference models `group_index` only as the counts of a matrix's rows, without `bias`")
    groups = None if group_index is None else group_of_each_row(group_index, len(x))
    rows = x if groups is None else x[: len(groups)]

    def by_row(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        return values.flatten() if group_index is None else values.reshape(len(group_index), -1)[groups]

    if activation_scale is not None:
        activation_scale = activation_scale.reshape(*x.shape[:-1], 1)[: len(rows)]
    rows = _dequantize(rows, by_row(weight_scale), activation_scale, by_row(bias))
    gate, value = gate_and_value(rows, interleaved=swiglu_mode == _CLIPPED_INTERLEAVED, left=activate_left)
    output = clipped_gate(gate, value, *(() if swiglu_mode == _PLAIN else (clamp_limit, glu_alpha, glu_bias)))
    steps, scale = _quantize(output, by_row(quant_scale), by_row(quant_offset), quant_mode)
    return leading_rows(steps, len(x)), Unspecified() if scale is None else leading_rows(scale, len(x))


def dequant_swiglu_quant_of_halves(
    x: Tensor,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = True,
    quant_mode: int = 0,
    swiglu_mode: int = 0,
    clamp_limit: float = 0.0,
    glu_alpha: float = 1.0,
    glu_bias: float = 0.0,
) -> _Quantized:
    """Do the same as vllm-ascend's own kernel does: mode 1 clips the halves, and a limit of 0 clips nothing."""
    if swiglu_mode and x.is_floating_point() and group_index is None:
        raise NotModelled("the reference does not model `swiglu_mode` = 1 for a float `x` without groups")
    operands = x, weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index
    mode = _CLIPPED_HALVES if swiglu_mode else _PLAIN
    return dequant_swiglu_quant(
        *operands, activate_left, quant_mode, None, None, None, mode, clamp_limit, glu_alpha, glu_bias
    )


def group_of_each_row(counts: Tensor, rows: int) -> Tensor:
    """Return the group of each row that is in one, given the sizes of the groups."""
    if (counts < 0).any() or counts.sum() > rows:
        raise NotModelled("the reference does not model groups of a negative size, or with more rows than `x` has")
    return torch.repeat_interleave(counts.long())


def _dequantize(x: Tensor, weight_scale: Tensor | None, token_scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """Scale integer sums. An integer bias comes before the scales, and a float one after them."""
    if x.is_floating_point() and weight_scale is None and token_scale is None and bias is None:
        return x
    if x.is_floating_point() or weight_scale is None:
        raise NotModelled(
            "the reference models an int32 `x` with `weight_scale`, or a float `x` without scales or bias"
        )
    if bias is not None and not bias.is_floating_point():
        x, bias = x + bias, None
    scaled = x * weight_scale * (1 if token_scale is None else token_scale)
    return scaled if bias is None else scaled + bias


def _quantize(
    values: Tensor, scale: Tensor | None, offset: Tensor | None, mode: int
) -> tuple[PartialOutput, PartialOutput | None]:
    """Divide by the given scale in mode 0. In mode 1, multiply by it and compute a scale for each row."""
    if mode == 1 and offset is None:
        return quantize_rows(values if scale is None else values * scale)
    if mode == 0 and scale is not None:
        return round_to_integer(torch.int8, values / scale, offset), None
    raise NotModelled(f"the reference does not model `quant_mode` = {mode} with this `quant_scale` and `quant_offset`")
