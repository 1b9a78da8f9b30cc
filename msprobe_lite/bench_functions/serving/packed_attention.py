"""Computes the attention operators of ATB, whose sequences are packed along one dimension of tokens.

They are given each sequence's length, and not its end. Within one sequence, tensors are [tokens, heads, width].
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.bench_functions.attention import MASKING_BIAS, TokenPositions, positions_in_sequence
from msprobe_lite.bench_functions.infer_attention import grouped_matmul
from msprobe_lite.bench_functions.kv_cache import read_blocks
from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, mark_unspecified, require_defaults
from msprobe_lite.bench_functions.serving.latent import merge_attention

# Takes a sequence's scores and its first token among the packed queries. Returns True where a key is hidden.
_Hidden = Callable[[Tensor, int], Tensor]
# The values of `mask_type` that stand for a fixed causal triangle. The two operators count differently.
_SELF_ATTENTION_TRIANGLE, _PAGED_TRIANGLE = 3, 5


class _Attended(NamedTuple):
    output: Tensor
    # These two are [tokens, heads]. Padding, and rows that see no key, may hold anything.
    logsumexp: Tensor
    ignored: Tensor


def _attend(
    query: Tensor, counts: list[int], sequences: Iterable[tuple[Tensor, Tensor]], scale: float, hidden: _Hidden | None
) -> _Attended:
    """Compute the attention of each sequence's `counts` queries over its keys and values."""
    pairs, start = list(sequences), 0
    output, logsumexp = query.new_zeros(*query.shape[:2], pairs[0][1].shape[-1]), query.new_zeros(query.shape[:2])
    ignored = torch.ones_like(logsumexp, dtype=torch.bool)
    for count, (keys, values) in zip(counts, pairs, strict=False):
        rows = slice(start, start + count)
        scores = scale * grouped_matmul(query[rows].transpose(0, 1), keys.permute(1, 2, 0))
        scores = scores.masked_fill(hidden(scores, start), -math.inf) if hidden else scores
        total = scores.logsumexp(-1)
        ignored[rows], start = -math.inf == total.T, start + count
        weights = scores.softmax(-1).masked_fill(ignored[rows].T[..., None], 0)
        output[rows], logsumexp[rows] = grouped_matmul(weights, values.transpose(0, 1)).transpose(0, 1), total.T
    return _Attended(output, logsumexp.masked_fill(ignored, 0), ignored)


def _store(out: Tensor, attended: _Attended) -> None:
    out.copy_(attended.output.reshape(out.shape))
    mark_unspecified(out, attended.ignored[..., None].expand_as(attended.output).reshape(out.shape))


def _heads(tensor: Tensor, heads: int) -> Tensor:
    if not tensor.is_floating_point():
        raise NotModelled("the reference does not model a quantised `query`, `key` or `value`")
    return torch.unflatten(tensor.flatten(1), 1, (heads, -1))


def _query_counts(query: Tensor, lengths: Tensor, token_positions: TokenPositions | None) -> list[int]:
    return [len(query)] if token_positions else list(lengths.tolist())


def _packed(key: Tensor, value: Tensor, lengths: Tensor, heads: int) -> Iterator[tuple[Tensor, Tensor]]:
    keys, values = (_heads(each, heads)[: int(lengths.sum())].split(lengths.tolist()) for each in (key, value))
    return zip(keys, values, strict=True)


def is_tiled_cache(shape: tuple[int, ...], heads: int, width: int) -> bool:
    """Return whether a cache of keys is [blocks, tiles, slots, 16], and not [blocks, slots, heads, width]."""
    return tuple(shape[2:]) != (heads, width)


def _paged(
    query: Tensor, caches: tuple[Tensor, Tensor], table: Tensor, lengths: Tensor, heads: int
) -> Iterator[tuple[Tensor, Tensor]]:
    is_tiled = is_tiled_cache(caches[0].shape, heads, query.shape[-1])
    pages = [cache.transpose(1, 2) if is_tiled else cache for cache in caches]
    for row, length in enumerate(lengths.tolist()):
        keys, values = (_heads(read_blocks(each, table[row : row + 1].flatten(), length), heads) for each in pages)
        yield keys, values


def as_matrix(mask: Tensor) -> Tensor:
    """Return the rows and columns of a mask that all sequences share, which may be tiled as [1, tiles, rows, 16]."""
    if mask.shape[:-2].numel() == 1:
        return mask.reshape(mask.shape[-2:])
    if mask.dim() == 4 and len(mask) == 1 and mask.shape[-1] == 16:
        return mask[0].transpose(0, 1).flatten(1)
    raise NotModelled(f"the reference does not model a `mask` of shape {tuple(mask.shape)}")


def _hidden_by(mask: Tensor) -> Tensor:
    """Return True where a mask hides. In fp16 it has a large negative number there, and in bf16 it may have 1."""
    mask = as_matrix(mask)
    hidden = (mask < MASKING_BIAS / 2) | ((mask - 1).abs() < 1e-3)
    if ((mask != 0) & ~hidden).any():
        raise NotModelled("the reference does not model a `mask` that adds a bias")
    return hidden


