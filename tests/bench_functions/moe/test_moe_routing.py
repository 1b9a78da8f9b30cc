"""Compares the references for MoE routing with loops over the tokens and the experts."""

from itertools import accumulate

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    call_with_result,
    fails,
    in_fp32_and_bf16,
    ints,
    passes,
    skips,
)
from helpers.samples import sample_calls, samples_of
from helpers.stand_ins import assert_samples_agree, expect_both_ways, int8_rows

from msprobe_lite.records.result import Status


def gate(x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor, renorm=0):
    """Choose experts in a loop. Of tied experts it takes the last, where the reference takes the first."""
    weights, experts, size = [], [], x.shape[1] // group_count
    for scores in x.float().sigmoid() if norm_type else x.float().softmax(-1):
        biased = (scores if bias is None else scores + bias).tolist()
        group_scores = [
            sum(sorted(biased[g * size : (g + 1) * size])[-1 - group_select_mode :]) for g in range(group_count)
        ]
        groups = sorted(range(group_count), key=group_scores.__getitem__)[-k_group:]
        best = sorted((e for e in range(len(biased)) if e // size in groups), key=biased.__getitem__)[::-1][:k]
        experts.append(best)
        weights.append(routed_scaling_factor * scores[best] / (scores[best].sum() if norm_type or renorm else 1))
    return torch.stack(weights).to(x.dtype), ints(experts), torch.empty(x.shape)


@in_fp32_and_bf16
def test_gating_with_many_ties(dtype):
    for sample in samples_of("npu::npu_moe_gating_top_k", dtype=dtype):
        (x, k), settings = sample.args, sample.kwargs
        call = call_with_result("npu.npu_moe_gating_top_k", gate(x, k, **settings), x=x, k=k, **settings)
        passes(call)
        fails(tampered(call, lambda weights: weights / 2.5))
        fails(tampered(call, lambda experts: (experts + 1) % 32, 1))


def test_gating_with_renorm():
    def kernel(x, k, bias_opt, out_flag, eps, **settings):
        scores = x.float().sigmoid() if settings["norm_type"] else x.float().softmax(-1)
        return *gate(x, k, bias_opt, **settings)[:2], scores if out_flag else None

    assert_samples_agree("_C_ascend::moe_gating_top_k", kernel, [torch.float32, torch.bfloat16])


def test_a_tied_expert_may_not_be_chosen_twice():
    def call(experts):
        result = torch.full((1, 2), 0.25), ints([experts]), torch.empty(1, 4)
        return call_with_result("npu.npu_moe_gating_top_k", result, x=torch.zeros(1, 4), k=2)

    passes(call([3, 1]))
    fails(call([3, 3]))
    fails(call([3, 4]))


def test_init_routing_and_expert_tokens():
    x, experts = torch.randn(3, 4), ints([[1, 2], [0, 1], [0, 2]])
    arguments = {"x": x, "row_idx": ints([[0, 3], [1, 4], [2, 5]]), "expert_idx": experts}
    result = x[[1, 2, 0, 1, 0, 2]], ints([2, 0, 1, 4, 3, 5]), ints([0, 0, 1, 1, 2, 2])
    passes(call_with_result("npu.npu_moe_init_routing", result, **arguments, active_num=3))
    passes(call_with_result("npu.npu_moe_init_routing", (result[0][:4], *result[1:]), **arguments, active_num=2))
    arguments = {"sorted_expert_for_source_row": ints([0, 0, 0, 2, 2, 3]), "num_expert": 5}
    passes(call_with_result("npu.npu_moe_compute_expert_tokens", ints([3, 3, 5, 6, 6]), **arguments))
    fails(call_with_result("npu.npu_moe_compute_expert_tokens", ints([3, 0, 2, 1, 0]), **arguments))


@in_fp32_and_bf16
@pytest.mark.parametrize(("quant_mode", "row_idx_type", "count_type"), [(-1, 0, 0), (-1, 1, 2), (1, 0, 1)])
def test_init_routing_v2_for_a_range_of_experts(quant_mode, row_idx_type, count_type, dtype):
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
    all_counts = [list(accumulate(counts)), counts, pairs + [[0, 0]] * (8 - len(pairs))]
    arguments = {"x": x, "expert_idx": experts, "scale": smoothing if quant_mode > 0 else None, "expert_num": 8}
    arguments |= {"expert_tokens_num_type": count_type, "expert_tokens_num_flag": True, "quant_mode": quant_mode}
    arguments |= {"active_expert_range": [2, 6], "row_idx_type": row_idx_type}
    call = call_with_result(
        "npu.npu_moe_init_routing_v2", (rows, index, torch.tensor(all_counts[count_type]), scales), **arguments
    )
    passes(call)
    for which in range(4 if quant_mode > 0 else 3):
        fails(tampered(call, lambda values: values.roll(1, 0), which))


@in_fp32_and_bf16
def test_finalize_routing(dtype):
    for op, arguments in sample_calls("npu::npu_moe_finalize_routing", dtype=dtype):
        rows, skip, _, bias, scales, row_of_choice, experts, mode = arguments.values()
        merged, (tokens, choices) = skip.float().clone(), experts.shape
        for token in range(tokens):
            for choice in range(choices):
                row = row_of_choice[choices * token + choice if mode > 1 else tokens * choice + token]
                output = rows.flatten(0, -2)[row].float() if row >= 0 else 0
                merged[token] += scales[token, choice] * (output + bias[experts[token, choice]].float())
        passes(call_with_result(str(op), merged.to(dtype), **arguments))
        fails(call_with_result(str(op), merged.to(dtype), **arguments | {"drop_pad_mode": mode ^ 2}))


def test_permuting_and_unpermuting():
    tokens, experts, probs = torch.randn(3, 8), ints([[1, 2], [0, 1], [0, 2]]), torch.rand(3, 2)
    rows, rows_of_choices = tokens[[1, 2, 0, 1, 0, 2]], ints([2, 4, 0, 3, 1, 5])
    passes(call_with_result("npu.npu_moe_token_permute", (rows, rows_of_choices), tokens=tokens, indices=experts))
    passes(
        call_with_result(
            "npu.npu_moe_token_permute", (rows[:5], rows_of_choices), tokens=tokens, indices=experts, num_out_tokens=-1
        )
    )
    merged, arguments = tokens * probs.sum(1, keepdim=True), {"permuted_tokens": rows, "probs": probs}
    passes(call_with_result("npu.npu_moe_token_unpermute", merged, **arguments, sorted_indices=rows_of_choices))
    passes(
        call_with_result("npu._npu_moe_token_unpermute", (merged, rows), **arguments, sorted_indices=rows_of_choices)
    )
    fails(call_with_result("npu.npu_moe_token_unpermute", merged, **arguments, sorted_indices=rows_of_choices.flip(0)))
    skips(
        call_with_result("npu.npu_moe_token_unpermute", merged, **arguments, sorted_indices=rows_of_choices - 1),
        "sorted_indices",
    )


@pytest.mark.parametrize("of_other_ranks", [-1, 1], ids=["as routed", "after abs"])
def test_unpermuting_under_expert_parallelism(of_other_ranks):
    rows, probs = torch.full((6, 8), torch.nan), torch.tensor([[0, 0], [0, 0.75], [0, 0]])
    rows[0] = torch.randn(8)  # the only row that is written
    indices = ints([of_other_ranks] * 3 + [0] + [of_other_ranks] * 2)
    arguments = {"permuted_tokens": rows, "sorted_indices": indices, "probs": probs}
    merged = probs.sum(1, keepdim=True) * rows[0]
    expect_both_ways(Status.PASS, "npu.npu_moe_token_unpermute", merged, **arguments)
    expect_both_ways(Status.ERROR, "npu.npu_moe_token_unpermute", merged.roll(1, 0), **arguments)


def test_the_gradients_of_permuting_and_unpermuting_are_those_of_autograd():
    def permute_grad(grad_permuted_tokens, sorted_indices, tokens_size_0, tokens_dtype, num_topK):
        tokens = torch.zeros(tokens_size_0, 32, requires_grad=True)
        tokens[sorted_indices.argsort()[: len(grad_permuted_tokens)] // num_topK].backward(grad_permuted_tokens.float())
        return tokens.grad.to(tokens_dtype)

    def unpermute_grad(grad_unpermuted_tokens, sorted_indices, probs=None, **others):
        rows = others.get("permuted_tokens", torch.zeros(18, 32)).float().requires_grad_()
        weights = (torch.ones(18, 1) if probs is None else probs.float()).requires_grad_()
        choices = torch.zeros(18, 32).index_copy(0, sorted_indices.argsort()[: len(rows)], rows)
        (choices.view(*weights.shape, 32) * weights[..., None]).sum(1).backward(grad_unpermuted_tokens.float())
        return rows.grad.to(grad_unpermuted_tokens.dtype), None if probs is None else weights.grad.to(probs.dtype)

    assert_samples_agree("npu::npu_moe_token_permute_grad_v2", permute_grad)
    assert_samples_agree("npu::npu_moe_token_unpermute_grad_v2", unpermute_grad)


def test_routing_that_quantizes_is_sliced_by_column():
    x, experts = torch.randn(64, 512, dtype=torch.bfloat16), torch.randint(8, (64, 2)).int()
    order = experts.flatten().argsort(stable=True)
    (rows, scales), counts = int8_rows(x[order // 2]), experts.flatten().bincount(minlength=8)
    common = {"x": x, "expert_idx": experts, "expert_num": 8, "quant_mode": 1}
    for op, settings, unused in (
        ("npu.npu_moe_init_routing_v2", {"expert_tokens_num_flag": True, "expert_tokens_num_type": 1}, []),
        ("npu.npu_moe_init_routing_quant", {"expert_tokens_num_mode": 2}, [torch.empty(0)]),
    ):
        indices = [order.argsort().int(), counts.int() if unused else counts, *unused]
        expect_both_ways(Status.PASS, op, [rows, *indices, scales], **common, **settings)
        expect_both_ways(Status.ERROR, op, [rows, *indices, scales * 1.05], **common, **settings)
        expect_both_ways(Status.ERROR, op, [rows // 2 * 2, *indices, scales], **common, **settings)
