"""Compares the references for inference attention with torch's own attention, one sequence at a time."""

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    call_with_kernel,
    call_with_result,
    fails,
    in_fp32_and_bf16,
    ints,
    passes,
    skips,
)
from torch.nn import functional

pytestmark = pytest.mark.slow

ATTENTION = "npu.npu_fused_infer_attention_score"


TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def attend(query, key, value, sees=lambda i, j, shift: True, scale=0.25):
    """Return torch's attention in fp32, and its log-sum-exp, for one sequence of [heads, tokens, width]."""
    queries, keys = query.shape[1], key.shape[1]
    visible = torch.tensor([[sees(i, j, keys - queries) for j in range(keys)] for i in range(queries)])
    key, value = (part.float().repeat_interleave(len(query) // len(key), 0) for part in (key, value))
    output = functional.scaled_dot_product_attention(query.float(), key, value, visible, scale=scale)
    scores = (scale * query.float() @ key.mT).masked_fill(~visible, -torch.inf)
    return output.to(query.dtype), scores.logsumexp(-1, keepdim=True)


def causal(i, j, shift):
    return j <= i + shift


def in_layout(tensor, layout):
    if layout == "BSH":
        return torch.einsum("BNSD->BSND", tensor).flatten(2)
    return torch.einsum(f"BNSD->{layout}", tensor).contiguous()


@in_fp32_and_bf16
@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_NBSD"])
def test_dense_attention_with_padding(layout, dtype):
    query, key, value = (torch.randn(2, *shape, dtype=dtype) for shape in [(4, 5, 16), (2, 9, 16), (2, 9, 8)])
    output, statistic = torch.full((2, 4, 5, 8), torch.nan, dtype=dtype), torch.full((2, 4, 5, 1), torch.inf)
    for row, (queries, keys) in enumerate([(5, 7), (3, 9)]):
        own = query[row, :, :queries], key[row, :, :keys], value[row, :, :keys]
        output[row, :, :queries], statistic[row, :, :queries] = attend(*own, causal)
    arguments = {"query": query, "key": key, "value": value}
    arguments = {name: in_layout(tensor, layout.split("_")[0]) for name, tensor in arguments.items()}
    arguments |= {"atten_mask": TRIANGLE, "actual_seq_lengths": [5, 3], "actual_seq_lengths_kv": [7, 9], "scale": 0.25}
    arguments |= {"num_heads": 4, "num_key_value_heads": 2, "input_layout": layout, "sparse_mode": 3}
    result = in_layout(output, layout.split("_")[-1]), statistic
    call = call_with_result(ATTENTION, result, **arguments, softmax_lse_flag=True)
    passes(call)
    fails(tampered(call, lambda values: values + 0.3, 1))
    for mistake in ({"scale": 1.0}, {"sparse_mode": 2}, {"actual_seq_lengths_kv": [9]}):
        fails(call_with_result(ATTENTION, result, **arguments | mistake))


@pytest.mark.parametrize("layout", ["TND", "TND_NTD", "NTD_TND"])
@pytest.mark.parametrize(
    ("mode", "sees"),
    [(2, lambda i, j, _: j <= i), (3, causal), (4, lambda i, j, shift: -2 <= j - i - shift <= 1)],
    ids=["from the start", "from the end", "band"],
)
def test_packed_attention(layout, mode, sees):
    lengths = [(3, 6), (1, 4), (5, 3)]  # the last has rows that see nothing
    parts = [(torch.randn(4, q, 16), torch.randn(2, k, 16), torch.randn(2, k, 16)) for q, k in lengths]
    output, statistic = (torch.cat(each, 1) for each in zip(*(attend(*part, sees) for part in parts), strict=True))
    tensors = [torch.cat(each, 1) for each in zip(*parts, strict=True)]
    query, key, value = (tensor.transpose(0, 1) if layout.startswith("T") else tensor for tensor in tensors)
    result = output.transpose(0, 1) if layout.endswith("TND") else output, statistic.transpose(0, 1)
    arguments = {"query": query, "key": key, "value": value, "atten_mask": TRIANGLE, "input_layout": layout}
    arguments |= {"actual_seq_qlen": [3, 4, 9], "actual_seq_kvlen": [6, 10, 13], "softmax_scale": 0.25}
    arguments |= {"num_query_heads": 4, "num_key_value_heads": 2, "pre_tokens": 2, "next_tokens": 1}
    passes(call_with_result(f"{ATTENTION}_v2", result, **arguments, sparse_mode=mode, return_softmax_lse=True))


@pytest.mark.parametrize(("queries", "shape"), [(3, (3, 8)), (3, (2, 1, 3, 8)), (1, (2, 8)), (1, (2, 1, 1, 8))])
def test_attention_with_a_real_mask(queries, shape):
    query, key, value = torch.randn(2, 2, queries, 8), torch.randn(2, 2, 8, 8), torch.randn(2, 2, 8, 8)
    mask = (torch.rand(shape) < 0.5).index_fill(-1, torch.tensor([5]), False)
    output = functional.scaled_dot_product_attention(query, key, value, ~mask.view(-1, 1, queries, 8), scale=0.25)
    arguments = {"query": query, "key": key, "value": value, "num_heads": 2, "input_layout": "BNSD", "scale": 0.25}
    passes(call_with_result(ATTENTION, (output, torch.empty(0)), **arguments, atten_mask=mask.to(torch.int8)))
    fails(call_with_result(ATTENTION, (output, torch.empty(0)), **arguments, atten_mask=~mask))


def paged(sequences, table, form):
    """Return a cache with blocks of four tokens, and NaN in every unused slot."""
    heads, _, width = sequences[0].shape
    cache = torch.full((8, heads, 4, width), torch.nan, dtype=sequences[0].dtype)
    for blocks, sequence in zip(table, sequences, strict=True):
        for token in range(sequence.shape[1]):
            cache[blocks[token // 4], :, token % 4] = sequence[:, token]
    if form == "tiled":
        return torch.stack(cache.split(4, -1), 2)
    return in_layout(cache, form)


@in_fp32_and_bf16
@pytest.mark.parametrize("form", ["BSH", "BNSD", "tiled"])
def test_paged_attention_with_rope_inputs_into_out(form, dtype):
    table, lengths = [[5, 2, 7], [1, 4, -1]], [(1, 10), (3, 5)]
    queries = [torch.randn(4, q, 24, dtype=dtype) for q, _ in lengths]
    keys, values = ([torch.randn(2, k, width, dtype=dtype) for _, k in lengths] for width in (24, 16))
    output = torch.cat([attend(*part, causal)[0] for part in zip(queries, keys, values, strict=True)], 1)
    query = torch.cat(queries, 1).transpose(0, 1)
    arguments = {"query": query[..., :16].clone(), "query_rope": query[..., 16:].clone()}
    arguments |= {"key": paged([key[..., :16] for key in keys], table, form), "value": paged(values, table, form)}
    arguments |= {"key_rope": paged([key[..., 16:] for key in keys], table, form), "atten_mask": TRIANGLE}
    arguments |= {"actual_seq_lengths": [1, 4], "actual_seq_lengths_kv": [10, 5], "block_size": 4, "scale": 0.25}
    arguments |= {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "TND", "sparse_mode": 3}

    def kernel(*arguments):
        workspace, out = arguments[-2:]
        workspace.fill_(7)
        return out[0].copy_(output.transpose(0, 1)), out[1].fill_(3)

    def call(table):
        scratch = {"workspace": torch.zeros(9, dtype=torch.uint8)}
        out = [torch.zeros(4, 4, 16, dtype=dtype), torch.zeros(1)]
        return call_with_kernel(f"{ATTENTION}.out", kernel, **arguments, block_table=ints(table), **scratch, out=out)

    passes(call(table))
    fails(call([[5, 1, 7], [2, 4, -1]]))


def test_empty_sequences_among_paged_ones():
    query, key = torch.randn(2, 3, 8), torch.randn(1, 6, 8)
    output = torch.cat([attend(query[:, :2], key, key, causal)[0], torch.zeros(2, 1, 8)], 1).transpose(0, 1)
    cache = paged([key], [[3, 1]], "BSH")
    arguments = {"query": query.transpose(0, 1), "key": cache, "value": cache, "block_table": ints([[3, 1]] * 3)}
    arguments |= {"actual_seq_lengths": [2, 2, 3], "actual_seq_lengths_kv": [6, 4, 0], "atten_mask": TRIANGLE}
    arguments |= {"num_heads": 2, "num_key_value_heads": 1, "input_layout": "TND", "sparse_mode": 3, "scale": 0.25}
    passes(call_with_result(ATTENTION, (output, torch.empty(0)), **arguments))


def test_a_sink_is_one_more_key_whose_value_is_zero():
    query, key, value, sink = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(2)
    bias = torch.cat([torch.zeros(2, 1, 5), sink.view(2, 1, 1)], -1)
    longer = (functional.pad(part, (0, 0, 0, 1)) for part in (key, value))
    result = functional.scaled_dot_product_attention(query, *longer, bias, scale=0.25), torch.empty(0)
    arguments = {"query": query, "key": key, "value": value, "num_query_heads": 2, "input_layout": "BNSD"}
    arguments |= {"softmax_scale": 0.25}
    passes(call_with_result(f"{ATTENTION}_v2", result, **arguments, learnable_sink=sink))
    fails(call_with_result(f"{ATTENTION}_v2", result, **arguments))


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("pse_shift", {"pse_shift": torch.zeros(1, 1, 3, 3)}),
        ("key", {"key": torch.zeros(1, 3, 8, dtype=torch.int8)}),
        ("input_layout", {"input_layout": "NSD"}),
        ("sparse_mode", {"sparse_mode": 9, "atten_mask": TRIANGLE}),
        ("sparse_mode", {"sparse_mode": 2, "atten_mask": TRIANGLE, "query": torch.zeros(1, 1, 8)}),
        ("next_tokens", {"next_tokens": 0, "atten_mask": torch.zeros(3, 3, dtype=torch.bool)}),
    ],
)
def test_attention_that_is_not_modelled(name, more):
    arguments = {name: torch.randn(1, 3, 8) for name in ("query", "key", "value")}
    skips(call_with_result(ATTENTION, (torch.zeros(1, 3, 8), torch.empty(0)), **arguments | more), name)
