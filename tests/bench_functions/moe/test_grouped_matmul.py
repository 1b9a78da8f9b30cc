"""Compares the references for quantised experts with loops over the rows, whole and in slices."""

import pytest
import torch
from helpers.references import call_with_kernel, call_with_result, expect, fails, passes, skips
from helpers.samples import sample_calls
from helpers.stand_ins import assert_samples_agree, expect_both_ways, int4_values, int8_rows, sliced_call
from torch.nn import functional

from msprobe_lite.records.result import Status

GROUPED, FUSED = "npu.npu_grouped_matmul", "_C_ascend.grouped_matmul_swiglu_quant_weight_nz"


def expert_of_each_row(group_list, group_list_type=0):
    sizes = group_list if group_list_type else group_list.diff(prepend=torch.zeros(1, dtype=torch.int64))
    return [expert for expert, size in enumerate(sizes.tolist()) for _ in range(size)]


def stacked(tensors):
    return tensors if torch.is_tensor(tensors) else tensors[0] if len(tensors) == 1 else torch.stack(tensors)


def totals(x, weight, experts):
    return torch.stack([row.int() @ stacked(weight)[expert].int() for row, expert in zip(x, experts, strict=False)])


def grouped_kernel(x, weight, group_list, group_list_type=0, bias=None, scale=None, output_dtype=None, **others):
    experts = expert_of_each_row(group_list, group_list_type)
    if "antiquant_scale" in others:
        values = weight[0] if weight[0].dtype == torch.int8 else int4_values(weight[0])
        steps, offset = (others[name][0].view(4, -1, 1, 32) for name in ("antiquant_scale", "antiquant_offset"))
        values = ((values.view(4, steps.shape[1], -1, 32) + offset) * steps).flatten(1, 2)  # in 16 bits
        return [(x[0].float()[:, None] @ values[experts].float())[:, 0].to(x[0].dtype)]
    sums = totals(x[0], weight, experts) + (bias[0][experts] if bias else 0)
    if not scale:
        return [sums]
    if scale[0].dtype == torch.int64:
        return [(sums * scale[0].int().view(torch.float32)[experts]).round().clamp(-128, 127).to(torch.int8)]
    output = sums * stacked(scale)[experts].float() * others["per_token_scale"][0][: len(experts), None]
    return [padded(output.to(torch.float16 if output_dtype == 5 else torch.bfloat16), len(x[0]))]


def fused_kernel(x, weight, weight_scale, x_scale, group_list, group_list_type=0, swiglu_limit=0):
    experts = expert_of_each_row(group_list, group_list_type)
    gate, up = (totals(x, weight, experts) * stacked(weight_scale)[experts] * x_scale[: len(experts), None]).chunk(2, 1)
    if swiglu_limit:
        gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
    return tuple(padded(each, len(x)) for each in int8_rows(functional.silu(gate) * up))


def padded(rows, length):
    """Add the rows that the kernel leaves unwritten."""
    junk = rows.new_full((length - len(rows), *rows.shape[1:]), torch.nan if rows.is_floating_point() else 77)
    return torch.cat([rows, junk])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantized_grouped_matmuls(dtype):
    calls = sample_calls("npu::npu_grouped_matmul", dtype=dtype)
    quantized = [arguments for _, arguments in calls if not arguments["weight"][0].is_floating_point()]
    assert len(quantized) == 6
    for arguments in quantized:
        expect_both_ways(Status.PASS, GROUPED, grouped_kernel(**arguments), **arguments)
        one_row_late = grouped_kernel(**arguments | {"group_list": torch.tensor([3, 3, 8, 9])})
        expect_both_ways(Status.ERROR, GROUPED, one_row_late, **arguments)


@pytest.mark.parametrize(
    "name",
    [
        "npu::npu_grouped_matmul_swiglu_quant",
        "npu::npu_grouped_matmul_swiglu_quant_v2",
        "_C_ascend::grouped_matmul_swiglu_quant_weight_nz",
        "_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list",
        "_C_ascend::grouped_matmul_swiglu_quant_v2",
    ],
)
def test_grouped_matmuls_with_a_swiglu(name):
    assert_samples_agree(name, fused_kernel, [torch.bfloat16])


