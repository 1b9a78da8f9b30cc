"""Computes matmuls and their gradients."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, PartialOutput


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `input @ weight.T`, with or without a bias."""
    output = input @ weight.T
    return output if bias is None else output + bias


def linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the gradients of the input and the weight."""
    return grad @ weight, grad.T @ input


def matmul_backward(grad: Tensor, input: Tensor, other: Tensor, mask: list[bool]) -> list[PartialOutput | None]:
    """Compute the gradients of `torch.matmul` for vectors, matrices and broadcast batches."""
    left = input.unsqueeze(0) if input.dim() == 1 else input
    right = other.unsqueeze(-1) if other.dim() == 1 else other
    grad = grad.reshape(*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    return [
        _gradient_of(left, grad, right.mH) if mask[0] else None,
        _gradient_of(right, left.mH, grad) if mask[1] else None,
    ]


def _gradient_of(operand: Tensor, first: Tensor, second: Tensor) -> PartialOutput:
    """Return `first @ second` as the gradient of `operand`.

    A matrix gets the sum over the batch. A batch keeps the broadcast shape, and autograd reduces it afterwards.
    """
    if operand.shape[:-2].numel() == 1:
        batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
        first, second = (matrix.expand(*batch, -1, -1).reshape(-1, *matrix.shape[-2:]) for matrix in (first, second))
        value = torch.einsum("bij,bjk->ik", first, second)
    else:
        value = first @ second
    # Releases differ in which dimensions of length 1 they keep.
    return PartialOutput(value.squeeze(), select=Tensor.squeeze)


def mm_with_out_dtype(input: Tensor, mat2: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Compute a matmul whose output has more precision than its inputs."""
    return input @ mat2


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Compute an fp8 matmul with scales for each tensor or for each row and column, but not for blocks."""
    if scale_a.numel() not in (1, len(input)) or scale_b.numel() not in (1, mat2.shape[1]):
        raise NotModelled("the reference does not model `scale_a` or `scale_b` by block")
    output = (input * scale_a.reshape(-1, 1)) @ (mat2 * scale_b.reshape(1, -1))
    return output if bias is None else output + bias


def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor | PartialOutput:
    """Compute one matmul for each group of rows, of columns or of the inner dimension.

    `offs` holds the ends of the groups along the dimension that is divided.
    """
    if offs is None:
        return input @ mat2
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    match input.dim(), mat2.dim():
        case 2, 2:
            return torch.stack([input[:, group] @ mat2[group] for group in groups])
        case 2, 3:
            rows = torch.cat([input[group] @ matrix for group, matrix in zip(groups, mat2, strict=True)])
            return PartialOutput(rows, select=lambda got: got[: ends[-1]], shape=(len(input), rows.shape[1]))
        case 3, 2:
            columns = torch.cat([matrix @ mat2[:, group] for group, matrix in zip(groups, input, strict=True)], 1)
            return PartialOutput(columns, select=lambda got: got[:, : ends[-1]], shape=(len(columns), mat2.shape[1]))
    raise NotModelled("the reference does not model `offs` with two batched operands")
