"""torch_npu's attention for inference: one sequence, by groups of heads. Of a paged cache, only its blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.fusion_attention import CORNER, spelled, width_of
from msprobe_lite.operators.slicing.layouts import (
    EMPTIED,
    WHOLE,
    Blocks,
    Derived,
    Layout,
    Made,
    Piece,
    Plan,
    counted,
    require,
    stretch,
)
from msprobe_lite.operators.slicing.registry import Given, rule

_LAYOUTS = ("BNSD", "NTD", "BSND", "BSH", "TND", "NBSD")
_QUERY_LENGTHS, _KEY_LENGTHS = ("actual_seq_lengths", "actual_seq_qlen"), ("actual_seq_lengths_kv", "actual_seq_kvlen")
_KEYS = ("key", "value", "key_rope")
_HEAD = Blocks("head", 1)


def _letters(given: Given) -> tuple[str, str]:
    """Of the query and of the output."""
    names = given["input_layout"].split("_")
    require(names[0] in _LAYOUTS and names[-1] in _LAYOUTS and ("T" in names[0]) == ("T" in names[-1]))
    return names[0], names[-1]


def _sequences(given: Given) -> int:
    letters, _ = _letters(given)
    return len(given.first(*_QUERY_LENGTHS) or [0]) if "T" in letters else given["query"].shape[letters.index("B")]


def _span(lengths: Sequence[int], position: int, cumulative: bool) -> tuple[int, int]:
    if cumulative:
        return lengths[position - 1] if position else 0, lengths[position]
    return 0, lengths[position if len(lengths) > 1 else 0]


def _paged(given: Given, plan: Plan, length: int, heads: int) -> int:
    """Fills in the plan for the caches, and returns the width of a value."""
    cache, position = given["key"], given.position
    blocks = -(-length // cache.shape[-2])
    require(position < len(given["block_table"]) and 0 < blocks <= given["block_table"].shape[1])

    def named(piece: Piece) -> Tensor:
        table: Tensor = piece.arguments["block_table"]
        return table[position, :blocks].long().clamp(0, len(cache) - 1)

    def renumbered(piece: Piece, table: Tensor) -> Tensor:
        return torch.arange(blocks, dtype=table.dtype, device=table.device)[None]

    plan.derived["block"] = Derived(named, (blocks,), len(cache))
    plan.inputs["block_table"] = Made(renumbered, (1, blocks))
    for name in (name for name in _KEYS if given[name] is not None):
        shape = given[name].shape
        require(shape[-2] == cache.shape[-2] and (len(shape) == 3 or shape[1] == heads))
        plan.inputs[name] = ("block", None, Blocks("head", shape[2] // heads)) if len(shape) == 3 else ("block", _HEAD)
    return int(given["value"].shape[1:].numel() // (heads * cache.shape[-2]))


def _mask(given: Given, decoding: bool, head: Blocks) -> Layout | Made:
    mask = given["atten_mask"]
    if mask is None or given["sparse_mode"] >= 2:
        return CORNER
    if mask.dim() == 2:
        return ("sequence",) if decoding else WHOLE
    return ("sequence",) if mask.dim() == 3 else ("sequence", head)


@rule("npu::npu_fused_infer_attention_score npu::npu_fused_infer_attention_score_v2", _sequences)
def infer_attention(given: Given) -> Iterator[Plan]:
    query, position, (letters, out_letters) = given["query"], given.position, _letters(given)
    packed, paged, heads_name = (
        "T" in letters,
        given["block_table"] is not None,
        given.name_of("num_heads", "num_query_heads"),
    )
    query_heads = given[heads_name]
    key_heads = given["num_key_value_heads"] or query_heads
    require(query_heads % key_heads == 0 and all(given[name].is_floating_point() for name in ("query", "key", "value")))
    group, token_dim = Blocks("head", query_heads // key_heads), letters.index("T" if packed else "S")
    plan = Plan({"workspace": EMPTIED, "learnable_sink": (group,)}, [], axes={"head": key_heads})
    plan.plain = {heads_name: counted(group), "num_key_value_heads": counted(_HEAD)}
    plan.derived["sequence"] = stretch(position, position + 1, _sequences(given), query.device)

    queries: Any = query.shape[token_dim]
    plan.inputs["atten_mask"] = _mask(given, not packed and queries == 1, group)
    start, end = _span(given.first(*_QUERY_LENGTHS) or [queries], position, packed)
    if given.first(*_QUERY_LENGTHS):
        plan.plain[given.name_of(*_QUERY_LENGTHS)] = [end - start]
    if packed:
        plan.derived["token"], queries = stretch(start, end, queries, query.device), "token"
    for name in (name for name in ("query", "query_rope") if given[name] is not None):
        plan.inputs[name] = spelled(letters, "sequence", group, queries, width_of(given[name], letters, query_heads))

    require(given.first(*_KEY_LENGTHS) or not paged)
    start, end = _span(given.first(*_KEY_LENGTHS) or [given["key"].shape[token_dim]], position, packed and not paged)
    if given.first(*_KEY_LENGTHS):
        plan.plain[given.name_of(*_KEY_LENGTHS)] = [end - start]
    if paged:
        width = _paged(given, plan, end, key_heads)
    else:
        width = width_of(given["value"], letters, key_heads)
        plan.derived["key token"] = stretch(start, end, given["key"].shape[token_dim], query.device)
        for name in (name for name in _KEYS if given[name] is not None):
            own_width = width_of(given[name], letters, key_heads)
            plan.inputs[name] = spelled(letters, "sequence", _HEAD, "key token", own_width)

    statistic = spelled("TND" if packed else "BNSD", "sequence", group, queries, 1)
    has_statistic = given.first("softmax_lse_flag", "return_softmax_lse")
    plan.outputs = [spelled(out_letters, "sequence", group, queries, width), statistic if has_statistic else None]
    yield plan
