"""Implements the rotary embeddings of inference."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.primitives import to_fp32
from msprobe_lite.testing.npu.kernels.vector import rms_norm
from msprobe_lite.testing.npu.registration import kernel


@kernel("npu_interleave_rope")
def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate adjacent pairs of columns. The result has the pairs' first columns, followed by their second ones."""
    even, odd = to_fp32(x[..., 0::2]), to_fp32(x[..., 1::2])
    return (torch.cat([even, odd], -1) * to_fp32(cos) + torch.cat([-odd, even], -1) * to_fp32(sin)).to(x.dtype)


def _rotate_in_place(heads: Tensor, table_rows: Tensor, is_neox_style: bool) -> None:
    """Rotate the first columns of [tokens, heads, width]. A token's row of the table has cosines and then sines."""
    width = table_rows.shape[-1]
    cos, sin = to_fp32(table_rows)[:, None].chunk(2, -1)
    pairs = heads[..., :width].chunk(2, -1) if is_neox_style else (heads[..., 0:width:2], heads[..., 1:width:2])
    first, second = map(to_fp32, pairs)
    for place, values in zip(pairs, (first * cos - second * sin, second * cos + first * sin), strict=True):
        place.copy_(values)


@kernel("vllm::npu_rotary_embedding")
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    rotary_dim: int,
    is_neox_style: bool,
) -> tuple[Tensor, Tensor]:
    """Rotate the queries and keys. Like the real kernel it overwrites contiguous ones, despite its schema."""
    query, key = query.contiguous(), key.contiguous()
    for tensor in (query, key):
        _rotate_in_place(tensor.view(len(tensor), -1, head_size), cos_sin_cache[positions, :rotary_dim], is_neox_style)
    return query, key


@kernel("vllm::qkv_rmsnorm_rope")
def qkv_rmsnorm_rope(
    input: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    q_hidden_size: int,
    kv_hidden_size: int,
    head_dim: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split the rows, and normalize and rotate each head of the queries and keys. It rounds between the two."""

    def prepare(rows: Tensor, weight: Tensor) -> Tensor:
        heads = rms_norm(rows.unflatten(-1, (-1, head_dim)), weight, eps)[0]
        _rotate_in_place(heads, cos_sin_cache[positions], is_neox_style=True)
        return heads.flatten(1).contiguous()

    query, key, value = input.split([q_hidden_size, kv_hidden_size, kv_hidden_size], -1)
    return prepare(query, q_weight), prepare(key, k_weight), value.clone(memory_format=torch.contiguous_format)
