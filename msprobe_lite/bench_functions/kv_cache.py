"""Writes tokens into a KV cache, and reads them back."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, mark_unspecified, unspecified_in

# A plain cache is [blocks, slots, heads, width], and a tiled one is [blocks, tiles, slots, width of a tile]. One with
# hidden tiles has the shape of the first and the order in memory of the second.
CacheLayout = Literal["plain", "tiled", "hidden tiles"]
# The width of a tile of 16-bit elements. One of int8 is twice as wide.
_TILE = 16
# A kernel's value may be off by this share before it is rounded to int8, because it passes through fp16.
_QUANTIZING_ERROR = 2.0**-10


def scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Write `updates` at distinct `indices` in place. Padding has a first index of -1, or writes row 0 many times."""
    positions = indices.long().reshape(-1, indices.shape[-1])
    depth, is_first, is_real = positions.shape[1], (positions == 0).all(1), positions[:, 0] != -1
    if is_first.sum() > 1:
        ignored = input.new_zeros(*input.shape[:depth], *[1] * (input.dim() - depth), dtype=torch.bool)
        ignored[(0,) * depth], is_real = True, is_real & ~is_first
        mark_unspecified(input, ignored)
    positions, updates = positions[is_real], updates.reshape(len(positions), *input.shape[depth:])[is_real]
    if ((positions < 0) | (positions >= positions.new_tensor(input.shape[:depth]))).any():
        raise NotModelled("the result is not specified for `indices` out of range")
    if len(positions.unique(dim=0)) < len(positions):
        raise NotModelled("the result is not specified when `indices` holds the same index twice")
    input[positions.unbind(1)] = updates
    return input


def scatter_nd_update_v2(var: Tensor, indices: Tensor, update: Tensor) -> None:
    """Write `update` at distinct `indices` in place, with the same padding, and return nothing."""
    scatter_nd_update_(var, indices, update)


