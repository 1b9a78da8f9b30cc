"""Computes torch_npu's inference attention.

Within one sequence, tensors are [heads, tokens, width].
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from msprobe_lite.bench_functions.attention import TokenPositions, positions_in_sequence
from msprobe_lite.bench_functions.kv_cache import read_blocks
from msprobe_lite.bench_functions.results import (
    NotModelled,
    PartialOutput,
    Unspecified,
    mark_unspecified,
    require_defaults,
)

_UNLIMITED = 2147483647
# The permutation between each layout and [batch, heads, tokens, width]. Packed sequences make a batch of one.
_AXES = {
    "BNSD": (0, 1, 2, 3),
    "NTD": (0, 1, 2, 3),
    "BSND": (0, 2, 1, 3),
    "BSH": (0, 2, 1, 3),
    "TND": (0, 2, 1, 3),
    "NBSD": (1, 0, 2, 3),
}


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
    bias: Tensor | None = None,
    token_positions: TokenPositions | None = None,
) -> list[PartialOutput | Unspecified]:
    """Compute dense, packed or paged attention, with grouped heads, rope inputs and sparse modes 0 to 4.

    Quantised inputs and `pse_shift` are not modelled.
    """
    require_defaults(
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
    query = _to_bnsd(query, layout, num_heads)
    if query_rope is not None:
        query = torch.cat([query, _to_bnsd(query_rope, layout, num_heads)], -1)
    decoding = not packed and query.shape[2] == 1 and token_positions is None
    query_spans = _spans(None if decoding else actual_seq_lengths, query, packed)

    def sequences(tensor: Tensor) -> Iterator[Tensor]:
        if block_table is not None:
            return _from_pages(tensor, key_heads, block_table, actual_seq_lengths_kv)
        whole = _to_bnsd(tensor, layout, key_heads)
        return (whole[batch, :, span] for batch, span in _spans(actual_seq_lengths_kv, whole, packed))

    keys, values = sequences(key), list(sequences(value))
    if key_rope is not None:
        keys = (torch.cat(parts, -1) for parts in zip(keys, sequences(key_rope), strict=True))
    output = query.new_zeros(*query.shape[:3], values[0].shape[-1])
    statistic = query.new_zeros(*query.shape[:3], 1)
    # Padding, and rows that see no key, may hold anything.
    ignored = torch.ones_like(statistic, dtype=torch.bool)
    for position, (batch, span) in enumerate(query_spans):
        sequence_query, sequence_key = query[batch, :, span], next(keys)
        scores = scale * grouped_matmul(sequence_query, sequence_key.mT)
        if bias is not None:
            scores = scores + bias[batch % len(bias), :, : scores.shape[1], : scores.shape[2]]
        if atten_mask is not None:
            mask = _mask_of(position, atten_mask, decoding) if sparse_mode < 2 else atten_mask
            # Without rope inputs, a decoding step is documented to ignore the mode and the window.
            ignores_window = decoding and query_rope is None
            masked = _masked_keys(scores, mask, sparse_mode, pre_tokens, next_tokens, ignores_window, token_positions)
            scores = scores.masked_fill(masked, -math.inf)
        logsumexp = scores.logsumexp(-1, keepdim=True)
        fully_masked = logsumexp == -math.inf
        if sink is None:
            weights = scores.softmax(-1)
        else:
            weights = torch.cat([scores, sink.view(-1, 1, 1).expand_as(logsumexp)], -1).softmax(-1)[..., :-1]
        output[batch, :, span] = grouped_matmul(weights.masked_fill(fully_masked, 0), values[position])
        statistic[batch, :, span], ignored[batch, :, span] = logsumexp.masked_fill(fully_masked, 0), fully_masked

    results: list[PartialOutput | Unspecified] = [
        _from_bnsd(output, ignored, out_layout, out[0] if out else None),
        Unspecified(),
    ]
    if softmax_lse_flag and sink is None:  # no source says whether the sink counts in it
        results[1] = _from_bnsd(statistic, ignored, "TND" if packed else "BNSD", out[1] if out else None)
    return results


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
    *,
    token_positions: TokenPositions | None = None,
) -> list[PartialOutput | Unspecified]:
    """Compute dense, packed or paged attention as the first version does, and with sinks too."""
    require_defaults(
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
        token_positions=token_positions,
    )


def prompt_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    sparse_mode: int = 0,
    *,
    token_positions: TokenPositions | None = None,
) -> PartialOutput | Unspecified:
    """Compute dense attention over a prompt, with a bias that is added to the scaled scores."""
    return infer_attention(
        query,
        key,
        value,
        atten_mask,
        actual_seq_lengths,
        actual_seq_lengths_kv,
        num_heads=num_heads,
        scale=scale_value,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        input_layout=input_layout,
        num_key_value_heads=num_key_value_heads,
        sparse_mode=sparse_mode,
        bias=pse_shift,
        token_positions=token_positions,
    )[0]


def _to_bnsd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """Return a tensor of that layout as [batch, heads, tokens, width]."""
    if layout == "BSH":
        tensor = torch.unflatten(tensor, -1, (heads, -1))
    return (tensor[None] if "T" in layout else tensor).permute(_AXES[layout])


def _from_bnsd(value: Tensor, ignored: Tensor, layout: str, destination: Tensor | None) -> PartialOutput:
    """Return a result in the output's layout, and copy it into `destination` if there is one."""

    def arrange(tensor: Tensor) -> Tensor:
        tensor = tensor.permute(_AXES[layout])
        tensor = tensor.flatten(2) if layout == "BSH" else tensor[0] if "T" in layout else tensor
        return tensor if destination is None else tensor.reshape(destination.shape)

    if destination is not None:
        if destination.numel() != value.numel():
            raise NotModelled("the reference does not model an `out` of another size than the result")
        destination.copy_(arrange(value))
        mark_unspecified(destination, arrange(ignored.expand_as(value)))
    return PartialOutput(arrange(value), ignored=arrange(ignored.expand_as(value)))


