"""Slices writes into a KV cache by token. Of the cache, the slice holds only what those tokens address."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.gather import expand_blocks, gather
from msprobe_lite.operators.slicing.plan import Computed, DerivedAxis, SliceContext, SlicePlan, axis_per_dim, require


def _writers(slots: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each wanted slot a token that writes it, if any does, and the number of such tokens."""
    ordered, order = slots.sort()
    first = torch.searchsorted(ordered, wanted)
    return order[first.clamp(max=len(order) - 1)], torch.searchsorted(ordered, wanted, right=True) - first


def paged_write(args: BoundArguments) -> Iterator[SlicePlan]:
    """Keep the whole cache blocks of the chosen tokens, and one token for each of their slots.

    A slot that no token writes gets a padding token.
    """
    name, cache, tokens = args.name_of("slot_mapping", "slot_indices"), args["key_cache"], len(args["key"])
    mode_is_tiled = args.get("cache_mode", "PA_NZ") == "PA_NZ"
    tiled = mode_is_tiled if name == "slot_mapping" else cache.shape[2:] != args["key"].shape[1:]
    slots_dim = 2 if tiled else 1
    block_size = cache.shape[slots_dim]
    require(args[name].shape == (tokens,) and args["value_cache"].shape[slots_dim] == block_size > 1)

    def blocks(context: SliceContext) -> Tensor:
        slots: Tensor = context.gather(context.arguments[name], ("token",)).long()
        return torch.clamp(slots // block_size, 0, len(cache) - 1)

    def writers(context: SliceContext) -> tuple[Tensor, Tensor]:
        return _writers(context.arguments[name].long(), expand_blocks(context.indices["block"], block_size))

    def renumbered(context: SliceContext, slots: Tensor) -> Tensor:
        _, counts = writers(context)
        new_slots = torch.arange(len(counts), dtype=slots.dtype, device=slots.device).masked_fill(counts == 0, -1)
        # A slot that is written twice may hold either token. The slice then gets duplicates too, so it is skipped.
        return new_slots.masked_fill((counts > 1).any(), 0)

    derived = {
        "block": DerivedAxis(blocks, ("token",), len(cache)),
        "writer": DerivedAxis(lambda context: writers(context)[0], ("token", block_size), tokens),
    }
    caches = {each: ("block", *args[each].shape[1:]) for each in ("key_cache", "value_cache")}
    inputs = {"key": ("writer",), "value": ("writer",), name: Computed(renumbered, ("writer",), traceable=True)}
    yield SlicePlan(inputs | caches, [*caches.values()][: args.schema.returns], axes={"token": tokens}, derived=derived)


def scatter_nd_update(args: BoundArguments) -> Iterator[SlicePlan]:
    """Keep the chosen tokens, and of the cache one row for each: the row that the token writes."""
    name, indices = args.name_of("input", "self"), args["indices"]
    require(indices.dim() == 2)
    shape, depth = args[name].shape, indices.shape[1]
    rest = tuple(shape[depth:])
    require(0 < depth <= len(shape) and args["updates"].shape == (len(indices), *rest))
    steps = [math.prod(shape[dim + 1 : depth]) for dim in range(depth)]

    def flat_rows(coordinates: Sequence[Tensor]) -> Tensor:
        return torch.stack([coordinate * step for coordinate, step in zip(coordinates, steps, strict=True)]).sum(0)

    def coordinate_axis(dim: int) -> DerivedAxis:
        def chosen(context: SliceContext) -> Tensor:
            return context.gather(context.arguments["indices"], ("token",))[:, dim].long().clamp(0, shape[dim] - 1)

        return DerivedAxis(chosen, ("token",), shape[dim])

    def written_rows(context: SliceContext, cache: Tensor) -> Tensor:
        require(cache.shape == shape)
        return gather(cache.flatten(0, depth - 1), {0: flat_rows([context.indices[axis] for axis in derived])})

    def renumbered(context: SliceContext, whole: Tensor) -> Tensor:
        """Return the rows 0, 1, 2 and so on, but keep a call with duplicate or out-of-range indices invalid."""
        columns = whole.long().unbind(1)
        rows = flat_rows(columns)
        invalid = torch.stack([(column < 0) | (column >= size) for column, size in zip(columns, shape, strict=False)])
        _, counts = _writers(rows, context.gather(rows, ("token",)))
        new_rows = torch.arange(len(counts), dtype=whole.dtype, device=whole.device)
        new_rows = new_rows.masked_fill((counts > 1).any(), 0 if len(new_rows) > 1 else -1)
        return new_rows.masked_fill(invalid.any(), -1)[:, None]

    derived = {f"place{dim}": coordinate_axis(dim) for dim in range(depth)}
    cache = Computed(written_rows, ("place0", *rest), traceable=depth == 1)
    inputs = {name: cache, "indices": Computed(renumbered, ("token", 1), traceable=True), "updates": ("token",)}
    yield SlicePlan(inputs, [cache], derived=derived)


def scatter_update(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension except `axis`, along which each row of the batch is written."""
    name = args.name_of("input", "self")
    shape = args[name].shape
    require(args["axis"] % len(shape) and args["indices"].shape == shape[:1] and args["updates"].dim() == len(shape))
    layout = axis_per_dim(shape, [args["axis"]])
    yield SlicePlan({name: layout, "updates": layout, "indices": layout[:1]}, [layout], prefer_whole=layout[-1])
