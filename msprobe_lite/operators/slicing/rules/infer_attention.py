"""Slices torch_npu's inference attention to one sequence, by groups of heads, and with `max_elements` by query row.

Of a paged cache, the slice holds only the blocks of that sequence.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    EMPTY,
    Blocks,
    Computed,
    Layout,
    PerPosition,
    SlicePlan,
    fixed_range,
    require,
    sliced_length,
    sliced_shape,
)
from msprobe_lite.operators.slicing.rules.fusion_attention import MASK_CORNER, head_dim, layout_from_letters
from msprobe_lite.operators.slicing.rules.kv_cache import used_blocks
from msprobe_lite.operators.slicing.rules.tokens import CHOSEN_TOKENS, KEY_TOKEN, QUERY_TOKEN, Sequence, Slicing, Tokens

_LAYOUTS = ("BNSD", "NTD", "BSND", "BSH", "TND", "NBSD")
# The names of these arguments in the first and the second version of the operator.
_QUERY_LENGTHS, _KEY_LENGTHS = ("actual_seq_lengths", "actual_seq_qlen"), ("actual_seq_lengths_kv", "actual_seq_kvlen")
_KEYS = ("key", "value", "key_rope")
_HEAD = Blocks("head", 1)
_MIN_ROWS = 4


def rows_for_group(heads: int) -> int:
    """Return how many query rows a slice of a long sequence takes, if it has a whole group of this many heads."""
    return max(_MIN_ROWS, CHOSEN_TOKENS // heads)


def _letters(args: BoundArguments) -> tuple[str, str]:
    """Split an `input_layout` such as BNSD_BSND into the query's layout and the output's."""
    names = args["input_layout"].split("_")
    require(names[0] in _LAYOUTS and names[-1] in _LAYOUTS and ("T" in names[0]) == ("T" in names[-1]))
    return names[0], names[-1]


def _sequence_count(args: BoundArguments) -> int:
    letters, _ = _letters(args)
    return len(args.first(*_QUERY_LENGTHS) or [0]) if "T" in letters else args["query"].shape[letters.index("B")]


def _span(lengths: list[int], position: int, cumulative: bool) -> tuple[int, int]:
    """Return where one sequence starts and ends along the token dimension."""
    if cumulative:
        return lengths[position - 1] if position else 0, lengths[position]
    return 0, lengths[position if len(lengths) > 1 else 0]


def _real_sequences(args: BoundArguments) -> list[int]:
    """Return the sequences that are not padding. In a paged call, padding has no keys."""
    lengths, sequences = args.first(*_KEY_LENGTHS), range(_sequence_count(args))
    if args["block_table"] is None or len(lengths or ()) <= 1:
        return list(sequences)
    return [position for position, length in zip(sequences, lengths, strict=False) if length]


def _plan_paged_cache(args: BoundArguments, plan: SlicePlan, position: int, length: int, heads: int) -> int:
    """Add the caches and the block table to the plan, and return the width of a value head."""
    cache = args["key"]
    blocks = -(-length // cache.shape[-2])
    require(position < len(args["block_table"]) and 0 < blocks <= args["block_table"].shape[1])

    plan.derived["block"], plan.inputs["block_table"] = used_blocks("block_table", position, blocks, len(cache))
    for name in (name for name in _KEYS if args[name] is not None):
        shape = args[name].shape
        require(shape[-2] == cache.shape[-2] and (len(shape) == 3 or shape[1] == heads))
        plan.inputs[name] = ("block", None, Blocks("head", shape[2] // heads)) if len(shape) == 3 else ("block", _HEAD)
    return int(args["value"].shape[1:].numel() // (heads * cache.shape[-2]))


def _mask_layout(args: BoundArguments, decoding: bool, slicing: Slicing) -> Layout | Computed:
    mask = args["atten_mask"]
    if mask is None or args["sparse_mode"] >= 2:
        return MASK_CORNER
    leading = ("sequence", slicing.query_head)[: mask.dim() - 2]
    if slicing.is_by_token:
        return slicing.mask(mask, leading)
    return ("sequence",) if mask.dim() == 2 and decoding else leading


def _tokens(args: BoundArguments, letters: str, position: int) -> tuple[Tokens, Tokens]:
    """Return the queries and the keys of one sequence, without padding. Those of a paged cache start at 0."""
    packed, paged, device = "T" in letters, args["block_table"] is not None, args["query"].device
    dim = letters.index("T" if packed else "S")
    total = args["query"].shape[dim]
    start, end = _span(args.first(*_QUERY_LENGTHS) or [total], position, packed)
    # A decoding step ignores the queries' lengths.
    queries = Tokens(QUERY_TOKEN, start, end - start if packed else min(end, total), total, device)
    require(args.first(*_KEY_LENGTHS) or not paged)
    start, end = _span(args.first(*_KEY_LENGTHS) or [args["key"].shape[dim]], position, packed and not paged)
    return queries, Tokens(KEY_TOKEN, start, end - start, end if paged else args["key"].shape[dim], device)


def weight_count(args: BoundArguments) -> int:
    """Return how many attention weights a call would compute if every sequence had as many keys as the longest."""
    query, (letters, _) = args["query"], _letters(args)
    lengths = args.first(*_KEY_LENGTHS) or [args["key"].shape[letters.index("T" if "T" in letters else "S")]]
    if "T" in letters and args["block_table"] is None:
        lengths = [end - start for start, end in pairwise([0, *lengths])]
    return int(query.numel() // head_dim(query, letters, args.first("num_heads", "num_query_heads")) * max(lengths))


def _plans(args: BoundArguments, *, max_elements: int | None = None) -> Iterator[SlicePlan]:
    query, position, (letters, out_letters) = args["query"], _real_sequences(args)[args.position], _letters(args)
    packed, heads_name = "T" in letters, args.name_of("num_heads", "num_query_heads")
    query_heads = args[heads_name]
    key_heads = args["num_key_value_heads"] or query_heads
    require(query_heads % key_heads == 0 and all(args[name].is_floating_point() for name in ("query", "key", "value")))
    group, (queries, keys) = Blocks("head", query_heads // key_heads), _tokens(args, letters, position)
    query_lengths: Any = [queries.length]
    if max_elements is not None and Sequence(query_heads, key_heads, queries, keys).is_long:
        queries = replace(queries, count=rows_for_group(group.size))
        query_lengths = sliced_shape((queries.narrowed_entry,))
    elif not packed:
        queries = Tokens.whole(QUERY_TOKEN, queries.total, query.device)  # with its padding
    slicing = Slicing(group, _HEAD, queries, keys)
    inputs = {"workspace": EMPTY, "learnable_sink": (group,)}
    overrides = {heads_name: sliced_length(group), "num_key_value_heads": sliced_length(_HEAD)}
    plan = slicing.plan(inputs, [], overrides, reusable=False)
    plan.axes["head"] = key_heads
    plan.derived["sequence"] = fixed_range(position, position + 1, _sequence_count(args), query.device)
    plan.inputs["atten_mask"] = _mask_layout(args, not packed and queries.total == 1, slicing)
    if args["pse_shift"] is not None:
        plan.inputs["pse_shift"] = slicing.mask(args["pse_shift"], ("sequence", group))

    if args.first(*_QUERY_LENGTHS):
        plan.overrides[args.name_of(*_QUERY_LENGTHS)] = query_lengths
    for name in (name for name in ("query", "query_rope") if args[name] is not None):
        width = head_dim(args[name], letters, query_heads)
        plan.inputs[name] = layout_from_letters(letters, "sequence", group, queries.entry, width)

    if args.first(*_KEY_LENGTHS):
        plan.overrides[args.name_of(*_KEY_LENGTHS)] = [keys.length]
    if args["block_table"] is not None:
        value_width = _plan_paged_cache(args, plan, position, keys.length, key_heads)
    else:
        value_width = head_dim(args["value"], letters, key_heads)
        for name in (name for name in _KEYS if args[name] is not None):
            width = head_dim(args[name], letters, key_heads)
            plan.inputs[name] = layout_from_letters(letters, "sequence", _HEAD, keys.entry, width)

    output = layout_from_letters(out_letters, "sequence", group, queries.entry, value_width)
    logsumexp = layout_from_letters("TND" if packed else "BNSD", "sequence", group, queries.entry, 1)
    plan.outputs = [output, logsumexp if args.first("softmax_lse_flag", "return_softmax_lse") else None]
    yield plan


# The positions of a call are its sequences.
by_sequence_and_head = PerPosition(_plans, lambda args: len(_real_sequences(args)))