def _spans(lengths: Sequence[int] | None, tensor: Tensor, packed: bool) -> list[tuple[int, slice]]:
    """Return each sequence's row in the batch and its tokens. The lengths of packed sequences are cumulative."""
    batch, _, tokens, _ = tensor.shape
    if packed:
        return [(0, slice(start, end)) for start, end in pairwise([0, *(lengths or [tokens])])]
    return [(row, slice(length)) for row, length in enumerate(_length_per_row(lengths or [tokens], batch))]


def _length_per_row(lengths: Sequence[int], batch: int) -> Sequence[int]:
    """Return one length for each row of the batch. A single length applies to all rows."""
    return [lengths[0]] * batch if len(lengths) == 1 else lengths[:batch]


def _from_pages(cache: Tensor, heads: int, block_table: Tensor, lengths: Sequence[int] | None) -> Iterator[Tensor]:
    """Yield each sequence's tokens from a paged cache. The lengths are not cumulative, even if the query is packed."""
    if not lengths:
        raise NotModelled("the reference does not model a `block_table` without the keys' lengths")
    if cache.dim() == 3:  # [blocks, tokens, heads * width]
        cache = _to_bnsd(cache, "BSH", heads)
    if cache.shape[1] != heads:
        raise NotModelled(f"the reference does not model a `block_table` into a cache of shape {tuple(cache.shape)}")
    pages = cache.movedim(-2, 1)  # a tiled cache was [blocks, heads, tiles, tokens, width of a tile]
    for row, length in enumerate(list(lengths) * len(block_table) if len(lengths) == 1 else lengths):
        # A sequence that pads the batch may have no row in the table.
        yield read_blocks(pages, block_table[row : row + 1].flatten(), length).flatten(2).transpose(0, 1)


def grouped_matmul(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    """Multiply each query head's matrix by the matrix of its key head."""
    groups = torch.unflatten(per_query_head, 0, (len(per_key_head), len(per_query_head) // len(per_key_head)))
    return torch.einsum("ngij,njk->ngik", groups, per_key_head).flatten(0, 1)


def _mask_of(sequence: int, mask: Tensor, decoding: bool) -> Tensor:
    if mask.dim() == 2:
        mask = mask[:, None] if decoding else mask[None]
    return mask[sequence if len(mask) > 1 else 0]


def _masked_keys(
    scores: Tensor,
    mask: Tensor,
    mode: int,
    before: int,
    after: int,
    ignores_window: bool,
    token_positions: TokenPositions | None,
) -> Tensor:
    """Return True where a key is hidden from a query. From mode 2 on, the mode decides and the mask is fixed."""
    queries, keys = scores.shape[-2:]
    row, column, extra_keys = positions_in_sequence(scores, token_positions)
    offset, offset_from_end = column - row, column - (row + extra_keys)
    match mode:
        case 0 | 1:
            masked = mask[..., :queries, :keys].bool()
            if mode == 0 and not ignores_window and (((offset < -before) | (offset > after)) & ~masked).any():
                raise NotModelled("the reference does not model `pre_tokens` or `next_tokens` that cut into the mask")
            return masked
        case 2:
            masked = offset > 0
        case 3:
            masked = offset_from_end > 0
        case 4:
            masked = (offset_from_end < -before) | (offset_from_end > after)
        case _:
            raise NotModelled(f"the reference does not model `sparse_mode` = {mode}")
    if ignores_window and masked.any():
        raise NotModelled(f"the reference does not model `sparse_mode` = {mode} for a single query")
    return masked
