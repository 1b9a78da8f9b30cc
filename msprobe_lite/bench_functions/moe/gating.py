"""Chooses the experts of each token."""

import math

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, Unspecified, require_defaults

# Scores this close, relative to their size, may come in either order in fp32.
_TIE_TOLERANCE = 16 * torch.finfo(torch.float32).eps
# The weights, the experts, and all the scores.
_Choices = tuple[PartialOutput, PartialOutput, Tensor | Unspecified]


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
) -> _Choices:
    """Choose experts by softmax or sigmoid scores, with a bias and expert groups. Ties may come in any order."""
    require_defaults(renorm=(renorm, 0))
    grouping = k_group, group_count, group_select_mode
    return _choose_experts(x, k, bias, *grouping, bool(norm_type), norm_type, out_flag, routed_scaling_factor, eps)


def gating_top_k_with_renorm(
    x: Tensor,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    bias_opt: Tensor | None = None,
) -> _Choices:
    """Choose experts in the same way. With `renorm`, the weights from a softmax also add up to 1."""
    if renorm not in (0, 1):
        raise NotModelled(f"the reference does not model `renorm` = {renorm}")
    grouping, normalizes = (k_group, group_count, group_select_mode), bool(norm_type or renorm)
    return _choose_experts(x, k, bias_opt, *grouping, normalizes, norm_type, out_flag, routed_scaling_factor, eps)


def _choose_experts(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    normalizes: bool,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> _Choices:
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
    weights = chosen / (chosen.sum(-1, keepdim=True) + eps) if normalizes else chosen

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
