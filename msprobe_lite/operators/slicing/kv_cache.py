"""Writes into a cache of keys and values. Of the cache, a piece takes only what its tokens name."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.layouts import Derived, Made, Piece, Plan, gathered, numbered, require
from msprobe_lite.operators.slicing.registry import Given, rule


def _writers(places: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """For each wanted place, a token that writes it if any does, and how many do."""
    ordered, order = places.sort()
    first = torch.searchsorted(ordered, wanted)
    return order[first.clamp(max=len(order) - 1)], torch.searchsorted(ordered, wanted, right=True) - first


@rule("npu::npu_scatter_pa_kv_cache npu::npu_scatter_pa_kv_cache_functional atb::_npu_reshape_and_cache")
def paged_write(given: Given) -> Iterator[Plan]:
    """The blocks of the chosen tokens, whole, with a token for each of their slots: padding where none writes it."""
    name, cache, tokens = given.name_of("slot_mapping", "slot_indices"), given["key_cache"], len(given["key"])
    by_mode = given.get("cache_mode", "PA_NZ") == "PA_NZ"
    tiled = by_mode if name == "slot_mapping" else cache.shape[2:] != given["key"].shape[1:]
    slots_dim = 2 if tiled else 1
    block_size = cache.shape[slots_dim]
    require(given[name].shape == (tokens,) and given["value_cache"].shape[slots_dim] == block_size > 1)

    def blocks(piece: Piece) -> Tensor:
        slots: Tensor = piece.take(piece.arguments[name], ("token",)).long()
        return torch.clamp(slots // block_size, 0, len(cache) - 1)

    def writers(piece: Piece) -> tuple[Tensor, Tensor]:
        chosen = piece.indices["block"]
        wanted = chosen[:, None] * block_size + torch.arange(block_size, device=chosen.device)
        return _writers(piece.arguments[name].long(), wanted.flatten())

    def renumbered(piece: Piece, slots: Tensor) -> Tensor:
        _, counts = writers(piece)
        own = torch.arange(len(counts), dtype=slots.dtype, device=slots.device).masked_fill(counts == 0, -1)
        # A slot that is written twice may hold either token. The piece must be as doubtful, and so be skipped.
        return own.masked_fill((counts > 1).any(), 0)

    derived = {
        "block": Derived(blocks, ("token",), len(cache)),
        "writer": Derived(lambda piece: writers(piece)[0], ("token", block_size), tokens),
    }
    caches = {each: ("block", *given[each].shape[1:]) for each in ("key_cache", "value_cache")}
    inputs = {"key": ("writer",), "value": ("writer",), name: Made(renumbered, ("writer",), traceable=True)} | caches
    yield Plan(inputs, [*caches.values()][: given.signature.returns], axes={"token": tokens}, derived=derived)


@rule("npu::npu_scatter_nd_update")
def write_at_places(given: Given) -> Iterator[Plan]:
    name, places = given.name_of("input", "self"), given["indices"]
    require(places.dim() == 2)
    shape, depth = given[name].shape, places.shape[1]
    rest = tuple(shape[depth:])
    require(0 < depth <= len(shape) and given["updates"].shape == (len(places), *rest))

    def coordinate(dim: int) -> Derived:
        def chosen(piece: Piece) -> Tensor:
            return piece.take(piece.arguments["indices"], ("token",))[:, dim].long().clamp(0, shape[dim] - 1)

        return Derived(chosen, ("token",), shape[dim])

    def named(piece: Piece, cache: Tensor) -> Tensor:
        require(cache.shape == shape)
        steps = (math.prod(shape[dim + 1 : depth]) for dim in range(depth))
        rows = torch.stack([piece.indices[axis] * step for axis, step in zip(derived, steps, strict=True)]).sum(0)
        return gathered(cache.flatten(0, depth - 1), {0: rows})

    def renumbered(piece: Piece, whole: Tensor) -> Tensor:
        """Where the whole call's result is not specified, neither is the piece's."""
        columns = whole.long().unbind(1)
        flat = torch.stack([column * math.prod(shape[dim + 1 : depth]) for dim, column in enumerate(columns)]).sum(0)
        stray = torch.stack([(column < 0) | (column >= size) for column, size in zip(columns, shape, strict=False)])
        _, counts = _writers(flat, piece.take(flat, ("token",)))
        own = torch.arange(len(counts), dtype=whole.dtype, device=whole.device)
        return own.masked_fill((counts > 1).any(), 0 if len(own) > 1 else -1).masked_fill(stray.any(), -1)[:, None]

    derived = {f"place{dim}": coordinate(dim) for dim in range(depth)}
    cache = Made(named, ("place0", *rest), traceable=depth == 1)
    inputs = {name: cache, "indices": Made(renumbered, ("token", 1), traceable=True), "updates": ("token",)}
    yield Plan(inputs, [cache], derived=derived)


@rule("npu::scatter_update")
def write_in_each_row(given: Given) -> Iterator[Plan]:
    name = given.name_of("input", "self")
    shape = given[name].shape
    require(given["axis"] % len(shape) and given["indices"].shape == shape[:1] and given["updates"].dim() == len(shape))
    layout = numbered(shape, [given["axis"]])
    yield Plan({name: layout, "updates": layout, "indices": layout[:1]}, [layout], row=layout[-1])
