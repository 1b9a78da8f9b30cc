"""Compares the references for training attention with torch's attention and its autograd, one sequence at a time."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    argument_warnings,
    assert_reference_gives,
    call_with_result,
    converted,
    expect,
    in_every_dtype,
    reference,
    working_dtype,
)
from torch.nn import functional
from torch.testing import assert_close

from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import map_leaves

pytestmark = pytest.mark.slow

HEADS, WIDTH, VALUE_WIDTH, SCALE = 4, 16, 8, 0.3
PACKED = [(3, 5), (0, 0), (6, 6), (2, 7)]


def triangle():
    return torch.ones(64, 64, dtype=torch.bool).triu(1)


def mask_for(sees, queries, keys, batch=0):
    rows = [[not sees(batch, i, j, keys - queries) for j in range(keys)] for i in range(queries)]
    return torch.tensor(rows, dtype=torch.bool).view(queries, keys)


def in_layout(sequences, layout):
    """Join a [heads, tokens, width] tensor for each sequence."""
    if layout == "TND":
        return torch.cat(sequences, 1).transpose(0, 1).contiguous()
    order = {"BNSD": "bnsd", "BSND": "bsnd", "BSH": "bsnd", "SBH": "sbnd"}[layout]
    tensor = torch.einsum(f"bnsd->{order}", torch.stack(sequences)).contiguous()
    return tensor.flatten(2) if layout.endswith("H") else tensor


def statistic(rows, layout, softmax_layout):
    """Join a [heads, tokens] tensor for each sequence, as the kernel stores a statistic."""
    if layout != "TND":
        column = torch.stack(rows)
    else:
        column = torch.cat(rows, 1).T if softmax_layout else torch.cat([r.flatten() for r in rows]).view(-1, HEADS)
    return column[..., None].repeat_interleave(8, -1)


def calls(dtype, layout="BNSD", version="", sees=lambda *_: True, sizes=None, key_heads=2, bias_first=True, **options):
    """Return the operator, the arguments and a correct kernel's results, for the forward and the backward call."""
    sizes = sizes or (PACKED if layout == "TND" else [(5, 7)] * 2)
    options = {"head_num": HEADS, "input_layout": layout, "scale": SCALE} | options
    if layout == "TND":
        ends = [list(accumulate(lengths)) for lengths in zip(*sizes, strict=True)]
        ends = map(torch.tensor, ends) if version == "_v3" else ends
        options = dict(zip(("actual_seq_qlen", "actual_seq_kvlen"), ends, strict=True)) | options
    if "pse" in options:
        options["pse"] = options["pse"].to(dtype)
    working, parts = working_dtype(dtype), []
    sink = options.get("sink", torch.full((HEADS,), -torch.inf)).to(working, copy=True).requires_grad_()
    for batch, (queries, keys) in enumerate(sizes):
        shapes = [(HEADS, queries, WIDTH), (key_heads, keys, WIDTH), (key_heads, keys, VALUE_WIDTH)]
        q, k, v = (torch.randn(shape).to(dtype).to(working).requires_grad_() for shape in shapes)
        dy, bias = torch.randn(HEADS, queries, VALUE_WIDTH).to(dtype).to(working), q.new_zeros(HEADS, queries, keys)
        if "pse" in options:
            bias += options["pse"][batch % len(options["pse"])].to(working) * (options["scale"] if bias_first else 1)
        bias = bias.masked_fill(mask_for(sees, queries, keys, batch), -torch.inf)
        # A sink is a key and a value of zeros, with a bias.
        bias = torch.cat([bias, sink.view(-1, 1, 1).expand(-1, queries, 1)], -1)
        key, value = (functional.pad(each, (0, 0, 0, 1)).repeat_interleave(HEADS // key_heads, 0) for each in (k, v))
        out = functional.scaled_dot_product_attention(q, key, value, bias, scale=options["scale"])
        (out * dy).sum().backward()
        logits = options["scale"] * q @ key.mT + bias
        top = logits.amax(-1)
        grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in (q, k, v)]
        parts.append([q, k, v, dy, out, *grads, top, (logits.logsumexp(-1) - top).exp()])
    *tensors, tops, totals = zip(*converted(parts), strict=True)
    q, k, v, dy, out, *grads = (in_layout(each, layout).to(dtype) for each in tensors)
    top, total = (statistic(each, layout, options.get("softmax_layout")) for each in (tops, totals))
    seeds = [torch.zeros(1, dtype=torch.int64)] * 2 if version == "_v3" else [0, 0, 0]
    forward = {"query": q, "key": k, "value": v} | options
    backward = {"scale_value" if name == "scale" else name: value for name, value in forward.items()}
    backward |= {"dy": dy, "softmax_max": top, "softmax_sum": total, "softmax_in": q.new_empty(0), "attention_in": out}
    backward |= dict(zip(("seed", "offset", "numels"), seeds, strict=False))
    grads += [None] * (3 if version == "_v2" else 1) + [sink.grad if "sink" in options else torch.empty(0)]
    return (
        (f"npu.npu_fusion_attention{version}", forward, [out, top, total, q.new_empty(0), *seeds]),
        (f"npu.npu_fusion_attention_grad{version}", backward, grads),
    )


def forward_and_backward(*args, **settings):
    return [call_with_result(op, result, **arguments) for op, arguments, result in calls(*args, **settings)]


def band(b, i, j, d):
    return i - 2 <= j <= i + 1


def checkered(b, i, j, d):
    return (i + j + b) % 3 > 0


def prefixed(b, i, j, d):
    return j <= i + d or j < [4, 0, 3, 7][b]


def for_each_batch(sees):
    return torch.stack([mask_for(sees, 5, 7, batch)[None] for batch in range(2)])


MODES = {
    "0": {"sees": band, "atten_mask": mask_for(band, 5, 7), "pre_tockens": 2, "next_tockens": 1},
    "1": {"sees": checkered, "atten_mask": for_each_batch(checkered).byte(), "sparse_mode": 1},
    "2": {"sees": lambda b, i, j, d: j <= i, "atten_mask": triangle(), "sparse_mode": 2},
    "3": {"sees": lambda b, i, j, d: j <= i + d, "atten_mask": triangle(), "sparse_mode": 3},
    "4": {"sees": lambda b, i, j, d: band(b, i + d, j, d), "atten_mask": triangle(), "sparse_mode": 4}
    | {"pre_tockens": 2, "next_tockens": 1},
    "5": {"sees": prefixed, "atten_mask": for_each_batch(prefixed), "sparse_mode": 5, "prefix": [4, 0]},
    "6": {"sees": prefixed, "atten_mask": torch.ones(96, 64).bool().triu(1), "sparse_mode": 6, "prefix": [4, 0]},
}
SINK, PSE = torch.linspace(-1, 3, HEADS), torch.arange(2 * HEADS * 35.0).sin().view(2, HEADS, 5, 7)
CASES = {
    **{layout: {"layout": layout} for layout in ("BNSD", "BSND", "BSH", "SBH", "TND")},
    **{f"{heads} key heads": {"layout": "BSH", "key_heads": heads} for heads in (1, HEADS)},
    **{f"mode {mode}": settings for mode, settings in MODES.items()},
    **{f"packed, mode {mode}": MODES[mode] | {"layout": "TND"} for mode in "234"},
    "packed, mode 0": MODES["0"] | {"layout": "TND", "atten_mask": mask_for(band, 6, 7)},
    "packed, mode 6": MODES["6"] | {"layout": "TND", "prefix": [4, 0, 3, 7]},
    "packed statistics": {"layout": "TND", "softmax_layout": "TND"},
    "unused slots": {"layout": "TND", "actual_seq_qlen": [3, 3, 9, 11, 0], "actual_seq_kvlen": [5, 5, 11, 18, 0]},
    "pse": {"pse": PSE},
    "pse for all rows": {"pse": PSE[:, :, :1], "layout": "SBH"},
    "pse for all batches": {"pse": PSE[:1]},
    "sink": MODES["3"] | {"sink": SINK},
    "packed sink": {"sink": SINK, "layout": "TND"},
    "v2": {"version": "_v2", "sink": SINK, "pse": PSE},
    "v2, pse last": {"version": "_v2", "pse": PSE, "pse_type": 0, "bias_first": False},
    "v2, window": {name.replace("tockens", "tokens"): value for name, value in MODES["4"].items()} | {"version": "_v2"},
    "v3": MODES["2"] | {"version": "_v3", "next_tockens": 0, "inner_precise": 2, "sink": SINK},
    "v3, packed": MODES["3"] | {"version": "_v3", "layout": "TND"},
}


@in_every_dtype
@pytest.mark.parametrize("case", CASES)
def test_a_correct_kernel_passes(case, dtype, device):
    for op, arguments, result in calls(dtype, **CASES[case]):
        expect(Status.PASS, call_with_result(op, result, **arguments), device)
        outputs = result if "grad" in op else result[:4]  # without the generator's state
        assert_reference_gives(outputs, op, arguments, device, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spread", [0.1, 1, 3])
def test_a_kernel_that_works_in_tiles_and_rounds_its_weights_passes(spread, dtype, device):
    def rounded(tensor):
        return tensor.to(dtype).float()

    q, k, v, dy = rounded(spread * torch.randn(4, 1, 2, 192, 64))
    mask = torch.ones(192, 192, dtype=torch.bool).triu(1)
    scores = (q @ k.mT / 8).masked_fill(mask, -torch.inf)
    top, total, out = scores[..., :1], 0, 0
    for tile, values in zip(scores.split(64, -1), v.split(64, -2), strict=True):
        new_top = torch.maximum(top, tile.amax(-1, keepdim=True))
        weights, rescale, top = (tile - new_top).exp(), (top - new_top).exp(), new_top
        total, out = total * rescale + weights.sum(-1, keepdim=True), out * rescale + rounded(weights) @ values
    out, weights = rounded(out / total), (scores - top).exp() / total
    grad_scores = rounded(weights * (dy @ v.mT - (dy * out).sum(-1, keepdim=True)))
    grads = converted([grad_scores @ k / 8, grad_scores.mT @ q / 8, rounded(weights).mT @ dy], dtype)

    top, total = (each.repeat_interleave(8, -1) for each in (top, total))
    options = converted({"query": q, "key": k, "value": v, "atten_mask": mask}, dtype)
    options |= {"head_num": 2, "input_layout": "BNSD", "sparse_mode": 2}
    call = call_with_result("npu.npu_fusion_attention_v3", [out.to(dtype), top, total], **options, scale=1 / 8)
    expect(Status.PASS, call, device)
    options |= converted({"dy": dy, "attention_in": out}, dtype) | {"softmax_max": top, "softmax_sum": total}
    expect(
        Status.PASS, call_with_result("npu.npu_fusion_attention_grad_v3", grads, **options, scale_value=1 / 8), device
    )


@pytest.mark.parametrize("case", ["sink", "packed sink", "v2"])
def test_every_output_is_checked(case, device):
    forward, backward = forward_and_backward(torch.bfloat16, **CASES[case])
    for call, positions in ((forward, (0, 1, 2)), (backward, (0, 1, 2, -1))):
        for position in positions:
            expect(Status.ERROR, tampered(call, lambda values: values * 1.5, position), device)


@pytest.mark.parametrize("mode", MODES)
def test_a_kernel_that_lets_one_more_key_through_is_an_error(mode, device):
    sees = MODES[mode]["sees"]
    leaking = MODES[mode] | {"sees": lambda b, i, j, d: sees(b, i, j, d) or sees(b, i, j - 1, d)}
    expect(Status.ERROR, forward_and_backward(torch.bfloat16, **leaking)[0], device)


@pytest.mark.parametrize(("bias_first", "words"), [(True, "before scaling"), (False, "after scaling")])
def test_either_variant_of_pse_passes_and_is_named(bias_first, words, device):
    for call in forward_and_backward(torch.bfloat16, pse=PSE, bias_first=bias_first):
        expect(Status.PASS, call, device, words)


def test_v2_says_where_pse_goes_so_the_other_order_is_an_error(device):
    expect(Status.ERROR, forward_and_backward(torch.bfloat16, version="_v2", pse=PSE, bias_first=False)[0], device)


def test_statistics_in_the_other_layout_are_an_error(device):
    call = forward_and_backward(torch.bfloat16, "TND")[0]
    expect(Status.ERROR, replace(call, arguments=call.arguments | {"softmax_layout": "TND"}), device)


def test_a_fully_masked_row_may_hold_anything(device):
    def overwrite(rows):
        return lambda values: values.index_fill(2, torch.tensor(rows), 7)

    for call in forward_and_backward(torch.bfloat16, sizes=[(7, 5)], **MODES["3"]):
        expect(Status.PASS, tampered(call, overwrite([0, 1])), device)
        expect(Status.ERROR, tampered(call, overwrite([2])), device)


def test_rows_after_the_last_sequence_may_hold_anything(device):
    def padded(value):
        return torch.cat([value, value[:2] + 1]) if torch.is_tensor(value) and value.dim() == 3 else value

    for op, arguments, result in calls(torch.bfloat16, "TND"):
        expect(Status.PASS, call_with_result(op, map_leaves(padded, result), **map_leaves(padded, arguments)), device)


def test_the_backward_takes_statistics_merged_over_other_keys(device):
    """Ring attention does this, because each device holds only some of the keys."""
    op, arguments, (_, dk, dv, *_) = calls(torch.float64)[1]
    arguments |= {name: arguments[name][:, :, :3] for name in ("key", "value")}
    got = reference(op, **converted(arguments, device))
    assert_close([got[1].value.cpu(), got[2].value.cpu()], [dk[:, :, :3], dv[:, :, :3]])


def test_the_backward_from_before_sinks_has_four_results(device):
    op, arguments, result = calls(torch.float16)[1]
    assert len(expect(Status.PASS, call_with_result(op, result[:4], **arguments), device).outputs) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"padding_mask": torch.ones(2)}, "`padding_mask`"),
        ({"query_rope": torch.ones(2)}, "`query_rope`"),
        ({"out": [torch.ones(2)]}, "`out`"),
        ({"input_layout": "NTD"}, "`input_layout`"),
        ({"sparse_mode": 7, "atten_mask": triangle()}, "`sparse_mode`"),
        ({"pse": PSE[:, :, :2]}, "`pse`"),
        ({"pse": torch.ones(HEADS), "pse_type": 2}, "`pse"),
        ({"atten_mask": mask_for(band, 5, 7), "next_tockens": 0}, "`next_tockens`"),
        ({"actual_seq_qlen": [4, 2]}, "`actual_seq_qlen`"),
        ({"keep_prob": 0.9}, "dropout"),
    ],
)
def test_what_is_not_modelled_is_a_skip_that_names_it(options, words, device):
    for op, arguments, result in calls(torch.float16):
        expect(Status.SKIP, call_with_result(op, result, **arguments | options), device, words)


