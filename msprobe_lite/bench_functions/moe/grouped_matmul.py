"""Multiplies each expert's rows by that expert's weights. The rows after the last group are not written."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.activations import clipped_gate, gate_and_value
from msprobe_lite.bench_functions.quantization.quantized_matmul import (
    FULL_SCALE,
    TRUNCATED_SCALE,
    dequantize_weight,
    integer_matmul,
    rescale,
)
from msprobe_lite.bench_functions.quantization.rounding import quantize_rows
from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, leading_rows, require_defaults

# Each group's number, and its range of the dimension that is divided.
_Groups = list[tuple[int, slice]]
_FLOAT32_CODE = 6


def scale_variants(arguments: dict[str, Any]) -> list[str]:
    """List both precisions of the scale, if it is packed into integers."""
    scale = arguments.get("scale")
    return [TRUNCATED_SCALE, FULL_SCALE] if scale and not scale[0].dtype.is_floating_point else []


def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | list[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: list[int] | None = None,
    output_dtype: int | torch.dtype | None = None,
    *,
    variant: str = FULL_SCALE,
) -> list[Tensor] | list[PartialOutput]:
    """Multiply paired lists, or groups of rows or of the inner dimension: floats, int8, or floats by int8 or int4."""
    require_defaults(act_type=(act_type, 0))
    if group_type not in (None, -1, 0, 2):  # with a `group_list`, type -1 also groups the rows
        raise NotModelled(f"the reference does not model `group_type` = {group_type}")
    length = x[0].shape[1 if group_type == 2 else 0]
    groups = None if group_list is None or len(x) > 1 else _groups(group_list, group_list_type or 0, length)
    is_one_output = split_item in (2, 3)
    if not x[0].is_floating_point():
        if groups is None or group_type == 2 or not is_one_output or antiquant_scale or antiquant_offset:
            raise NotModelled("the reference models an integer `x` only in groups of rows, with one output")
        totals = _integer_totals(x[0], weight, groups)
        scales, biases = (_by_row(each, groups, weight) if each else None for each in (scale, bias))
        token_scale = per_token_scale[0][: len(totals)] if per_token_scale else None
        return [leading_rows(rescale(totals, scales, None, token_scale, biases, output_dtype, variant), length)]
    if scale or per_token_scale or weight[0].is_floating_point() == bool(antiquant_scale):
        raise NotModelled("the reference models a float `x` without `scale`, and an integer `weight` by its scales")

    def product(number: int, left: Tensor, right: Tensor) -> Tensor:
        if is_one_output and not len(left):  # a slice leaves the weights of such a group out
            return left.new_zeros(0, (antiquant_scale or weight)[0].shape[-1])
        if antiquant_scale:
            steps, inner = _of_group(antiquant_scale, number, weight), left.shape[-1]
            offset = _of_group(antiquant_offset, number, weight) if antiquant_offset else None
            right = dequantize_weight(right, inner, steps, offset, inner // len(steps))
        return left @ right + (_of_group(bias, number, weight, is_stacked=bias[0].dim() == 2) if bias else 0)

    if groups is None:
        outputs = [product(n, left, _of_group(weight, n, weight)) for n, left in enumerate(x)]
    elif group_type == 2:
        outputs = [product(n, x[0][:, part], weight[n] if len(weight) > 1 else weight[0][part]) for n, part in groups]
    else:
        outputs = [product(n, x[0][part], _of_group(weight, n, weight)) for n, part in groups]
    if not is_one_output:
        return outputs
    return [torch.stack(outputs)] if group_type == 2 else [leading_rows(torch.cat(outputs), sum(map(len, x)))]


def grouped_matmul_add_(
    input: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    transpose_x: bool = True,
    transpose_weight: bool = False,
    group_type: int = 2,
    group_list_type: int | None = 0,
) -> Tensor:
    """Add each group's transposed rows of `x` times its rows of `weight` to that group's part of the input."""
    require_defaults(transpose_x=(transpose_x, True), transpose_weight=(transpose_weight, False))
    require_defaults(group_type=(group_type, 2))
    products = [x[part].T @ weight[part] for _, part in _groups(group_list, group_list_type or 0, len(x))]
    return input.add_(torch.stack(products).view(input.shape))


def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor | list[Tensor],
    weight_scale: Tensor | list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    swiglu_limit: float = 0.0,
) -> tuple[PartialOutput, PartialOutput]:
    """Multiply groups of int8 rows by int8 weights, apply a SwiGLU with an optional limit, and quantise each row."""
    weights, scales = (each if isinstance(each, list) else [each] for each in (weight, weight_scale))
    return _swiglu_quant(x, weights, scales, x_scale, _groups(group_list, 0, len(x)), swiglu_limit)


def grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    dequant_mode: int | None = 0,
    dequant_dtype: int | None = _FLOAT32_CODE,
    quant_mode: int | None = 0,
    quant_dtype: int | None = 1,
    group_list_type: int | None = 0,
    tuning_config: list[int] | None = None,
) -> tuple[PartialOutput, PartialOutput]:
    """Do the same without a limit, for groups that are given by their ends or their sizes."""
    require_defaults(dequant_mode=(dequant_mode, 0), quant_mode=(quant_mode, 0))
    # Older releases give both dtypes the code 0.
    require_defaults(dequant_dtype=(dequant_dtype or None, _FLOAT32_CODE), quant_dtype=(quant_dtype or None, 1))
    return _swiglu_quant(x, weight, weight_scale, x_scale, _groups(group_list, group_list_type or 0, len(x)), 0)


def clipped_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    dequant_mode: int | None = 0,
    dequant_dtype: int | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: int | None = 0,
    transpose_weight: bool = False,
    group_list_type: int = 0,
    tuning_config: list[int] | None = None,
    swiglu_limit: float = 0.0,
) -> tuple[PartialOutput, PartialOutput]:
    """Do the same with an optional limit, for groups that are given by their ends or their sizes."""
    require_defaults(dequant_mode=(dequant_mode, 0), dequant_dtype=(dequant_dtype, 0), quant_mode=(quant_mode, 0))
    require_defaults(quant_dtype=(quant_dtype, 0), transpose_weight=(transpose_weight, False))
    return _swiglu_quant(x, weight, weight_scale, x_scale, _groups(group_list, group_list_type, len(x)), swiglu_limit)


def _swiglu_quant(
    x: Tensor, weight: list[Tensor], weight_scale: list[Tensor], x_scale: Tensor, groups: _Groups, limit: float
) -> tuple[PartialOutput, PartialOutput]:
    totals, scales = _integer_totals(x, weight, groups), _by_row(weight_scale, groups, weight)
    if not scales.is_floating_point():
        raise NotModelled("the reference does not model a packed `weight_scale`")
    scaled = totals.to(scales.dtype) * scales * x_scale[: len(totals), None]
    steps, scale = quantize_rows(clipped_gate(*gate_and_value(scaled), limit))
    return leading_rows(steps, len(x)), leading_rows(scale, len(x))


def _groups(group_list: Tensor | list[int], group_list_type: int, length: int) -> _Groups:
    """Read cumulative ends (type 0), sizes (1), or [number, size] rows (2)."""
    listed = group_list.tolist() if isinstance(group_list, Tensor) else group_list
    numbers, sizes = zip(*listed, strict=True) if group_list_type == 2 else (range(len(listed)), listed)
    ends = [0, *(accumulate(sizes) if group_list_type else sizes)]
    if ends != sorted(ends) or ends[-1] > length:
        raise NotModelled("the reference does not model a `group_list` that runs backwards or past the end of `x`")
    return [(number, slice(start, end)) for number, start, end in zip(numbers, ends, ends[1:], strict=False)]


def _of_group(tensors: list[Tensor], number: int, weight: list[Tensor], *, is_stacked: bool = False) -> Tensor:
    """Return one group's entry of a list. If the weights are stacked in one tensor, so is every other list."""
    is_stacked = len(tensors) == 1 and (is_stacked or weight[0].dim() in (3, 5))
    return tensors[0][number] if is_stacked else tensors[number]


