"""Computes the fused kernels that turn a token's hidden state into MLA's queries, and write its latent to the cache."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.kv_cache import CacheLayout, write_quantized, write_slots
from msprobe_lite.bench_functions.norms import npu_rms_norm
from msprobe_lite.bench_functions.quantization.rounding import Rounded, quantize_rows
from msprobe_lite.bench_functions.results import (
    NotModelled,
    PartialOutput,
    Rounding,
    Unspecified,
    no_rounding,
    require_defaults,
)
from msprobe_lite.bench_functions.rotary import rotary_mul
from msprobe_lite.bench_functions.serving.rope import interleave_rope

# The modes in which each token has a slot of its own, by the names of either kernel.
CACHE_LAYOUTS: dict[str | None, CacheLayout] = {
    **dict.fromkeys(("PA_BSND", "krope_ctkv", None), "plain"),
    **dict.fromkeys(("PA_NZ", "nzcache"), "hidden tiles"),
}
# The relative error of a value that has passed through fp16, and through bf16.
_FP16_ERROR, _BF16_ERROR = 2.0**-11, 2.0**-8
ROUNDINGS_BEFORE_QUANTIZING = 3
_PREPROCESS_EPSILON = 1e-6

Result = Tensor | PartialOutput | Unspecified


def _misrounding(steps: Tensor, noise: Tensor) -> Tensor:
    """Return the typical error of each integer of a kernel whose values are off by up to `noise` before it rounds."""
    chance = torch.erfc((0.5 - (steps - steps.round()).abs()) / (noise * math.sqrt(2))).nan_to_num(0) / 2
    # The bound is four times this, so it covers any one integer that can be off, however unlikely that is.
    return chance.sqrt().maximum(0.4 * (chance > 1e-3)) * (steps.abs() < 128)


def _to_int8(steps: Tensor, noise: Tensor, rounding: Rounding) -> Tensor:
    return rounding(steps.round().clamp(-128, 127), _misrounding(steps, noise))


def _typical(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()


def _quantized_output(values: Tensor, earlier_error: Tensor | float = 0) -> tuple[Rounded, Tensor]:
    """Quantise rows of sums, whose error does not shrink where their terms cancel.

    `earlier_error` is the typical relative error that misrounded integers have left in them. Four times that passes.
    """
    rows, scales = quantize_rows(values)
    spread = 1 + 4 * earlier_error / (ROUNDINGS_BEFORE_QUANTIZING * _BF16_ERROR)
    return replace(rows, size=rows.size + spread * _typical(rows.term)), scales.value[..., None]


def _with_row_scales(value: Tensor, limit: Tensor) -> PartialOutput:
    """Return rows that were each divided by a computed scale, whose relative error of up to `limit` they share."""

    def without_shared_error(got: Tensor) -> Tensor:
        gain = ((got.to(value) * value).sum(-1, keepdim=True) / value.square().sum(-1, keepdim=True)).nan_to_num(1)
        return (got.to(value) / gain.clamp(1 - limit, 1 + limit)).to(got)

    return PartialOutput(value, without_shared_error, shape=tuple(value.shape))


def _per_head(nope: Tensor, weight: Tensor, rounding: Rounding) -> Tensor:
    return torch.einsum("thd,hdc->thc", rounding(nope), weight)


def _layout_of(cache_mode: str | None) -> CacheLayout:
    if cache_mode not in CACHE_LAYOUTS:
        raise NotModelled(f"the reference does not model `cache_mode` = {cache_mode!r}")
    return CACHE_LAYOUTS[cache_mode]


def _product(x: Tensor, weight: Tensor, *scales: Tensor | None) -> Tensor:
    """Multiply by a weight, which has scales if it is in int8."""
    if weight.is_floating_point() != all(scale is None for scale in scales):
        raise NotModelled("the reference models `dequant_scale_w_dq` and the other scales only for int8 weights")
    return math.prod((scale for scale in scales if scale is not None), start=x @ weight.to(x.dtype))


def mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    *,
    rounding: Rounding = no_rounding,
) -> list[Result]:
    """Compute the queries and write paged caches. The weights may be int8, and then the latent and the query too."""
    is_int8_cache, layout = quant_scale_ckv is not None, _layout_of(cache_mode)
    require_defaults(
        weight_quant_mode=(weight_quant_mode, 2 if is_int8_cache else min(weight_quant_mode, 2)),
        kv_cache_quant_mode=(kv_cache_quant_mode, int(is_int8_cache)),
        query_quant_mode=(query_quant_mode, int(is_int8_cache)),
        ckvkr_repo_mode=(ckvkr_repo_mode, 0),
        quant_scale_repo_mode=(quant_scale_repo_mode, 0),
    )
    if cache_index is None or (query_norm_flag and (smooth_scales_cq is not None or qc_qr_scale != 1)):
        raise NotModelled("the reference needs `cache_index`, and models `query_norm_flag` only for an unscaled norm")
    leading, (heads, width, rank) = token_x.shape[:-1], weight_uk.shape
    x, slots = token_x.flatten(0, -2).to(weight_uk.dtype), cache_index.flatten()
    cos, sin = (each.reshape(len(x), 1, -1) for each in (rope_cos, rope_sin))

    compressed = rounding(_product(x, weight_dq, dequant_scale_x, dequant_scale_w_dq))
    normed = qc_qr_scale * npu_rms_norm(compressed, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0]
    norm_outputs: list[Result] = [normed.view(*leading, -1)]
    query_error = x.new_zeros(len(x), 1)
    if dequant_scale_w_uq_qr is None:
        query = _product(rounding(normed), weight_uq_qr)
    else:
        smoothed = normed if smooth_scales_cq is None else normed * smooth_scales_cq
        integers, scale = _quantized_output(smoothed.view(*leading, -1))
        steps, scale = integers.term.flatten(0, -2).nan_to_num(0), scale.view(-1, 1)
        rounded, norm_outputs = _to_int8(steps, _BF16_ERROR * steps.abs(), rounding), [integers, scale]
        query_error = (_typical(_misrounding(steps, _BF16_ERROR * steps.abs())) / _typical(steps)).nan_to_num(0)
        query = _product(rounded, weight_uq_qr, scale, dequant_scale_w_uq_qr)
    query = query.view(len(x), heads, -1)
    absorbed = _per_head(query[..., :width], weight_uk, rounding).reshape(*leading, heads, rank)
    rotated = interleave_rope(rounding(query[..., width:]), cos, sin).view(*leading, heads, -1)
    outputs: list[Result] = [absorbed, rotated, Unspecified()]

    key = rounding(_product(x, weight_dkv_kr, dequant_scale_x, dequant_scale_w_dkv_kr))[:, None]
    latent = kc_scale * npu_rms_norm(key[..., :rank], rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)[0]
    write_slots(interleave_rope(key[..., rank:], cos, sin), kr_cache, slots, "cache_index", layout)
    if quant_scale_ckv is None:
        write_slots(latent, kv_cache, slots, "cache_index", layout)
    else:
        # The rotary part is divided by both scales, so that attention can add it to the integers' product.
        cache_scale, query_error = quant_scale_ckv.flatten()[0], query_error.view(*leading, 1, 1)
        query_integers, query_scale = _quantized_output(absorbed, query_error)
        write_quantized(latent * cache_scale, kv_cache, slots, "cache_index", layout)
        scaled = _with_row_scales(rotated * cache_scale / query_scale, 2 * (query_error + _BF16_ERROR))
        outputs = [query_integers, scaled, query_scale.view(-1, heads, 1)]
    return outputs + norm_outputs if query_norm_flag else outputs


def mla_prolog_v2(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    cache_index: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    *,
    rounding: Rounding = no_rounding,
) -> list[Result]:
    """Compute what the third version does, with the modes that the scales imply, and return the caches too."""
    weights = (weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv)
    scales = (dequant_scale_x, dequant_scale_w_dq, dequant_scale_w_uq_qr, dequant_scale_w_dkv_kr, quant_scale_ckv)
    query, rotated, query_scale = mla_prolog_v3(
        *(token_x, *weights, rope_sin, rope_cos, kv_cache, kr_cache, cache_index, *scales, smooth_scales_cq),
        rmsnorm_epsilon_cq=rmsnorm_epsilon_cq,
        rmsnorm_epsilon_ckv=rmsnorm_epsilon_ckv,
        cache_mode=cache_mode,
        weight_quant_mode=(dequant_scale_x is not None) + (dequant_scale_w_uq_qr is not None),
        kv_cache_quant_mode=int(quant_scale_ckv is not None),
        query_quant_mode=int(quant_scale_ckv is not None),
        rounding=rounding,
    )
    return [query, rotated, kv_cache, kr_cache, query_scale]


def _tiled_product(integers: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    """Multiply by an int8 weight of [1, tiles, outputs, 32]. In fp16, a scale is the low half of an int64."""
    if weight.dtype != torch.int8 or weight.dim() != 4:
        raise NotModelled("the reference models `wdqkv` and `wuq` only as tiles of int8")
    scale = scale if scale.is_floating_point() else scale.int().view(torch.float32).to(integers.dtype)
    return (integers @ weight[0].transpose(0, 1).flatten(1).to(integers.dtype).T + bias) * scale


def mla_preprocess(
    hiddenState: Tensor,
    wdqkv: Tensor,
    descale0: Tensor,
    gamma1: Tensor,
    beta1: Tensor | None,
    wuq: Tensor,
    descale1: Tensor,
    gamma2: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    wuk: Tensor,
    kv_cache: Tensor,
    kv_cache_rope: Tensor,
    slotmapping: Tensor,
    quant_scale0: Tensor,
    quant_offset0: Tensor,
    bias0: Tensor,
    quant_scale1: Tensor,
    quant_offset1: Tensor,
    bias1: Tensor,
    q_out0: Tensor,
    kv_cache_out0: Tensor,
    q_out1: Tensor,
    kv_cache_out1: Tensor,
    ctkv_scale: Tensor | None = None,
    q_nope_scale: Tensor | None = None,
    cache_mode: str | None = None,
    quant_mode: str | None = None,
    enable_inner_out: bool | None = None,
    inner_out: Tensor | None = None,
    gamma0: Tensor | None = None,
    beta0: Tensor | None = None,
    *,
    rounding: Rounding = no_rounding,
) -> list[Result]:
    """Compute the queries and write 16-bit paged caches, through two int8 products with one scale for each input.

    The kernel does not read `gamma0` and `beta0`, and it reads `ctkv_scale` and `q_nope_scale` only for an int8 cache.
    """
    require_defaults(quant_mode=(quant_mode or "", "per_tensor_quant_asymm"))
    if cos is None or sin is None or beta1 is None or cache_mode is None:
        raise NotModelled("the reference needs `cos`, `sin`, `beta1` and `cache_mode`")
    layout, (heads, width, rank) = _layout_of(cache_mode), wuk.shape
    cos, sin = (each.reshape(len(hiddenState), 1, -1) for each in (cos, sin))
    steps = hiddenState / quant_scale0 + quant_offset0
    fused = rounding(_tiled_product(_to_int8(steps, _FP16_ERROR * steps.abs(), rounding), wdqkv, bias0, descale0))
    latent, key_rope, compressed = fused[:, None].split([rank, cos.shape[-1], len(gamma1)], -1)
    write_slots(npu_rms_norm(latent, gamma2, _PREPROCESS_EPSILON)[0], kv_cache_out0, slotmapping, "slotmapping", layout)
    write_slots(rotary_mul(key_rope, cos, sin), kv_cache_out1, slotmapping, "slotmapping", layout)

    normed = npu_rms_norm(compressed[:, 0], gamma1, _PREPROCESS_EPSILON)[0]
    steps = (normed + beta1) / quant_scale1 + quant_offset1
    noise = _BF16_ERROR * (normed.abs() + _typical(normed)) / quant_scale1.abs() + _FP16_ERROR * steps.abs()
    query = _tiled_product(_to_int8(steps, noise, rounding), wuq, bias1, descale1).view(len(steps), heads, -1)
    q_out0.copy_(_per_head(query[..., :width], wuk, rounding))
    q_out1.copy_(rotary_mul(rounding(query[..., width:]), cos, sin))
    outputs: list[Result] = [q_out0, kv_cache_out0, q_out1, kv_cache_out1]
    return [*outputs, inner_out.copy_(normed + beta1)] if enable_inner_out and inner_out is not None else outputs
