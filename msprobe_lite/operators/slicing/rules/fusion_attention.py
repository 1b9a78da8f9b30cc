"""Slices torch_npu's training attention by batch and head, or one packed sequence by head.

With `max_elements`, a long sequence is also sliced by token.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    WHOLE,
    Blocks,
    Computed,
    Layout,
    PerPosition,
    SliceContext,
    SlicePlan,
    require,
    sliced_length,
)
from msprobe_lite.operators.slicing.rules.tokens import (
    BATCH,
    KEY_TOKEN,
    QUERY_TOKEN,
    Sequence,
    Slicing,
    Tokens,
    slicings,
)

# The kernel stores each softmax statistic this many times.
_STATISTIC_COPIES = 8
_CORNER_SIZE = 128
# In these sparse modes the mask is one fixed triangle, and its corner is enough to show its orientation.
_FIXED_MASK_MODES = (2, 3, 4, 6)
MASK_CORNER = Computed(
    lambda context, mask: mask[..., :_CORNER_SIZE, :_CORNER_SIZE].clone(),
    (_CORNER_SIZE, _CORNER_SIZE),
    traceable=True,
    relation="corner",
)
_SEQUENCE_ENDS = ("actual_seq_qlen", "actual_seq_kvlen")

_Span = tuple[int, int]


def layout_from_letters(letters: str, batch: Any, head: Blocks, tokens: Any, width: int) -> Layout:
    """Return the layout for an `input_layout` such as BSND. H stands for the heads and their width together."""
    entries = {"B": batch, "N": head, "S": tokens, "T": tokens, "D": width, "H": Blocks(head.axis, head.size * width)}
    return tuple(entries[letter] for letter in letters)


def head_dim(tensor: Tensor, letters: str, heads: int) -> int:
    """Return the width of one head of a tensor in that `input_layout`."""
    require(tensor.dim() == len(letters))
    return tensor.shape[-1] // heads if "H" in letters else tensor.shape[-1]


def _sequences(args: BoundArguments) -> list[tuple[int, _Span, _Span]]:
    """Return the number, the span of queries and the span of keys of each packed sequence that is not empty."""
    spans = []
    for ends in (args[name] for name in _SEQUENCE_ENDS):
        require(ends is not None and (not isinstance(ends, Tensor) or ends.device.type == "cpu"))
        spans.append(pairwise([0, *(ends.tolist() if isinstance(ends, Tensor) else ends)]))
    return [
        (number, queries, keys)
        for number, (queries, keys) in enumerate(zip(*spans, strict=False))
        if queries[0] < queries[1] and keys[0] < keys[1]
    ]


def _sequence_count(args: BoundArguments) -> int:
    return len(_sequences(args)) if args["input_layout"].upper() == "TND" else 1


def weight_count(args: BoundArguments) -> int:
    """Return how many attention weights a call computes."""
    letters, heads = args["input_layout"].upper(), int(args["head_num"])
    if letters == "TND":
        return heads * sum((queries[1] - queries[0]) * (keys[1] - keys[0]) for _, queries, keys in _sequences(args))
    query, key, tokens = args["query"], args["key"], letters.index("S")
    return int(heads * query.shape[letters.index("B")] * query.shape[tokens] * key.shape[tokens])


def _head_major_statistic(queries: Tokens, heads: int, head: Blocks) -> Computed:
    """Slice a statistic whose shape is [tokens, heads], while the data of each sequence is [heads, tokens]."""
    start, end, tokens = queries.start, queries.start + queries.length, queries.narrowed_entry

    def slice_statistic(context: SliceContext, statistic: Tensor) -> Tensor:
        require(statistic.dim() == 3 and len(statistic) >= end and statistic.shape[1] == heads)
        block = queries.narrow(statistic[start:end].reshape(heads, end - start, -1), 1)
        return context.gather(block, (head, tokens)).reshape(context.size(tokens), context.size(head), -1).clone()

    return Computed(slice_statistic, (tokens, head, _STATISTIC_COPIES))


def _tokens(args: BoundArguments, letters: str) -> tuple[Tokens, Tokens]:
    """Return the queries and the keys of the call, or of the chosen sequence if it is packed."""
    query, key, device = args["query"], args["key"], args["query"].device
    if letters != "TND":
        dim = letters.index("S")
        return Tokens.whole(QUERY_TOKEN, query.shape[dim], device), Tokens.whole(KEY_TOKEN, key.shape[dim], device)
    _, (query_start, query_end), (key_start, key_end) = _sequences(args)[args.position]
    return (
        Tokens(QUERY_TOKEN, query_start, query_end - query_start, len(query), device),
        Tokens(KEY_TOKEN, key_start, key_end - key_start, len(key), device),
    )


def _lookahead(args: BoundArguments, extra_keys: int) -> int | None:
    """Return how far ahead of a query its last visible key can lie, or None if only the mask's values say so."""
    window = args.first("next_tockens", "next_tokens")
    limits = {0: window, 2: 0, 3: extra_keys, 4: extra_keys + window}
    return None if args["atten_mask"] is None else limits.get(args["sparse_mode"])


