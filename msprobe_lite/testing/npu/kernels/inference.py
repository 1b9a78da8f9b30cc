"""Implements attention over a paged cache, the write into that cache, and W8A8 quantization."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.casts import DTYPES
from msprobe_lite.testing.npu.kernels.flash import AttentionInputs, flash_forward
from msprobe_lite.testing.npu.kernels.layouts import head_width, masked_positions, split_sequences
from msprobe_lite.testing.npu.kernels.primitives import tiled_matmul, to_fp32
from msprobe_lite.testing.npu.registration import kernel


@kernel("npu_fused_infer_attention_score")
def infer_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    atten_mask: Tensor | None,
    actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
    block_table: Tensor | None,
    num_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
    block_size: int,
) -> tuple[Tensor, Tensor]:
    """Attend to dense or paged keys and values.

    A paged cache is [blocks, slots, heads * width]. Lengths are cumulative in the TND layout, except those of a cache.
    """
    width, out = head_width(query, input_layout, num_heads), query.new_zeros(query.shape)

    def split(tensor: Tensor, lengths: list[int] | None) -> list[Tensor]:
        parts = split_sequences(tensor, input_layout, width, lengths)
        if input_layout == "TND" or not lengths:
            return parts
        return [part[:, :length] for part, length in zip(parts, lengths, strict=True)]

    def cached(tensor: Tensor) -> list[Tensor]:
        if block_table is None:
            return split(tensor, actual_seq_lengths_kv)
        slots = tensor.view(len(tensor) * block_size, num_key_value_heads or num_heads, width)
        tokens = (torch.arange(length) for length in actual_seq_lengths_kv or ())
        return [
            slots[blocks[token // block_size] * block_size + token % block_size].transpose(0, 1)
            for blocks, token in zip(block_table, tokens, strict=True)
        ]

    parts = (split(out, actual_seq_lengths), split(query, actual_seq_lengths), cached(key), cached(value))
    for batch, (place, queries, keys, values) in enumerate(zip(*parts, strict=True)):
        masked = masked_positions(
            atten_mask, batch, queries.shape[1], keys.shape[1], sparse_mode, pre_tokens, next_tokens
        )
        place.copy_(flash_forward(AttentionInputs(queries, keys, values, scale, masked))[0])
    return out, torch.empty(0, dtype=torch.float32)


@kernel("npu_scatter_pa_kv_cache")
def scatter_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, cache_mode: str | None
) -> None:
    """Write each token's key and value to its slot. A negative slot is skipped."""
    if cache_mode != "Norm":
        raise NotImplementedError('the simulated cache is plain: pass cache_mode="Norm"')
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = key[token], value[token]


@kernel("npu_dynamic_quant")
def dynamic_quant(input: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row in int8, and its scale."""
    rows = to_fp32(input)
    largest = rows.abs().amax(-1, keepdim=True)
    # The vector unit reaches int8 only by way of fp16.
    return (rows * (127 / largest)).half().round().to(torch.int8), largest.squeeze(-1) * (1 / 127)


@kernel("npu_quant_matmul")
def quant_matmul(
    x1: Tensor, x2: Tensor, scale: Tensor, pertoken_scale: Tensor | None, bias: Tensor | None, output_dtype: int | None
) -> Tensor:
    """Multiply int8 matrices in int32, and apply the scales and the bias."""
    if output_dtype is None or not DTYPES[output_dtype].is_floating_point or not scale.is_floating_point():
        raise NotImplementedError("the simulated npu_quant_matmul takes a float `scale` and a float `output_dtype`")
    total = tiled_matmul(x1.int(), x2.int())
    if bias is not None and bias.dtype == torch.int32:
        total, bias = total + bias, None
    factor = to_fp32(scale) if pertoken_scale is None else pertoken_scale[:, None] * to_fp32(scale)
    return (total * factor + (0 if bias is None else to_fp32(bias))).to(DTYPES[output_dtype])
