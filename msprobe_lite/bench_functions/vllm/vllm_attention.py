"""Computes the slot mapping, the cache write and the paged attention of vLLM's CPU backend.

A cache has the shape `[blocks, heads, slots, width]`, but the order inside each block depends on the instruction set.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, require_defaults

# The plan that attention is given starts with a counter of one cache line, and then names the instruction set.
PLAN_HEADER_BYTES = 68
_ISA_BYTE = 64
_ISA_CODES = {0: "amx", 1: "vec", 2: "vec16"}
_AMX_TILE, _AMX_PAIR = 16, 2


def _memory_order(cache: Tensor, isa: str, *, is_key: bool) -> Tensor:
    """Return, for each slot and feature, its position among the elements of one block and head."""
    slots, width = cache.shape[2:]
    order = torch.arange(slots * width, device=cache.device)
    if isa in ("vec", "vec16"):
        return order.view(width, slots).T if is_key else order.view(slots, width)
    if isa != "amx":
        raise NotModelled(f"the reference does not model the cache layout of the instruction set `{isa}`")
    if is_key:  # tiles of slots, in which pairs of features lie side by side
        return order.view(-1, width // _AMX_PAIR, _AMX_TILE, _AMX_PAIR).transpose(1, 2).reshape(slots, width)
    # Tiles of features, in which pairs of slots lie side by side.
    return order.view(-1, slots // _AMX_PAIR, _AMX_TILE, _AMX_PAIR).permute(1, 3, 0, 2).reshape(slots, width)


def compute_slot_mapping(
    query_start_loc: Tensor, positions: Tensor, block_table: Tensor, slot_mapping: Tensor, block_size: int
) -> None:
    """Give each token the slot of its position in its request's blocks."""
    if positions.is_meta:
        return
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        own = positions[start:end]
        if ((own < 0) | (own // block_size >= block_table.shape[1])).any():
            raise NotModelled(f"a position of request {request} lies outside its row of `block_table`")
        slot_mapping[start:end] = block_table[request, own // block_size] * block_size + own % block_size


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    isa: str,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None:
    """Write each token to its slot, in the layout of the vector or AMX kernels. A negative slot is padding."""
    _require_unquantized(kv_cache_dtype)
    if key.is_meta:
        return
    slots, size = slot_mapping[: len(key)], key_cache.shape[2]
    is_real = slots >= 0
    slots = slots[is_real]
    if len(slots.unique()) < len(slots) or (slots >= len(key_cache) * size).any():
        raise NotModelled("`slot_mapping` names a slot twice, or one outside the cache")
    heads = torch.arange(key.shape[1], device=key.device)[:, None]
    for tokens, cache in ((key, key_cache), (value, value_cache)):
        places = _memory_order(cache, isa, is_key=cache is key_cache)[slots % size][:, None]
        width = cache.shape[3]
        cache[(slots // size)[:, None, None], heads, places // width, places % width] = tokens[is_real]


def cache_layouts(arguments: dict[str, Any]) -> tuple[str, ...]:
    """Return the layouts to try. The plan is private to a release, so its naming of AMX is not relied on."""
    plan = arguments["scheduler_metadata"]
    values = getattr(plan, "values", None)
    return ("amx", "vec") if isinstance(values, Tensor) and _instruction_set(values) == "amx" else ()


def attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window_size: int,
    block_table: Tensor,
    softcap: float,
    scheduler_metadata: Tensor,
    s_aux: Tensor | None,
    dynamic_causal: Tensor | None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
    *,
    variant: str = "vec",
) -> None:
    """Attend to each request's cached tokens, with grouped heads, a sliding window, ALiBi, a soft cap and sinks."""
    _require_unquantized(kv_cache_dtype)
    if query.is_meta:
        return
    if _instruction_set(scheduler_metadata) is None:
        raise NotModelled("the reference does not model the cache layout of this instruction set")
    group = query.shape[1] // key_cache.shape[1]
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist()[: len(seq_lens) + 1])):
        if start == end:
            continue
        length = int(seq_lens[request])
        key, value = (
            _read(cache, block_table[request], length, _memory_order(cache, variant, is_key=cache is key_cache))
            for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhgd,hkd->hgqk", query[start:end].unflatten(1, (-1, group)), key).flatten(0, 1)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        # How far each key lies after each query, which are the request's last tokens.
        keys = torch.arange(length, device=query.device)
        ahead = keys - torch.arange(length - (end - start), length, device=query.device)[:, None]
        if alibi_slopes is not None:
            scores = scores + alibi_slopes[:, None, None] * ahead
        is_causal = causal if dynamic_causal is None else bool(dynamic_causal[request])
        hidden = (ahead > 0) & is_causal | (ahead.abs() >= sliding_window_size) & (sliding_window_size > 0)
        scores = scores.masked_fill(hidden, -math.inf)
        if s_aux is not None:
            scores = torch.cat([scores, s_aux[:, None, None].expand(-1, end - start, 1)], -1)
        weights = scores.softmax(-1)[..., :length].unflatten(0, (-1, group))
        # A block that has left the window may have been given to another request.
        value = value.masked_fill(hidden.all(0)[:, None], 0)
        output[start:end] = torch.einsum("hgqk,hkd->qhgd", weights, value).flatten(1, 2)


def _read(cache: Tensor, blocks: Tensor, length: int, order: Tensor) -> Tensor:
    """Return the first tokens of these blocks, as `[heads, tokens, width]`."""
    count = math.ceil(length / cache.shape[2])
    blocks = blocks[:count].long()
    if length < 0 or len(blocks) < count or ((blocks < 0) | (blocks >= len(cache))).any():
        raise NotModelled("a request's length or one of its blocks lies outside the cache")
    return cache[blocks].flatten(2)[:, :, order].transpose(0, 1).flatten(1, 2)[:, :length]


def _instruction_set(plan: Tensor) -> str | None:
    return _ISA_CODES.get(int(plan[_ISA_BYTE])) if len(plan) > _ISA_BYTE else None


def _require_unquantized(kv_cache_dtype: str) -> None:
    require_defaults(kv_cache_dtype=(kv_cache_dtype if kv_cache_dtype.startswith("fp8") else None, "auto"))