def _one_sequence(args: BoundArguments, slicing: Slicing) -> Arguments:
    """Return the overrides that reduce a packed call to the chosen sequence."""

    def ends(context: SliceContext, tokens: Tokens, dtype: torch.dtype | None) -> Tensor | list[int]:
        listed = [context.size(tokens.narrowed_entry)]
        return listed if dtype is None else torch.tensor(listed, dtype=dtype, device="cpu")

    overrides: Arguments = {
        name: partial(ends, tokens=tokens, dtype=args[name].dtype if isinstance(args[name], Tensor) else None)
        for name, tokens in zip(_SEQUENCE_ENDS, (slicing.queries, slicing.keys), strict=True)
    }
    if args["prefix"]:
        overrides["prefix"] = [args["prefix"][_sequences(args)[args.position][0]]]
    return overrides


def _plans(args: BoundArguments, *, max_elements: int | None = None) -> Iterator[SlicePlan]:
    query, key, value, mask, bias = (args[name] for name in ("query", "key", "value", "atten_mask", "pse"))
    letters, query_heads, backward = args["input_layout"].upper(), args["head_num"], args["dy"] is not None
    require(letters in ("BNSD", "BSND", "BSH", "SBH", "TND") and (bias is None or bias.dim() == 4))
    require(mask is None or mask.dim() in (2, 4))
    width = head_dim(query, letters, query_heads)
    key_heads = key.shape[-1] // width if "H" in letters else key.shape[letters.index("N")]
    value_width = head_dim(value, letters, key_heads)
    batch: Any = None
    if packed := letters == "TND":
        require(bias is None and (mask is None or mask.dim() == 2))
    else:
        # `prefix` is a host list with an entry for each row of the batch, so the batch then stays whole.
        batch = query.shape[letters.index("B")] if args["prefix"] else BATCH
    tokens = _tokens(args, letters)
    lookahead = _lookahead(args, tokens[1].length - tokens[0].length)
    sequence = Sequence(query_heads, key_heads, *tokens, width + 2 * value_width, lookahead)

    for slicing in slicings(sequence, backward=backward, max_elements=max_elements):
        head, queries, keys = slicing.query_head, slicing.queries.entry, slicing.keys.entry
        query_layout = layout_from_letters(letters, batch, head, queries, width)
        output_layout = layout_from_letters(letters, batch, head, queries, value_width)
        key_layout = layout_from_letters(letters, batch, slicing.key_head, keys, width)
        value_layout = layout_from_letters(letters, batch, slicing.key_head, keys, value_width)
        scores_layout = (..., batch, head, *((None, None) if packed else (queries, keys)))
        mask_layout: Layout | Computed = scores_layout
        if args["sparse_mode"] in _FIXED_MASK_MODES:
            mask_layout = MASK_CORNER
        elif mask is not None and packed and slicing.is_by_token:
            mask_layout = slicing.mask(mask, ())
        statistic: Layout | Computed
        if packed and args["softmax_layout"] != "TND":
            statistic = _head_major_statistic(slicing.queries, query_heads, head)
        else:
            statistic = layout_from_letters("TND" if packed else "BNSD", batch, head, queries, _STATISTIC_COPIES)
        inputs = {
            "query": query_layout,
            "key": key_layout,
            "value": value_layout,
            "pse": scores_layout,
            "atten_mask": mask_layout,
            "sink": (head,),
            **dict.fromkeys(("dy", "attention_in"), output_layout),
            **dict.fromkeys(("softmax_max", "softmax_sum"), statistic),
            **dict.fromkeys(_SEQUENCE_ENDS, WHOLE),
        }
        grads = [query_layout if slicing.gives_query else None, *[key_layout, value_layout] * slicing.gives_keys]
        overrides = {"head_num": sliced_length(head), **(_one_sequence(args, slicing) if packed else {})}
        outputs = grads if backward else [output_layout, statistic, statistic]
        yield slicing.plan(inputs, outputs, overrides, reusable=not packed)


# For the forward and the backward operators. The positions of a packed (TND) call are its sequences.
by_batch_and_head = PerPosition(_plans, _sequence_count)