def warnings_for(**settings):
    return argument_warnings(forward_and_backward(torch.float16, **settings)[0])


@pytest.mark.parametrize("case", CASES)
def test_no_case_above_gets_a_warning(case):
    assert not warnings_for(**CASES[case])


@pytest.mark.parametrize("layout", ["BNSD", "BSH", "TND"])
def test_a_scale_of_1_is_a_warning_unless_the_queries_carry_the_scale(layout, device):
    op, arguments, result = calls(torch.float32, layout, scale=1.0)[0]
    del arguments["scale"]
    expect(Status.WARNING, call_with_result(op, result, **arguments), device, "the kernel is right, but its scale is 1")
    op, arguments, result = calls(torch.float32, layout, scale=WIDTH**-0.5)[0]
    arguments |= {"query": arguments["query"] * WIDTH**-0.5, "scale": 1.0}
    expect(Status.PASS, call_with_result(op, result, **arguments), device)


def test_the_scale_warning_works_with_a_mostly_empty_cache():
    cache = torch.zeros(20, 16, 64).index_copy(0, torch.tensor([3]), torch.randn(1, 16, 64))
    options = {"key": cache, "value": cache, "num_heads": 4, "input_layout": "BSH"}
    op, query = "npu.npu_fused_infer_attention_score", torch.randn(2, 1, 64)
    assert "scale is 1" in argument_warnings(call_with_result(op, None, query=query, **options))
    assert not argument_warnings(call_with_result(op, None, query=query / 4, **options))


