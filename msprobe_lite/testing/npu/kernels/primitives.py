"""Simulates the chip's two arithmetic units: the cube unit for matmuls, and the vector unit for the rest."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from msprobe_lite.testing.npu import backend

_DEPTH, _LANES = 16, 16
_HF32_DROPPED_BITS = 13
_STALE_INTEGER = 85


def to_fp32(values: Tensor) -> Tensor:
    """Convert 16-bit floats to fp32, and leave other dtypes unchanged."""
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values


def unwritten(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a result that the kernel does not write. It holds what would do the most harm if it were read."""
    return torch.full(tuple(shape), math.nan if dtype.is_floating_point else _STALE_INTEGER, dtype=dtype)


def matmul_operand(values: Tensor, hf32: bool) -> Tensor:
    """Return the values as the cube unit reads them: in fp32, and rounded to HF32 if `hf32` is set."""
    if not hf32 or values.dtype != torch.float32:
        return to_fp32(values)
    rounded = values.view(torch.int32) + (1 << _HF32_DROPPED_BITS - 1) & -(1 << _HF32_DROPPED_BITS)
    return torch.where(values.isfinite(), rounded.view(torch.float32), values)


def tiled_matmul(left: Tensor, right: Tensor, *, may_use_hf32: bool = True) -> Tensor:
    """Multiply matrices or batches of them tile by tile, and return the accumulator without rounding it."""
    if left.dtype != right.dtype or left.shape[-1] != right.shape[-2]:
        raise RuntimeError(f"cannot multiply {left.dtype} {list(left.shape)} by {right.dtype} {list(right.shape)}")
    left, right = (matmul_operand(values, may_use_hf32 and backend.matmul.allow_hf32) for values in (left, right))
    total = left[..., :_DEPTH] @ right[..., :_DEPTH, :]
    for start in range(_DEPTH, left.shape[-1], _DEPTH):
        total += left[..., start : start + _DEPTH] @ right[..., start : start + _DEPTH, :]
    return total


def row_sum(values: Tensor) -> Tensor:
    """Sum the last axis in separate lanes, and then add the lanes. The axis stays, with size 1."""
    lanes = torch.unflatten(pad(values, (0, -values.shape[-1] % _LANES)), -1, (-1, _LANES))
    return lanes.sum(-2).sum(-1, keepdim=True)


def sigmoid(values: Tensor) -> Tensor:
    """Return `1 / (1 + exp(-values))`."""
    return (1 + (-values).exp()).reciprocal()


def softmax(logits: Tensor) -> Tensor:
    """Return the softmax over the last axis, with `row_sum` for its denominator."""
    exponentials = (logits - logits.amax(-1, keepdim=True)).exp()
    return exponentials * row_sum(exponentials).reciprocal()