def _by_row(tensors: list[Tensor], groups: _Groups, weight: list[Tensor]) -> Tensor:
    """Return, for each row that is in a group, the group's vector of scales or biases."""
    vectors = [(_of_group(tensors, number, weight), part.stop - part.start) for number, part in groups]
    if any(vector.numel() != vector.shape[-1:].numel() for vector, _ in vectors):
        raise NotModelled("the reference does not model a `scale` for each block of the inner dimension")
    used = [each for each in vectors if each[1]] or vectors[:1]
    return torch.cat([vector.reshape(1, -1).expand(count, -1) for vector, count in used])


def _integer_totals(x: Tensor, weight: list[Tensor], groups: _Groups) -> Tensor:
    """Return the exact products of the rows that are in a group."""
    if x.dtype != torch.int8 or weight[0].dtype != torch.int8:
        raise NotModelled("the reference models an integer `x` and `weight` only in int8")
    used = [(number, part) for number, part in groups if part.stop > part.start] or groups[:1]
    return torch.cat([integer_matmul(x[part], _untiled(_of_group(weight, number, weight))) for number, part in used])


def _untiled(matrix: Tensor) -> Tensor:
    """Return a weight as a matrix, if its shape is that of FRACTAL_NZ: [columns / 32, rows / 16, 16, 32]."""
    return matrix.permute(1, 2, 0, 3).flatten(2).flatten(0, 1) if matrix.dim() == 4 else matrix
