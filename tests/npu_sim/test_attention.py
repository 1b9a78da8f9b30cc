"""Attention with dropout, and long attention, on the simulated NPU."""

from dataclasses import replace

import pytest
import torch
from helpers.attention import assert_passes_and_each_fault_is_found, attention_calls, operands, sdpa, train
from helpers.calls import tampered
from helpers.npu import DEVICE, attached, npu, randn, same_bits
from helpers.reproducers import reproducer_of

from msprobe_lite.capture.snapshot import dropout_mask
from msprobe_lite.compare.checking import check
from msprobe_lite.errors import MsprobeError, SkipCause
from msprobe_lite.records.result import Status
from msprobe_lite.testing import inject
from msprobe_lite.testing.npu.kernels import attention as kernels

pytestmark = pytest.mark.npu_sim
BF16 = torch.bfloat16


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(DEVICE)


def fused(layout, queries, keys, *, key_heads=2, version=npu.npu_fusion_attention, **options):
    """Return a function that trains the fused attention once."""

    def operand(heads, tokens):
        sizes = {"B": 2, "N": heads, "S": tokens, "T": tokens, "D": 32, "H": heads * 32}
        return randn(*(sizes[letter] for letter in layout), dtype=BF16, grad=True)

    inputs = operand(4, queries), operand(key_heads, keys), operand(key_heads, keys)
    return lambda: train(lambda *qkv: version(*qkv, 4, layout, scale=0.2, **options)[0], *inputs)


def packed(*ends, as_tensors=False):
    listed = torch.tensor(ends) if as_tensors else list(ends)
    return {"actual_seq_qlen": listed, "actual_seq_kvlen": listed, "atten_mask": triangle(), "sparse_mode": 3}


def hidden_rows():
    mask = torch.rand(2, 1, 150, 170) > 0.7
    return mask.index_fill(2, torch.tensor([70]), True).to(DEVICE)


CASES = {
    "BNSD causal": lambda **more: fused("BNSD", 150, 150, key_heads=4, atten_mask=triangle(), sparse_mode=2, **more),
    "SBH window": lambda **more: fused(
        "SBH", 150, 170, atten_mask=triangle(), sparse_mode=4, pre_tockens=40, next_tockens=3, **more
    ),
    "BSH mask": lambda **more: fused("BSH", 150, 170, atten_mask=hidden_rows() & (randn(1, 170) > -1), **more),
    "TND": lambda **more: fused("TND", 320, 320, **packed(150, 150, 320), **more),
    "TND short": lambda **more: fused("TND", 200, 200, **packed(50, 90, 200), softmax_layout="TND", **more),
    "TND v3": lambda **more: fused(
        "TND", 320, 320, version=npu.npu_fusion_attention_v3, **packed(170, 320, as_tensors=True), **more
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("keep_prob", [1.0, 0.8])
def test_slices_pass_and_show_faults(case, keep_prob):
    forward, backward = attention_calls(CASES[case](keep_prob=keep_prob))
    for call in (forward, backward):
        assert call.slices
        assert_passes_and_each_fault_is_found(call)


@pytest.mark.parametrize(
    "work",
    [
        lambda: fused("BSND", 40, 70, keep_prob=0.8)(),
        lambda: fused("BSH", 3, 70, keep_prob=0.8)(),
        lambda: fused("TND", 60, 60, **packed(7, 7, 50, 60), keep_prob=0.8)(),
    ],
)
def test_a_whole_call_with_dropout_passes_and_shows_faults(work):
    forward, backward = attention_calls(work, whole=True)
    for call in (forward, backward):
        assert_passes_and_each_fault_is_found(call)


def test_a_fully_masked_row_spoils_no_other():
    calls = attention_calls(fused("BNSD", 150, 170, atten_mask=hidden_rows()))
    assert [check(call).status for call in calls] == [Status.PASS] * 2


@pytest.mark.parametrize("fault", ["N01", "N02", "N03", "N04", "N05"])
def test_the_faults_are_found_in_long_calls_with_dropout(fault):
    work = CASES["TND" if fault == "N03" else "BSH mask"](keep_prob=0.9)
    with inject(fault):
        calls = attention_calls(work, step_bytes=1 << 30)
    assert check(calls[fault >= "N04"]).status is Status.ERROR


def test_a_slice_of_rows_is_never_run_alone_as_a_reproducer():
    with inject("N01"):
        forward, _ = attention_calls(CASES["BNSD causal"]())
    assert reproducer_of(forward).call.arguments["query"].shape == (2, 4, 150, 32)
    with pytest.raises(MsprobeError, match="only some of its tokens"):
        reproducer_of(replace(forward, full_arguments={}))


def test_an_inverted_mask_is_noticed_in_a_slice_of_rows():
    shown = torch.ones(150, 150, dtype=torch.bool).tril().to(DEVICE)
    for mask, is_inverted in ((shown, True), (~shown, False)):
        forward, _ = attention_calls(fused("BNSD", 150, 150, atten_mask=mask))
        assert ("hides each token from itself" in check(replace(forward, full_arguments={})).misuse) == is_inverted


@pytest.mark.parametrize("whole", [True, False])
def test_recovery_changes_no_value_and_no_generator(whole):
    def run(results):
        torch.manual_seed(0)
        inputs = operands(DEVICE, BF16, 150)
        results += [*train(sdpa(dropout_p=0.2, is_causal=True), *inputs), *inputs]
        results += [torch.npu.get_rng_state(), torch.get_rng_state()]

    alone, captured = [], []
    run(alone)
    assert [check(call).status for call in attention_calls(lambda: run(captured), whole=whole)] == [Status.PASS] * 2
    assert same_bits([each.contiguous() for each in alone], [each.contiguous() for each in captured])


def test_a_backward_call_is_checked_without_its_forward():
    output = sdpa(dropout_p=0.2)(*operands(DEVICE, BF16, 150))
    torch.manual_seed(5)
    (call,) = attention_calls(lambda: output.backward(randn(*output.shape, dtype=BF16)))
    assert_passes_and_each_fault_is_found(call)


def results_with_dropout(monkeypatch, change, *functions):
    """Check a call whose kernels apply `change` to their dropout masks."""

    def wrong(right):
        return lambda sequence, *rest: right(replace(sequence, kept=change(sequence.kept)), *rest)

    for name in functions:
        monkeypatch.setattr(kernels, name, wrong(getattr(kernels, name)))
    calls = attention_calls(fused("BNSD", 150, 150, keep_prob=0.9))
    return calls, [check(call) for call in calls]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda kept: kept * (kept.flip(-1) != 0), "and should keep 90.0%"),
        (lambda kept: kept[:, :1].expand_as(kept), "dropout mask"),
        (lambda kept: kept * 0.9, "elements are off"),
    ],
    ids=["too few are kept", "every row has one mask", "the kept weights are not scaled"],
)
def test_wrong_dropout_in_both_kernels_is_an_error_of_both(monkeypatch, change, message):
    _, results = results_with_dropout(monkeypatch, change, "flash_forward", "flash_backward")
    assert [(result.status, message in result.message) for result in results] == [(Status.ERROR, True)] * 2


