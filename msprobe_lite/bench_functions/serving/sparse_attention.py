"""Computes the indexer that chooses each query's keys, and the attention over those, as in DeepSeek V3.2.

There is one head of keys. Queries are BSND or TND, and keys have the same layout or are paged (PA_BSND).
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.kv_cache import read_blocks
from msprobe_lite.bench_functions.results import (
    NotModelled,
    PartialOutput,
    Rounding,
    Unspecified,
    no_rounding,
    require_defaults,
)

_UNLIMITED = 2**63 - 1
_CAUSAL = 3
# An Ascend 950 ranks scores that it has rounded to bf16, and the quantised indexer rounds each head's to fp16.
_SCORE_ROUNDOFF = 2.0**-8
_ROPE_IN_FP16 = "the rotary part of the cache is in fp16"


class _Layout(NamedTuple):
    """Where the sequences of a call lie."""

    query: str
    key: str
    query_lengths: Tensor | None
    key_lengths: Tensor | None
    block_table: Tensor | None
    sparse_mode: int

    def queries(self, query: Tensor, *keys: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
        """Yield each query's place among all tokens, and of each tensor in `keys` the tokens that it sees."""
        if self.query not in ("BSND", "TND") or self.key not in (self.query, "PA_BSND") or keys[0].shape[-2] != 1:
            raise NotModelled(f"the reference does not model `layout_query` = {self.query!r} with these keys")
        if self.sparse_mode:
            require_defaults(sparse_mode=(self.sparse_mode, _CAUSAL))
        key_spans = _spans(self.key, keys[0], self.key_lengths)
        for row, (span, key_span) in enumerate(
            zip(_spans(self.query, query, self.query_lengths), key_spans, strict=False)
        ):
            tokens = [self._tokens(each, row, key_span)[:, 0] for each in keys] if span else []
            for place in span:
                later = span.stop - 1 - place if self.sparse_mode else 0
                yield place, [each[: max(0, len(each) - later)] for each in tokens]

    def _tokens(self, tensor: Tensor, row: int, span: range) -> Tensor:
        if self.key == "PA_BSND" and self.block_table is not None:
            return read_blocks(tensor, self.block_table[row : row + 1].flatten(), len(span))
        return (tensor.flatten(0, 1) if self.key == "BSND" else tensor)[span.start : span.stop]


def _spans(layout: str, tensor: Tensor, lengths: Tensor | None) -> list[range]:
    """Return each sequence's places among the tensor's tokens. For paged keys, only their number means anything."""
    given = None if lengths is None else lengths.tolist()
    if layout == "TND":
        return [range(*pair) for pair in pairwise([0, *(given or [len(tensor)])])]
    longest = tensor.shape[1]
    counts = [min(each, longest) if layout == "BSND" else each for each in given or [longest] * len(tensor)]
    return [range(row * longest, row * longest + count) for row, count in enumerate(counts)]


def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = _CAUSAL,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    return_value: bool = False,
    *,
    key_scale: Tensor | None = None,
) -> tuple[PartialOutput, PartialOutput | Unspecified]:
    """Choose the keys with the highest weighted sums of ReLU scores. Near a tie, either key is correct."""
    require_defaults(pre_tokens=(pre_tokens, _UNLIMITED), next_tokens=(next_tokens, _UNLIMITED))
    layout = _Layout(
        layout_query, layout_key, actual_seq_lengths_query, actual_seq_lengths_key, block_table, sparse_mode
    )
    queries, weights, shape = query.flatten(0, -3), weights.flatten(0, -2), (*query.shape[:-2], 1, sparse_count)
    indices = torch.full((len(queries), sparse_count), -1, dtype=torch.int32, device=query.device)
    values, rankings = weights.new_zeros(indices.shape), {}
    for place, (keys, *scale) in layout.queries(query, key, *([] if key_scale is None else [key_scale])):
        terms = (queries[place] @ keys.to(query.dtype).T * (scale[0] if scale else 1)).relu() * weights[place, :, None]
        if len(keys) and terms.isfinite().all():  # the order of NaNs is not defined
            rankings[place] = terms.sum(0), _SCORE_ROUNDOFF * terms.abs().sum(0).max()
            best = rankings[place][0].topk(min(sparse_count, len(keys)))
            values[place, : len(best.values)], indices[place, : len(best.indices)] = best
    ignored, select = (indices[:, :1] < 0).expand_as(indices), partial(_with_ties_resolved, rankings, indices)
    chosen = PartialOutput(indices.view(shape), select, ignored.reshape(shape), shape)
    return chosen, PartialOutput(
        values.view(shape), ignored=(indices < 0).view(shape)
    ) if return_value else Unspecified()


def _with_ties_resolved(rankings: dict[int, tuple[Tensor, Tensor]], expected: Tensor, got: Tensor) -> Tensor:
    """Return the device's indices by falling score, with the expected index wherever the two scores nearly tie.

    If a query sees too few keys, the other places may name any key that it does not see.
    """
    rows = got.reshape(expected.shape).to(expected.device).clone()
    for place, (scores, slack) in rankings.items():
        padded, chosen = functional.pad(scores, (0, 1), value=-math.inf), rows[place].sort().values
        is_seen = (chosen >= 0) & (chosen < len(scores))
        is_repeat = functional.pad(chosen.diff() == 0, (1, 0)) & is_seen
        own, order = padded[chosen.long().where(is_seen & ~is_repeat, -1)].sort(descending=True)
        best = padded[expected[place].long()]
        ties = (own == best) | ((own - best).abs() <= slack + 2 * _SCORE_ROUNDOFF * best.abs().nan_to_num(posinf=0))
        rows[place] = expected[place].to(rows.dtype).where(ties & ~is_repeat[order], chosen[order])
    return rows.view(got.shape).to(got.device)


def quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = _CAUSAL,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
) -> PartialOutput:
    """Choose the keys in the same way, from int8 or fp8 values with one scale for each token and head."""
    require_defaults(query_quant_mode=(query_quant_mode, 0), key_quant_mode=(key_quant_mode, 0))
    scaled = query * query_dequant_scale.reshape(*query.shape[:-1], 1)
    layout = (actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key)
    settings = (sparse_count, sparse_mode, pre_tokens, next_tokens)
    return lightning_indexer(scaled, key, weights, *layout, *settings, key_scale=key_dequant_scale)[0]


def _chosen_tokens(blocks: Tensor, block_size: int, visible: int) -> Tensor:
    """Return the tokens of the chosen blocks that the query sees. A negative block is padding."""
    tokens = (
        blocks[blocks >= 0].long()[:, None] * block_size + torch.arange(block_size, device=blocks.device)
    ).flatten()
    return tokens[tokens < visible]


def _attend(
    query: Tensor, width: int, pairs: Iterator[tuple[int, Tensor, Tensor]], scale: float, with_statistics: bool
) -> list[PartialOutput | Unspecified]:
    """Compute each query's attention over its own keys and values. One without any may hold anything."""
    queries = query.flatten(0, -3)
    output, statistics = queries.new_zeros(*queries.shape[:2], width), queries.new_zeros(2, *queries.shape[:2])
    ignored = torch.ones_like(statistics[0], dtype=torch.bool)
    for place, keys, values in pairs:
        if len(keys):
            scores = scale * (queries[place] @ keys.T)
            largest, ignored[place], output[place] = scores.amax(-1), False, scores.softmax(-1) @ values
            statistics[0, place], statistics[1, place] = largest, (scores - largest[:, None]).exp().sum(-1)
    shape = query.shape[:-1]
    by_key_head = (*shape[:-2], 1, *shape[-2:])
    saved = [PartialOutput(each.view(by_key_head), ignored=ignored.view(by_key_head)) for each in statistics]
    result = PartialOutput(output.view(*shape, width), ignored=ignored.view(*shape, 1))
    return [result, *saved] if with_statistics else [result]


def sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = _CAUSAL,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
) -> list[PartialOutput | Unspecified]:
    """Attend over each query's chosen tokens or blocks of a latent cache, in which the keys are also the values."""
    require_defaults(pre_tokens=(pre_tokens, _UNLIMITED), next_tokens=(next_tokens, _UNLIMITED))
    if attention_mode != 2 or query_rope is None or key_rope is None:
        raise NotModelled("the reference models only `attention_mode` = 2, with `query_rope` and `key_rope`")
    if value is not None and value is not key and not torch.allclose(value, key, 1e-6, 0, equal_nan=True):
        raise NotModelled("the reference does not model a `value` that differs from `key`")
    layout = _Layout(layout_query, layout_kv, actual_seq_lengths_query, actual_seq_lengths_kv, block_table, sparse_mode)

    def pairs() -> Iterator[tuple[int, Tensor, Tensor]]:
        for place, (latents, ropes) in layout.queries(query, key, key_rope):
            tokens = _chosen_tokens(sparse_indices.flatten(0, -2)[place], sparse_block_size, len(latents))
            yield place, torch.cat([latents[tokens], ropes[tokens]], -1), latents[tokens]

    return _attend(torch.cat([query, query_rope], -1), key.shape[-1], pairs(), scale_value, return_softmax_lse)


def packed_rope_variants(arguments: dict[str, Any]) -> list[str]:
    """Name the dtype of a packed cache's rotary part unless it is bf16. It is the query's, which a replay widens."""
    return [_ROPE_IN_FP16] if arguments["query"].dtype == torch.float16 else []


def kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int = 1,
    value_quant_mode: int = 1,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = _CAUSAL,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = 128,
    rope_head_dim: int = 64,
    return_softmax_lse: bool = False,
    *,
    variant: str = "",
    rounding: Rounding = no_rounding,
) -> list[PartialOutput | Unspecified]:
    """Attend in the same way over a cache that packs an int8 latent, its rotary part and one scale for each tile."""
    require_defaults(
        key_quant_mode=(key_quant_mode, 2),
        value_quant_mode=(value_quant_mode, 2),
        attention_mode=(attention_mode, 2),
        quant_scale_repo_mode=(quant_scale_repo_mode, 1),
        pre_tokens=(pre_tokens, _UNLIMITED),
        next_tokens=(next_tokens, _UNLIMITED),
    )
    width = query.shape[-1] - rope_head_dim
    if key.dtype != torch.int8 or not torch.equal(value[..., :width], key[..., :width]):
        raise NotModelled("the reference models only an int8 `key` that is also the `value`")
    layout = _Layout(layout_query, layout_kv, actual_seq_lengths_query, actual_seq_lengths_kv, block_table, sparse_mode)

    def pairs() -> Iterator[tuple[int, Tensor, Tensor]]:
        for place, (packed,) in layout.queries(query, key):
            rows = packed[_chosen_tokens(sparse_indices.flatten(0, -2)[place], sparse_block_size, len(packed))]
            integers, ropes, scales = rows.tensor_split([width, width + 2 * rope_head_dim], -1)
            latents = rounding(integers * scales.view(torch.float32).to(query.dtype).repeat_interleave(tile_size, -1))
            ropes = ropes.view(torch.float16 if variant else torch.bfloat16).to(query.dtype)
            yield place, torch.cat([latents, ropes], -1), latents

    return _attend(query, width, pairs(), scale_value, return_softmax_lse)
