"""A mixture of experts: choosing them, sorting tokens by expert, and merging what they return.

A choice is one token's pick of one expert. Choices of the same expert keep their order.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantized import quantized_by_row
from msprobe_lite.bench_functions.registry import NotModelled, Partly, Unspecified, bench, only_defaults

# Scores this close, relative to their size, may come in either order in fp32.
_TIE = 16 * torch.finfo(torch.float32).eps


@bench("npu::npu_moe_gating_top_k")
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
) -> tuple[Partly, Partly, Tensor | Unspecified]:
    """Softmax or sigmoid scores, with a bias and groups of experts; tied experts in any order."""
    only_defaults(renorm=(renorm, 0))
    if norm_type not in (0, 1):
        raise NotModelled(f"the reference does not model `norm_type` = {norm_type}")
    scores = x.sigmoid() if norm_type else x.softmax(-1)
    merit = scores if bias is None else scores + bias
    slack = _TIE * (scores if bias is None else scores + bias.abs()) + torch.finfo(torch.float32).tiny
    groups_tie = torch.zeros_like(x[:, :1], dtype=torch.bool)
    if k_group < group_count:
        groups = torch.unflatten(merit, 1, (group_count, -1))
        ranked = groups.topk(2 if group_select_mode else 1).values.sum(-1).sort(descending=True, stable=True)
        left_out = (ranked.indices.argsort() >= k_group)[..., None]
        merit = groups.masked_fill(left_out, -math.inf).flatten(1)
        groups_tie = -ranked.values.diff()[:, k_group - 1, None] <= 2 * slack.amax(-1, keepdim=True)
    experts = merit.argsort(dim=-1, descending=True, stable=True)[:, :k]
    chosen = scores.gather(1, experts)
    weights = chosen / (chosen.sum(-1, keepdim=True) + eps) if norm_type else chosen

    # [tokens, k, experts]: who may stand in each place.
    margin = slack.gather(1, experts)[..., None]
    rivals = (merit[:, None] - merit.gather(1, experts)[..., None]).abs() <= margin
    # A bias can tie experts whose weights differ, and this output does not show which of them was taken.
    weights_open = (rivals & ((scores[:, None] - chosen[..., None]).abs() > margin)).flatten(1).any(1, keepdim=True)

    def settle_ties(got: Tensor) -> Tensor:
        if got.shape != experts.shape:
            return got
        named = got.to(rivals.device)[..., None] == torch.arange(x.shape[1], device=rivals.device)
        valid = (named & rivals).any(2).all(1) & (named.sum(1) <= 1).all(1)
        return torch.where(valid[:, None].to(got.device), experts.to(got), got)

    return (
        Partly(routed_scaling_factor * weights, free=groups_tie | weights_open),
        Partly(experts.int(), settle_ties, free=groups_tie),
        scores if out_flag else Unspecified(),
    )


@bench("npu::npu_moe_init_routing")
def init_routing(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens sorted by expert, where each choice went, and the sorted experts."""
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order].long()
    return x[sources[: active_num * expert_idx.shape[1]] % len(x)], sources.argsort().int(), experts


@bench("npu::npu_moe_init_routing_v2")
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
) -> list[Tensor | Partly | Unspecified]:
    """Without dropping, for a range of experts, plain or quantised dynamically to int8."""
    only_defaults(drop_pad_mode=(drop_pad_mode, 0))
    if quant_mode != -1 and (quant_mode != 1 or not x.is_floating_point()):
        raise NotModelled(f"the reference does not model `quant_mode` = {quant_mode} for this `x`")
    first, end = active_expert_range or (0, expert_num)
    if end <= first:
        raise NotModelled("the reference does not model a call without `expert_num` or `active_expert_range`")
    experts = expert_idx.flatten().long() - first
    served = (experts >= 0) & (experts < end - first)
    order = experts.masked_fill(~served, end - first).argsort(stable=True)
    places = order.argsort().masked_fill(~served, -1)
    order = order[: int(served.sum())]
    active = order[:active_num] if active_num > 0 else order
    tokens = active // expert_idx.shape[1]

    scales: Tensor | None
    if quant_mode == 1:
        smoothing = 1 if scale is None else scale if len(scale) == 1 else scale[experts[active]]
        rows, scales = quantized_by_row(x[tokens] * smoothing)
    elif scale is None or scale.dim() == 1:
        rows, scales = Partly(x[tokens]), None if scale is None else scale[tokens]
    else:
        raise NotModelled("the reference does not model a `scale` by blocks")
    counts = torch.bincount(experts[order], minlength=end - first)
    return [
        _leading(rows),
        _leading(Partly(order.int())) if row_idx_type else places.int(),
        _tally(counts, first, expert_tokens_num_type) if expert_tokens_num_flag else Unspecified(),
        Unspecified() if scales is None else _leading(Partly(scales)),
    ]


def _leading(rows: Partly) -> Partly:
    """The device allocates for every choice, and fills only the rows of the experts that it serves."""
    return replace(rows, pick=lambda got: rows.pick(got[: len(rows.value)]))


def _tally(counts: Tensor, first: int, kind: int) -> Tensor | Partly:
    match kind:
        case 0:
            return counts.cumsum(0)
        case 1:
            # A 310P gives running totals whatever was asked for, and it alone gives them in int32.
            return Partly(counts, lambda got: got.diff(prepend=got.new_zeros(1)) if got.dtype == torch.int32 else got)
        case 2:
            used = counts.nonzero()[:, 0]
            return _leading(Partly(torch.stack([first + used, counts[used]], 1)))
    raise NotModelled(f"the reference does not model `expert_tokens_num_type` = {kind}")


@bench("npu::npu_moe_compute_expert_tokens")
def compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """Where each expert's rows end."""
    experts = sorted_expert_for_source_row
    return torch.bincount(experts, minlength=num_expert)[:num_expert].cumsum(0).to(experts.dtype)


@bench("npu::npu_moe_finalize_routing")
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
    """The weighted sum of each token's experts, with biases and residuals, in all four modes."""
    choices = (k or 1) if scales is None else scales.shape[1]
    places = expanded_src_to_dst_row.long()
    places = places.view(-1, choices) if drop_pad_mode in (2, 3) else places.view(choices, -1).T
    terms = expanded_permuted_rows.flatten(0, -2)[places].masked_fill((places == -1)[..., None], 0)
    if bias is not None:
        if export_for_source_row is None:
            raise NotModelled("the reference does not model `bias` without the experts' numbers")
        terms = terms + bias[export_for_source_row.long()]
    merged = (terms if scales is None else scales[..., None] * terms).sum(1)
    return sum((skip for skip in (skip1, skip2) if skip is not None), merged)


@bench("npu::npu_moe_token_permute")
def token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """The tokens sorted by expert, and where each choice went; not `padded_mode`."""
    only_defaults(padded_mode=(padded_mode, False))
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // indices.shape[1:].numel()], order.argsort().int()


# Outside inference mode, a dispatch mode sees the second name.
@bench("npu::npu_moe_token_unpermute", "npu::_npu_moe_token_unpermute")
def token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """The weighted sum of each token's experts; not `padded_mode`, and no dropped tokens."""
    only_defaults(padded_mode=(padded_mode, False))
    if ((sorted_indices < 0) | (sorted_indices >= len(permuted_tokens))).any():
        raise NotModelled("the reference does not model `sorted_indices` out of range")
    rows = permuted_tokens[sorted_indices.long()]
    return rows if probs is None else (probs[..., None] * rows.view(*probs.shape, rows.shape[-1])).sum(1)
