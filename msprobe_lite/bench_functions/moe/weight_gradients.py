"""Adds a weight's gradient to its running total in one kernel, as gradient accumulation fusion does."""

from torch import Tensor


def matmul_add(x: Tensor, weight: Tensor, total: Tensor) -> None:
    """Add the transposed `x` times `weight` to `total`."""
    total += x.mT.to(total.dtype) @ weight.to(total.dtype)


def grouped_matmul_add(x: Tensor, weight: Tensor, group_list: Tensor, total: Tensor) -> None:
    """Do the same for each group of rows, with a `total` of its own. The list has the groups' ends."""
    ends = group_list.tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        matmul_add(x[start:end], weight[start:end], total[group])
