"""Computes the steps before and after latent attention (MLA), as DeepSeek's models use it."""

import math

import torch
from torch import Tensor

from msprobe_lite.bench_functions.kv_cache import CacheLayout, write_quantized, write_slots
from msprobe_lite.bench_functions.norms import npu_rms_norm
from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, Unspecified, require_defaults
from msprobe_lite.bench_functions.serving.rope import interleave_rope

# The modes of a cache in which each token has a slot of its own.
PAGED_MODES = ("PA", "PA_BNSD", "PA_NZ")


def kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor | Unspecified, ...]:
    """Normalise the latent, rotate the rest, and write both to plain or tiled (NZ) paged caches, perhaps as int8."""
    if cache_mode not in PAGED_MODES:
        raise NotModelled(f"the reference does not model `cache_mode` = {cache_mode!r}")
    latent, _ = npu_rms_norm(kv[..., : len(gamma)], gamma, epsilon)
    rotated = interleave_rope(kv[..., len(gamma) :], cos, sin)
    layout: CacheLayout = "hidden tiles" if cache_mode == "PA_NZ" else "plain"
    for tokens, cache, scale in ((rotated, k_cache, k_rope_scale), (latent, ckv_cache, c_kv_scale)):
        if scale is None:
            write_slots(tokens.flatten(0, -2), cache, index, "index", layout)
        else:
            write_quantized(tokens.flatten(0, -2) * scale, cache, index, "index", layout)
    return k_cache, ckv_cache, *((rotated, latent) if is_output_kv else (Unspecified(), Unspecified()))


def transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    perm_x1: list[int] | None = None,
    perm_x2: list[int] | None = None,
    perm_y: list[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:
    """Multiply batches of permuted matrices, and put the rows in front of the batch. It has no bias or scale."""
    require_defaults(perm_y=(perm_y and list(perm_y), [1, 0, 2]))
    product = (input.permute(perm_x1 or (0, 1, 2)) @ weight.permute(perm_x2 or (0, 1, 2))).transpose(0, 1)
    if batch_split_factor in (None, 1):
        return product
    return product.reshape(len(product), batch_split_factor or 1, -1).transpose(0, 1)


def batch_matmul_transpose(
    tensor_a: Tensor, tensor_b: Tensor, tensor_c: Tensor, format_mode: str | None = None, quant_mode: str | None = None
) -> None:
    """Multiply each head's rows by that head's matrix, into `tensor_c`. The matrices must be plain, not tiled."""
    require_defaults(format_mode=(format_mode, "ND"), quant_mode=(quant_mode, "per_channel_symm"))
    tensor_c.copy_(transpose_batchmatmul(tensor_a, tensor_b, [1, 0, 2]).reshape(tensor_c.shape))


def merge_attention(logsumexps: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Merge attention over the parts of the keys, which are stacked along the first dimension.

    Returns:
        The output, its log-sum-exp, and the rows that may hold anything. Kernels mark a part without keys by either
        infinity, and no document says what becomes of +inf, or of such a part's output if that is not finite.
    """
    is_empty = logsumexps == -math.inf
    undefined = ((logsumexps == math.inf) | (is_empty & ~outputs.isfinite().all(-1))).any(0) | is_empty.all(0)
    logsumexps = logsumexps.masked_fill(undefined, 0)
    merged = (logsumexps.softmax(0)[..., None] * outputs).sum(0)
    return merged.masked_fill(undefined[..., None], 0), logsumexps.logsumexp(0), undefined


def attention_update(
    lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[PartialOutput, PartialOutput | Unspecified]:
    """Merge attention over several parts of the keys, each weighted by its log-sum-exp."""
    output, logsumexp, undefined = merge_attention(torch.stack(lse), torch.stack(local_out))
    statistic = PartialOutput(logsumexp, ignored=undefined) if update_type == 1 else Unspecified()
    return PartialOutput(output, ignored=undefined[..., None].expand_as(output)), statistic
