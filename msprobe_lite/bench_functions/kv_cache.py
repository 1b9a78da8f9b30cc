"""Writes into a cache of keys and values."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import NotModelled, bench


@bench("npu::npu_scatter_nd_update_", writes="input self")
def scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """In place, for indices that are in range and distinct."""
    places = indices.long().reshape(-1, indices.shape[-1])
    if ((places < 0) | (places >= places.new_tensor(input.shape[: places.shape[1]]))).any():
        raise NotModelled("the result is not specified for `indices` out of range")
    _require_distinct(places, "indices")
    input[places.unbind(1)] = updates.reshape(len(places), *input.shape[places.shape[1] :])
    return input


@bench("npu::npu_scatter_nd_update")
def scatter_nd_update(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """For indices that are in range and distinct."""
    return scatter_nd_update_(input.clone(), indices, updates)


@bench("npu::scatter_update_", writes="input self")
def scatter_update_(input: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """In place, with one starting position along `axis` for each row of the batch."""
    axis %= input.dim()
    if axis == 0 or indices.shape != input.shape[:1]:
        raise NotModelled("the reference models `indices` only as one position for each row of the batch")
    for row, start, update in zip(input, indices.tolist(), updates, strict=True):
        if not 0 <= start <= input.shape[axis] - updates.shape[axis]:
            raise NotModelled("the result is not specified for `indices` out of range")
        row.narrow(axis - 1, start, updates.shape[axis]).copy_(update)
    return input


@bench("npu::scatter_update")
def scatter_update(input: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """With one starting position along `axis` for each row of the batch."""
    return scatter_update_(input.clone(), indices, updates, axis)


@bench("npu::npu_scatter_pa_kv_cache", writes="key_cache value_cache")
def scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Plain and tiled (NZ) paged caches, for distinct slots; no compression."""
    if cache_mode not in (None, "Norm", "PA_NZ"):
        raise NotModelled(f"the reference does not model `cache_mode` = {cache_mode!r}")
    for tokens, cache in ((key, key_cache), (value, value_cache)):
        _write_slots(tokens, cache, slot_mapping, "slot_mapping", tiled=cache_mode == "PA_NZ")


@bench("npu::npu_scatter_pa_kv_cache_functional")
def scatter_pa_kv_cache_functional(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None = "PA_NZ",
) -> tuple[Tensor, Tensor]:
    """Plain and tiled (NZ) paged caches, for distinct slots; no compression."""
    caches = key_cache.clone(), value_cache.clone()
    scatter_pa_kv_cache(key, value, *caches, slot_mapping, cache_mode)
    return caches


@bench("atb::_npu_reshape_and_cache", writes="key_cache value_cache")
def reshape_and_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor) -> None:
    """Plain and tiled (NZ) paged caches, for distinct slots."""
    # The kernel goes by the caches' private format. Of that, only the shape reaches the host.
    tiled = key_cache.shape[2:] != key.shape[1:]
    for tokens, cache in ((key, key_cache), (value, value_cache)):
        _write_slots(tokens, cache, slot_indices, "slot_indices", tiled=tiled)


def _write_slots(tokens: Tensor, cache: Tensor, slots: Tensor, name: str, *, tiled: bool) -> None:
    """A plain cache is [blocks, slots, heads, width], and a tiled one [blocks, tiles, slots, width of a tile]."""
    pages = cache.transpose(1, 2) if tiled else cache
    if slots.shape != tokens.shape[:1] or tokens.shape[1:].numel() != pages.shape[2:].numel():
        raise NotModelled(f"the reference models `{name}` only as one slot for each token, which fills it")
    real = slots >= 0  # a negative slot marks padding
    slots, block_size = slots[real].long(), pages.shape[1]
    if (slots >= len(pages) * block_size).any():
        raise NotModelled(f"the result is not specified for `{name}` out of range")
    _require_distinct(slots, name)
    pages[slots // block_size, slots % block_size] = tokens[real].reshape(len(slots), *pages.shape[2:])


def _require_distinct(places: Tensor, name: str) -> None:
    if len(torch.unique(places, dim=0)) < len(places):
        raise NotModelled(f"the result is not specified when `{name}` holds a place twice")
