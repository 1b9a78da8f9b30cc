"""Sends tokens to the ranks that hold their experts, and back. These need the calls of all ranks.

Each rank holds an equal range of the experts. Its rows are ordered by expert, then by the rank that sent them, and then
by token.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.parallel.group import members_of, require_only
from msprobe_lite.bench_functions.quantization.rounding import quantize_rows
from msprobe_lite.bench_functions.results import Copied, NotModelled, PartialOutput, Unspecified, leading_rows

# What the dispatch leaves for the combine, in a form that differs between chips.
BOOKKEEPING = ("assist_info_for_combine", "expand_idx", "tp_send_counts", "expand_scales")
_DYNAMIC_INT8 = 2
_IGNORED = ("group_tp", "tp_rank_id", "shared_expert_num", "global_bs", *BOOKKEEPING)
_ALLOWED: dict[str, Sequence[Any]] = {
    "tp_world_size": [0, 1],
    "comm_alg": ["", "fullmesh", "fullmesh_v1", "fullmesh_v2"],
    **{name: [0] for name in ("expert_shard_type", "shared_expert_rank_num", "comm_quant_mode", "out_dtype")},
    **{name: [0] for name in ("zero_expert_num", "copy_expert_num", "const_expert_num", "group_list_type")},
}
_DIFFERENT_CALLS = "its members' {} do not fit each other, so their records may be of different calls"


class _Routing:
    """Where the choices of all members go. A *choice* is one token's selection of one expert."""

    def __init__(self, members: list[SimpleNamespace], experts: int) -> None:
        self.local_experts = experts // len(members)
        # By member, [tokens, k]: the expert of each choice, or `experts` if it is masked.
        self.chosen = [self._unmasked(member, experts) for member in members]
        # [experts, members]: how many choices each member sends to each expert.
        self.counts = torch.stack([each.flatten().bincount(minlength=experts + 1)[:experts] for each in self.chosen], 1)

    def counts_of(self, place: int) -> Tensor:
        """Return how many rows a member holds for each of its experts, from each member."""
        return self.counts[place * self.local_experts : (place + 1) * self.local_experts]

    @staticmethod
    def _unmasked(member: SimpleNamespace, experts: int) -> Tensor:
        chosen: Tensor = member.expert_ids.long()
        mask = member.x_active_mask
        is_active = torch.ones_like(chosen, dtype=torch.bool) if mask is None else mask.view(len(chosen), -1)
        if (((chosen < 0) | (chosen >= experts)) & is_active).any():
            raise NotModelled("the reference does not model `expert_ids` out of range")
        return chosen.masked_fill(~is_active, experts)


