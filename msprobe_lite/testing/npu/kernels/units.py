"""The two arithmetic units that the kernels are built from: a cube for products, and vectors for the rest."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from msprobe_lite.testing.npu import backend

_DEPTH, _LANES = 16, 16
_HF32_DROPPED_BITS = 13


def widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values


def operand(values: Tensor, hf32: bool) -> Tensor:
    """As the cube reads it."""
    if not hf32 or values.dtype != torch.float32:
        return widened(values)
    rounded = values.view(torch.int32) + (1 << _HF32_DROPPED_BITS - 1) & -(1 << _HF32_DROPPED_BITS)
    return torch.where(values.isfinite(), rounded.view(torch.float32), values)


def product(left: Tensor, right: Tensor, *, may_use_hf32: bool = True) -> Tensor:
    """Of matrices or batches of them, still in the accumulator."""
    if left.dtype != right.dtype or left.shape[-1] != right.shape[-2]:
        raise RuntimeError(f"cannot multiply {left.dtype} {list(left.shape)} by {right.dtype} {list(right.shape)}")
    left, right = (operand(values, may_use_hf32 and backend.matmul.allow_hf32) for values in (left, right))
    total = left[..., :_DEPTH] @ right[..., :_DEPTH, :]
    for start in range(_DEPTH, left.shape[-1], _DEPTH):
        total += left[..., start : start + _DEPTH] @ right[..., start : start + _DEPTH, :]
    return total


def row_sum(values: Tensor) -> Tensor:
    """Each lane keeps a total of its own, and they are joined at the end. The last axis stays, as 1."""
    lanes = torch.unflatten(pad(values, (0, -values.shape[-1] % _LANES)), -1, (-1, _LANES))
    return lanes.sum(-2).sum(-1, keepdim=True)


def logistic(values: Tensor) -> Tensor:
    return (1 + (-values).exp()).reciprocal()


def softmax(logits: Tensor) -> Tensor:
    raised = (logits - logits.amax(-1, keepdim=True)).exp()
    return raised * row_sum(raised).reciprocal()
