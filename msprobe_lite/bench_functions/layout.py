"""Rearranges and casts tensors."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, require_defaults

# The values of c10's ScalarType.
_DTYPE_CODES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    8: torch.complex32,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
}


def to_dtype(value: Any) -> torch.dtype | None:
    """Return the dtype for a dtype or for its ScalarType code, which torch_npu passes. Return None if it is unknown."""
    return value if isinstance(value, torch.dtype) else _DTYPE_CODES.get(value)


def confusion_transpose(input: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """Permute and reshape, in either order."""
    return input.permute(perm).reshape(shape) if transpose_first else input.reshape(shape).permute(perm)


def confusion_transpose_backward(grad: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """Undo the permutation and the reshape.

    The arguments are the forward call's `perm`, the shape of its input, and the negation of its `transpose_first`.
    """
    inverse = sorted(range(len(perm)), key=lambda axis: perm[axis] % len(perm))
    if transpose_first:
        return grad.permute(inverse).reshape(shape)
    return grad.reshape([shape[axis] for axis in perm]).permute(inverse)


def sort(input: Tensor, dim: int = -1, descending: bool = False, out: Tensor | None = None) -> Tensor:
    """Return the sorted values, without their indices."""
    values = input.sort(dim, descending).values
    return values if out is None else out.resize_(values.shape).copy_(values)


def dtype_cast(input: Tensor, dtype: int | torch.dtype) -> Tensor:
    """Cast to any of torch's own dtypes, given as a dtype or as its code."""
    if (target := to_dtype(dtype)) is None:
        raise NotModelled(f"the reference does not model `dtype` = {dtype}")
    return input.to(target)


def dtype_cast_backward(grad: Tensor, dtype: torch.dtype, grad_dtype: int | None = None) -> Tensor:
    """Cast the gradient back, from any of torch's own dtypes."""
    if grad_dtype is not None and to_dtype(grad_dtype) is None:
        raise NotModelled(f"the reference does not model `grad_dtype` = {grad_dtype}")
    return grad.to(dtype)


def format_cast(
    input: Tensor,
    acl_format: int | None = None,
    dst: Tensor | None = None,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> Tensor:
    """Return the same values, since only the memory format changes."""
    require_defaults(customize_dtype=(customize_dtype, -1), input_dtype=(input_dtype, -1))
    return input


def format_cast_into(input: Tensor, src: Tensor) -> Tensor:
    """Copy the values of `src`."""
    return input.copy_(src)