def test_kernels_that_drop_different_weights_are_found_and_not_reproduced(monkeypatch):
    (call, _), (forward, _) = results_with_dropout(monkeypatch, lambda kept: kept.flip(-1), "flash_backward")
    assert forward.status is Status.ERROR and "the two kernels may disagree" in forward.message
    with pytest.raises(MsprobeError, match="hold for one dropout mask"):
        reproducer_of(call)


def test_a_wrong_gradient_of_the_query_is_not_put_down_to_the_mask():
    _, call = attention_calls(fused("BNSD", 150, 150, keep_prob=0.9))
    result = check(replace(call, slices=(tampered(call.slices[0], lambda values: -values),)))
    assert result.status is Status.ERROR and "dropout mask" not in result.message


def test_a_backward_kernel_that_drops_nothing_is_not_blamed_on_the_forward(monkeypatch):
    _, (forward, backward) = results_with_dropout(monkeypatch, lambda kept: None, "flash_backward")
    assert (forward.status, forward.skip_cause, backward.status) == (Status.SKIP, SkipCause.DROPOUT, Status.ERROR)


def test_a_recovery_that_does_not_fit_is_a_gap_even_beside_calls_without_dropout(server, monkeypatch):
    monkeypatch.setattr(dropout_mask, "MAX_BYTES", 100)
    x = randn(1, 2, 8, 8)
    for rates, gaps in (([0.1, 0.0], 1), ([0.0], 0)):
        with attached(server) as session:
            for rate in rates:
                sdpa(dropout_p=rate)(x, x, x).exp()
        assert [gap.action for gap in session.summary.gaps] == ["set its dropout to 0 for the check"] * gaps


@pytest.mark.parametrize("layout", ["BNSD", "TND"])
def test_a_long_prefill_is_sliced_by_row(layout):
    shapes = [(2, heads, 200, 32) if layout == "BNSD" else (400, heads, 32) for heads in (4, 2, 2)]
    inputs, lengths = [randn(*shape, dtype=BF16) for shape in shapes], [180, 200 if layout == "BNSD" else 400]
    options = {"actual_seq_lengths": lengths, "actual_seq_lengths_kv": lengths, "input_layout": layout, "scale": 0.2}
    options |= {"num_heads": 4, "num_key_value_heads": 2, "atten_mask": triangle(), "sparse_mode": 3}
    (call,) = attention_calls(lambda: npu.npu_fused_infer_attention_score(*inputs, **options))
    assert "token_positions" in call.slices[0].arguments
    assert_passes_and_each_fault_is_found(call)


def test_torchs_attention_in_inference_mode_is_sliced_by_row():
    inputs = operands(DEVICE, BF16, 200, key_heads=2)
    with torch.inference_mode():
        (call,) = attention_calls(lambda: sdpa(is_causal=True)(*inputs))
    assert call.slices[0].arguments["attn_mask"].shape == (32, 200)
    assert_passes_and_each_fault_is_found(call)


@pytest.mark.parametrize(("gain", "gradient"), [(30.0, 1e-4), (1.0, 5e-6)])
def test_gradients_that_underflow_in_fp16_are_no_error(gain, gradient):
    query, key, value = operands(DEVICE, torch.float16, 600, batch=1, heads=2, key_heads=2)
    output = sdpa()(query * gain, key / gain, value)
    (call,) = attention_calls(lambda: output.backward(randn(*output.shape).mul(gradient).half()), whole=True)
    assert check(call).status is Status.PASS
    assert check(tampered(call, lambda values: values + 1e-3)).status is Status.ERROR
