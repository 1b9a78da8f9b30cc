"""Operators that only rearrange or cast."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import NotModelled, bench, only_defaults
from msprobe_lite.operators.schemas import dtype_named_by


@bench("npu::npu_confusion_transpose")
def confusion_transpose(input: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """A permutation and a reshape, in either order."""
    return input.permute(perm).reshape(shape) if transpose_first else input.reshape(shape).permute(perm)


@bench("npu::npu_confusion_transpose_backward")
def confusion_transpose_backward(grad: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """It is given the forward's `perm`, the shape of the forward's input, and the forward's flag negated."""
    inverse = sorted(range(len(perm)), key=lambda axis: perm[axis] % len(perm))
    if transpose_first:
        return grad.permute(inverse).reshape(shape)
    return grad.reshape([shape[axis] for axis in perm]).permute(inverse)


@bench("npu::npu_sort_v2", writes="out")
def sort(input: Tensor, dim: int = -1, descending: bool = False, out: Tensor | None = None) -> Tensor:
    """The sorted values."""
    values = input.sort(dim, descending).values
    return values if out is None else out.resize_(values.shape).copy_(values)


@bench("npu::npu_dtype_cast", "npu::_npu_dtype_cast")
def dtype_cast(input: Tensor, dtype: int | torch.dtype) -> Tensor:
    """To any of torch's own dtypes, named or by its code."""
    if (target := dtype_named_by(dtype)) is None:
        raise NotModelled(f"the reference does not model `dtype` = {dtype}")
    return input.to(target)


@bench("npu::npu_dtype_cast_backward", "npu::_npu_dtype_cast_backward")
def dtype_cast_backward(grad: Tensor, dtype: torch.dtype, grad_dtype: int | None = None) -> Tensor:
    """The cast back, from any of torch's own dtypes."""
    if grad_dtype is not None and dtype_named_by(grad_dtype) is None:
        raise NotModelled(f"the reference does not model `grad_dtype` = {grad_dtype}")
    return grad.to(dtype)


@bench("npu::npu_format_cast", "npu::_npu_format_cast", "npu::npu_format_cast_.acl_format")
def format_cast(
    input: Tensor,
    acl_format: int | None = None,
    dst: Tensor | None = None,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> Tensor:
    """The values must not change."""
    only_defaults(customize_dtype=(customize_dtype, -1), input_dtype=(input_dtype, -1))
    return input


@bench("npu::npu_format_cast_", writes="input self")
def format_cast_into(input: Tensor, src: Tensor) -> Tensor:
    """The values must be those of `src`."""
    return input.copy_(src)
