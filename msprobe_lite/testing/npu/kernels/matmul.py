"""Implements matmuls and convolutions."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu import backend
from msprobe_lite.testing.npu.kernels.casts import DTYPES
from msprobe_lite.testing.npu.kernels.primitives import matmul_operand, tiled_matmul, to_fp32, unwritten
from msprobe_lite.testing.npu.registration import kernel

_SIZES, _INNER_AXIS = 1, 2
# With a kernel of its own, `matmul` is not decomposed, and autograd calls `matmul_backward`.
_UNDECOMPOSED = () if backend.COMPATIBLE else ("aten::matmul",)


@kernel("aten::mm", "aten::bmm")
def mm(self: Tensor, mat2: Tensor) -> Tensor:
    """Multiply matrices or batches of them, and round once."""
    return tiled_matmul(self, mat2).to(self.dtype)


@kernel("aten::addmm")
def addmm(self: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float) -> Tensor:
    """Return `beta * self + alpha * (mat1 @ mat2)`. A `beta` of 0 ignores `self`."""
    total = alpha * tiled_matmul(mat1, mat2)
    return (total + beta * to_fp32(self) if beta else total).to(mat1.dtype)


@kernel("aten::baddbmm")
def baddbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    """Run `addmm` on batches of matrices."""
    return addmm(self, batch1, batch2, beta, alpha)


@kernel(*_UNDECOMPOSED)
def matmul(self: Tensor, other: Tensor) -> Tensor:
    """Multiply tensors of any rank in one kernel, as torch_npu does by default."""
    total = mm(*_as_matrices(self, other))
    total = total.squeeze(-2) if self.dim() == 1 else total
    return total.squeeze(-1) if other.dim() == 1 else total


@kernel("aten::matmul_backward")
def matmul_backward(grad: Tensor, self: Tensor, other: Tensor, mask: list[bool]) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients that `mask` asks for.

    Only the gradient of a matrix that was multiplied with a batch is summed here. Autograd undoes any other broadcast.
    """
    left, right = _as_matrices(self, other)
    grad = grad.unsqueeze(-1) if other.dim() == 1 else grad
    grad = grad.unsqueeze(-2) if self.dim() == 1 else grad
    of_left = of_right = None
    if mask[0] and left.shape[:-2].numel() == 1 and right.dim() > 2:
        of_left = mm(grad.movedim(-2, 0).flatten(1), right.mT.flatten(0, -2)).view(self.shape)
    elif mask[0]:
        of_left = mm(grad, right.mT)
    if mask[1] and right.shape[:-2].numel() == 1 and left.dim() > 2:
        of_right = mm(left.flatten(0, -2).mT, grad.flatten(0, -2)).view(other.shape)
    elif mask[1]:
        of_right = mm(left.mT, grad)
        of_right = of_right.squeeze(-1) if other.dim() == 1 else of_right
    return of_left, of_right


def _as_matrices(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    return left[None] if left.dim() == 1 else left, right[:, None] if right.dim() == 1 else right


@kernel("npu_linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `input @ weight.T + bias`."""
    return mm(input, weight.mT) if bias is None else addmm(bias, input, weight.mT, 1, 1)


@kernel("npu_linear_backward")
def linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the input and the weight."""
    return mm(grad, weight), mm(grad.mT, input)


@kernel("npu_grouped_matmul", "npu_grouped_matmul.List")
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    scale: list[Tensor] | None,
    per_token_scale: list[Tensor] | None,
    group_list: Tensor | list[int] | None,
    split_item: int,
    group_type: int | None,
    group_list_type: int,
    output_dtype: int | torch.dtype | None,
) -> list[Tensor]:
    """Multiply each group of rows, or each part of the inner axis, separately."""
    if group_list_type > _SIZES:
        raise NotImplementedError("the simulated npu_grouped_matmul takes `group_list` as ends or as sizes")
    listed = group_list.tolist() if isinstance(group_list, Tensor) else group_list or []
    spans = [slice(*ends) for ends in pairwise([0, *(accumulate(listed) if group_list_type == _SIZES else listed)])]
    if x[0].dtype == torch.int8:
        if bias or output_dtype is None or len(x) + len(weight) > 2 or not (scale and scale[0].is_floating_point()):
            raise NotImplementedError("the simulated int8 npu_grouped_matmul takes single tensors and a float `scale`")
        dtype = DTYPES[output_dtype] if isinstance(output_dtype, int) else output_dtype
        return [_grouped_int8(x[0], weight[0], scale[0], per_token_scale[0] if per_token_scale else None, spans, dtype)]
    if scale or per_token_scale or output_dtype is not None:
        raise NotImplementedError("the simulated npu_grouped_matmul takes scales and `output_dtype` only for int8")
    if group_type == _INNER_AXIS:
        return [torch.stack([mm(x[0][:, span], weight[0][span]) for span in spans])]
    inputs = [x[0][span] for span in spans] if spans and len(x) == 1 else x
    weights = weight[0].unbind() if weight[0].dim() == 3 else weight
    biases = [None] * len(inputs) if not bias else bias[0].unbind() if bias[0].dim() == 2 else bias
    results = [linear(rows, matrix.mT, shift) for rows, matrix, shift in zip(inputs, weights, biases, strict=True)]
    return [torch.cat(results)] if split_item >= 2 else results


def _grouped_int8(
    x: Tensor, weight: Tensor, scale: Tensor, row_scale: Tensor | None, spans: list[slice], dtype: torch.dtype
) -> Tensor:
    result = unwritten((len(x), weight.shape[2]), dtype)
    for span, matrix, column_scale in zip(spans, weight, scale, strict=True):
        product = tiled_matmul(x[span].int(), matrix.int()) * to_fp32(column_scale)
        result[span] = product if row_scale is None else product * row_scale[span, None]
    return result


@kernel("npu_transpose_batchmatmul")
def transpose_batchmatmul(
    input: Tensor, weight: Tensor, perm_x1: list[int] | None, perm_x2: list[int] | None, perm_y: list[int] | None
) -> Tensor:
    """Multiply batches of matrices, and return the result with its rows first."""
    product = mm(input.permute(perm_x1 or (0, 1, 2)), weight.permute(perm_x2 or (0, 1, 2)))
    return product.permute(perm_y or (1, 0, 2)).contiguous()


@kernel("aten::convolution_overrideable")
def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Any:
    """Convolve in fp32, or in HF32 if that is allowed."""
    operands = (matmul_operand(values, backend.conv.allow_hf32) for values in (input, weight))
    return torch.ops.aten.convolution(*operands, None if bias is None else to_fp32(bias), **geometry).to(input.dtype)


@kernel("aten::convolution_backward_overrideable")
def convolution_backward(grad_output: Tensor, input: Tensor, weight: Tensor, **geometry: Any) -> Any:
    """Return the convolution's gradients, computed in fp32, or in HF32 if that is allowed."""
    operands = (matmul_operand(values, backend.conv.allow_hf32) for values in (grad_output, input, weight))
    grads = torch.ops.aten.convolution_backward(*operands, [grad_output.shape[1]], **geometry)
    return tuple(None if grad is None else grad.to(input.dtype) for grad in grads)
