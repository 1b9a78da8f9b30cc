"""Implements the writes to a paged cache, and the read from it. A cache is [blocks, slots, heads, width]."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.primitives import unwritten
from msprobe_lite.testing.npu.kernels.rope import interleave_rope
from msprobe_lite.testing.npu.kernels.vector import rms_norm
from msprobe_lite.testing.npu.registration import kernel


def _write_slots(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    for slot, row in zip(slots.tolist(), rows, strict=True):
        if slot >= 0:
            cache[divmod(slot, cache.shape[1])] = row


@kernel("npu_scatter_pa_kv_cache")
def scatter_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, cache_mode: str | None
) -> None:
    """Write each token's key and value to its slot. A negative slot is skipped."""
    if cache_mode != "Norm":
        raise NotImplementedError('the simulated cache is plain: pass cache_mode="Norm"')
    _write_slots(key_cache, slot_mapping, key)
    _write_slots(value_cache, slot_mapping, value)


@kernel("npu_kv_rmsnorm_rope_cache")
def kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    epsilon: float,
    cache_mode: str,
    is_output_kv: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Normalize the first part of each row, rotate the rest, and write both to their caches, which it also returns."""
    if cache_mode not in ("PA", "PA_BNSD"):
        raise NotImplementedError('the simulated cache is paged and plain: pass cache_mode="PA"')
    latent = rms_norm(kv[..., : len(gamma)], gamma, epsilon)[0]
    rotated = interleave_rope(kv[..., len(gamma) :], cos, sin)
    for cache, rows in ((k_cache, rotated), (ckv_cache, latent)):
        _write_slots(cache, index, rows.transpose(1, 2).flatten(0, 1))
    if not is_output_kv:
        rotated, latent = unwritten(rotated.shape, kv.dtype), unwritten(latent.shape, kv.dtype)
    return k_cache, ckv_cache, rotated, latent


@kernel("npu_gather_pa_kv_cache")
def gather_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    seq_offset: Tensor | None,
    is_seq_lens_cumsum: bool,
) -> None:
    """Copy each sequence's tokens to the next rows of `key` and `value`, from the block that its offset lies in."""
    block_size, row = key_cache.shape[1], 0
    for sequence, length in enumerate((seq_lens.diff() if is_seq_lens_cumsum else seq_lens).tolist()):
        first_block = 0 if seq_offset is None else int(seq_offset[sequence]) // block_size
        token = torch.arange(length)
        place = block_tables[sequence, first_block + token // block_size], token % block_size
        key[row : row + length], value[row : row + length] = key_cache[place], value_cache[place]
        row += length
