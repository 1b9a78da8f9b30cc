"""Compares the references for the fused kernels before MLA with chains of small kernels, each of which rounds."""

import pytest
import torch
from helpers.references import skips
from helpers.serving import assert_judges, captured, samples_in
from torch.nn import functional


def norm(x, weight, eps):
    return functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


def to_int8(steps):
    return steps.half().round().clamp(-128, 127).to(torch.int8)


def by_row(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return to_int8(x / scale), scale


def product(x, weight, *scales):
    result = x.float() @ weight.float()
    for scale in scales:
        result = result if scale is None else result * scale
    return result.bfloat16()


def turned(first, second, cos, sin):
    """Rotate the pairs of [tokens, heads, pairs], and return the first elements and then the second."""
    angles = torch.complex(*(each[:, None, : first.shape[-1]].float() for each in (cos, sin)))
    pairs = torch.complex(first.float(), second.float()) * angles
    return torch.cat([pairs.real, pairs.imag], -1).bfloat16()


def store(cache, tokens, slots, is_tiled):
    for token, slot in zip(tokens.to(cache.dtype), slots.tolist(), strict=True):
        tile = 32 // cache.element_size() if is_tiled else token.numel()
        cache[slot // 16].view(-1, 16, tile)[:, slot % 16] = token.view(-1, tile)


def absorbed(query, weight):
    return (query[..., :32].transpose(0, 1).float() @ weight.float()).transpose(0, 1).bfloat16().contiguous()


def prolog(token_x, rope_cos, rope_sin, cache_index, kv_cache, kr_cache, quant_scale_ckv=None, **others):
    def projected(x, name, x_scale=others["dequant_scale_x"]):
        return product(x, others[f"weight_{name}"], x_scale, others[f"dequant_scale_w_{name}"])

    normed = norm(projected(token_x, "dq"), others["rmsnorm_gamma_cq"], 1e-5)
    normed, norm_scale = (normed.bfloat16(), None) if token_x.is_floating_point() else by_row(normed)
    query, key = projected(normed, "uq_qr", norm_scale).unflatten(1, (2, -1)), projected(token_x, "dkv_kr")
    nope, rope = absorbed(query, others["weight_uk"]), turned(query[..., 32::2], query[..., 33::2], rope_cos, rope_sin)
    query_scale, is_tiled = torch.empty(0), "cache_mode" in others
    latent = norm(key[:, :64], others["rmsnorm_gamma_ckv"], 1e-5)
    if quant_scale_ckv is not None:  # with an int8 cache, the latent stays in fp32
        exact = token_x.float() @ others["weight_dkv_kr"].float() * others["dequant_scale_w_dkv_kr"]
        latent = norm(exact[:, :64] * others["dequant_scale_x"], others["rmsnorm_gamma_ckv"], 1e-5)
        latent, (nope, query_scale) = to_int8(latent * quant_scale_ckv), by_row(nope)
        rope = (rope * quant_scale_ckv[0, 0] / query_scale).bfloat16()
    store(kv_cache, latent, cache_index, is_tiled)
    store(kr_cache, turned(key[:, None, 64::2], key[:, None, 65::2], rope_cos, rope_sin), cache_index, is_tiled)
    if "query_norm_flag" not in others:
        return nope, rope, kv_cache, kr_cache, query_scale
    return nope, rope, query_scale, normed, torch.empty(0) if norm_scale is None else norm_scale


def preprocess(hiddenState, cos, sin, slotmapping, cache_mode, q_out0, q_out1, kv_cache, kv_cache_rope, **others):
    def projected(x, name, number):
        integers = to_int8(x.float() / others[f"quant_scale{number}"] + others[f"quant_offset{number}"])
        sums = torch.einsum("tkc,koc->to", integers.unflatten(1, (-1, 32)).float(), others[name][0].float())
        return ((sums + others[f"bias{number}"]) * others[f"descale{number}"]).bfloat16()

    fused = projected(hiddenState, "wdqkv", 0)
    normed = norm(fused[:, 80:], others["gamma1"], 1e-6) + others["beta1"]
    query = projected(normed, "wuq", 1).unflatten(1, (2, -1))
    store(kv_cache, norm(fused[:, :64], others["gamma2"], 1e-6), slotmapping, cache_mode == "nzcache")
    store(kv_cache_rope, turned(*fused[:, None, 64:80].chunk(2, -1), cos, sin), slotmapping, cache_mode == "nzcache")
    q_out0.copy_(absorbed(query, others["wuk"]))
    q_out1.copy_(turned(*query[..., 32:].chunk(2, -1), cos, sin))
    inner = [others["inner_out"].copy_(normed)] if "inner_out" in others else []
    return q_out0, kv_cache, q_out1, kv_cache_rope, *inner


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernel", "misread"),
    [
        ("npu::npu_mla_prolog_v2", prolog, "rmsnorm_gamma_ckv"),
        ("npu::npu_mla_prolog_v3", prolog, "weight_uk"),
        ("npu::mla_preprocess", preprocess, "descale1"),
        ("_C_ascend::mla_preprocess", preprocess, "slotmapping"),
    ],
)
def test_a_correct_kernel_passes_and_a_faulty_one_fails(name, kernel, misread):
    assert_judges(name, kernel, misread)


def test_modes_that_are_not_modelled_are_a_gap():
    for name, kernel, changes in (
        ("npu::npu_mla_prolog_v3", prolog, {"weight_quant_mode": 3}),
        ("npu::npu_mla_prolog_v3", prolog, {"kv_cache_quant_mode": 3}),
        ("npu::mla_preprocess", preprocess, {"cache_mode": "int8_nzcache"}),
        ("npu::mla_preprocess", preprocess, {"quant_mode": "per_token_quant_symm"}),
    ):
        skips(captured(name, kernel, samples_in(name)[0] | changes), next(iter(changes)))
