"""The references for inference, against stock torch and plain loops that stand in for a device's kernels."""

import struct
from itertools import accumulate

import pytest
import torch
from references import answered, recorded, reference
from support import tampered
from torch.nn import functional
from torch.testing import assert_close

from msprobe_lite.compare import check
from msprobe_lite.records.result import Status

ATTENTION = "npu.npu_fused_infer_attention_score"
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def passes(call):
    result = check(call)
    assert result.status is Status.PASS, result.message
    return result


def fails(call):
    result = check(call)
    assert result.status is Status.ERROR, result.message


def skips(call, name):
    result = check(call)
    assert result.status is Status.SKIP and f"`{name}`" in result.message, result.message


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def attend(query, key, value, sees=lambda i, j, shift: True, scale=0.25):
    """One sequence, as [heads, tokens, width], through torch's own attention in fp32. Also the log-sum-exp."""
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


@in_both_dtypes
@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_NBSD"])
def test_dense_attention_with_padding(layout, dtype):
    query, key, value = (torch.randn(2, *shape, dtype=dtype) for shape in [(4, 5, 16), (2, 9, 16), (2, 9, 8)])
    output, statistic = torch.full((2, 4, 5, 8), torch.nan, dtype=dtype), torch.full((2, 4, 5, 1), torch.inf)
    for row, (queries, keys) in enumerate([(5, 7), (3, 9)]):
        own = query[row, :, :queries], key[row, :, :keys], value[row, :, :keys]
        output[row, :, :queries], statistic[row, :, :queries] = attend(*own, causal)
    given = {"query": query, "key": key, "value": value}
    given = {name: in_layout(tensor, layout.split("_")[0]) for name, tensor in given.items()}
    given |= {"atten_mask": TRIANGLE, "actual_seq_lengths": [5, 3], "actual_seq_lengths_kv": [7, 9], "scale": 0.25}
    given |= {"num_heads": 4, "num_key_value_heads": 2, "input_layout": layout, "sparse_mode": 3}
    result = in_layout(output, layout.split("_")[-1]), statistic
    call = answered(ATTENTION, result, **given, softmax_lse_flag=True)
    passes(call)
    fails(tampered(call, lambda values: values + 0.3, 1))
    for slip in ({"scale": 1.0}, {"sparse_mode": 2}, {"actual_seq_lengths_kv": [9]}):
        fails(answered(ATTENTION, result, **given | slip))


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
    given = {"query": query, "key": key, "value": value, "atten_mask": TRIANGLE, "input_layout": layout}
    given |= {"actual_seq_qlen": [3, 4, 9], "actual_seq_kvlen": [6, 10, 13], "softmax_scale": 0.25}
    given |= {"num_query_heads": 4, "num_key_value_heads": 2, "pre_tokens": 2, "next_tokens": 1}
    passes(answered(f"{ATTENTION}_v2", result, **given, sparse_mode=mode, return_softmax_lse=True))


@pytest.mark.parametrize(("queries", "shape"), [(3, (3, 8)), (3, (2, 1, 3, 8)), (1, (2, 8)), (1, (2, 1, 1, 8))])
def test_attention_with_a_real_mask(queries, shape):
    query, key, value = torch.randn(2, 2, queries, 8), torch.randn(2, 2, 8, 8), torch.randn(2, 2, 8, 8)
    mask = (torch.rand(shape) < 0.5).index_fill(-1, torch.tensor([5]), False)
    output = functional.scaled_dot_product_attention(query, key, value, ~mask.view(-1, 1, queries, 8), scale=0.25)
    given = {"query": query, "key": key, "value": value, "num_heads": 2, "input_layout": "BNSD", "scale": 0.25}
    passes(answered(ATTENTION, (output, torch.empty(0)), **given, atten_mask=mask.to(torch.int8)))
    fails(answered(ATTENTION, (output, torch.empty(0)), **given, atten_mask=~mask))