def scatter_nd_update(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Return a copy with `updates` written at distinct `indices`, with the same padding."""
    return scatter_nd_update_(input.clone(), indices, updates)


def scatter_update_(input: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Write `updates` in place along `axis`, from one starting position for each row of the batch."""
    axis %= input.dim()
    if axis == 0 or indices.shape != input.shape[:1]:
        raise NotModelled("the reference models `indices` only as one position for each row of the batch")
    for row, start, update in zip(input, indices.tolist(), updates, strict=True):
        if not 0 <= start <= input.shape[axis] - updates.shape[axis]:
            raise NotModelled("the result is not specified for `indices` out of range")
        row.narrow(axis - 1, start, updates.shape[axis]).copy_(update)
    return input


def scatter_update(input: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Return a copy with `updates` written along `axis`, from one starting position for each row of the batch."""
    return scatter_update_(input.clone(), indices, updates, axis)


def scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Write tokens to the slots of plain or tiled (NZ) paged caches, without compression."""
    if cache_mode not in (None, "Norm", "PA_NZ"):
        raise NotModelled(f"the reference does not model `cache_mode` = {cache_mode!r}")
    for tokens, cache in ((key, key_cache), (value, value_cache)):
        write_slots(tokens, cache, slot_mapping, "slot_mapping", "tiled" if cache_mode == "PA_NZ" else "plain")


def scatter_pa_kv_cache_functional(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None = "PA_NZ",
) -> tuple[Tensor, Tensor]:
    """Return copies of plain or tiled (NZ) paged caches with tokens written to their slots, without compression."""
    caches = key_cache.clone(), value_cache.clone()
    scatter_pa_kv_cache(key, value, *caches, slot_mapping, cache_mode)
    return caches


def scatter_pa_cache(key: Tensor, slot_mapping: Tensor, key_cache: Tensor) -> Tensor:
    """Write tokens to the slots of one plain paged cache, without compression."""
    write_slots(key, key_cache, slot_mapping, "slot_mapping")
    return key_cache


def reshape_and_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor) -> None:
    """Write tokens to the slots of plain or tiled (NZ) paged caches."""
    for tokens, cache in ((key, key_cache), (value, value_cache)):
        write_slots(tokens, cache, slot_indices, "slot_indices", "tiled" if is_tiled(key_cache, key) else "plain")


def gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    """Copy each sequence's tokens out of plain or tiled (NZ) paged caches, from the block that holds its offset on."""
    lengths, tiled = (seq_lens.diff() if is_seq_lens_cumsum else seq_lens).tolist(), is_tiled(key_cache, key)
    for cache, target in ((key_cache, key), (value_cache, value)):
        pages, filled = _pages(cache, "tiled" if tiled else "plain"), 0
        ignored = target.new_zeros(len(target), *[1] * (target.dim() - 1), dtype=torch.bool)
        for row, length in enumerate(lengths):
            first = 0 if seq_offset is None else int(seq_offset[row]) // pages.shape[1]
            part = target[filled : filled + length]
            if len(tokens := read_blocks(pages, block_tables[row, first:], len(part))):
                part.copy_(tokens.reshape(part.shape))
            else:
                ignored[filled : filled + length] = True
            filled += length
        if ignored.any():
            mark_unspecified(target, ignored)


def is_tiled(cache: Any, tokens: Any) -> bool:
    """Return whether a cache is tiled. The kernel reads its private format, which only the shapes reveal here."""
    return math.prod(cache.shape[2:]) != math.prod(tokens.shape[1:]) or (
        len(tokens.shape) == 3 and tuple(cache.shape[2:]) != tuple(tokens.shape[1:])
    )


def read_blocks(pages: Tensor, blocks: Tensor, length: int) -> Tensor:
    """Return a sequence's first tokens from `pages`, which is [blocks, slots, ...], given its row of a block table.

    A row without any block is padding, and gives no tokens.
    """
    used = blocks[: -(-length // pages.shape[1])].long()
    if (used < 0).all():
        used = used[:0]
    elif len(used) * pages.shape[1] < length or ((used < 0) | (used >= len(pages))).any():
        raise NotModelled("the result is not specified for a `block_table` that leads outside the cache")
    return pages[used].flatten(0, 1)[:length]


def write_slots(tokens: Tensor, cache: Tensor, slots: Tensor, name: str, layout: CacheLayout = "plain") -> None:
    """Write each token to its slot of a paged cache. `name` is that of the argument with the slots.

    A negative slot marks padding. A slot that several tokens name may hold anything afterwards.
    """
    written = cache.contiguous()
    pages = _pages(written, layout)
    if slots.shape != tokens.shape[:1] or tokens.shape[1:].numel() != pages.shape[2:].numel():
        raise NotModelled(f"the reference models `{name}` only as one slot for each token, which fills it")
    real = slots >= 0
    slots, block_size = slots[real].long(), pages.shape[1]
    if (slots >= len(pages) * block_size).any():
        raise NotModelled(f"the result is not specified for `{name}` out of range")
    pages[slots // block_size, slots % block_size] = tokens[real].reshape(len(slots), *pages.shape[2:])
    cache.copy_(written)
    distinct, counts = slots.unique(return_counts=True)
    if len(contested := distinct[counts > 1]):
        ignored = torch.zeros_like(written)
        _pages(ignored, layout)[contested // block_size, contested % block_size] = 1
        mark_unspecified(cache, ignored.bool())


def write_quantized(steps: Tensor, cache: Tensor, slots: Tensor, name: str, layout: CacheLayout) -> None:
    """Round tokens to int8 and write them to their slots. An element that is nearly a tie may hold anything."""
    if cache.dtype != torch.int8:
        raise NotModelled(f"the reference models the scales of the cache that `{name}` addresses only for int8")
    write_slots(steps.nan_to_num(0).round().clamp(-128, 127).to(torch.int8), cache, slots, name, layout)
    is_clear = (steps - steps.round()).abs() < 0.5 - _QUANTIZING_ERROR * steps.abs().clamp(1, 128)
    unclear, contested = torch.zeros_like(cache), unspecified_in(cache)
    write_slots((~is_clear).to(torch.int8), unclear, slots, name, layout)
    mark_unspecified(cache, unclear.bool() if contested is None else unclear.bool() | contested)


def _pages(cache: Tensor, layout: CacheLayout) -> Tensor:
    """Return a view of a cache as [blocks, slots, ...]."""
    if layout == "hidden tiles":
        cache = cache.view(len(cache), -1, cache.shape[1], _TILE if cache.is_floating_point() else 2 * _TILE)
    return cache if layout == "plain" else cache.transpose(1, 2)
