"""The NPU's attention for inference. Within one sequence, tensors are [heads, tokens, width]."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import NotModelled, Partly, Unspecified, bench, only_defaults

_UNLIMITED = 2147483647
# How each layout's axes are taken from [batch, heads, tokens, width]. Packed sequences make a batch of one.
_AXES = {
    "BNSD": (0, 1, 2, 3),
    "NTD": (0, 1, 2, 3),
    "BSND": (0, 2, 1, 3),
    "BSH": (0, 2, 1, 3),
    "TND": (0, 2, 1, 3),
    "NBSD": (1, 0, 2, 3),
}


@bench("npu::npu_fused_infer_attention_score", writes="out")
def infer_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    workspace: Tensor | None = None,
    out: list[Tensor] | None = None,
    *,
    sink: Tensor | None = None,
) -> list[Partly | Unspecified]:
    """Dense, packed and paged, with grouped heads, rope parts and sparse modes 0 to 4; not quantised, no `pse`."""
    only_defaults(
        antiquant_mode=(antiquant_mode, 0),
        key_antiquant_mode=(key_antiquant_mode, 0),
        value_antiquant_mode=(value_antiquant_mode, 0),
    )
    layout, out_layout = input_layout.split("_")[0], input_layout.split("_")[-1]
    if layout not in _AXES or out_layout not in _AXES:
        raise NotModelled(f"the reference does not model `input_layout` = {input_layout!r}")
    if not all(tensor.is_floating_point() for tensor in (query, key, value)):
        raise NotModelled("the reference does not model a quantised `query`, `key` or `value`")
    packed, key_heads = "T" in layout, num_key_value_heads or num_heads
    query = _by_head(query, layout, num_heads)
    if query_rope is not None:
        query = torch.cat([query, _by_head(query_rope, layout, num_heads)], -1)
    decoding = not packed and query.shape[2] == 1
    query_spans = _spans(None if decoding else actual_seq_lengths, query, packed)

    def sequences(tensor: Tensor) -> Iterator[Tensor]:
        if block_table is not None:
            return _from_pages(tensor, key_heads, block_table, actual_seq_lengths_kv)
        whole = _by_head(tensor, layout, key_heads)
        return (whole[batch, :, span] for batch, span in _spans(actual_seq_lengths_kv, whole, packed))

    keys, values = sequences(key), list(sequences(value))
    if key_rope is not None:
        keys = (torch.cat(parts, -1) for parts in zip(keys, sequences(key_rope), strict=True))
    output = query.new_zeros(*query.shape[:3], values[0].shape[-1])
    statistic = query.new_zeros(*query.shape[:3], 1)
    # Padding, and rows that see no key, may hold anything.
    free = torch.ones_like(statistic, dtype=torch.bool)
    for position, (batch, span) in enumerate(query_spans):
        own_query, own_key = query[batch, :, span], next(keys)
        scores = scale * _grouped_product(own_query, own_key.mT)
        if atten_mask is not None:
            mask = _mask_of(position, atten_mask, decoding) if sparse_mode < 2 else atten_mask
            # Without rope parts, a decoding step is documented to ignore the mode and the window.
            windowless = decoding and query_rope is None
            hidden = _hidden(scores, mask, sparse_mode, pre_tokens, next_tokens, windowless)
            scores = scores.masked_fill(hidden, -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        blind = total == -math.inf
        if sink is None:
            weights = scores.softmax(-1)
        else:
            weights = torch.cat([scores, sink.view(-1, 1, 1).expand_as(total)], -1).softmax(-1)[..., :-1]
        output[batch, :, span] = _grouped_product(weights.masked_fill(blind, 0), values[position])
        statistic[batch, :, span], free[batch, :, span] = total.masked_fill(blind, 0), blind

    results: list[Partly | Unspecified] = [_laid_out(output, free, out_layout, out[0] if out else None), Unspecified()]
    if softmax_lse_flag and sink is None:  # no source says whether the sink counts in it
        results[1] = _laid_out(statistic, free, "TND" if packed else "BNSD", out[1] if out else None)
    return results


@bench("npu::npu_fused_infer_attention_score_v2", writes="out")
def infer_attention_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    workspace: Tensor | None = None,
    out: list[Tensor] | None = None,
) -> list[Partly | Unspecified]:
    """Dense, packed and paged, with grouped heads, rope parts, sinks and sparse modes 0 to 4; not quantised."""
    only_defaults(
        query_quant_mode=(query_quant_mode, 0),
        key_quant_mode=(key_quant_mode, 0),
        value_quant_mode=(value_quant_mode, 0),
    )
    return infer_attention(
        query,
        key,
        value,
        atten_mask,
        actual_seq_qlen,
        actual_seq_kvlen,
        block_table,
        query_rope,
        key_rope,
        num_query_heads,
        softmax_scale,
        pre_tokens,
        next_tokens,
        input_layout,
        num_key_value_heads,
        sparse_mode,
        softmax_lse_flag=return_softmax_lse,
        out=out,
        sink=learnable_sink,
    )


def _by_head(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """As [batch, heads, tokens, width]."""
    if layout == "BSH":
        tensor = torch.unflatten(tensor, -1, (heads, -1))
    return (tensor[None] if "T" in layout else tensor).permute(_AXES[layout])


def _laid_out(value: Tensor, free: Tensor, layout: str, destination: Tensor | None) -> Partly:
    def arrange(tensor: Tensor) -> Tensor:
        tensor = tensor.permute(_AXES[layout])
        tensor = tensor.flatten(2) if layout == "BSH" else tensor[0] if "T" in layout else tensor
        return tensor if destination is None else tensor.reshape(destination.shape)

    if destination is not None:
        if destination.numel() != value.numel():
            raise NotModelled("the reference does not model an `out` of another size than the result")
        destination.copy_(arrange(value))
    return Partly(arrange(value), free=arrange(free.expand_as(value)))


def _spans(lengths: Sequence[int] | None, tensor: Tensor, packed: bool) -> list[tuple[int, slice]]:
    """Each sequence's place in the batch and among the tokens. The lengths of packed sequences are cumulative."""
    batch, _, tokens, _ = tensor.shape
    if packed:
        return [(0, slice(start, end)) for start, end in pairwise([0, *(lengths or [tokens])])]
    return [(row, slice(length)) for row, length in enumerate(_one_each(lengths or [tokens], batch))]