def experts_of_one_rank(sizes, rows=256):
    """Return the arguments of a call under expert parallelism, where most rows and many experts are unused."""
    count = len(sizes)
    return {
        "x": torch.randint(-128, 128, (rows, 64), dtype=torch.int8),
        "weight": torch.randint(-128, 128, (count, 64, 128), dtype=torch.int8),
        "weight_scale": torch.rand(count, 128) / 200,
        "x_scale": padded(torch.rand(sum(sizes)) / 100, rows),
        "group_list": torch.tensor(sizes).cumsum(0),
    }


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("sizes", [[0] * 9 + [1] + [0] * 22, [0, 70, 3, 0, 0, 20, 9, 0]], ids=["decode", "prefill"])
def test_every_slice_has_rows_of_experts_that_are_in_use(sizes, listed):
    op, arguments = FUSED + "_tensor_list" * listed, experts_of_one_rank(sizes)
    if listed:
        arguments |= {name: [each.clone() for each in arguments[name]] for name in ("weight", "weight_scale")}
    steps, scale = fused_kernel(**arguments)
    wrong, last = steps.clone(), sum(sizes) - 1
    wrong[last, 5] ^= 64
    for seed in range(4):
        expect(Status.PASS, sliced_call(op, (steps, scale, torch.empty(())), seed=seed, **arguments))
        call = sliced_call(op, (wrong, scale, torch.empty(())), seed=seed, **arguments)
        expect(Status.ERROR, call, words=f"at [{last}, 5]")


def test_a_slice_of_a_grouped_matmul_holds_few_of_its_rows_and_weights():
    fused = experts_of_one_rank([40, 0, 500, 7] * 8, rows=8192)
    lists = {"x": [fused["x"]], "weight": [fused["weight"]], "scale": [fused["weight_scale"]]}
    arguments = lists | {"per_token_scale": [fused["x_scale"]], "group_list": fused["group_list"]}
    arguments |= {"split_item": 2, "group_type": 0, "output_dtype": 5}
    (output,) = grouped_kernel(**arguments)
    call = sliced_call(GROUPED, [output], **arguments)
    passes(call)
    assert sum(each.nbytes for name in lists for each in call.slices[0].arguments[name]) < 1 << 14
    expect(Status.ERROR, sliced_call(GROUPED, [output * 1.02], **arguments))


def test_a_rank_without_any_token():
    arguments = experts_of_one_rank([0] * 4)
    junk = torch.ones(256, 64, dtype=torch.int8), torch.full((256,), torch.nan), torch.empty(())
    expect_both_ways(Status.PASS, FUSED, junk, **arguments)


def test_a_weight_in_the_shape_of_fractal_nz():
    arguments = experts_of_one_rank([3, 5], rows=8)
    tiles = torch.empty(2, 4, 4, 16, 32, dtype=torch.int8)
    for column in range(4):
        for row in range(4):
            tiles[:, column, row] = arguments["weight"][:, 16 * row : 16 * row + 16, 32 * column : 32 * column + 32]
    result = (*fused_kernel(**arguments), torch.empty(()))
    expect_both_ways(Status.PASS, "npu.npu_grouped_matmul_swiglu_quant", result, **arguments | {"weight": tiles})


def test_what_is_not_modelled_is_a_gap():
    arguments = experts_of_one_rank([3, 5], rows=8)
    result = (*fused_kernel(**arguments), torch.empty(()))
    for name, value in (
        ("weight", arguments["weight"].view(torch.int32)),
        ("bias", torch.zeros(2, 128)),
        ("group_list", torch.tensor([3, 9])),
        ("group_list", torch.tensor([5, 3])),
    ):
        skips(call_with_result(FUSED, result, **arguments | {name: value}), name)


def test_adding_each_experts_weight_gradient():
    def kernel(total, x, weight, group_list):
        for expert, row, grad in zip(expert_of_each_row(group_list), x, weight, strict=True):
            total.view(4, 16, 32)[expert] += row.float().outer(grad.float())
        return total

    for op, arguments in sample_calls("npu::npu_grouped_matmul_add_", dtype=torch.bfloat16):
        passes(call_with_kernel(str(op), kernel, **arguments))
        fails(call_with_kernel(str(op), lambda total, *others: kernel(total.zero_(), *others), **arguments))
