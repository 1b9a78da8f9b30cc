"""Computes the rotary embeddings of inference. A row of `cos_sin_cache` holds the cosines and then the sines."""

import torch
from torch import Tensor

from msprobe_lite.bench_functions.norms import npu_rms_norm
from msprobe_lite.bench_functions.results import NotModelled, mark_unspecified, require_defaults
from msprobe_lite.bench_functions.rotary import rotary_mul


def _rows_at(positions: Tensor, cos_sin_cache: Tensor) -> Tensor:
    if ((positions < 0) | (positions >= len(cos_sin_cache))).any():
        raise NotModelled("the result is not specified for `positions` outside `cos_sin_cache`")
    return cos_sin_cache[positions.long()]


def _rotated(x: Tensor, rows: Tensor, head_size: int, by_halves: bool) -> Tensor:
    """Rotate the start of each head by its token's row of the table, and leave the rest of the head as it is."""
    heads, width = x.reshape(len(rows), -1, head_size), rows.shape[-1]
    cos, sin = (each.tile(2) if by_halves else each.repeat_interleave(2, -1) for each in rows[:, None].chunk(2, -1))
    turned = rotary_mul(heads[..., :width], cos, sin, "half" if by_halves else "interleave")
    return torch.cat([turned, heads[..., width:]], -1).view(x.shape)


def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: list[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:
    """Rotate by one position for each token, or by several whose frequencies are in sections or interleaved."""
    if rotary_mode not in ("interleave", "interleaved"):
        require_defaults(rotary_mode=(rotary_mode, "half"))
    rows = _rows_at(positions, cos_sin_cache)
    if positions.dim() == 2:
        sources = _source_of_frequencies(mrope_section or [], len(positions), rows.shape[-1] // 2, cache_mode)
        rows = rows.gather(0, positions.new_tensor(sources * 2).long().expand(1, *rows.shape[1:]))[0]
    by_halves = rotary_mode in (None, "half")
    return _rotated(query, rows, head_size, by_halves), _rotated(key, rows, head_size, by_halves)


def _source_of_frequencies(sections: list[int], rows: int, frequencies: int, cache_mode: str | None) -> list[int]:
    """Return for each frequency the row of `positions` that it follows."""
    if len(sections) != rows or sum(sections) != frequencies:
        raise NotModelled(f"the reference does not model `mrope_section` = {sections} for {rows} rows of `positions`")
    if cache_mode == "interleave" and rows == 3:
        return [place % 3 if place < 3 * sections[1] else 0 for place in range(frequencies)]
    require_defaults(cache_mode=(cache_mode, "default"))
    return [row for row, size in enumerate(sections) for _ in range(size)]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    rotary_dim: int,
    is_neox_style: bool,
) -> tuple[Tensor, Tensor]:
    """Return the rotated query and key. The kernel may also overwrite its inputs with them."""
    require_defaults(rotary_dim=(rotary_dim, cos_sin_cache.shape[-1]))
    for tensor in (query, key):
        mark_unspecified(tensor, tensor.new_ones((), dtype=torch.bool))
    rows = _rows_at(positions.flatten(), cos_sin_cache)
    return _rotated(query, rows, head_size, is_neox_style), _rotated(key, rows, head_size, is_neox_style)


def rotary_embedding_(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> None:
    """Rotate the query and the key in place, by halves or by interleaved pairs."""
    rows = _rows_at(positions.flatten(), cos_sin_cache)
    for tensor in (query, key):
        tensor.copy_(_rotated(tensor, rows, head_size, is_neox_style))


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
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split a fused projection, then normalise each head of the query and the key, and rotate it by halves."""
    query, key, value = input.split([q_hidden_size, kv_hidden_size, kv_hidden_size], -1)
    rows = _rows_at(positions.flatten(), cos_sin_cache)

    def prepared(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        heads, _ = npu_rms_norm(x.reshape(len(x), -1, head_dim), weight, eps)
        return _rotated(heads if bias is None else heads + bias, rows, head_dim, by_halves=True).flatten(1)

    return prepared(query, q_weight, q_bias), prepared(key, k_weight, k_bias), value


def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """Rotate whole heads of the query and the key in place, by halves or by interleaved pairs."""
    if not query.shape[-1] == key.shape[-1] == cos.shape[-1]:
        raise NotModelled("the reference does not model a `cos` that is narrower than a head")
    for tensor in (query, key):
        tensor.copy_(rotary_mul(tensor, cos, sin, rotary_mode))
    return query, key


def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Move the even elements in front of the odd ones, and rotate that by halves."""
    return rotary_mul(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)
