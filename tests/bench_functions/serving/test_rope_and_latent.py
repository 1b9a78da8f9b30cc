"""Compares the references for rotary embeddings and for the steps around MLA with kernels that round as devices do."""

import pytest
import torch
from helpers.references import expect, passes, skips
from helpers.serving import assert_judges, captured, samples_in, whole_and_sliced
from torch.nn import functional

from msprobe_lite.records.result import Status


def turned(x, cos, sin, by_halves=True):
    """Rotate by complex multiplication. `cos` and `sin` have one element for each pair."""
    width, wide = 2 * cos.shape[-1], x.float()
    pairs = wide[..., :width].chunk(2, -1) if by_halves else (wide[..., :width:2], wide[..., 1:width:2])
    product = torch.complex(*pairs) * torch.complex(cos.float(), sin.float())
    parts = torch.cat([product.real, product.imag], -1) if by_halves else torch.view_as_real(product).flatten(-2)
    return torch.cat([parts, wide[..., width:]], -1).to(x.dtype)


def by_table(x, rows, by_halves=True):
    return turned(x.view(len(x), -1, 128), *rows[:, None].chunk(2, -1), by_halves).flatten(1)


def norm(x, weight, eps):
    return functional.rms_norm(x.float(), weight.shape, None, eps).to(x.dtype) * weight


def mrope(positions, query, key, cos_sin_cache, head_size, mrope_section, rotary_mode="half", cache_mode="default"):
    rows = cos_sin_cache[positions]
    if positions.dim() == 2:
        time, height, width = mrope_section
        order = [0] * time + [1] * height + [2] * width
        order = order if cache_mode == "default" else [0, 1, 2] * height + [0] * (time - height)
        rows = torch.stack([rows[row, :, column] for column, row in enumerate(order + order)], -1)
    return tuple(by_table(x, rows, rotary_mode == "half") for x in (query, key))


def rotary_embedding(positions, query, key, cos_sin_cache, is_neox_style, **_):
    return tuple(by_table(x, cos_sin_cache[positions], is_neox_style) for x in (query, key))


def overwriting(**arguments):
    pairs = zip(("query", "key"), rotary_embedding(**arguments), strict=True)
    return tuple(arguments[name].copy_(value) for name, value in pairs)


def in_place(**arguments):
    overwriting(**arguments)


def fused_projection(input, cos_sin_cache, positions, q_weight, k_weight, eps, q_bias=0, k_bias=0, **_):
    heads = input.view(len(input), 4, 128)
    query, key = norm(heads[:, :2], q_weight, eps) + q_bias, norm(heads[:, 2:3], k_weight, eps) + k_bias
    return by_table(query, cos_sin_cache[positions]), by_table(key, cos_sin_cache[positions]), heads[:, 3].clone()


def with_tables(query, key, cos, sin):
    return tuple(x.copy_(turned(x, cos[..., :64], sin[..., :64])) for x in (query, key))


def interleave(x, cos, sin):
    pairs = turned(x, cos[..., :32], sin[..., :32], by_halves=False)
    return pairs.unflatten(-1, (32, 2)).mT.flatten(-2)