def paged(sequences, table, form):
    """Blocks of four tokens, with NaN wherever no token is."""
    heads, _, width = sequences[0].shape
    cache = torch.full((8, heads, 4, width), torch.nan, dtype=sequences[0].dtype)
    for blocks, sequence in zip(table, sequences, strict=True):
        for token in range(sequence.shape[1]):
            cache[blocks[token // 4], :, token % 4] = sequence[:, token]
    if form == "tiled":
        return torch.stack(cache.split(4, -1), 2)
    return in_layout(cache, form)


@in_both_dtypes
@pytest.mark.parametrize("form", ["BSH", "BNSD", "tiled"])
def test_paged_attention_with_rope_parts_into_out(form, dtype):
    table, lengths = [[5, 2, 7], [1, 4, -1]], [(1, 10), (3, 5)]
    queries = [torch.randn(4, q, 24, dtype=dtype) for q, _ in lengths]
    keys, values = ([torch.randn(2, k, width, dtype=dtype) for _, k in lengths] for width in (24, 16))
    output = torch.cat([attend(*part, causal)[0] for part in zip(queries, keys, values, strict=True)], 1)
    query = torch.cat(queries, 1).transpose(0, 1)
    given = {"query": query[..., :16].clone(), "query_rope": query[..., 16:].clone()}
    given |= {"key": paged([key[..., :16] for key in keys], table, form), "value": paged(values, table, form)}
    given |= {"key_rope": paged([key[..., 16:] for key in keys], table, form), "atten_mask": TRIANGLE}
    given |= {"actual_seq_lengths": [1, 4], "actual_seq_lengths_kv": [10, 5], "block_size": 4, "scale": 0.25}
    given |= {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "TND", "sparse_mode": 3}

    def kernel(*arguments):
        workspace, out = arguments[-2:]
        workspace.fill_(7)
        return out[0].copy_(output.transpose(0, 1)), out[1].fill_(3)

    def call(table):
        scratch = {"workspace": torch.zeros(9, dtype=torch.uint8)}
        out = [torch.zeros(4, 4, 16, dtype=dtype), torch.zeros(1)]
        return recorded(f"{ATTENTION}.out", kernel, **given, block_table=ints(table), **scratch, out=out)

    passes(call(table))
    fails(call([[5, 1, 7], [2, 4, -1]]))


def test_empty_sequences_among_paged_ones():
    query, key = torch.randn(2, 3, 8), torch.randn(1, 6, 8)
    output = torch.cat([attend(query[:, :2], key, key, causal)[0], torch.zeros(2, 1, 8)], 1).transpose(0, 1)
    cache = paged([key], [[3, 1]], "BSH")
    given = {"query": query.transpose(0, 1), "key": cache, "value": cache, "block_table": ints([[3, 1]] * 3)}
    given |= {"actual_seq_lengths": [2, 2, 3], "actual_seq_lengths_kv": [6, 4, 0], "atten_mask": TRIANGLE}
    given |= {"num_heads": 2, "num_key_value_heads": 1, "input_layout": "TND", "sparse_mode": 3, "scale": 0.25}
    passes(answered(ATTENTION, (output, torch.empty(0)), **given))


def test_a_sink_is_one_more_key_whose_value_is_zero():
    query, key, value, sink = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(2)
    bias = torch.cat([torch.zeros(2, 1, 5), sink.view(2, 1, 1)], -1)
    longer = (functional.pad(part, (0, 0, 0, 1)) for part in (key, value))
    result = functional.scaled_dot_product_attention(query, *longer, bias, scale=0.25), torch.empty(0)
    given = {"query": query, "key": key, "value": value, "num_query_heads": 2, "input_layout": "BNSD"}
    given |= {"softmax_scale": 0.25}
    passes(answered(f"{ATTENTION}_v2", result, **given, learnable_sink=sink))
    fails(answered(f"{ATTENTION}_v2", result, **given))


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
    given = {name: torch.randn(1, 3, 8) for name in ("query", "key", "value")}
    skips(answered(ATTENTION, (torch.zeros(1, 3, 8), torch.empty(0)), **given | more), name)


@in_both_dtypes
@pytest.mark.parametrize("suffix", ["", "_"])
def test_scatters(suffix, dtype):
    def by_place(cache, places, updates):
        cache = cache if suffix else cache.clone()
        for (row, head), update in zip(places.tolist(), updates, strict=True):
            cache[row, head] = update
        return cache

    def by_position(cache, starts, updates, _axis):
        cache = cache if suffix else cache.clone()
        for row, start in enumerate(starts.tolist()):
            cache[row, :, start : start + 2] = updates[row]
        return cache

    def random(*shape):
        return torch.randn(shape, dtype=dtype)

    op, given = f"npu.npu_scatter_nd_update{suffix}.default", {"input": random(2, 3, 4)}
    call = recorded(op, by_place, **given, indices=ints([[1, 2], [0, 1]]), updates=random(2, 4))
    passes(call)
    fails(tampered(call, lambda values: values.roll(1, 1)))
    for places in ([[1, 2], [1, 2]], [[1, 2], [-1, 0]]):
        skips(recorded(op, by_place, **given, indices=ints(places), updates=random(2, 4)), "indices")
    given = {"input": random(2, 3, 6, 4), "indices": ints([4, 1]), "updates": random(2, 3, 2, 4), "axis": -2}
    call = recorded(f"npu.scatter_update{suffix}.default", by_position, **given)
    passes(call)
    fails(tampered(call, lambda values: values.roll(1, 2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("op", ["npu.npu_scatter_pa_kv_cache", "atb._npu_reshape_and_cache"])
def test_paged_cache_writes(op, tiled, dtype):
    def call(writes_padding):
        def kernel(key, value, key_cache, value_cache, slots, _mode=None):
            for tokens, cache in ((key, key_cache), (value, value_cache)):
                for token, slot in zip(tokens, slots.tolist(), strict=True):
                    block, place = divmod(slot, 5)
                    if (slot >= 0 or writes_padding) and tiled:
                        cache[block, :, place] = token.view(-1, 4)
                    elif slot >= 0 or writes_padding:
                        cache[block, place] = token

        cache = (3, 4, 5, 4) if tiled else (3, 5, 2, 8)
        shapes = {"key": (3, 2, 8), "value": (3, 2, 8), "key_cache": cache, "value_cache": cache}
        given = {name: torch.randint(-99, 99, shape).to(dtype) for name, shape in shapes.items()}
        given["slot_indices" if op.startswith("atb") else "slot_mapping"] = ints([7, -1, 0])
        mode = {} if tiled or op.startswith("atb") else {"cache_mode": "Norm"}
        return recorded(f"{op}.default", kernel, **given, **mode)

    assert len(passes(call(writes_padding=False)).outputs) == 2
    fails(call(writes_padding=True))


def test_a_step_of_nothing_but_padding_leaves_the_caches_alone():
    given = {name: torch.randn(2, 1, 8) for name in ("key", "value")}
    given |= {name: torch.randn(3, 4, 1, 8) for name in ("key_cache", "value_cache")}
    caches = given["key_cache"].clone(), given["value_cache"].clone()
    op = "npu.npu_scatter_pa_kv_cache_functional"
    passes(answered(op, caches, **given, slot_mapping=ints([-1, -1]), cache_mode=None))
    skips(answered(op, caches, **given, slot_mapping=ints([2, 2]), cache_mode=None), "slot_mapping")


def gate(x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor):
    """Prefers the last of tied experts, where the reference takes the first."""
    weights, experts, size = [], [], x.shape[1] // group_count
    for scores in x.float().sigmoid() if norm_type else x.float().softmax(-1):
        merit = (scores if bias is None else scores + bias).tolist()
        worth = [sum(sorted(merit[g * size : (g + 1) * size])[-1 - group_select_mode :]) for g in range(group_count)]
        groups = sorted(range(group_count), key=worth.__getitem__)[-k_group:]
        best = sorted((e for e in range(len(merit)) if e // size in groups), key=merit.__getitem__)[::-1][:k]
        experts.append(best)
        weights.append(routed_scaling_factor * scores[best] / (scores[best].sum() if norm_type else 1))
    return torch.stack(weights).to(x.dtype), ints(experts), torch.empty(x.shape)


@in_both_dtypes
@pytest.mark.parametrize(("norm_type", "groups", "biased"), [(0, 1, False), (1, 4, False), (0, 4, True), (1, 4, True)])
def test_gating_with_many_ties(norm_type, groups, biased, dtype):
    given = {"x": ((3 * torch.randn(64, 32)).round() / 2).to(dtype), "k": 4}
    given |= {"bias": torch.randn(32, dtype=dtype) / 8 if biased else None, "k_group": min(groups, 2)}
    given |= {"group_count": groups, "group_select_mode": norm_type, "norm_type": norm_type}
    call = recorded("npu.npu_moe_gating_top_k.default", gate, **given, routed_scaling_factor=2.5)
    passes(call)
    fails(tampered(call, lambda weights: weights / 2.5))
    fails(tampered(call, lambda experts: (experts + 1) % 32, 1))


def test_a_tied_expert_may_not_be_taken_twice():
    def call(experts):
        result = torch.full((1, 2), 0.25), ints([experts]), torch.empty(1, 4)
        return answered("npu.npu_moe_gating_top_k", result, x=torch.zeros(1, 4), k=2)

    passes(call([3, 1]))
    fails(call([3, 3]))
    fails(call([3, 4]))


def test_init_routing_and_expert_tokens():
    x, experts = torch.randn(3, 4), ints([[1, 2], [0, 1], [0, 2]])
    given = {"x": x, "row_idx": ints([[0, 3], [1, 4], [2, 5]]), "expert_idx": experts}
    result = x[[1, 2, 0, 1, 0, 2]], ints([2, 0, 1, 4, 3, 5]), ints([0, 0, 1, 1, 2, 2])
    passes(answered("npu.npu_moe_init_routing", result, **given, active_num=3))
    passes(answered("npu.npu_moe_init_routing", (result[0][:4], *result[1:]), **given, active_num=2))
    given = {"sorted_expert_for_source_row": ints([0, 0, 0, 2, 2, 3]), "num_expert": 5}
    passes(answered("npu.npu_moe_compute_expert_tokens", ints([3, 3, 5, 6, 6]), **given))
    fails(answered("npu.npu_moe_compute_expert_tokens", ints([3, 0, 2, 1, 0]), **given))


@in_both_dtypes
@pytest.mark.parametrize(("quant_mode", "row_idx_type", "tally"), [(-1, 0, 0), (-1, 1, 2), (1, 0, 1)])
def test_init_routing_v2_for_a_range_of_experts(quant_mode, row_idx_type, tally, dtype):
    x, experts, smoothing = torch.randn(9, 32, dtype=dtype), torch.randint(8, (9, 2)).int(), torch.rand(4, 32)
    rows, scales = torch.full((18, 32), 99, dtype=dtype if quant_mode < 0 else torch.int8), torch.full((18,), 99.0)
    index, counts, filled = torch.full((18,), 99 if row_idx_type else -1, dtype=torch.int32), [0] * 4, 0
    for expert in range(4):
        for choice in (experts.flatten() == expert + 2).nonzero()[:, 0].tolist():
            smoothed = x[choice // 2] * smoothing[expert]
            scales[filled] = smoothed.abs().max() / 127
            rows[filled] = x[choice // 2] if quant_mode < 0 else (smoothed / scales[filled]).round()
            index[filled if row_idx_type else choice] = choice if row_idx_type else filled
            counts[expert], filled = counts[expert] + 1, filled + 1
    pairs = [[expert + 2, count] for expert, count in enumerate(counts) if count]
    tallies = [list(accumulate(counts)), counts, pairs + [[0, 0]] * (8 - len(pairs))]
    given = {"x": x, "expert_idx": experts, "scale": smoothing if quant_mode > 0 else None, "expert_num": 8}
    given |= {"expert_tokens_num_type": tally, "expert_tokens_num_flag": True, "quant_mode": quant_mode}
    given |= {"active_expert_range": [2, 6], "row_idx_type": row_idx_type}
    call = answered("npu.npu_moe_init_routing_v2", (rows, index, torch.tensor(tallies[tally]), scales), **given)
    passes(call)
    for which in range(4 if quant_mode > 0 else 3):
        fails(tampered(call, lambda values: values.roll(1, 0), which))


@in_both_dtypes
@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing(mode, dtype):
    rows, skip, bias, scales = (torch.randn(shape, dtype=dtype) for shape in [(12, 16), (6, 16), (4, 16), (6, 2)])
    places, experts, merged = torch.randperm(12).int() - mode % 2, torch.randint(4, (6, 2)).int(), skip.float().clone()
    for token in range(6):
        for choice in range(2):
            place = places[2 * token + choice if mode > 1 else 6 * choice + token]
            row = rows[place].float() if place >= 0 else 0
            merged[token] += scales[token, choice] * (row + bias[experts[token, choice]].float())
    given = {"expanded_permuted_rows": rows.view(4, 3, 16) if mode % 2 else rows, "skip1": skip, "skip2": None}
    given |= {"bias": bias, "scales": scales, "expanded_src_to_dst_row": places, "export_for_source_row": experts}
    passes(answered("npu.npu_moe_finalize_routing", merged.to(dtype), **given, drop_pad_mode=mode))
    fails(answered("npu.npu_moe_finalize_routing", merged.to(dtype), **given, drop_pad_mode=mode ^ 2))


def test_permuting_and_unpermuting():
    tokens, experts, probs = torch.randn(3, 8), ints([[1, 2], [0, 1], [0, 2]]), torch.rand(3, 2)
    rows, places = tokens[[1, 2, 0, 1, 0, 2]], ints([2, 4, 0, 3, 1, 5])
    passes(answered("npu.npu_moe_token_permute", (rows, places), tokens=tokens, indices=experts))
    passes(answered("npu.npu_moe_token_permute", (rows[:5], places), tokens=tokens, indices=experts, num_out_tokens=-1))
    merged, given = tokens * probs.sum(1, keepdim=True), {"permuted_tokens": rows, "probs": probs}
    passes(answered("npu.npu_moe_token_unpermute", merged, **given, sorted_indices=places))
    passes(answered("npu._npu_moe_token_unpermute", (merged, rows), **given, sorted_indices=places))
    fails(answered("npu.npu_moe_token_unpermute", merged, **given, sorted_indices=places.flip(0)))
    skips(answered("npu.npu_moe_token_unpermute", merged, **given, sorted_indices=places - 1), "sorted_indices")


@in_both_dtypes
@pytest.mark.parametrize("grouped", [False, True])
def test_dynamic_quant(grouped, dtype):
    x, smoothing = torch.randn(2, 16, 256, dtype=dtype), torch.rand(3, 256, dtype=dtype)
    x[0, 0] = 0
    smoothed = x.float() * (smoothing[[0] * 5 + [2] * 27].view_as(x) if grouped else 1)
    top = smoothed.abs().amax(-1)
    steps = (smoothed * (127 / top[..., None])).nan_to_num(0)
    given = {"input": x} | ({"smooth_scales": smoothing, "group_index": ints([5, 5, 32])} if grouped else {})
    for right in (steps.round(), steps.half().round()):
        passes(answered("npu.npu_dynamic_quant", (right.to(torch.int8), top / 127), **given))
    fails(answered("npu.npu_dynamic_quant", (steps.trunc().to(torch.int8), top / 127), **given))
    fails(answered("npu.npu_dynamic_quant", (steps.round().to(torch.int8), top / 120), **given))


@pytest.mark.parametrize(("code", "dtype"), [(12, torch.int8), (13, torch.uint8), (14, torch.int32)])
def test_quantize_along_an_axis(code, dtype):
    x, scales, zeros = 9 * torch.randn(4, 3, 50), torch.rand(3) / 4 + 0.05, ints([3, 0, 20])
    limits = torch.iinfo(dtype)
    faked = torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, max(limits.min, -9999), min(limits.max, 9999))
    steps = (faked / scales[:, None]).round() + zeros[:, None]
    passes(answered("npu.npu_quantize", steps.to(dtype), input=x, scales=scales, zero_points=zeros, dtype=code))
    fails(answered("npu.npu_quantize", steps.to(dtype), input=x, scales=scales, zero_points=None, dtype=code))


def test_a_tie_may_go_either_way_but_no_further():
    def call(*steps):
        given = {"input": torch.tensor([[1.25, 1.1, 500.0]]), "scales": torch.full((3,), 2.0), "zero_points": None}
        return answered("npu.npu_quantize", torch.tensor([steps], dtype=torch.int8), **given, dtype=12, div_mode=False)

    passes(call(2, 2, 127))
    passes(call(3, 2, 127))
    for steps in [(4, 2, 127), (2, 3, 127), (2, 2, 126)]:
        fails(call(*steps))


def int8_factors():
    x1, x2 = torch.randint(-128, 128, (16, 512)), torch.randint(-128, 128, (512, 24))
    return {"x1": x1.to(torch.int8), "x2": x2.to(torch.int8)}, x1 @ x2


@pytest.mark.parametrize(("code", "dtype"), [(5, torch.float16), (15, torch.bfloat16)])
@pytest.mark.parametrize("integer_bias", [False, True])
def test_quant_matmul_by_token(integer_bias, code, dtype):
    (given, total), scale, by_token = int8_factors(), torch.rand(24) / 100, torch.rand(16) / 100
    bias = torch.randint(-99999, 99999, (24,)).int() if integer_bias else torch.randn(24)
    factor = scale * by_token[:, None]
    result = ((total + bias) * factor if integer_bias else total * factor + bias).to(dtype)
    given |= {"scale": scale, "pertoken_scale": by_token, "output_dtype": code}
    passes(answered("npu.npu_quant_matmul", result, **given, bias=bias))
    fails(answered("npu.npu_quant_matmul", result, **given))
    skips(answered("npu.npu_quant_matmul", total.int(), **given | {"output_dtype": 3}), "output_dtype")


@pytest.mark.parametrize("packed", [False, True])
def test_quant_matmul_with_a_scale_of_19_bits(packed):
    (given, total), scale = int8_factors(), torch.rand(24) / 1000
    bits = [struct.unpack("I", struct.pack("f", each))[0] >> 13 << 13 for each in scale.tolist()]
    cut = torch.tensor([struct.unpack("f", struct.pack("I", each))[0] for each in bits])
    words = torch.tensor(bits) | 1 << 46
    call = answered(
        "npu.npu_quant_matmul", (total * cut).half(), **given, scale=words if packed else scale, output_dtype=5
    )
    assert "19 bits" in passes(call).message
    given |= {"scale": words | (-7 & 511) << 37} if packed else {"scale": scale, "offset": torch.tensor([-7.0])}
    call = answered("npu.npu_quant_matmul", (total * cut - 7).round().clamp(-128, 127).to(torch.int8), **given)
    passes(call)
    fails(tampered(call, lambda steps: steps.clamp(max=126) + 1))


def test_quant_matmul_adds_up_exactly():
    (given, total), scale = int8_factors(), torch.ones(1, dtype=torch.float64)
    assert_close(
        reference("npu.npu_quant_matmul", **given, scale=scale, output_dtype=15), total.double(), rtol=0, atol=0
    )
