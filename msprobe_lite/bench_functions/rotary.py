"""Computes the rotary position embedding, in which `r1` is the cosine and `r2` the sine."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import require_defaults


def rotate_half(x: Tensor, rotary_mode: str) -> Tensor:
    """Map each pair (a, b) to (-b, a). Pairs are adjacent elements, or the same element of the two halves."""
    if rotary_mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    require_defaults(rotary_mode=(rotary_mode, "half"))
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Rotate by halves, by interleaved pairs, or by a `rotate` matrix."""
    return input * r1 + (rotate_half(input, rotary_mode) if rotate is None else input @ rotate) * r2


def rotary_mul_backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the gradients for halves or interleaved pairs. Those of `r1` and `r2` count only if one is required."""
    return (
        grad * r1 - rotate_half(grad * r2, rotary_mode),
        (grad * input).sum_to_size(r1.shape),
        (grad * rotate_half(input, rotary_mode)).sum_to_size(r2.shape),
    )
