"""Covers aten operators whose CPU kernel cannot serve as the reference for every call and every output."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import PartialOutput, Unspecified

_MEAN, _MAX = 1, 2


def cudnn_convolution(
    input: Tensor,
    weight: Tensor,
    padding: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    output_padding: list[int] | None = None,
    **_algorithm: bool,
) -> Tensor:
    """Compute a convolution without a bias. Only the transposed one has `output_padding`."""
    is_transposed = output_padding is not None
    return torch.convolution(
        input, weight, None, stride, padding, dilation, is_transposed, output_padding or [0], groups
    )


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor | PartialOutput | Unspecified, ...]:
    """Reduce each bag's rows, and for a maximum name the row. Any of several equal rows may be named.

    The bag of each index and the bags' sizes are left open, because backends differ in when they fill them in.
    """
    places = torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    count = len(offsets) - include_last_offset
    used = (indices != padding_idx) & (bags < count)
    bags, chosen = bags[used], indices[used].long()
    rows, zeros = weight[chosen], weight.new_zeros(count, weight.shape[1])
    if mode != _MAX:
        rows = rows if per_sample_weights is None else rows * per_sample_weights[used, None]
        sizes = bags.bincount(minlength=count).clamp(min=1)[:, None] if mode == _MEAN else 1
        return (zeros.index_add(0, bags, rows) / sizes,)
    targets = bags[:, None].expand_as(rows)
    largest = zeros.scatter_reduce(0, targets, rows, "amax", include_self=False)
    is_largest, unnamed = rows == largest[bags], torch.full_like(zeros, -1, dtype=torch.int64)
    last = unnamed.scatter_reduce(0, targets, torch.where(is_largest, chosen[:, None], -1), "amax")
    first = last.scatter_reduce(0, targets, torch.where(is_largest, chosen[:, None], len(weight)), "amin")
    # Whether a kernel's comparisons pass a NaN on depends on its place in the bag.
    values, named = (
        PartialOutput(largest, ignored=largest.isnan()),
        PartialOutput(last, ignored=(first != last) | (last < 0)),
    )
    return values, Unspecified(), Unspecified(), named


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Count values in equal bins, for integer inputs too.

    MoE routers count integers on a GPU, but the CPU kernel accepts only floats.
    """
    return (input if input.is_floating_point() else input.double()).histc(bins, min, max).to(input.dtype)