def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    x_active_mask: Tensor | None = None,
    quant_mode: int = 0,
    expert_token_nums_type: int = 1,
    *,
    row_maxima: Tensor | None = None,
    **others: Any,
) -> list[Tensor | PartialOutput | Unspecified]:
    """Return the tokens that chose this rank's experts, as they are or in int8, and their counts. None is shared."""
    own = {"expert_ids": expert_ids, "x_active_mask": x_active_mask, "row_maxima": row_maxima}
    members, place = members_of(others, ep_world_size, x=x, **own)
    require_only(
        {"quant_mode": quant_mode, "ep_rank_id": ep_rank_id}, quant_mode=[0, _DYNAMIC_INT8], ep_rank_id=[place]
    )
    require_only(others, (*_IGNORED, "expert_scales"), **_ALLOWED)
    routing = _Routing(members, moe_expert_num)
    experts = torch.cat([each.flatten() for each in routing.chosen])
    received = (experts // routing.local_experts == place).nonzero()[:, 0]
    tokens = received[experts[received].argsort(stable=True)] // expert_ids.shape[1]
    rows = torch.cat([each.x for each in members])[tokens]

    expanded: PartialOutput = Copied(rows)
    scales: PartialOutput | Unspecified = Unspecified()
    if quant_mode == _DYNAMIC_INT8:
        maxima = None if row_maxima is None else torch.cat([each.row_maxima for each in members])[tokens]
        expanded, scales = quantize_rows(rows, maxima=maxima)
        scales = leading_rows(scales)
    counts = routing.counts_of(place)
    by_expert = counts.sum(1) if expert_token_nums_type else counts.sum(1).cumsum(0)
    return [leading_rows(expanded), scales, Unspecified(), by_expert, leading_rows(counts.flatten().cumsum(0).int())]


def combine(
    expand_x: Tensor,
    expert_ids: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    x_active_mask: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    **others: Any,
) -> PartialOutput:
    """Sum the outputs of each token's experts with their weights, from the ranks that hold them."""
    own = {"expert_ids": expert_ids, "x_active_mask": x_active_mask, "ep_send_counts": ep_send_counts}
    members, place = members_of(others, ep_world_size, expand_x=expand_x, **own)
    require_only(others | {"ep_rank_id": ep_rank_id}, _IGNORED, **_ALLOWED, ep_rank_id=[place])
    routing = _Routing(members, moe_expert_num)
    ends = routing.counts.view(ep_world_size, -1).cumsum(1)
    if not torch.equal(torch.stack([each.ep_send_counts[:moe_expert_num].long() for each in members]), ends):
        raise NotModelled(_DIFFERENT_CALLS.format("`ep_send_counts` and `expert_ids`"))

    # The rows of all members, one after another, are ordered as the choices are when sorted by expert.
    rows = torch.cat([each.expand_x[:count] for each, count in zip(members, ends[:, -1].tolist(), strict=True)])
    row_of_choice = torch.cat([each.flatten() for each in routing.chosen]).argsort(stable=True).argsort()
    own_rows = row_of_choice.split([each.numel() for each in routing.chosen])[place].view(expert_ids.shape)
    is_active = routing.chosen[place] < moe_expert_num
    terms = rows.new_zeros(*expert_ids.shape, rows.shape[1])
    terms[is_active] = expert_scales[is_active][:, None].to(rows.dtype) * rows[own_rows[is_active]]
    output = terms.sum(1) if shared_expert_x is None else terms.sum(1) + shared_expert_x.flatten(0, -2)
    return PartialOutput(output, ignored=None if is_active.any(1).all() else ~is_active.any(1, keepdim=True))


def alltoallv_gmm(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    permute_out_flag: bool = False,
    **others: Any,
) -> list[Tensor | Copied | Unspecified]:
    """Multiply the rows that all ranks send by their experts' weights, and a shared expert's rows by its own."""
    members, place = members_of(others, ep_world_size, gmm_x=gmm_x, send_counts=send_counts, recv_counts=recv_counts)
    require_only(others, ["comm_mode"])
    _require_matching_counts(members)
    sent, experts = [each.gmm_x.split(each.send_counts) for each in members], len(gmm_weight)
    received = [torch.cat([parts[place * experts + expert] for parts in sent]) for expert in range(experts)]
    weights = gmm_weight.mT if trans_gmm_weight else gmm_weight
    output = torch.cat([rows @ weight for rows, weight in zip(received, weights, strict=True)])
    permuted = Copied(torch.cat(received)) if permute_out_flag else Unspecified()
    return [output, _shared_expert(mm_x, mm_weight, trans_mm_weight), permuted]


def gmm_alltoallv(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    **others: Any,
) -> list[Tensor | Unspecified]:
    """Multiply each rank's rows by its experts' weights, and return the products for the rows that this rank sent."""
    own = {"gmm_x": gmm_x, "gmm_weight": gmm_weight, "send_counts": send_counts, "recv_counts": recv_counts}
    members, place = members_of(others, ep_world_size, **own)
    require_only(others, ["comm_mode"])
    _require_matching_counts(members)
    products = []
    for member in members:
        parts = member.gmm_x.split(by_expert(member.send_counts, ep_world_size))
        weights = member.gmm_weight.mT if trans_gmm_weight else member.gmm_weight
        products += [parts[expert * ep_world_size + place] @ weight for expert, weight in enumerate(weights)]
    return [torch.cat(products), _shared_expert(mm_x, mm_weight, trans_mm_weight)]


def by_expert(counts: Sequence[int], ranks: int) -> list[int]:
    """Reorder counts that are listed by rank and then by expert, so that they are listed by expert and then by rank."""
    experts = len(counts) // ranks
    return [count for expert in range(experts) for count in counts[expert::experts]]


def _require_matching_counts(members: list[SimpleNamespace]) -> None:
    sent = torch.tensor([each.send_counts for each in members]).view(len(members), len(members), -1)
    if not torch.equal(sent.transpose(0, 1).flatten(1), torch.tensor([each.recv_counts for each in members])):
        raise NotModelled(_DIFFERENT_CALLS.format("`send_counts` and `recv_counts`"))


def _shared_expert(rows: Tensor | None, weight: Tensor | None, is_transposed: bool) -> Tensor | Unspecified:
    return Unspecified() if rows is None or weight is None else rows @ (weight.T if is_transposed else weight)