def real_mask(sees):
    return {"sees": sees, "sizes": [(6, 6)], "atten_mask": mask_for(sees, 6, 6)}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (real_mask(lambda b, i, j, d: j > i), "hides each token from itself"),
        ({"sparse_mode": 3}, "hides nothing"),
        ({"next_tockens": 0, "layout": "SBH"}, "hides nothing"),
        ({"sparse_mode": 3, "layout": "TND"}, "hides nothing"),
        (MODES["3"] | {"atten_mask": triangle().triu(2)}, "plain upper triangle"),
    ],
)
def test_a_likely_mistake_makes_a_correct_call_a_warning(settings, words, device):
    forward, backward = forward_and_backward(torch.float16, **settings)
    expect(Status.WARNING, forward, device, words)
    expect(Status.PASS, backward, device)
    expect(Status.ERROR, tampered(forward, lambda values: values + 1), device, words)


@pytest.mark.parametrize(
    "settings",
    [
        real_mask(lambda b, i, j, d: j <= i),
        real_mask(lambda b, i, j, d: j < i),
        real_mask(lambda b, i, j, d: j != i),
        real_mask(lambda b, i, j, d: j < 3),
        {"sparse_mode": 1},
        {"sparse_mode": 3, "sizes": [(1, 7)]},
        {"sparse_mode": 3, "layout": "TND", "sizes": [(1, 7), (1, 4)]},
        {"layout": "TND", "sizes": [(5, 5)]},
        {"keep_prob": 0.5},
    ],
)
def test_unusual_arguments_that_are_intended_get_no_warning(settings):
    assert not warnings_for(**settings)


def test_lengths_given_for_ends_are_a_warning():
    assert "not its length" in warnings_for(layout="TND", actual_seq_qlen=[3, 0, 6, 2])


def test_a_skip_still_reports_a_likely_mistake(device):
    expect(Status.SKIP, forward_and_backward(torch.float16, keep_prob=0.1)[0], device, "it drops 90% of its weights")
