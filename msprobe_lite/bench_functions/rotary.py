"""Rotary position embedding. `r1` is the cosine and `r2` the sine."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import bench, only_defaults


def quarter_turn(x: Tensor, rotary_mode: str) -> Tensor:
    if rotary_mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    only_defaults(rotary_mode=(rotary_mode, "half"))
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


@bench("npu::npu_rotary_mul")
def rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """By halves, interleaved, or by a `rotate` matrix."""
    return input * r1 + (quarter_turn(input, rotary_mode) if rotate is None else input @ rotate) * r2


@bench("npu::npu_rotary_mul_backward")
def rotary_mul_backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor, Tensor]:
    """By halves or interleaved. The gradients of `r1` and `r2` count only if one of them requires one."""
    return (
        grad * r1 - quarter_turn(grad * r2, rotary_mode),
        (grad * input).sum_to_size(r1.shape),
        (grad * quarter_turn(input, rotary_mode)).sum_to_size(r2.shape),
    )