def latent_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, cache_mode, is_output_kv):
    rotated, latent = interleave(kv[..., 512:], cos, sin), norm(kv[..., :512], gamma, 1e-5)
    for tokens, cache in ((rotated, k_cache), (latent, ckv_cache)):
        for token, slot in zip(tokens.flatten(0, 2), index.tolist(), strict=True):
            if slot >= 0 and cache_mode == "PA":
                cache[slot // 16, slot % 16, 0] = token
            elif slot >= 0:
                cache[slot // 16].view(-1, 16, 16)[:, slot % 16] = token.view(-1, 16)
    return k_cache, ckv_cache, *(each if is_output_kv else each * torch.nan for each in (rotated, latent))


def transposed_matmul(input, weight, perm_x1=None, batch_split_factor=1, **_):
    product = torch.einsum("mbk,bkn->mbn" if perm_x1 else "bmk,bkn->mbn", input.float(), weight.float())
    product = product if batch_split_factor == 1 else torch.stack(product.flatten(1).chunk(batch_split_factor, 1))
    return product.to(input.dtype).contiguous()


def matmul_into(tensor_a, tensor_b, tensor_c):
    tensor_c.copy_(transposed_matmul(tensor_a, tensor_b, True))


def merge(lse, local_out, update_type):
    total, output = lse[0], local_out[0].float()
    for statistic, part in zip(lse[1:], local_out[1:], strict=True):
        output, total = output.lerp(part.float(), (statistic - total).sigmoid()[:, None]), total.logaddexp(statistic)
    return output.to(local_out[0].dtype), total if update_type else torch.empty(0)


def gather(key_cache, value_cache, block_tables, seq_lens, key, value, seq_offset=None, is_seq_lens_cumsum=False):
    lengths = seq_lens.diff() if is_seq_lens_cumsum else seq_lens
    starts = [0] * len(lengths) if seq_offset is None else seq_offset.tolist()
    places = [(row, start + place) for row, start in enumerate(starts) for place in range(lengths[row])]
    for token, (row, place) in enumerate(places):
        slot = block_tables[row, place // 16], place % 16
        key[token], value[token] = key_cache[slot], value_cache[slot]


def scatter(key, slot_mapping, key_cache):
    for token, slot in zip(key, slot_mapping.tolist(), strict=True):
        if slot >= 0:
            key_cache[divmod(slot, 4)] = token
    return key_cache


# Each operator with a kernel, and an argument that a faulty kernel reads in the wrong order.
KERNELS = [
    ("npu::npu_mrope", mrope, "cos_sin_cache"),
    ("vllm::npu_rotary_embedding", rotary_embedding, "cos_sin_cache"),
    ("vllm::npu_rotary_embedding", overwriting, "cos_sin_cache"),
    ("atb::_npu_rotary_embedding", in_place, "cos_sin_cache"),
    ("vllm::qkv_rmsnorm_rope", fused_projection, "k_weight"),
    ("npu::npu_apply_rotary_pos_emb", with_tables, "sin"),
    ("npu::npu_interleave_rope", interleave, "sin"),
    ("npu::npu_kv_rmsnorm_rope_cache", latent_cache, "gamma"),
    ("npu::npu_transpose_batchmatmul", transposed_matmul, "weight"),
    ("_C_ascend::batch_matmul_transpose", matmul_into, "tensor_b"),
    ("npu::npu_attention_update", merge, "lse"),
    ("npu::npu_gather_pa_kv_cache", gather, "value_cache"),
    ("npu::npu_scatter_pa_cache", scatter, "key"),
]


@pytest.mark.parametrize(("name", "kernel", "misread"), KERNELS, ids=lambda each: getattr(each, "__name__", each))
def test_a_correct_kernel_passes_and_a_faulty_one_fails(name, kernel, misread):
    assert_judges(name, kernel, misread)


def test_arguments_that_are_not_modelled_are_a_gap():
    name = "npu::npu_kv_rmsnorm_rope_cache"
    arguments = samples_in(name)[0]
    for extra in ({"c_kv_offset": torch.ones(512)}, {"cache_mode": "PA_BLK_NZ"}):
        skips(captured(name, lambda **_: latent_cache(**arguments), arguments | extra), next(iter(extra)))


def test_a_position_outside_the_table_never_passes():
    name = "vllm::npu_rotary_embedding"
    arguments = samples_in(name)[0]
    arguments["positions"][:] = 24

    def clamping(positions, **others):
        return rotary_embedding(positions - 1, **others)

    for call in whole_and_sliced(name, clamping, arguments):
        skips(call, "positions")


@pytest.mark.parametrize("statistic", [torch.inf, -torch.inf])
def test_a_part_without_keys_raises_no_alarm_and_hides_no_other_row(statistic):
    name = "npu::npu_attention_update"
    arguments = samples_in(name)[1]
    result = merge(**arguments)
    arguments["lse"][1][0], arguments["local_out"][1][0] = statistic, torch.nan
    passes(captured(name, lambda **_: result, arguments))
    result[0][1] += 1
    expect(Status.ERROR, captured(name, lambda **_: result, arguments), words="at [1, ")
