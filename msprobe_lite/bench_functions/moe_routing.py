"""Routes tokens in a mixture of experts: chooses experts, sorts tokens by expert, and merges the experts' outputs.

A *choice* is one token's selection of one expert. Choices of the same expert keep their order.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantized import quantize_rows
from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, Unspecified, require_defaults

# Scores this close, relative to their size, may come in either order in fp32.
_TIE_TOLERANCE = 16 * torch.finfo(torch.float32).eps


def gating_top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[PartialOutput, PartialOutput, Tensor | Unspecified]:
    """Choose experts by softmax or sigmoid scores, with a bias and expert groups. Ties may come in any order."""
    require_defaults(renorm=(renorm, 0))
    if norm_type not in (0, 1):
        raise NotModelled(f"the reference does not model `norm_type` = {norm_type}")
    scores = x.sigmoid() if norm_type else x.softmax(-1)
    biased = scores if bias is None else scores + bias
    tolerance = _TIE_TOLERANCE * (scores if bias is None else scores + bias.abs()) + torch.finfo(torch.float32).tiny
    groups_tie = torch.zeros_like(x[:, :1], dtype=torch.bool)
    if k_group < group_count:
        groups = torch.unflatten(biased, 1, (group_count, -1))
        ranked = groups.topk(2 if group_select_mode else 1).values.sum(-1).sort(descending=True, stable=True)
        left_out = (ranked.indices.argsort() >= k_group)[..., None]
        biased = groups.masked_fill(left_out, -math.inf).flatten(1)
        groups_tie = -ranked.values.diff()[:, k_group - 1, None] <= 2 * tolerance.amax(-1, keepdim=True)
    experts = biased.argsort(dim=-1, descending=True, stable=True)[:, :k]
    chosen = scores.gather(1, experts)
    weights = chosen / (chosen.sum(-1, keepdim=True) + eps) if norm_type else chosen

    # [tokens, k, experts]: the experts that tie with each chosen one.
    margin = tolerance.gather(1, experts)[..., None]
    tied = (biased[:, None] - biased.gather(1, experts)[..., None]).abs() <= margin
    # A bias can tie experts whose weights differ, and this output does not show which of them was chosen.
    weights_ambiguous = (tied & ((scores[:, None] - chosen[..., None]).abs() > margin)).flatten(1).any(1, keepdim=True)

    def resolve_ties(got: Tensor) -> Tensor:
        if got.shape != experts.shape:
            return got
        one_hot = got.to(tied.device)[..., None] == torch.arange(x.shape[1], device=tied.device)
        valid = (one_hot & tied).any(2).all(1) & (one_hot.sum(1) <= 1).all(1)
        return torch.where(valid[:, None].to(got.device), experts.to(got), got)

    return (
        PartialOutput(routed_scaling_factor * weights, ignored=groups_tie | weights_ambiguous),
        PartialOutput(experts.int(), resolve_ties, ignored=groups_tie),
        scores if out_flag else Unspecified(),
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

    scales: Tensor | None
    if quant_mode == 1:
        smoothing = 1 if scale is None else scale if len(scale) == 1 else scale[experts[active]]
        rows, scales = quantize_rows(x[tokens] * smoothing)
    elif scale is None or scale.dim() == 1:
        rows, scales = PartialOutput(x[tokens]), None if scale is None else scale[tokens]
    else:
        raise NotModelled("the reference does not model a `scale` by blocks")
    counts = torch.bincount(experts[order], minlength=end - first)
    return [
        _leading_rows(rows),
        _leading_rows(PartialOutput(order.int())) if row_idx_type else choice_rows.int(),
        _expert_token_counts(counts, first, expert_tokens_num_type) if expert_tokens_num_flag else Unspecified(),
        Unspecified() if scales is None else _leading_rows(PartialOutput(scales)),
    ]


def _leading_rows(rows: PartialOutput) -> PartialOutput:
    """Compare only the first rows. The device allocates a row for every choice, and fills those of its own experts."""
    return replace(rows, select=lambda got: rows.select(got[: len(rows.value)]))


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
            return _leading_rows(PartialOutput(torch.stack([first + used, counts[used]], 1)))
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
    """Sum each token's expert outputs with their weights, without `padded_mode` or dropped tokens."""
    require_defaults(padded_mode=(padded_mode, False))
    if ((sorted_indices < 0) | (sorted_indices >= len(permuted_tokens))).any():
        raise NotModelled("the reference does not model `sorted_indices` out of range")
    rows = permuted_tokens[sorted_indices.long()]
    return rows if probs is None else (probs[..., None] * rows.view(*probs.shape, rows.shape[-1])).sum(1)
