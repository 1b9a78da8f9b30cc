"""Routes tokens in a mixture of experts: sorts tokens by expert, and merges the experts' outputs.

A *choice* is one token's selection of one expert. Choices of the same expert keep their order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.quantization.rounding import quantize_rows
from msprobe_lite.bench_functions.results import (
    Copied,
    NotModelled,
    PartialOutput,
    Unspecified,
    leading_rows,
    require_defaults,
)


def init_routing(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens sorted by expert, the row of each choice, and the sorted experts."""
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order].long()
    return x[sources[: active_num * expert_idx.shape[1]] % len(x)], sources.argsort().int(), experts


def init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
    *,
    row_maxima: Tensor | None = None,
) -> list[Tensor | PartialOutput | Unspecified]:
    """Sort tokens by expert for a range of experts, with optional dynamic int8 quantisation, but no dropping."""
    require_defaults(drop_pad_mode=(drop_pad_mode, 0))
    if quant_mode != -1 and (quant_mode != 1 or not x.is_floating_point()):
        raise NotModelled(f"the reference does not model `quant_mode` = {quant_mode} for this `x`")
    first, end = active_expert_range or (0, expert_num)
    if end <= first:
        raise NotModelled("the reference does not model a call without `expert_num` or `active_expert_range`")
    experts = expert_idx.flatten().long() - first
    in_range = (experts >= 0) & (experts < end - first)
    order = experts.masked_fill(~in_range, end - first).argsort(stable=True)
    choice_rows = order.argsort().masked_fill(~in_range, -1)
    order = order[: int(in_range.sum())]
    active = order[:active_num] if active_num > 0 else order
    tokens = active // expert_idx.shape[1]

    rows: PartialOutput
    scales: Tensor | PartialOutput | None
    if quant_mode == 1:
        smoothing = 1 if scale is None else scale if len(scale) == 1 else scale[experts[active]]
        rows, scales = quantize_rows(x[tokens] * smoothing, maxima=None if row_maxima is None else row_maxima[tokens])
    elif scale is None or scale.dim() == 1:
        rows, scales = Copied(x[tokens]), None if scale is None else scale[tokens]
    else:
        raise NotModelled("the reference does not model a `scale` by blocks")
    counts = torch.bincount(experts[order], minlength=end - first)
    return [
        leading_rows(rows),
        leading_rows(order.int()) if row_idx_type else choice_rows.int(),
        _expert_token_counts(counts, first, expert_tokens_num_type) if expert_tokens_num_flag else Unspecified(),
        Unspecified() if scales is None else leading_rows(scales),
    ]


def init_routing_quant(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None = None,
    active_num: int = 1024,
    expert_capacity: int = 0,
    expert_num: int = 256,
    drop_pad_mode: int = 0,
    expert_tokens_num_mode: int = 0,
    expert_tokens_before_capacity_flag: bool = False,
    quant_mode: int = 1,
    *,
    row_maxima: Tensor | None = None,
) -> list[Tensor | PartialOutput | Unspecified]:
    """Sort tokens by expert and quantise each to int8, without dropping or given scales."""
    require_defaults(quant_mode=(quant_mode, 1))
    routing = scale, active_num, expert_capacity, expert_num, drop_pad_mode
    rows, indices, totals, scales = init_routing_v2(x, expert_idx, *routing, 0, True, 1, row_maxima=row_maxima)
    assert isinstance(totals, Tensor)
    by_mode: list[Tensor | Unspecified] = [Unspecified(), totals, totals.diff(prepend=totals.new_zeros(1))]
    return [rows, indices, by_mode[expert_tokens_num_mode], Unspecified(), scales]


def _expert_token_counts(counts: Tensor, first: int, kind: int) -> Tensor | PartialOutput:
    """Return the tokens of each expert as running totals (kind 0), counts (1), or [expert, count] rows (2)."""
    match kind:
        case 0:
            return counts.cumsum(0)
        case 1:
            # A 310P gives running totals whatever was asked for, and it alone gives them in int32.
            return PartialOutput(
                counts, lambda got: got.diff(prepend=got.new_zeros(1)) if got.dtype == torch.int32 else got
            )
        case 2:
            used = counts.nonzero()[:, 0]
            return leading_rows(torch.stack([first + used, counts[used]], 1))
    raise NotModelled(f"the reference does not model `expert_tokens_num_type` = {kind}")


def compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """Return where each expert's rows end."""
    experts = sorted_expert_for_source_row
    return torch.bincount(experts, minlength=num_expert)[:num_expert].cumsum(0).to(experts.dtype)


def finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> Tensor:
    """Sum each token's expert outputs with their weights, biases and residuals, in all four modes."""
    choices = (k or 1) if scales is None else scales.shape[1]
    choice_rows = expanded_src_to_dst_row.long()
    choice_rows = choice_rows.view(-1, choices) if drop_pad_mode in (2, 3) else choice_rows.view(choices, -1).T
    terms = expanded_permuted_rows.flatten(0, -2)[choice_rows].masked_fill((choice_rows == -1)[..., None], 0)
    if bias is not None:
        if export_for_source_row is None:
            raise NotModelled("the reference does not model `bias` without the experts' numbers")
        terms = terms + bias[export_for_source_row.long()]
    merged = (terms if scales is None else scales[..., None] * terms).sum(1)
    return sum((skip for skip in (skip1, skip2) if skip is not None), merged)


def token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the tokens sorted by expert and the row of each choice, without `padded_mode`."""
    require_defaults(padded_mode=(padded_mode, False))
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // indices.shape[1:].numel()], order.argsort().int()


def token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Sum each token's expert outputs with their weights, without `padded_mode`. Dropped choices add nothing."""
    require_defaults(padded_mode=(padded_mode, False))
    if probs is None:
        return _rows_of_choices(permuted_tokens, sorted_indices)
    # A row whose weight is 0 is not read. It may be unwritten, or be the -1 of an expert on another rank.
    read = sorted_indices.masked_fill(probs.flatten() == 0, len(permuted_tokens))
    return (probs[..., None] * torch.unflatten(_rows_of_choices(permuted_tokens, read), 0, probs.shape)).sum(1)


def _rows_of_choices(rows: Tensor, indices: Tensor) -> Tensor:
    """Return the row of each choice. A choice past the last row was dropped, and gets zeros."""
    _require_rows(indices)
    return functional.pad(rows, (0, 0, 0, 1))[indices.long().clamp(max=len(rows))]


def _require_rows(indices: Tensor) -> None:
    if not indices.is_meta and (indices < 0).any():
        raise NotModelled("the reference models a negative entry of `sorted_indices` only where its weight is 0")


def token_permute_grad(
    grad_permuted_tokens: Tensor,
    sorted_indices: Tensor,
    tokens_size_0: int,
    tokens_dtype: torch.dtype,
    num_topK: int,
    padded_mode: bool = False,
) -> Tensor:
    """Sum the gradients of each token's copies, without `padded_mode`."""
    require_defaults(padded_mode=(padded_mode, False))
    copies = _rows_of_choices(grad_permuted_tokens, sorted_indices)
    return torch.unflatten(copies, 0, (tokens_size_0, num_topK)).sum(1)


def token_unpermute_grad(
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    permuted_tokens_size_0: int,
    permuted_tokens_dtype: torch.dtype,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
    permuted_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | Unspecified]:
    """Compute the gradients of the experts' outputs and of their weights, without `padded_mode`."""
    require_defaults(padded_mode=(padded_mode, False))
    _require_rows(sorted_indices)
    grad, count = grad_unpermuted_tokens, permuted_tokens_size_0
    of_choices = grad if probs is None else (probs[..., None] * grad[:, None]).flatten(0, 1)
    of_rows = grad.new_zeros(count + 1, grad.shape[1])  # the last row takes the dropped choices
    of_rows[sorted_indices.long().clamp(max=count)] = of_choices
    if probs is None or permuted_tokens is None:
        return of_rows[:count], Unspecified()
    rows = torch.unflatten(_rows_of_choices(permuted_tokens, sorted_indices), 0, probs.shape)
    return of_rows[:count], (rows * grad[:, None]).sum(-1)
