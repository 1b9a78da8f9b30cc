"""CUDA's three attention kernels, long and with dropout, checked by the CPU."""

from functools import partial

import pytest
import torch
from helpers.attention import assert_passes_and_each_fault_is_found, attention_calls, operands, sdpa, train
from helpers.calls import capturing
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

BF16 = torch.bfloat16
FLASH, EFFICIENT, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
# cuDNN takes only multiples of 1/16 in some releases.
RATES = {FLASH: 0.1, EFFICIENT: 0.1, CUDNN: 0.125}
BACKENDS = [pytest.param(backend, id=backend.name) for backend in RATES]


def assert_checked(backend, inputs, *, whole=False, device="cpu", **options):
    with sdpa_kernel(backend):
        forward, backward = attention_calls(lambda: train(sdpa(**options), *inputs), whole=whole, step_bytes=1 << 28)
    for call in (forward, backward):
        assert bool(call.slices) != whole
        assert_passes_and_each_fault_is_found(call, device)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("has_dropout", [False, True])
@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "is_causal"),
    [(BF16, 1024, 1024, True), (torch.float16, 1001, 1001, True), (BF16, 333, 702, False), (BF16, 100, 100, True)],
)
def test_slices_pass_and_show_faults(backend, has_dropout, dtype, queries, keys, is_causal):
    inputs = operands("cuda", dtype, queries, keys, batch=3, heads=8, key_heads=8, width=64)
    assert_checked(backend, inputs, is_causal=is_causal, dropout_p=RATES[backend] * has_dropout)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_whole_call_with_dropout(backend):
    inputs = operands("cuda", BF16, 150, width=64)
    assert_checked(backend, inputs, whole=True, device="cuda", is_causal=True, dropout_p=RATES[backend])


@pytest.mark.parametrize("backend", BACKENDS[::2])
@pytest.mark.parametrize("has_dropout", [False, True])
def test_grouped_heads(backend, has_dropout):
    inputs = operands("cuda", BF16, 1024, heads=8, key_heads=2, width=128)
    assert_checked(backend, inputs, device="cuda", is_causal=True, dropout_p=RATES[backend] * has_dropout)


@pytest.mark.parametrize(("backend", "dtype"), [(EFFICIENT, BF16), (EFFICIENT, torch.float32), (CUDNN, BF16)])
@pytest.mark.parametrize("has_dropout", [False, True])
def test_a_bias_with_a_window(backend, dtype, has_dropout):
    ahead = torch.arange(600) - torch.arange(600)[:, None]
    bias = (ahead * torch.rand(1, 4, 1, 1) / 8).masked_fill((ahead > 0) | (ahead < -200), -torch.inf)
    inputs = operands("cuda", dtype, 600, width=64)
    assert_checked(backend, inputs, attn_mask=bias.to("cuda", dtype), dropout_p=RATES[backend] * has_dropout)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_forward_call_without_gradients_and_a_backward_call_alone(backend):
    inputs, function = operands("cuda", BF16, 500, width=64), sdpa(dropout_p=RATES[backend])
    with sdpa_kernel(backend):
        output = function(*inputs)
        calls = attention_calls(lambda: function(*(each.detach() for each in inputs)))
    calls += attention_calls(lambda: output.backward(torch.randn_like(output)))
    assert [(result.status, result.message) for result in map(check, calls)] == [(Status.PASS, "")] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_recovery_changes_no_value_and_does_not_wait(backend):
    inputs, function = operands("cuda", BF16, 512, width=64), sdpa(is_causal=True, dropout_p=RATES[backend])
    grad = torch.randn_like(inputs[0])

    def run():
        torch.manual_seed(0)
        with sdpa_kernel(backend):
            output = function(*inputs)
        # The query's gradient is summed in an order that changes from run to run.
        return [output, *torch.autograd.grad(output, inputs, grad)[1:], torch.cuda.get_rng_state()]

    alone = run()
    attention_calls(run)  # loading a kernel for the first time waits for the device
    with capturing(sample_all=False, step_bytes=1 << 28) as calls:
        torch.cuda._sleep(1 << 32)
        captured = run()
        assert not torch.cuda.current_stream().query()
    assert all(map(torch.equal, alone, captured))
    assert ["kept_weights" in call.slices[0].arguments for call in calls if "attention" in call.op] == [True] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_recovery_on_autograds_thread_leaves_no_plan_that_the_backward_call_finds(backend):
    """The forward call is recomputed there, before the first backward call, whose gradient has another layout."""
    inputs, function = operands("cuda", BF16, 136, width=64), sdpa(dropout_p=RATES[backend])
    with sdpa_kernel(backend):
        calls = attention_calls(lambda: train(partial(checkpoint, function, use_reentrant=True), *inputs), whole=True)
    assert [(result.status, result.message) for result in map(check, calls)] == [(Status.PASS, "")] * 3


@pytest.mark.parametrize("backend", BACKENDS[::2])
def test_a_sequence_of_16384_tokens(backend):
    inputs = operands("cuda", BF16, 16384, batch=1, heads=8, key_heads=2, width=64)
    with sdpa_kernel(backend):
        forward, backward = attention_calls(lambda: train(sdpa(is_causal=True), *inputs), step_bytes=1 << 30)
    for call in (forward, backward):
        assert_passes_and_each_fault_is_found(call, "cuda")
