"""Writes tokens into a KV cache."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled


def scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Write `updates` at `indices` in place. The indices must be distinct and in range."""
    positions = indices.long().reshape(-1, indices.shape[-1])
    if ((positions < 0) | (positions >= positions.new_tensor(input.shape[: positions.shape[1]]))).any():
        raise NotModelled("the result is not specified for `indices` out of range")
    _require_distinct(positions, "indices")
    input[positions.unbind(1)] = updates.reshape(len(positions), *input.shape[positions.shape[1] :])
    return input


def scatter_nd_update(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Return a copy with `updates` written at `indices`, which must be distinct and in range."""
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
    """Write tokens to distinct slots of plain or tiled (NZ) paged caches, without compression."""
    if cache_mode not in (None, "Norm", "PA_NZ"):
        raise NotModelled(f"the reference does not model `cache_mode` = {cache_mode!r}")
    for tokens, cache in ((key, key_cache), (value, value_cache)):
        _write_slots(tokens, cache, slot_mapping, "slot_mapping", tiled=cache_mode == "PA_NZ")


def scatter_pa_kv_cache_functional(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None = "PA_NZ",
) -> tuple[Tensor, Tensor]:
    """Return copies of plain or tiled (NZ) paged caches with tokens written to distinct slots, without compression."""
    caches = key_cache.clone(), value_cache.clone()
    scatter_pa_kv_cache(key, value, *caches, slot_mapping, cache_mode)
    return caches


def reshape_and_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor) -> None:
    """Write tokens to distinct slots of plain or tiled (NZ) paged caches."""
    # The kernel reads the caches' private format, which only their shape reveals on the host.
    tiled = key_cache.shape[2:] != key.shape[1:]
    for tokens, cache in ((key, key_cache), (value, value_cache)):
        _write_slots(tokens, cache, slot_indices, "slot_indices", tiled=tiled)


def _write_slots(tokens: Tensor, cache: Tensor, slots: Tensor, name: str, *, tiled: bool) -> None:
    """Write each token to its slot of a paged cache.

    A plain cache is [blocks, slots, heads, width], and a tiled one is [blocks, tiles, slots, width of a tile].
    """
    pages = cache.transpose(1, 2) if tiled else cache
    if slots.shape != tokens.shape[:1] or tokens.shape[1:].numel() != pages.shape[2:].numel():
        raise NotModelled(f"the reference models `{name}` only as one slot for each token, which fills it")
    real = slots >= 0  # a negative slot marks padding
    slots, block_size = slots[real].long(), pages.shape[1]
    if (slots >= len(pages) * block_size).any():
        raise NotModelled(f"the result is not specified for `{name}` out of range")
    _require_distinct(slots, name)
    pages[slots // block_size, slots % block_size] = tokens[real].reshape(len(slots), *pages.shape[2:])


def _require_distinct(positions: Tensor, name: str) -> None:
    if len(torch.unique(positions, dim=0)) < len(positions):
        raise NotModelled(f"the result is not specified when `{name}` holds the same index twice")
