"""Long attention on the CPU. tests/npu_sim and tests/gpu have the other kernels, and dropout."""

import random
from dataclasses import replace

import pytest
import torch
from helpers.attention import assert_passes_and_each_fault_is_found, attention_calls, operands, sdpa, train
from helpers.calls import tampered
from helpers.reproducers import exit_status, reproducer_of, shapes, shrink, write_script
from helpers.samples import overloads

from msprobe_lite.capture.snapshot import call as snapshot
from msprobe_lite.capture.snapshot.attention import AttentionCall
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.result import Status
from msprobe_lite.repro import trials
from msprobe_lite.testing.injection import _FaultyDevice

pytestmark = pytest.mark.slow
FORWARD = "_scaled_dot_product_flash_attention_for_cpu"


def window(tokens):
    ahead = torch.arange(tokens) - torch.arange(tokens)[:, None]
    return (ahead <= 0) & (ahead > -50)


@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        (torch.bfloat16, {"key_heads": 2}, {"is_causal": True}),
        (torch.float32, {"keys": 410}, {"is_causal": True}),
        (torch.float16, {}, {"attn_mask": window(300)}),
        (torch.float32, {"keys": 170}, {"attn_mask": torch.randn(2, 1, 1, 170)}),
    ],
)
def test_rows_and_columns_pass_and_show_faults(dtype, sizes, options):
    inputs = operands("cpu", dtype, 300, **sizes)
    forward, backward = attention_calls(lambda: train(sdpa(**options), *inputs))
    assert forward.slices[0].arguments["query"].shape[2] == backward.slices[1].arguments["key"].shape[2] == 32
    for call in (forward, backward):
        assert_passes_and_each_fault_is_found(call)


def test_the_cpu_kernels_sums_in_16_bits_are_no_error():
    query, key, value = operands("cpu", torch.bfloat16, 1500, batch=1, heads=8, key_heads=1)
    output = sdpa(is_causal=True)(query, key, value)
    (call,) = attention_calls(lambda: output.backward(torch.rand_like(output) + 1), step_bytes=1 << 28)
    assert check(call).status is not Status.ERROR
    wrong = tampered(call.slices[1], lambda values: values * 1.5, 2)
    assert check(replace(call, slices=(wrong,))).status is Status.ERROR


def last_token_halved(number):
    def wrong(kernel, *args, **kwargs):
        result = kernel(*args, **kwargs)
        result[number][:, :, -1] *= 0.5
        return result

    return wrong


@pytest.mark.parametrize(("operator", "number"), [(FORWARD, 0), (f"{FORWARD}_backward", 0), (f"{FORWARD}_backward", 2)])
def test_a_fault_in_the_last_token_is_located_and_reproduced_at_full_size(operator, number, tmp_path, monkeypatch):
    inputs, faulty = operands("cpu", torch.float32, 300), _FaultyDevice({operator: last_token_halved(number)})
    with faulty:
        calls = attention_calls(lambda: train(sdpa(is_causal=True), *inputs))
    (call,) = (call for call in calls if call.op.split(".")[1] == operator)
    result = check(call)
    assert result.status is Status.ERROR and ", 299, " in result.message
    reproducer = reproducer_of(call)
    assert shapes(reproducer)[0] == [2, 4, 300, 32]
    script = write_script(reproducer, tmp_path)
    assert (exit_status(script, faulty), exit_status(script)) == (1, 0)
    if number == 2:
        monkeypatch.setattr(trials, "simulated_device", lambda *_: faulty)
        assert shapes(shrink(reproducer))[0] == [1, 1, 300, 32]


def test_sampling_all_slices_only_attention_that_is_too_long_to_check(monkeypatch):
    monkeypatch.setattr(snapshot, "_MAX_WHOLE_WEIGHTS", 8 * 200 * 200)
    for tokens in (200, 201):
        inputs = operands("cpu", torch.float32, tokens)
        calls = attention_calls(lambda: train(sdpa(), *inputs), whole=True)  # noqa: B023
        assert [(bool(call.slices), check(call).status) for call in calls] == [(tokens > 200, Status.PASS)] * 2


def test_a_call_of_few_bytes_and_many_weights_is_sliced():
    inputs = operands("cpu", torch.bfloat16, 1000, batch=1, heads=1, key_heads=1, width=8)
    (call,) = attention_calls(lambda: sdpa()(*inputs))
    assert call.slices[0].arguments["query"].shape == (1, 1, 32, 8)


def slice_sizes(name, arguments, seed, *, first_capture=False):
    op = overloads(name)[0]
    call = AttentionCall(lookup(op).attention, op, arguments)
    shares = call.choose_slicers(arguments, 128 << 10, 64 << 20, random.Random(seed), first_capture=first_capture)
    return [slicer.nbytes(slicer.counts_within(share)) for slicer, share in shares]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("tokens", [2048, 65536])
def test_a_slice_is_little_more_than_the_keys_and_values_of_one_head(tokens):
    query, key, floor = meta(1, 32, tokens, 64), meta(1, 4, tokens, 64), 2 * 2 * 64 * tokens
    arguments = {"query": query, "key": key, "value": key, "is_causal": True}
    (size,) = slice_sizes("aten._scaled_dot_product_flash_attention", arguments, 0)
    assert floor < size < floor + 10_000
    arguments |= {"grad_out": query, "out": query, "logsumexp": meta(1, 32, tokens, dtype=torch.float32)}
    name = "aten._scaled_dot_product_flash_attention_backward"
    columns = sorted(slice_sizes(name, arguments, seed)[1] for seed in range(21))
    assert columns[10] < 300_000 < columns[-1] == slice_sizes(name, arguments, 0, first_capture=True)[1] < 13e6


def test_a_long_packed_sequence_is_chosen_although_only_the_short_ones_fit():
    query, ends = meta(5040, 2, 64), [20, 5020, 5040]
    arguments = {"query": query, "key": query, "value": query, "head_num": 2, "input_layout": "TND"}
    arguments |= {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    largest = [max(slice_sizes("npu.npu_fusion_attention", arguments, seed)) for seed in range(12)]
    assert min(largest) < 128 << 10 < max(largest)
