"""Implements a mixture of experts for inference, and the filter that comes before sampling."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.primitives import row_sum, sigmoid, softmax, tiled_matmul, to_fp32, unwritten
from msprobe_lite.testing.npu.kernels.quantized import quantize_rows, swiglu_of_halves
from msprobe_lite.testing.npu.registration import kernel

_NOT_QUANTIZED, _DYNAMIC = -1, 1
_COUNTS = 1


def _largest(scores: Tensor, count: int) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


@kernel("_C_ascend::moe_gating_top_k")
def gating_top_k(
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
    bias_opt: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose the best groups of experts, and the `k` best experts in them. The bias counts only for the choice."""
    weights = sigmoid(to_fp32(x)) if norm_type else softmax(to_fp32(x))
    groups = (weights if bias_opt is None else weights + to_fp32(bias_opt)).unflatten(-1, (group_count, -1))
    merits = groups.sort(descending=True).values[..., : 2 if group_select_mode else 1].sum(-1)
    is_open = torch.zeros_like(merits, dtype=torch.bool).scatter(-1, _largest(merits, k_group), True)
    experts = _largest(groups.where(is_open[..., None], -math.inf).flatten(-2), k)
    chosen = weights.gather(-1, experts)
    if norm_type or renorm:
        chosen = chosen * (row_sum(chosen) + eps).reciprocal()
    all_weights = weights if out_flag else unwritten(x.shape, torch.float32)
    return (chosen * routed_scaling_factor).to(x.dtype), experts.int().contiguous(), all_weights


@kernel("npu_moe_init_routing_v2")
def init_routing(
    x: Tensor,
    expert_idx: Tensor,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the tokens by expert. Return their rows, each choice's row, each expert's count, and the rows' scales.

    A choice of an expert outside the active range has the row -1, and the rows that this leaves over are not written.
    """
    choices, per_token = expert_idx.flatten().tolist(), expert_idx.shape[1]
    is_plain = expert_tokens_num_type <= _COUNTS and not 0 < active_num < len(choices)
    if quant_mode not in (_NOT_QUANTIZED, _DYNAMIC) or not is_plain:
        raise NotImplementedError("the simulated routing drops no token, and quantizes only dynamically to int8")
    source, source_scales = quantize_rows(to_fp32(x)) if quant_mode == _DYNAMIC else (x, None)
    rows, scales = unwritten((len(choices), x.shape[1]), source.dtype), unwritten((len(choices),), torch.float32)
    places, ends, row = torch.full((len(choices),), -1, dtype=torch.int32), [], 0
    for expert in range(*(active_expert_range or (0, expert_num))):
        for choice in (choice for choice, chosen in enumerate(choices) if chosen == expert):
            rows[row], places[choice] = source[choice // per_token], row
            if source_scales is not None:
                scales[row] = source_scales[choice // per_token]
            row += 1
        ends.append(row)
    counts = torch.tensor([end - start for start, end in pairwise([0, *ends])] if expert_tokens_num_type else ends)
    return rows, places, counts if expert_tokens_num_flag else unwritten(counts.shape, torch.int64), scales


@kernel("_C_ascend::grouped_matmul_swiglu_quant_weight_nz")
def grouped_matmul_swiglu_quant(
    x: Tensor, weight: Tensor, weight_scale: Tensor, x_scale: Tensor, group_list: Tensor, swiglu_limit: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Multiply each expert's int8 rows, activate the product, and quantize it. `group_list` has the groups' ends."""
    if weight.dtype != torch.int8:
        raise NotImplementedError("the simulated weights are int8")
    rows, scales = unwritten((len(x), weight.shape[2] // 2), torch.int8), unwritten((len(x),), torch.float32)
    for expert, (start, end) in enumerate(pairwise([0, *group_list.tolist()])):
        product = tiled_matmul(x[start:end].int(), weight[expert].int()) * to_fp32(weight_scale[expert])
        rows[start:end], scales[start:end] = quantize_rows(
            swiglu_of_halves(product * x_scale[start:end, None], swiglu_limit)
        )
    return rows, scales, unwritten((), torch.float32)


@kernel("npu_moe_token_unpermute")
def token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    """Add up each token's rows, with their weights. A row whose weight is 0 is not read."""
    if probs is None:
        return permuted_tokens[sorted_indices]
    total = torch.zeros(len(probs), permuted_tokens.shape[1], dtype=torch.float32)
    for rows, weights in zip(sorted_indices.view(probs.shape).mT, to_fp32(probs).mT, strict=True):
        total += torch.where(weights[:, None] == 0, 0, to_fp32(permuted_tokens[rows]) * weights[:, None])
    return total.to(permuted_tokens.dtype)


@kernel("npu_top_k_top_p")
def top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    """Hide all but each row's `k` largest logits, and then the smallest ones whose probabilities add up to 1 - p."""
    rising, order = to_fp32(logits).sort(dim=-1, stable=True)
    if k is not None:
        rising = rising.masked_fill(rising < rising.gather(-1, logits.shape[-1] - k.long()[:, None]), -math.inf)
    if p is not None:
        is_dropped = softmax(rising).cumsum(-1) <= 1 - to_fp32(p)[:, None]
        is_dropped[:, -1] = False
        rising = rising.masked_fill(is_dropped, -math.inf)
    return torch.empty_like(rising).scatter(-1, order, rising).to(logits.dtype)
