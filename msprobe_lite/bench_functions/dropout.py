"""Dropout, given its mask. An NPU packs the mask into bits."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import NotModelled, bench, only_defaults

# A packed mask is padded to a multiple of this many bits.
_MASK_BLOCK = 128


def unpacked(mask: Tensor, shape: torch.Size | tuple[int, ...]) -> Tensor:
    """True keeps. Packed bits come lowest first."""
    count = torch.Size(shape).numel()
    if mask.dtype == torch.uint8 and mask.shape == (-(-count // _MASK_BLOCK) * _MASK_BLOCK // 8,):
        bits = mask.unsqueeze(-1) >> torch.arange(8, dtype=torch.uint8, device=mask.device)
        return (bits & 1).flatten()[:count].view(shape) != 0
    if mask.dtype == torch.uint8 and mask.shape != shape:
        raise NotModelled(f"a mask of {mask.numel()} bytes does not fit {count} elements")
    return mask != 0


@bench("aten::native_dropout_backward.default")
def dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    """With a boolean or a packed mask."""
    return grad_output * unpacked(mask, grad_output.shape) * scale


@bench("npu::npu_dropout_backward")
def npu_dropout_backward(grad_output: Tensor, mask: Tensor, p: float) -> Tensor:
    """With a packed mask. It takes the rate, where aten's takes the scale."""
    return dropout_backward(grad_output, mask, 1 / (1 - p) if p < 1 else 0)


@bench("npu::_npu_dropout")
def npu_dropout(input: Tensor, p: float) -> Tensor:
    """The packed mask by its distribution, and the output given the mask."""
    # Only a call that draws nothing is replayed; the rule for random operators takes the others.
    only_defaults(p=(p, 0))
    return input