def _one_each(lengths: Sequence[int], batch: int) -> Sequence[int]:
    return [lengths[0]] * batch if len(lengths) == 1 else lengths[:batch]


def _from_pages(cache: Tensor, heads: int, block_table: Tensor, lengths: Sequence[int] | None) -> Iterator[Tensor]:
    """The lengths are each sequence's own, even beside a packed query."""
    if not lengths:
        raise NotModelled("the reference does not model a `block_table` without the keys' lengths")
    if cache.dim() == 3:  # [blocks, tokens, heads * width]
        cache = _by_head(cache, "BSH", heads)
    if cache.shape[1] != heads:
        raise NotModelled(f"the reference does not model a `block_table` into a cache of shape {tuple(cache.shape)}")
    for blocks, length in zip(block_table, _one_each(lengths, len(block_table)), strict=False):
        pages = cache[blocks[: math.ceil(length / cache.shape[-2])].long()]
        if cache.dim() == 5:  # [blocks, heads, tiles, tokens, width of a tile]
            pages = pages.transpose(2, 3).flatten(3)
        yield pages.transpose(0, 1).flatten(1, 2)[:, :length]


def _grouped_product(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    groups = torch.unflatten(per_query_head, 0, (len(per_key_head), len(per_query_head) // len(per_key_head)))
    return torch.einsum("ngij,njk->ngik", groups, per_key_head).flatten(0, 1)


def _mask_of(sequence: int, mask: Tensor, decoding: bool) -> Tensor:
    if mask.dim() == 2:
        mask = mask[:, None] if decoding else mask[None]
    return mask[sequence if len(mask) > 1 else 0]


def _hidden(scores: Tensor, mask: Tensor, mode: int, before: int, after: int, windowless: bool) -> Tensor:
    """From mode 2 on the mask is a fixed triangle, and the mode alone says what is hidden."""
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys, device=scores.device) - torch.arange(queries, device=scores.device)[:, None]
    from_end = ahead - (keys - queries)
    match mode:
        case 0 | 1:
            hidden = mask[..., :queries, :keys].bool()
            if mode == 0 and not windowless and (((ahead < -before) | (ahead > after)) & ~hidden).any():
                raise NotModelled("the reference does not model `pre_tokens` or `next_tokens` that cut into the mask")
            return hidden
        case 2:
            hidden = ahead > 0
        case 3:
            hidden = from_end > 0
        case 4:
            hidden = (from_end < -before) | (from_end > after)
        case _:
            raise NotModelled(f"the reference does not model `sparse_mode` = {mode}")
    if windowless and hidden.any():
        raise NotModelled(f"the reference does not model `sparse_mode` = {mode} for a single query")
    return hidden
