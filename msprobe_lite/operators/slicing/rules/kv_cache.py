"""Slices reads and writes of a KV cache by token. Of the cache, the slice holds only what those tokens address."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.kv_cache import is_tiled
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.gather import expand_blocks, gather
from msprobe_lite.operators.slicing.plan import Computed, DerivedAxis, SliceContext, SlicePlan, axis_per_dim, require

WRITER = "writer"


class SlotWrites(Protocol):
    """What slicing needs of an operator's `paging`."""

    @property
    def slots(self) -> str:
        """The name of the argument with each token's slot."""

    @property
    def caches(self) -> tuple[str, ...]:
        """The names of the caches."""

    def slots_per_block(self, arguments: Arguments) -> int:
        """Return the block size."""


def writers_of(slots: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each wanted slot the first token that writes it, if any does, and the number of such tokens."""
    ordered, order = slots.sort(stable=True)
    first = torch.searchsorted(ordered, wanted)
    return order[first.clamp(max=len(order) - 1)], torch.searchsorted(ordered, wanted, right=True) - first


def plan_writes(args: BoundArguments, writes: SlotWrites, inputs: dict[str, Any]) -> SlicePlan:
    """Return a plan without outputs that keeps the whole blocks of the chosen tokens, and one token for each slot.

    A slot that no token writes gets a padding token. The layouts in `inputs` name the tokens' axis `WRITER`.
    """
    block_size, block_count = writes.slots_per_block(args), len(args[writes.caches[0]])
    tokens, *rest = args[writes.slots].shape
    require(block_size > 1 and set(rest) <= {1})

    def blocks(context: SliceContext) -> Tensor:
        slots: Tensor = context.arguments[writes.slots].flatten().long()
        chosen = context.gather(slots, ("token",)) // block_size
        # Padding may write one slot of block 0 many times. Its slice has the last block, to which -1 would wrap.
        _, counts = writers_of(slots, torch.arange(block_size, device=slots.device))
        is_padding = (chosen < 0) | ((chosen == 0) & (counts > 1).any())
        return chosen.clamp(max=block_count - 1).masked_fill(is_padding, block_count - 1)

    def writers(context: SliceContext) -> tuple[Tensor, Tensor]:
        slots = context.arguments[writes.slots].flatten().long()
        return writers_of(slots, expand_blocks(context.indices["block"], block_size))

    def renumbered(context: SliceContext, slots: Tensor) -> Tensor:
        _, counts = writers(context)
        numbers = torch.arange(len(counts), dtype=slots.dtype, device=slots.device)
        return numbers.masked_fill(counts == 0, -1).view(-1, *rest)

    derived = {
        "block": DerivedAxis(blocks, ("token",), block_count),
        WRITER: DerivedAxis(lambda context: writers(context)[0], ("token", block_size), tokens),
    }
    caches = {name: ("block", *args[name].shape[1:]) for name in writes.caches}
    slots = {writes.slots: Computed(renumbered, (WRITER, *rest), traceable=True)}
    return SlicePlan(inputs | caches | slots, [], axes={"token": tokens}, derived=derived, reusable=True)


def paged_write(args: BoundArguments, writes: SlotWrites) -> Iterator[SlicePlan]:
    """Slice the writing of `key` and `value` to their slots."""
    plan = plan_writes(args, writes, {"key": (WRITER,), "value": (WRITER,)})
    plan.outputs = [plan.inputs[name] for name in writes.caches][: args.schema.returns]
    yield plan


def used_blocks(table: str, row: int, count: int, block_count: int) -> tuple[DerivedAxis, Computed]:
    """Return the axis of the first `count` blocks in one row of a block table, and the table for a slice of those.

    An entry that is negative or too large stays so.
    """

    def blocks(context: SliceContext) -> Tensor:
        entries: Tensor = context.arguments[table][row, :count]
        return entries.long().clamp(0, block_count - 1)

    return DerivedAxis(blocks, (count,), block_count), Computed(
        lambda context, whole: renumbered_blocks(whole[row : row + 1, :count], block_count), (1, count)
    )


def renumbered_blocks(entries: Tensor, block_count: int) -> Tensor:
    """Return 0, 1, 2 and so on in place of a block table's entries. One that is negative or too large stays so."""
    numbers = torch.arange(entries.numel(), dtype=entries.dtype, device=entries.device).view(entries.shape)
    return numbers.masked_fill(entries < 0, -1).masked_fill(entries >= block_count, entries.numel())


def single_slots(cache: Tensor, blocks: Tensor, slots: Tensor) -> Tensor:
    """Return these slots of a plain cache as a cache with blocks of one slot, without copying any whole block."""
    block_stride, slot_stride, *strides = cache.stride()
    require(slot_stride and block_stride % slot_stride == 0)
    step = block_stride // slot_stride
    rows = cache.as_strided(((len(cache) - 1) * step + cache.shape[1], *cache.shape[2:]), (slot_stride, *strides))
    return gather(rows, {0: blocks.long().clamp(0, len(cache) - 1) * step + slots})[:, None]


def paged_gather(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice a copy out of plain paged caches by token. Each chosen token becomes a sequence, and its slot a block."""
    require(not is_tiled(args["key_cache"], args["key"]))
    tokens, (block_count, block_size) = len(args["key"]), args["key_cache"].shape[:2]

    def ends(context: SliceContext) -> Tensor:
        lengths: Tensor = context.arguments["seq_lens"].long()
        return lengths[1:] - lengths[0] if context.arguments.get("is_seq_lens_cumsum") else lengths.cumsum(0)

    def copied(context: SliceContext) -> Tensor:
        last = ends(context)[-1]
        return context.index("chosen", last.device).minimum(last - 1).clamp(min=0)

    def addresses(context: SliceContext) -> tuple[Tensor, Tensor]:
        """Return the table's entry for each token, and its slot in that block."""
        token, end, table = context.indices["token"], ends(context), context.arguments["block_tables"]
        row = torch.searchsorted(end, token, right=True).clamp(max=min(len(end), len(table)) - 1)
        place = token - functional.pad(end, (1, 0))[row]
        offsets = context.arguments.get("seq_offset")
        column = place // block_size + (0 if offsets is None else offsets[row].long() // block_size)
        return table[row, column.clamp(0, table.shape[1] - 1)], place % block_size

    def cache_of(name: str) -> Computed:
        layout = ("token", 1, *args[name].shape[2:])
        return Computed(lambda context, cache: single_slots(cache, *addresses(context)), layout)

    def lengths(context: SliceContext, whole: Tensor) -> Tensor:
        return (ends(context)[-1] > 0).to(whole.dtype).repeat(len(context.indices["token"]))

    inputs = {name: cache_of(name) for name in ("key_cache", "value_cache")} | {
        "key": ("token",),
        "value": ("token",),
        "block_tables": Computed(
            lambda context, _: renumbered_blocks(addresses(context)[0][:, None], block_count), ("token", 1)
        ),
        "seq_lens": Computed(lengths, ("token",)),
        "seq_offset": Computed(lambda context, whole: whole.new_zeros(len(context.indices["token"])), ("token",)),
    }
    derived = {"token": DerivedAxis(copied, ("chosen",), tokens)}
    yield SlicePlan(inputs, [], {"is_seq_lens_cumsum": False}, axes={"chosen": tokens}, derived=derived, reusable=True)


def scatter_nd_update(args: BoundArguments) -> Iterator[SlicePlan]:
    """Keep the chosen tokens, and of the cache one row for each: the row that the token writes."""
    name, indices = args.name_of("input", "self", "var"), args["indices"]
    require(indices.dim() == 2)
    shape, (tokens, depth), updates = args[name].shape, indices.shape, args.name_of("updates", "update")
    rest = tuple(shape[depth:])
    require(0 < depth <= len(shape) and args[updates].shape == (tokens, *rest))
    steps = [math.prod(shape[dim + 1 : depth]) for dim in range(depth)]

    def flat_rows(coordinates: Sequence[Tensor]) -> Tensor:
        return torch.stack([coordinate * step for coordinate, step in zip(coordinates, steps, strict=True)]).sum(0)

    def is_padding(whole: Tensor) -> Tensor:
        is_first = (whole == 0).all(1)
        return (whole[:, 0] == -1) | (is_first & (is_first.sum() > 1))

    def real_tokens(context: SliceContext) -> Tensor:
        """Return the chosen tokens, with the first real token in place of one that is padding."""
        padding = is_padding(context.arguments["indices"])
        chosen = context.index("chosen", padding.device)
        return torch.where(padding[chosen], padding.int().argmin(), chosen)

    def coordinate_axis(dim: int) -> DerivedAxis:
        def chosen(context: SliceContext) -> Tensor:
            return context.gather(context.arguments["indices"], ("token",))[:, dim].long().clamp(0, shape[dim] - 1)

        return DerivedAxis(chosen, ("chosen",), shape[dim])

    def written_rows(context: SliceContext, cache: Tensor) -> Tensor:
        require(cache.shape == shape)
        return gather(cache.flatten(0, depth - 1), {0: flat_rows([context.indices[axis] for axis in places])})

    def renumbered(context: SliceContext, whole: Tensor) -> Tensor:
        """Return the rows 0, 1, 2 and so on, or a row out of range if the call has invalid indices or only padding."""
        columns, padding = whole.long().unbind(1), is_padding(whole)
        rows = flat_rows(columns)
        invalid = torch.stack([(column < 0) | (column >= size) for column, size in zip(columns, shape, strict=False)])
        _, counts = writers_of(rows, context.gather(rows, ("token",)))
        new_rows = torch.arange(len(counts), dtype=whole.dtype, device=whole.device)
        is_invalid = (counts > 1).any() | (invalid & ~padding).any() | padding.all()
        return new_rows.masked_fill(is_invalid, len(new_rows))[:, None]

    places = {f"place{dim}": coordinate_axis(dim) for dim in range(depth)}
    derived = {"token": DerivedAxis(real_tokens, ("chosen",), tokens)} | places
    cache = Computed(written_rows, ("place0", *rest), traceable=depth == 1)
    inputs = {name: cache, "indices": Computed(renumbered, ("token", 1), traceable=True), updates: ("token",)}
    yield SlicePlan(inputs, [cache][: args.schema.returns], axes={"chosen": tokens}, derived=derived)


def scatter_update(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension except `axis`, along which each row of the batch is written."""
    name = args.name_of("input", "self")
    shape = args[name].shape
    require(args["axis"] % len(shape) and args["indices"].shape == shape[:1] and args["updates"].dim() == len(shape))
    layout = axis_per_dim(shape, [args["axis"]])
    yield SlicePlan({name: layout, "updates": layout, "indices": layout[:1]}, [layout], prefer_whole=layout[-1])
