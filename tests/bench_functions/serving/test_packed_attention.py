"""Compares the references for ATB's attention with kernels that round their scores and weights to 16 bits."""

from functools import partial

import pytest
import torch
from helpers.references import fails, ints, passes, skips
from helpers.serving import assert_judges, captured, samples_in, whole_and_sliced

from msprobe_lite.operators.slicing.serving import packed_attention as slicing


def attention(query, keys, values, scale, causal, bias=0):
    """Return the output and the log-sum-exp of one sequence, whose tensors are [tokens, heads, width]."""
    keys, values = (each.repeat_interleave(query.shape[1] // keys.shape[1], 1).float() for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys).to(query.dtype).float() * scale + bias
    if causal:
        scores += torch.full(scores.shape[1:], -torch.inf).triu(1 + len(keys) - len(query))
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(query.dtype).float(), values)
    return output.to(query.dtype), scores.logsumexp(-1)


def paged(query, key_cache, block_table, context_lens, num_kv_heads, scale_value, out, seq_len=None, **others):
    start, caches = 0, (key_cache, others.get("value_cache", key_cache[..., :512]))
    caches = caches if key_cache.shape[2] == num_kv_heads else [each.transpose(1, 2) for each in caches]
    out.fill_(torch.nan)
    for row, length in enumerate(context_lens.tolist()):
        rows = slice(start, start := start + (1 if seq_len is None else int(seq_len[row])))
        keys, values = (each[block_table[row]].flatten(0, 1)[:length] for each in caches)
        if length:
            heads = (each.reshape(length, num_kv_heads, -1) for each in (keys, values))
            out[rows] = attention(query[rows], *heads, scale_value, causal=True)[0]


def within_sequences(query, key, value, seq_len, scale_value, out, mask=None, **_):
    for *inputs, target in zip(*(each.split(seq_len.tolist()) for each in (query, key, value, out)), strict=True):
        target.copy_(attention(*inputs, scale_value, causal=mask is not None)[0])


def ring(q_nope, q_rope, k_nope, k_rope, value, seqlen, qk_scale, mask_type, pre_out=None, prev_lse=None, **others):
    queries, keys = seqlen.expand(2, -1).tolist()
    inputs = torch.cat([q_nope, q_rope], -1).split(queries), torch.cat([k_nope, k_rope], -1).split(keys)
    parts = [
        attention(*each, qk_scale, mask_type != "no_mask") for each in zip(*inputs, value.split(keys), strict=True)
    ]
    output, total = torch.cat([each[0] for each in parts]), torch.cat([each[1] for each in parts], 1)
    if pre_out is not None:
        output = output.float().lerp(pre_out.float(), (prev_lse - total).sigmoid().T[..., None]).to(output.dtype)
        total = total.logaddexp(prev_lse)
    return (
        (others["output"].copy_(output), others["softmax_lse"].copy_(total)) if "output" in others else (output, total)
    )


def prompt(query, key, value, scale_value, input_layout, pse_shift=None, **_):
    def heads(tensor):
        return tensor.transpose(1, 2) if input_layout == "BNSD" else tensor.unflatten(-1, (-1, 16))

    biases = [0] * len(query) if pse_shift is None else pse_shift.expand(len(query), -1, -1, -1)
    rows = zip(*map(heads, (query, key, value)), biases, strict=True)
    output = torch.stack([attention(*each, scale_value, pse_shift is None, bias)[0] for *each, bias in rows])
    return output.transpose(1, 2) if input_layout == "BNSD" else output.flatten(2)


KERNELS = {
    "atb::_npu_paged_attention": (paged, "block_table"),
    "atb::_npu_paged_attention_mla": (paged, "context_lens"),
    "atb::_npu_flash_attention_qlens": (paged, "block_table"),
    "atb::_npu_paged_attention_splitfuse": (paged, "value_cache"),
    "atb::_npu_paged_attention_splitfuse_v2": (paged, "key_cache"),
    "atb::_npu_flash_attention": (within_sequences, "key"),
    "atb::_npu_flash_attention_v3": (within_sequences, "key"),
    "atb::_npu_flash_attention_unpad": (within_sequences, "value"),
    "atb::_npu_flash_attention_unpad_v2": (within_sequences, "query"),
    "atb::npu_ring_mla": (ring, "k_rope"),
    "atb::npu_ring_mla.out": (ring, "q_rope"),
    "npu::npu_prompt_flash_attention": (prompt, "key"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_a_correct_kernel_passes_and_a_faulty_one_fails(name):
    assert_judges(name, *KERNELS[name])


def long_call(name):
    """Return the arguments of a call with one sequence of 150 queries, between two short ones."""
    counts, arguments = [2, 150, 3], samples_in(name, torch.float16)[0]
    arguments |= {each: torch.randn(155, 4, 32).half() for each in ("query", "out")} | {"seq_len": ints(counts)}
    triangle = torch.full((176, 176), -torch.inf).triu(1).half()
    if "key" in arguments:
        arguments |= {each: torch.randn(155, 2, 32).half() for each in ("key", "value")}
        return arguments | {"mask": triangle.view(1, 176, 11, 16).transpose(1, 2).contiguous()}
    arguments |= {each: torch.randn(40, 16, 2, 32).half() for each in ("key_cache", "value_cache")}
    arguments |= {"block_table": torch.randperm(40).int()[:33].view(3, 11), "context_lens": ints([9, 170, 3])}
    by_token = torch.cat([triangle[7:9], triangle[20:170], triangle[:3]])
    return arguments | {"mask": by_token if name.endswith("splitfuse") else triangle}


@pytest.mark.parametrize("lengths_on_host", [True, False])
@pytest.mark.parametrize("name", ["flash_attention_qlens", "paged_attention_splitfuse", "flash_attention"])
def test_long_sequences_are_sliced_by_row(name, lengths_on_host, monkeypatch):
    monkeypatch.setattr(slicing, "_is_on_host", lambda tensor: lengths_on_host)
    name = f"atb::_npu_{name}"
    kernel, arguments = KERNELS[name][0], long_call(name)
    capture = partial(captured, name, arguments=arguments, slice_bytes=1 << 20)

    def last_row_wrong(**given):
        kernel(**given)
        given["out"][151] *= 1.1

    call = capture(kernel)
    assert max(each.arguments["query"].shape[0] for each in call.slices) == 16
    passes(call)
    fails(capture(last_row_wrong))


def test_a_sequence_of_length_0_is_padding():
    name = "atb::_npu_paged_attention"
    arguments = samples_in(name)[0] | {"context_lens": ints([7, 0, 0])}
    for call in whole_and_sliced(name, paged, arguments):
        passes(call)
    assert len(call.slices) == 1


def test_a_mask_that_is_not_modelled_is_a_gap():
    for name, mask in (("atb::_npu_flash_attention", 0.5), ("atb::_npu_flash_attention_v3", 0)):
        arguments = samples_in(name)[0] | {"mask": torch.full((16, 16), mask).bfloat16()}
        for call in whole_and_sliced(name, within_sequences, arguments):
            skips(call, "mask")
