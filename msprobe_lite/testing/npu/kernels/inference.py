"""Implements attention for inference, dense or over a paged cache, and the merging of its partial results."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.flash import AttentionInputs, flash_forward
from msprobe_lite.testing.npu.kernels.layouts import head_width, masked_positions, split_sequences
from msprobe_lite.testing.npu.kernels.primitives import to_fp32, unwritten
from msprobe_lite.testing.npu.registration import kernel

_WORKSPACE_BYTES = 256


@dataclass(frozen=True)
class _Call:
    """The arguments that both versions of the operator have, under the same names."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_rope: Tensor | None
    key_rope: Tensor | None
    atten_mask: Tensor | None
    block_table: Tensor | None
    num_key_value_heads: int
    pre_tokens: int
    next_tokens: int
    input_layout: str
    sparse_mode: int
    block_size: int


@kernel("npu_fused_infer_attention_score", "npu_fused_infer_attention_score.out")
def infer_attention(
    call: _Call,
    actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
    num_heads: int,
    scale: float,
    softmax_lse_flag: bool,
    workspace: Tensor | None = None,
    out: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the attention's result, and on request its log-sum-exp, which is +inf for a query that has no key."""
    return _results(*_attend(call, actual_seq_lengths, actual_seq_lengths_kv, num_heads, scale), softmax_lse_flag, out)


@kernel("npu_fused_infer_attention_score_v2", "npu_fused_infer_attention_score_v2.out")
def infer_attention_v2(
    call: _Call,
    actual_seq_qlen: list[int] | None,
    actual_seq_kvlen: list[int] | None,
    num_query_heads: int,
    softmax_scale: float,
    return_softmax_lse: bool,
    learnable_sink: Tensor | None,
    workspace: Tensor | None = None,
    out: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Work like `infer_attention`. A sink is one more score for each head, which has no value."""
    results = _attend(call, actual_seq_qlen, actual_seq_kvlen, num_query_heads, softmax_scale, learnable_sink)
    return _results(*results, return_softmax_lse, out)


def _results(result: Tensor, lse: Tensor, wants_lse: bool, out: list[Tensor] | None) -> tuple[Tensor, Tensor]:
    if out is None:
        return result, lse if wants_lse else lse.new_empty(0)
    return out[0].copy_(result), out[1].resize_(lse.shape).copy_(lse) if wants_lse else out[1]


@kernel("_npu_fused_infer_attention_score_get_max_workspace", "_npu_fused_infer_attention_score_v2_get_max_workspace")
def max_workspace(**_arguments: Any) -> Tensor:
    """Allocate the workspace that a graph gives to the `out` form."""
    return unwritten((_WORKSPACE_BYTES,), torch.uint8)


def _attend(
    call: _Call,
    query_lengths: list[int] | None,
    key_lengths: list[int] | None,
    heads: int,
    scale: float,
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend sequence by sequence. Lengths are cumulative in the TND layout, except those of a paged cache."""
    layout, _, result_layout = call.input_layout.partition("_")
    key_heads = call.num_key_value_heads or heads

    def split(tensor: Tensor, heads: int, lengths: list[int] | None) -> list[Tensor]:
        parts = split_sequences(tensor, layout, head_width(tensor, layout, heads), lengths)
        if layout == "TND" or not lengths:
            return parts
        return [part[:, :length] for part, length in zip(parts, lengths, strict=True)]

    def cached(tensor: Tensor) -> list[Tensor]:
        if call.block_table is None:
            return split(tensor, key_heads, key_lengths)
        return _paged_sequences(tensor, call.block_table, key_lengths or [], key_heads, call.block_size)

    queries, keys, values = split(call.query, heads, query_lengths), cached(call.key), cached(call.value)
    if call.query_rope is not None and call.key_rope is not None:
        queries = [
            torch.cat(pair, -1) for pair in zip(queries, split(call.query_rope, heads, query_lengths), strict=True)
        ]
        keys = [torch.cat(pair, -1) for pair in zip(keys, cached(call.key_rope), strict=True)]
    result = call.query.new_zeros(*call.query.shape[:-1], values[0].shape[-1] * (heads if "H" in layout else 1))
    lse_shape = call.query.shape[:2] if layout == "TND" else (len(queries), heads, call.query.shape[layout.index("S")])
    lse = torch.full((*lse_shape, 1), math.inf, dtype=torch.float32)
    mask = call.atten_mask
    if mask is not None and mask.dim() == 2 and call.sparse_mode < 2 and layout != "TND" and lse.shape[2] == 1:
        mask = mask[:, None]  # in decoding, it has a row for each sequence
    lse_parts = split_sequences(lse, "TND" if layout == "TND" else "BNSD", 1, query_lengths)
    sequences = zip(split(result, heads, query_lengths), lse_parts, queries, keys, values, strict=True)
    for batch, (place, lse_place, query, key, value) in enumerate(sequences):
        band = (call.sparse_mode, call.pre_tokens, call.next_tokens)
        masked = masked_positions(mask, batch, query.shape[1], key.shape[1], *band)
        mixed, row_max, total = flash_forward(AttentionInputs(query, key, value, scale, masked))
        if sink is not None:
            with_sink = total + (to_fp32(sink)[:, None, None] - row_max).exp()
            mixed, total = mixed * (total / with_sink), with_sink
        place.copy_(mixed)
        lse_place[:, : query.shape[1]] = torch.where(total == 0, math.inf, row_max + total.log())
    return _in_layout(result, layout, result_layout or layout, heads), lse


def _paged_sequences(cache: Tensor, table: Tensor, lengths: list[int], heads: int, block_size: int) -> list[Tensor]:
    """Read each sequence from a cache of [blocks, slots, heads * width] or [blocks, heads, slots, width]."""
    if cache.dim() > 4:
        raise NotImplementedError("the simulated cache is not tiled")
    blocks = cache.unflatten(-1, (heads, -1)) if cache.dim() == 3 else cache.transpose(1, 2)
    tokens = (torch.arange(length) for length in lengths)
    return [
        blocks[row[token // block_size], token % block_size].transpose(0, 1)
        for row, token in zip(table, tokens, strict=True)
    ]


def _in_layout(result: Tensor, layout: str, wanted: str, heads: int) -> Tensor:
    if wanted == layout:
        return result
    if "H" in layout:
        result, layout = result.unflatten(-1, (heads, -1)), layout.replace("H", "ND")
    return result.permute(*map(layout.index, wanted)).contiguous()


@kernel("npu_attention_update")
def attention_update(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> tuple[Tensor, Tensor | None]:
    """Merge results over different keys, one after another. A log-sum-exp of +inf marks a part that had no key."""
    parts = [each.masked_fill(each == math.inf, -math.inf) for each in lse]
    largest = torch.stack(parts).amax(0)
    merged_lse = largest + sum(((part - largest).exp() for part in parts), torch.zeros_like(largest)).log()
    merged = torch.zeros(local_out[0].shape, dtype=torch.float32)
    for part, result in zip(parts, local_out, strict=True):
        merged += (part - merged_lse).exp()[:, None] * to_fp32(result)
    return merged.to(local_out[0].dtype), merged_lse if update_type else None
