"""Operators that only rearrange."""

from torch import Tensor

from msprobe_lite.bench_functions.registry import bench


@bench("npu::npu_confusion_transpose")
def confusion_transpose(input: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    return input.permute(perm).reshape(shape) if transpose_first else input.reshape(shape).permute(perm)


@bench("npu::npu_confusion_transpose_backward")
def confusion_transpose_backward(grad: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """It is given the forward's `perm`, the shape of the forward's input, and the forward's flag negated."""
    inverse = sorted(range(len(perm)), key=lambda axis: perm[axis] % len(perm))
    if transpose_first:
        return grad.permute(inverse).reshape(shape)
    return grad.reshape([shape[axis] for axis in perm]).permute(inverse)
