"""Quantises blocks of values, each with a scale of its own: a power of two for microscaling (MX), or else a float."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.norms import add_rms_norm, npu_rms_norm
from msprobe_lite.bench_functions.quantization.rounding import INTEGER_DTYPES, round_to_integer, row_scales
from msprobe_lite.bench_functions.quantization.small_floats import (
    E2M1,
    MX_BIAS,
    MX_BLOCK,
    SmallFloat,
    block_maxima,
    floor_log2,
    for_each_element,
    round_to_bytes,
    small_float,
)
from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, require_defaults

_Pair = tuple[PartialOutput, PartialOutput]
# The relative error of a value that has been rounded to bf16 three times, and of one that has been divided in fp32.
_BF16_STEPS, _FP32_STEPS = 3 * 2.0**-8, 4 * 2.0**-23
# The values that share a float scale in the first of two levels.
OUTER_BLOCK = 512


class _Scales(NamedTuple):
    """The exponent of each block's scale, and whether the block may hold anything."""

    exponents: Tensor
    ignored: Tensor

    def stored(self, dim: int) -> PartialOutput:
        """Return the scales' bytes. Two neighbours along `dim` make a new last dimension, and an odd one is padded."""

        def in_pairs(values: Tensor, padding: int) -> Tensor:
            padded = functional.pad(values.movedim(dim, -1), (0, values.shape[dim] % 2), value=padding)
            return torch.unflatten(padded, -1, (-1, 2)).movedim(-2, dim % values.dim())

        return PartialOutput(in_pairs(self.exponents + MX_BIAS, 0).to(torch.uint8), ignored=in_pairs(self.ignored, 1))

    def repeated(self, size: int, dim: int, length: int) -> "_Scales":
        """Return the scale of each element along `dim`."""
        return _Scales(*(for_each_element(each, size, dim, length) for each in self))


def _scales(lowest: Tensor, highest: Tensor, target: SmallFloat, scale_alg: int | None) -> _Scales:
    """Return the scales of blocks whose largest magnitudes lie in these ranges."""
    if scale_alg and (scale_alg != 1 or target.bits != 8):
        raise NotModelled(f"the reference does not model `scale_alg` = {scale_alg} for this dtype")

    def exponent(maxima: Tensor) -> Tensor:
        rounded_down = floor_log2(maxima) - target.max_exponent
        # The second algorithm takes the next scale where the first would saturate.
        return rounded_down + (maxima > target.largest * rounded_down.exp2()) * bool(scale_alg)

    exponents = exponent(highest)
    # Kernels treat infinities, and blocks at the bottom of fp32's range, in ways of their own.
    is_open = (exponents != exponent(lowest)) | (lowest <= 0) | ~highest.isfinite() | (exponents <= -MX_BIAS)
    return _Scales(exponents.masked_fill((highest == 0) | is_open, -MX_BIAS), is_open & (highest != 0))


def _elements(values: Tensor, scales: _Scales, target: SmallFloat, mode: str, margin: Tensor) -> PartialOutput:
    factor = (-scales.exponents).exp2()
    return round_to_bytes(values.double() * factor, target, mode, margin * factor, scales.ignored)


def _along(
    values: Tensor,
    dim: int,
    target: SmallFloat,
    round_mode: str,
    scale_alg: int | None = 0,
    size: int = MX_BLOCK,
    margin: Tensor | None = None,
) -> _Pair:
    """Quantise blocks along one dimension. A kernel that computes the values may be off by `margin`."""
    magnitudes = values.double().abs()
    margin = magnitudes.new_zeros(()) if margin is None else margin.double()
    lowest, highest = (block_maxima((magnitudes + side * margin).clamp(min=0), size, dim) for side in (-1, 1))
    scales = _scales(lowest, highest, target, scale_alg)
    elements = _elements(values, scales.repeated(size, dim, values.shape[dim]), target, round_mode, margin)
    return elements, scales.stored(dim)


