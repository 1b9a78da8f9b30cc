"""Implements dropout. A mask has one bit for each element, lowest bit first, padded to a multiple of 128 bits."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu import backend
from msprobe_lite.testing.npu.kernels.primitives import to_fp32
from msprobe_lite.testing.npu.registration import kernel

_BLOCK = 128
_BITS = torch.tensor([1, 2, 4, 8, 16, 32, 64, 128], dtype=torch.uint8, device="cpu")


@kernel("_npu_dropout")
def dropout(input: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Return the output and the packed mask."""
    draws = torch.rand(input.numel() + -input.numel() % _BLOCK, generator=backend.generator).view(-1, 8)
    mask = ((draws >= p) * _BITS).sum(1, dtype=torch.uint8)
    return dropout_backward(input, mask, p), mask


@kernel("npu_dropout_backward")
def dropout_backward(grad_output: Tensor, mask: Tensor, p: float) -> Tensor:
    """Apply a packed mask, and scale by 1 / (1 - p)."""
    return native_dropout_backward(grad_output, mask, 1 / (1 - p) if p < 1 else 0)


@kernel("aten::native_dropout")
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Return the output and the mask, which is packed unless `p` or `train` leave nothing to draw."""
    if train is not False and 0 < p < 1:
        return dropout(input, p)
    mask = torch.full(input.shape, train is False or p == 0)
    return native_dropout_backward(input, mask, 1), mask


@kernel("aten::native_dropout_backward")
def native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Apply a packed or boolean mask, and scale."""
    if mask.dtype == torch.uint8:
        mask = (mask[:, None] & _BITS).flatten()[: grad_output.numel()].view(grad_output.shape) != 0
    return (to_fp32(grad_output) * (mask.float() * scale)).to(grad_output.dtype)
