"""Computes dropout for a given mask, which an NPU packs into bits."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, require_defaults

# A packed mask is padded to a multiple of this many bits.
_MASK_BLOCK = 128


def unpack_mask(mask: Tensor, shape: torch.Size | tuple[int, ...]) -> Tensor:
    """Return a dropout mask as booleans that are True for kept elements. A packed mask has its lowest bit first."""
    count = torch.Size(shape).numel()
    if mask.dtype == torch.uint8 and mask.shape == (-(-count // _MASK_BLOCK) * _MASK_BLOCK // 8,):
        bits = mask.unsqueeze(-1) >> torch.arange(8, dtype=torch.uint8, device=mask.device)
        return (bits & 1).flatten()[:count].view(shape) != 0
    if mask.dtype == torch.uint8 and mask.shape != shape:
        raise NotModelled(f"a mask of {mask.numel()} bytes does not fit {count} elements")
    return mask != 0


def dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Apply a boolean or a packed mask to the gradient, and scale it."""
    return grad_output * unpack_mask(mask, grad_output.shape) * scale


def npu_dropout_backward(grad_output: Tensor, mask: Tensor, p: float) -> Tensor:
    """Apply a packed mask to the gradient, and scale it by `1 / (1 - p)`."""
    return dropout_backward(grad_output, mask, 1 / (1 - p) if p < 1 else 0)


def npu_dropout(input: Tensor, p: float) -> Tensor:
    """Return the input if `p` is 0. Otherwise the mask is checked by its distribution, and the output by the mask.

    That check is made by the rule for random operators, which does not call this function.
    """
    require_defaults(p=(p, 0))
    return input
