"""Matrix products."""

from itertools import accumulate

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import NotModelled, Partly, bench, only_defaults


@bench("npu::npu_linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With or without a bias."""
    product = input @ weight.T
    return product if bias is None else product + bias


@bench("npu::npu_linear_backward")
def linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the input and the weight."""
    return grad @ weight, grad.T @ input


@bench("aten::matmul_backward")
def matmul_backward(grad: Tensor, input: Tensor, other: Tensor, mask: list[bool]) -> list[Partly | None]:
    """Vectors, matrices and broadcast batches."""
    left = input.unsqueeze(0) if input.dim() == 1 else input
    right = other.unsqueeze(-1) if other.dim() == 1 else other
    grad = grad.reshape(*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    return [
        _gradient_of(left, grad, right.mH) if mask[0] else None,
        _gradient_of(right, left.mH, grad) if mask[1] else None,
    ]


def _gradient_of(operand: Tensor, first: Tensor, second: Tensor) -> Partly:
    """A matrix gets the sum over the batch. A batch keeps the broadcast shape, and autograd reduces it afterwards."""
    if operand.shape[:-2].numel() == 1:
        batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
        first, second = (factor.expand(*batch, -1, -1).reshape(-1, *factor.shape[-2:]) for factor in (first, second))
        value = torch.einsum("bij,bjk->ik", first, second)
    else:
        value = first @ second
    # Releases differ in which axes of length 1 they keep.
    return Partly(value.squeeze(), pick=Tensor.squeeze)


@bench("aten::mm.dtype", "aten::bmm.dtype")
def product_with_wider_output(input: Tensor, mat2: Tensor, out_dtype: torch.dtype) -> Tensor:
    """A product whose output is wider than its inputs."""
    return input @ mat2


@bench("aten::_scaled_mm.default")
def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """An fp8 product, scaled by tensor or by row and column; not by block."""
    if scale_a.numel() not in (1, len(input)) or scale_b.numel() not in (1, mat2.shape[1]):
        raise NotModelled("the reference does not model `scale_a` or `scale_b` by block")
    product = (input * scale_a.reshape(-1, 1)) @ (mat2 * scale_b.reshape(1, -1))
    return product if bias is None else product + bias


@bench("aten::_grouped_mm")
def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor | Partly:
    """`offs` holds the groups' ends along the one axis that has no batch of its own."""
    if offs is None:
        return input @ mat2
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    match input.dim(), mat2.dim():
        case 2, 2:
            return torch.stack([input[:, group] @ mat2[group] for group in groups])
        case 2, 3:
            rows = torch.cat([input[group] @ matrix for group, matrix in zip(groups, mat2, strict=True)])
            return Partly(rows, pick=lambda got: got[: ends[-1]], shape=(len(input), rows.shape[1]))
        case 3, 2:
            columns = torch.cat([matrix @ mat2[:, group] for group, matrix in zip(groups, input, strict=True)], 1)
            return Partly(columns, pick=lambda got: got[:, : ends[-1]], shape=(len(columns), mat2.shape[1]))
    raise NotModelled("the reference does not model `offs` beside two batches")


def _groups(group_list: Tensor | list[int], group_list_type: int) -> list[tuple[int, slice]]:
    """Each group's number and its stretch, from cumulative ends (0), sizes (1), or rows of number and size (2)."""
    listed = group_list.tolist() if isinstance(group_list, Tensor) else group_list
    numbers, sizes = zip(*listed, strict=True) if group_list_type == 2 else (range(len(listed)), listed)
    ends = list(accumulate(sizes) if group_list_type else sizes)
    return [(number, slice(start, end)) for number, start, end in zip(numbers, [0, *ends], ends, strict=False)]


@bench("npu::npu_grouped_matmul")
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None = None,
    group_list: Tensor | list[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: list[int] | None = None,
    output_dtype: int | torch.dtype | None = None,
) -> list[Tensor] | list[Partly]:
    """Paired lists, or groups of rows or of the inner axis; not quantisation or an activation."""
    only_defaults(act_type=(act_type, 0))
    if not (x[0].is_floating_point() and weight[0].is_floating_point()):
        raise NotModelled("the reference does not model an integer `x` or `weight`")
    matrices = list(weight[0]) if len(weight) == 1 and weight[0].dim() == 3 else weight
    biases = list(bias[0]) if bias and len(bias) == 1 and bias[0].dim() == 2 else bias
    if group_list is None or len(x) > 1:
        factors = list(zip(range(len(x)), x, matrices, strict=True))
    elif group_type == 2:
        groups = _groups(group_list, group_list_type or 0)
        factors = [(n, x[0][:, part], weight[n] if len(weight) > 1 else weight[0][part]) for n, part in groups]
    else:
        if group_type != -1:  # beside a `group_list` the rows are cut all the same
            only_defaults(group_type=(group_type, 0))
        factors = [(n, x[0][part], matrices[n]) for n, part in _groups(group_list, group_list_type or 0)]
    products = [left @ right + (biases[number] if biases else 0) for number, left, right in factors]
    if split_item not in (2, 3):
        return products
    if group_type == 2:
        return [torch.stack(products)]
    rows = torch.cat(products)
    shape = (sum(map(len, x)), *rows.shape[1:])
    return [Partly(rows, pick=lambda got: got[: len(rows)], shape=shape)]  # rows after the last group are not written
