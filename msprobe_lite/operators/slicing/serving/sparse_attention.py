"""Slices the indexer and sparse attention to one query, with only the keys that it reads.

The lengths are on the device, so the query's sequence is found there. In the slice, each key is a block of its own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.gather import gather
from msprobe_lite.operators.slicing.plan import (
    EMPTY,
    Computed,
    DerivedAxis,
    PerPosition,
    SliceContext,
    SlicePlan,
    require,
)
from msprobe_lite.operators.slicing.rules.kv_cache import single_slots

_PER_QUERY = ("query", "query_rope", "weights", "query_dequant_scale")
_PER_KEY = ("key", "value", "key_rope", "key_dequant_scale")
_QUERY_LENGTHS = "actual_seq_lengths_query"


class _Call(NamedTuple):
    """The host's facts about a call, from which the device finds one query and its keys."""

    # Counts the call's queries, without padding.
    position: int
    is_packed: bool
    key_layout: str
    key_lengths: str
    is_causal: bool

    def query_ends(self, arguments: Arguments) -> Tensor:
        """Return how many queries there are up to the end of each sequence."""
        lengths = _lengths(arguments.get(_QUERY_LENGTHS), arguments["query"])
        return lengths if self.is_packed else lengths.cumsum(0)

    def token(self, arguments: Arguments) -> Tensor:
        """Return the query's number. A position in the padding wraps around to a real query."""
        return self.position % self.query_ends(arguments).max().clamp(min=1).view(1)

    def row(self, arguments: Arguments) -> Tensor:
        """Return the query's sequence."""
        ends = self.query_ends(arguments)
        return torch.searchsorted(ends, self.token(arguments), right=True).clamp(max=len(ends) - 1)

    def place(self, arguments: Arguments) -> Tensor:
        """Return the query's index along its dimension of tokens."""
        start = 0 if self.is_packed else functional.pad(self.query_ends(arguments), (1, 0))[self.row(arguments)]
        return (self.token(arguments) - start).clamp(0, arguments["query"].shape[-3] - 1)

    def keys(self, arguments: Arguments, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the block and the slot of these keys of the query's sequence, and whether the query sees each."""
        key, row = arguments["key"], self.row(arguments)
        lengths = _lengths(arguments.get(self.key_lengths), key)
        start = _entry(functional.pad(lengths, (1, 0)), row) if self.key_layout == "TND" else 0
        later = self.query_ends(arguments)[row] - 1 - self.token(arguments) if self.is_causal else 0
        is_seen = (places >= 0) & (places < _entry(lengths, row) - start - later)
        places, size = (places * is_seen + start).clamp(min=0), key.shape[-3]
        if self.key_layout != "PA_BSND":
            return row.expand_as(places) * (self.key_layout == "BSND"), places.clamp(max=size - 1), is_seen
        blocks = _entry(_entry(arguments["block_table"], row)[0], places // size)
        return blocks, places % size, is_seen & (blocks >= 0)


def _lengths(given: Tensor | None, tensor: Tensor) -> Tensor:
    if given is None:
        return torch.full((len(tensor),), tensor.shape[1], device=tensor.device)
    return given.to(tensor.device, torch.int64, non_blocking=True)


def _entry(tensor: Tensor, index: Tensor) -> Tensor:
    """Return these entries, or else the last one, because an index out of range would stop the device."""
    return tensor[index.clamp(max=len(tensor) - 1)]


def _key_count(args: BoundArguments) -> int:
    """Return the most keys that one query can read."""
    if args["sparse_indices"] is not None:
        return int(args["sparse_indices"].shape[-1] * args["sparse_block_size"])
    return int(args["key"].shape[-3] * (1 if args["block_table"] is None else args["block_table"].shape[1]))


def weight_count(args: BoundArguments) -> int:
    """Return how many scores a call computes at most."""
    return int(args["query"].shape[:-1].numel() * _key_count(args))


def _plans(args: BoundArguments, *, max_elements: int | None = None) -> Iterator[SlicePlan]:
    is_indexer, query, count = args["sparse_indices"] is None, args["query"], _key_count(args)
    key_layout, lengths = args.first("layout_key", "layout_kv"), f"actual_seq_lengths_{'key' if is_indexer else 'kv'}"
    call = _Call(args.position, args["layout_query"] == "TND", key_layout, lengths, args["sparse_mode"] == 3)
    require(args["sparse_block_size"] in (None, 1) and (key_layout == "PA_BSND") == (args["block_table"] is not None))
    leading = ("token",) if call.is_packed else ("sequence", "token")
    derived = {"token": DerivedAxis(lambda context: call.place(context.arguments), (1,), query.shape[-3])}
    if not call.is_packed:
        derived["sequence"] = DerivedAxis(lambda context: call.row(context.arguments), (1,), len(query))

    def keys(context: SliceContext) -> tuple[Tensor, Tensor, Tensor]:
        if not context.memo:
            places = torch.arange(count, device=context.arguments["query"].device)
            if not is_indexer:
                places = context.gather(context.arguments["sparse_indices"], leading).flatten().long()
            context.memo["keys"] = call.keys(context.arguments, places)
        found: tuple[Tensor, Tensor, Tensor] = context.memo["keys"]
        return found

    def chosen_keys(context: SliceContext, whole: Tensor) -> Tensor:
        blocks, slots, _ = keys(context)
        if key_layout == "TND":
            return gather(whole, {0: slots})
        chosen = single_slots(whole, blocks, slots)
        return chosen if key_layout == "PA_BSND" else chosen.transpose(0, 1)

    def numbers(context: SliceContext, like: Tensor) -> Tensor:
        return torch.arange(count, dtype=like.dtype, device=like.device)

    def renumbered(context: SliceContext, indices: Tensor) -> Tensor:
        return numbers(context, indices).masked_fill(~keys(context)[2], -1).view(*[1] * len(leading), 1, count)

    def key_length(context: SliceContext) -> Tensor:
        is_seen = keys(context)[2]
        return (is_seen if is_indexer else torch.ones_like(is_seen)).sum().int().view(1)

    # Keys and values that are one tensor stay one tensor, if they have the same `Computed`.
    by_shape = {
        args[name].shape: Computed(chosen_keys, (count, *args[name].shape[1 if key_layout == "TND" else 2 :]))
        for name in _PER_KEY
        if args[name] is not None
    }
    inputs: dict[str, Any] = {name: by_shape[args[name].shape] for name in _PER_KEY if args[name] is not None}
    inputs |= dict.fromkeys(_PER_QUERY, leading) | {_QUERY_LENGTHS: EMPTY, lengths: EMPTY}
    inputs["block_table"] = Computed(lambda context, table: numbers(context, table)[None], (1, count))
    inputs["sparse_indices"] = Computed(renumbered, (count,))
    overrides = {lengths: key_length, _QUERY_LENGTHS: lambda context: torch.ones_like(key_length(context))}
    yield SlicePlan(inputs, _outputs(args, leading), overrides, derived=derived)


def _outputs(args: BoundArguments, leading: tuple[str, ...]) -> list[Any]:
    if args["sparse_indices"] is None:
        chosen = (*leading, 1, args["sparse_count"])
        return [chosen, chosen if args["return_value"] else None]
    heads, width = args["query"].shape[-2:]
    statistic = (*leading[:-1], 1, "token", heads) if args["return_softmax_lse"] else None
    return [(*leading, heads, width - (args["rope_head_dim"] or 0)), statistic, statistic]


# The positions of a call are its queries.
by_query = PerPosition(_plans, lambda args: args["query"].shape[:-2].numel())