def _causal(mask: Tensor, token_positions: TokenPositions | None) -> _Hidden:
    """Return the causal mask that a fixed triangle stands for. It aligns the last query with the last key."""
    triangle = _hidden_by(mask[(0,) * (mask.dim() - 2)][:16, :16])
    if not torch.equal(triangle, torch.ones_like(triangle).triu(1)):
        raise NotModelled("the reference models `mask` only as the upper triangle")

    def hidden(scores: Tensor, start: int) -> Tensor:
        row, column, extra_keys = positions_in_sequence(scores, token_positions)
        return column > row + extra_keys

    return hidden


def _rows_of(mask: Tensor, scores: Tensor, start: int, *, from_start: bool) -> Tensor:
    """Return a sequence's part of a mask that has a row for each packed token, or else starts with each sequence."""
    return mask[0 if from_start else start :][: scores.shape[-2], : scores.shape[-1]]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    workspace: Tensor | None = None,
) -> None:
    """Attend with one query for each sequence over plain or tiled (NZ) paged caches."""
    query = _heads(query, num_heads)
    sequences = _paged(query, (key_cache, value_cache), block_table, context_lens, num_kv_heads)
    _store(out, _attend(query, [1] * len(query), sequences, scale_value, None))


def paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Tensor,
) -> None:
    """Attend with one query for each sequence over one paged cache, in which each key starts with its value."""
    query = _heads(query, num_heads)
    pairs = _paged(query, (key_cache, key_cache), block_table, context_lens, num_kv_heads)
    sequences = ((keys, keys[..., :mla_vheadsize]) for keys, _ in pairs)
    _store(out, _attend(query, [1] * len(query), sequences, scale_value, None))


def paged_prefill(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    context_lens: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Tensor,
    mask_type: int | None = _PAGED_TRIANGLE,
    *,
    has_row_per_token: bool = False,
    token_positions: TokenPositions | None = None,
) -> None:
    """Attend with each sequence's last tokens over paged caches, causally or by a mask with a row for each token."""
    require_defaults(mask_type=(mask_type, _PAGED_TRIANGLE))
    query = _heads(query, num_heads)
    hidden = partial(_rows_of, _hidden_by(mask), from_start=False) if has_row_per_token else None
    sequences = _paged(query, (key_cache, value_cache), block_table, context_lens, num_kv_heads)
    counts = _query_counts(query, seq_len, token_positions)
    _store(out, _attend(query, counts, sequences, scale_value, hidden or _causal(mask, token_positions)))


def self_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = _SELF_ATTENTION_TRIANGLE,
    kernel_type: int | None = 0,
    *,
    is_triangle: bool = False,
    token_positions: TokenPositions | None = None,
) -> None:
    """Attend within each sequence: without a mask, by one mask that all sequences share, or causally."""
    require_defaults(mask_type=(mask_type, _SELF_ATTENTION_TRIANGLE))
    if kernel_type not in (None, 0, 1):  # type 2 takes a rough exponential, whose error is not documented
        raise NotModelled(f"the reference does not model `kernel_type` = {kernel_type}")
    hidden = None
    if mask is not None:
        hidden = _causal(mask, token_positions) if is_triangle else partial(_rows_of, _hidden_by(mask), from_start=True)
    counts, sequences = _query_counts(query, seq_len, token_positions), _packed(key, value, seq_len, num_kv_heads)
    _store(out, _attend(_heads(query, num_heads), counts, sequences, scale_value, hidden))


def ring_mla(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    value: Tensor,
    mask: Tensor,
    seqlen: Tensor,
    head_num: int,
    kv_head_num: int,
    pre_out: Tensor | None = None,
    prev_lse: Tensor | None = None,
    qk_scale: float = 1,
    kernel_type: str | None = None,
    mask_type: str | None = None,
    input_layout: str | None = None,
    calc_type: str | None = None,
    output: Tensor | None = None,
    softmax_lse: Tensor | None = None,
    *,
    token_positions: TokenPositions | None = None,
) -> tuple[PartialOutput, PartialOutput]:
    """Attend over one part of the keys, causally or without a mask, and merge that with the earlier parts' result."""
    query_lengths, key_lengths = seqlen if seqlen.dim() == 2 else (seqlen, seqlen)
    hidden = None
    if mask_type != "no_mask":
        require_defaults(mask_type=(mask_type, "mask_type_triu"))
        if not torch.equal(query_lengths, key_lengths):  # the sources disagree on which end the triangle starts at
            raise NotModelled("the reference does not model a `mask` for different lengths of queries and keys")
        hidden = _causal(mask, token_positions)
    query = torch.cat([_heads(q_nope, head_num), _heads(q_rope, head_num)], -1)
    key = torch.cat([_heads(k_nope, kv_head_num), _heads(k_rope, kv_head_num)], -1)
    counts = _query_counts(query, query_lengths, token_positions)
    attended = _attend(query, counts, _packed(key, value, key_lengths, kv_head_num), qk_scale, hidden)
    if calc_type != "calc_type_first_ring" and pre_out is not None and prev_lse is not None:
        parts = torch.stack([attended.logsumexp, prev_lse.T]), torch.stack([attended.output, pre_out])
        merged, total, undefined = merge_attention(*parts)
        attended = _Attended(merged, total, undefined | attended.ignored)
    if output is not None and softmax_lse is not None:
        output.copy_(attended.output)
        softmax_lse.copy_(attended.logsumexp.T)
    ignored = attended.ignored[..., None].expand_as(attended.output)
    statistic = PartialOutput(attended.logsumexp.T, ignored=attended.ignored.T)
    return PartialOutput(attended.output, ignored=ignored), statistic