def mx_quant(
    input: Tensor,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: int = 296,
    block_size: int = MX_BLOCK,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> _Pair:
    """Quantise blocks along one axis to fp8 or fp4, with the scale rounded down, or for fp8 up."""
    require_defaults(dst_type_max=(dst_type_max, 0.0), max_low_bound=(max_low_bound, 0.0))
    return _along(input, axis, small_float(dst_type), round_mode, scale_alg, block_size)


def mx_quant_with_dual_axis(
    input: Tensor, round_mode: str = "rint", dst_type: int = 296, scale_alg: int = 0, dst_type_max: float | None = 0.0
) -> list[PartialOutput]:
    """Do the same twice: along the last axis, and along the one before it."""
    require_defaults(dst_type_max=(dst_type_max, 0.0))
    return [each for dim in (-1, -2) for each in _along(input, dim, small_float(dst_type), round_mode, scale_alg)]


def grouped_mx_quant(
    x: Tensor,
    group_index: Tensor,
    round_mode: str = "rint",
    dst_type: int = 23,
    blocksize: int = MX_BLOCK,
    scale_alg: int | None = 0,
    dst_type_max: float | None = 0.0,
) -> _Pair:
    """Do the same along the rows, where each group starts a new block and a new pair of scales."""
    require_defaults(dst_type_max=(dst_type_max, 0.0))
    target, ends = small_float(dst_type), [0, *group_index.tolist()]
    if ends != sorted(ends) or ends[-1] != len(x):
        raise NotModelled("the reference models only a `group_index` that rises to the number of rows")
    shape = (len(x) // (2 * blocksize) + len(group_index), x.shape[1], 2)
    stored, unwritten = x.new_zeros(shape, dtype=torch.uint8), x.new_ones(shape, dtype=torch.bool)
    of_elements = _Scales(torch.zeros_like(x, dtype=torch.float64), torch.zeros_like(x, dtype=torch.bool))
    for group, (start, end) in enumerate(pairwise(ends)):
        if start == end:
            continue
        maxima = block_maxima(x[start:end].double(), blocksize, 0)
        scales = _scales(maxima, maxima, target, scale_alg)
        of_elements.exponents[start:end], of_elements.ignored[start:end] = scales.repeated(blocksize, 0, end - start)
        pairs, first = scales.stored(0), start // (2 * blocksize) + group
        assert pairs.ignored is not None
        stored[first : first + len(pairs.value)], unwritten[first : first + len(pairs.value)] = (
            pairs.value,
            pairs.ignored,
        )
    return _elements(x, of_elements, target, round_mode, x.new_zeros(())), PartialOutput(stored, ignored=unwritten)


def block_mx_quant(
    input: Tensor, round_mode: str = "rint", dst_type: int = 296, scale_alg: int = 0, dst_type_max: float = 0.0
) -> list[PartialOutput]:
    """Quantise tiles of 32 x 32, and return each tile's scale once for each of its rows and of its columns."""
    require_defaults(scale_alg=(scale_alg, 0), dst_type_max=(dst_type_max, 0.0))
    target, (rows, columns) = small_float(dst_type), input.shape[-2:]
    maxima = block_maxima(block_maxima(input.double(), MX_BLOCK, -1), MX_BLOCK, -2)
    scales = _scales(maxima, maxima, target, scale_alg)
    by_row, by_column = scales.repeated(MX_BLOCK, -2, rows), scales.repeated(MX_BLOCK, -1, columns)
    elements = _elements(input, by_row.repeated(MX_BLOCK, -1, columns), target, round_mode, input.new_zeros(()))
    return [elements, by_row.stored(-1), by_column.stored(-2)]


def dual_level_mx_quant(
    input: Tensor, smooth_scale: Tensor | None = None, round_mode: str = "rint"
) -> list[PartialOutput]:
    """Divide blocks of 512 by a float scale, and quantise the result to fp4 with MX scales."""
    values = input if smooth_scale is None else input * smooth_scale
    outer = block_maxima(values, OUTER_BLOCK, -1) / E2M1.largest
    values = values / for_each_element(outer, OUTER_BLOCK, -1, values.shape[-1])
    elements, inner = _along(values, -1, E2M1, round_mode, margin=_BF16_STEPS * values.abs())
    return [elements, row_scales(outer), inner]


def rms_norm_mx_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    scale_alg: int = 0,
    round_mode: str = "rint",
    dst_type: int = 296,
) -> list[Tensor | PartialOutput]:
    """Quantise an RMS norm with MX scales, and return its `rstd` too."""
    normalized, rstd = npu_rms_norm(x, gamma, epsilon)
    return [*_of_norm(normalized, beta, dst_type, round_mode, scale_alg), rstd]


def add_rms_norm_mx_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    scale_alg: int = 0,
    round_mode: str = "rint",
    dst_type: int = 296,
) -> list[Tensor | PartialOutput]:
    """Do the same for `x1 + x2`, and also return the sum."""
    normalized, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    elements, scales = _of_norm(normalized, beta, dst_type, round_mode, scale_alg)
    return [elements, total, scales, rstd]


def _of_norm(normalized: Tensor, beta: Tensor | None, dst_type: int, round_mode: str, scale_alg: int) -> _Pair:
    bias = normalized.new_zeros(()) if beta is None else beta
    margin = _BF16_STEPS * (normalized.abs() + bias.abs())
    return _along(normalized + bias, -1, small_float(dst_type), round_mode, scale_alg, margin=margin)


def block_quant(
    x: Tensor,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> _Pair:
    """Quantise tiles to int8 or fp8, each with the float scale that makes its largest magnitude the dtype's."""
    require_defaults(min_scale=(min_scale, 0.0), round_mode=(round_mode, "rint"), dst_type_max=(dst_type_max, 0.0))
    target = None if INTEGER_DTYPES.get(dst_type) == torch.int8 else small_float(dst_type)
    scale = block_maxima(block_maxima(x, col_block_size, -1), row_block_size, -2) / (target.largest if target else 127)
    by_row = for_each_element(scale, row_block_size, -2, x.shape[-2])
    steps = x / for_each_element(by_row, col_block_size, -1, x.shape[-1])
    if target is None:
        return round_to_integer(torch.int8, steps), row_scales(scale)
    return round_to_bytes(steps, target, round_mode, _FP32_STEPS * steps.abs(), steps.isnan()), row_scales(scale)
