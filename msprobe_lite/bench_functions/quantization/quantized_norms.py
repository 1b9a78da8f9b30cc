"""Computes norms that quantise their result."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.norms import add_rms_norm
from msprobe_lite.bench_functions.quantization.rounding import quantize_rows, require_int8, round_to_integer
from msprobe_lite.bench_functions.results import PartialOutput, Unspecified, require_defaults

_Output = Tensor | PartialOutput | Unspecified


def unused_quantized_outputs(arguments: dict[str, Any]) -> tuple[int, ...]:
    """Return the positions of the quantised outputs that a call does not ask for, and of their scales."""
    has_both = all(arguments.get(name) is not None for name in ("smooth_scale1", "smooth_scale2"))
    wanted = arguments.get("output_mask") or (True, has_both or arguments.get("scales2") is not None)
    return tuple(position for branch in (0, 1) if not wanted[branch] for position in (branch, branch + 3))


def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: int | None = None,
) -> tuple[_Output, _Output, Tensor]:
    """Quantise the RMS norm of `x1 + x2` to int8 with one or two sets of given scales, and return the sum too."""
    require_defaults(axis=(axis, -1))
    require_int8(dst_type=dst_type)
    normalized, _, total = add_rms_norm(x1, x2, gamma, epsilon)

    def quantized(scales: Tensor | None, zero_points: Tensor | None) -> _Output:
        if scales is None:
            return Unspecified()
        factor = 1 / scales if div_mode else scales
        bias = None if beta is None else beta * factor
        return round_to_integer(torch.int8, normalized * factor, zero_points, addend=bias)

    return quantized(scales1, zero_points1), quantized(scales2, zero_points2), total


def add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: list[bool] | None = None,
    y_dtype: int | None = None,
) -> list[_Output]:
    """Quantise each row of the RMS norm of `x1 + x2` to int8, with one or two smoothings, and return the sum too."""
    require_int8(y_dtype=y_dtype)
    normalized, _, total = add_rms_norm(x1, x2, gamma, epsilon)
    settings = {"smooth_scale1": smooth_scale1, "smooth_scale2": smooth_scale2, "output_mask": output_mask}
    outputs: list[_Output] = [Unspecified(), Unspecified(), total, Unspecified(), Unspecified()]
    for branch, smoothing in enumerate((smooth_scale1, smooth_scale2)):
        if branch not in unused_quantized_outputs(settings):
            factor = 1 if smoothing is None else smoothing
            bias = None if beta is None else beta * factor
            outputs[branch], outputs[branch + 3] = quantize_rows(normalized * factor, bias)
    return outputs
