"""Slices ATB's attention to one sequence, by groups of heads, and with `max_elements` by query row."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from msprobe_lite.bench_functions.attention import TOKEN_POSITIONS
from msprobe_lite.bench_functions.serving.packed_attention import is_tiled_cache
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.gather import gather
from msprobe_lite.operators.slicing.plan import (
    EMPTY,
    Blocks,
    Computed,
    PerPosition,
    SliceContext,
    SlicePlan,
    require,
    sliced_length,
)
from msprobe_lite.operators.slicing.rules.fusion_attention import MASK_CORNER
from msprobe_lite.operators.slicing.rules.infer_attention import rows_for_group
from msprobe_lite.operators.slicing.rules.kv_cache import used_blocks
from msprobe_lite.operators.slicing.rules.tokens import KEY_TOKEN, QUERY_TOKEN, Sequence, Tokens

_HEADS, _KEY_HEADS = ("num_heads", "head_num"), ("num_kv_heads", "kv_head_num")
_PER_QUERY = ("query", "q_nope", "q_rope", "out", "pre_out", "output")
_PER_KEY = ("key", "k_nope", "k_rope", "value")
_CACHES = ("key_cache", "value_cache")
_LENGTHS = ("seq_len", "seqlen", "context_lens")
# The first tile of a fixed triangle is enough to show its orientation, whether the mask is plain or tiled.
_CORNER = replace(
    MASK_CORNER, function=lambda context, mask: MASK_CORNER.function(context, mask[(slice(1),) * (mask.dim() - 2)])
)


class _Lengths(NamedTuple):
    queries: list[int]
    keys: list[int]

    @property
    def real(self) -> list[int]:
        """The sequences that are not padding."""
        return [position for position, pair in enumerate(zip(*self, strict=False)) if min(pair) > 0]


def block_size(arguments: Arguments) -> int:
    """Return the number of slots in a block of plain or tiled caches."""
    return int(arguments["key_cache"].shape[2 if _is_tiled(arguments) else 1])


def _is_tiled(arguments: Arguments) -> bool:
    query = arguments["query"].shape
    width = query[-1] if len(query) == 3 else query[-1] // arguments["num_heads"]
    return is_tiled_cache(arguments["key_cache"].shape, arguments["num_kv_heads"], width)


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _lengths(args: BoundArguments) -> _Lengths:
    """Return the lengths. If those of the keys are on the device, each is as long as the block table allows."""
    given, cached = args.first("seq_len", "seqlen"), args["context_lens"]
    require(given is None or given.is_cpu)
    if cached is None:
        return _Lengths(*given.expand(2, -1).tolist())
    longest = [args["block_table"].shape[1] * block_size(args)] * len(cached)
    keys = cached.tolist() if _is_on_host(cached) else longest
    return _Lengths([1] * len(args["query"]) if given is None else given.tolist(), keys)


def weight_count(args: BoundArguments) -> int:
    """Return how many attention weights a call computes."""
    return int(args.first(*_HEADS) * sum(queries * keys for queries, keys in zip(*_lengths(args), strict=False)))


def _mask_rows(mask: Tensor, queries: Tokens, first_row: int) -> Computed:
    """Slice a plain or tiled mask to the rows of the chosen queries, as a plain matrix."""
    is_tiled = mask.shape[:-2].numel() > 1
    require(first_row + queries.length <= mask.shape[-2] and (not is_tiled or (mask.dim(), len(mask)) == (4, 1)))

    def rows(context: SliceContext, whole: Tensor) -> Tensor:
        part = whole.narrow(-2, first_row, queries.length)
        if isinstance(chosen := queries.positions(context), Tensor):
            part = gather(part, {part.dim() - 2: chosen})
        return part.movedim(-2, 0).flatten(1).clone()

    return Computed(rows, (queries.narrowed_entry, mask.numel() // mask.shape[-2]))


def _plans(args: BoundArguments, *, mask: str, max_elements: int | None = None) -> Iterator[SlicePlan]:
    lengths, heads, key_heads = _lengths(args), args.first(*_HEADS), args.first(*_KEY_HEADS)
    position, query = lengths.real[args.position], args.first(*_PER_QUERY)
    require(heads % key_heads == 0)
    queries = Tokens(QUERY_TOKEN, sum(lengths.queries[:position]), lengths.queries[position], len(query), query.device)
    keys = Tokens.whole(KEY_TOKEN, lengths.keys[position], query.device)
    if max_elements is not None and Sequence(heads, key_heads, queries, keys).is_long:
        queries = replace(queries, count=rows_for_group(heads // key_heads))
    group, own_lengths = Blocks("head", heads // key_heads), partial(_entry_of_sequence, position)
    overrides = {args.name_of(*_HEADS): sliced_length(group), args.name_of(*_KEY_HEADS): sliced_length("head")}
    plan = SlicePlan({"workspace": EMPTY}, [], overrides, axes={"head": key_heads})
    queries.add_to(plan)

    def by_head(first: Any, name: str) -> tuple[Any, ...]:
        _, size, *rest = args[name].shape
        return first, Blocks("head", size // key_heads), *rest

    present = args.operands().keys() | args.schema.outs
    plan.inputs |= {name: by_head(queries.entry, name) for name in _PER_QUERY if name in present}
    plan.inputs |= {name: Computed(own_lengths, (1,)) for name in _LENGTHS}
    if args["block_table"] is None:
        keys = replace(keys, start=sum(lengths.keys[:position]), total=len(args["value"]))
        keys.add_to(plan)
        plan.inputs |= {name: by_head(keys.entry, name) for name in _PER_KEY if name in present}
    else:
        blocks, (rows, columns) = -(-keys.length // block_size(args)), args["block_table"].shape
        require(position < rows and blocks <= columns)
        used = used_blocks("block_table", position, blocks, len(args["key_cache"]))
        plan.derived["block"], plan.inputs["block_table"] = used
        for name in present & set(_CACHES):
            plan.inputs[name] = by_head("block", name) if _is_tiled(args) else ("block", None, "head")
    if args["mask"] is not None:
        first_row = queries.start if mask == "by token" else 0
        plan.inputs["mask"] = _CORNER if mask == "triangle" else _mask_rows(args["mask"], queries, first_row)
    if queries.count:
        plan.overrides[TOKEN_POSITIONS] = partial(_token_positions, queries, keys.length, position)

    if args["seqlen"] is not None:  # ring attention also has its log-sum-exp, as [heads, tokens]
        plan.inputs["prev_lse"] = (group, queries.entry)
        plan.outputs = [(queries.entry, group, args["value"].shape[-1]), (group, queries.entry)]
    elif args.schema.outs:
        plan.outputs = [plan.inputs["out"]]
    yield plan


def _entry_of_sequence(position: int, context: SliceContext, lengths: Tensor) -> Tensor:
    return lengths[..., position : position + 1].clone()


def _token_positions(queries: Tokens, key_count: int, position: int, context: SliceContext) -> list[Any]:
    cached = context.arguments.get("context_lens")
    keys = key_count if cached is None or _is_on_host(cached) else cached[position]
    return [queries.positions(context), 0, keys - queries.length]


def by_sequence_and_head(mask: str = "triangle") -> PerPosition:
    """Return the rule for an operator whose mask is a fixed "triangle", or has rows "by token" or "by position"."""
    return PerPosition(partial(_plans, mask=mask), lambda args: len(_lengths(args).real))
