"""Compares the references for torch_npu's own gradients of aten functions with autograd."""

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    Formula,
    call_with_result,
    expect,
    for_each,
    gradient_of,
    gradients,
    skips,
)

from msprobe_lite.records.result import Status

aten = torch.ops.aten


def gather_backward(grad, size, dim, index, sparse_grad):
    return gradients(lambda x: x.gather(dim, index), grad, grad.new_zeros(size))[0]


GATHER = Formula("npu::npu_gather_backward", gather_backward)


@for_each(
    Formula("npu::repeat_interleave_backward_int", gradient_of(torch.repeat_interleave)),
    Formula("npu::repeat_interleave_backward_tensor", gradient_of(torch.repeat_interleave)),
    GATHER,
    Formula("npu::npu_renorm_backward", gradient_of(torch.renorm)),
    Formula("npu::npu_binary_cross_entropy_with_logits_backward", gradient_of(aten.binary_cross_entropy_with_logits)),
    Formula("npu::l1_loss_backward", gradient_of(aten.l1_loss)),
    Formula("npu::kl_div_backward", gradient_of(torch.kl_div)),
    Formula("npu::kl_div_target_backward", gradient_of(torch.kl_div, position=1)),
)
def test_the_reference_agrees_with_an_independent_formula(formula, device):
    formula.assert_agrees(device)


def test_a_sparse_gradient_is_a_skip():
    skips(GATHER.first_call(sparse_grad=True), "sparse_grad")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_gradients_of_fourier_transforms(dtype, device):
    x, window = torch.randn(3, 21, dtype=dtype), torch.hann_window(8, dtype=dtype)
    spectrum, axes = torch.fft.rfft2(x), {"dim": [0, 1], "normalization": 1}

    def stft(signal):
        return torch.stft(signal, 8, 2, window=window, center=False, return_complex=True)

    framing = {"input": x, "n_fft": 8, "hop_length": 2, "window": window}
    for op, function, point, arguments in [
        ("fft_r2c", lambda x: torch.fft.rfft2(x, norm="ortho"), x, axes | {"onesided": True, "last_dim_size": 21}),
        ("fft_c2r", lambda x: torch.fft.irfft2(x, (3, 21), norm="ortho"), spectrum, axes),
        ("stft", stft, x, framing),
        ("stft", lambda x: torch.view_as_real(stft(x)), x, framing),
    ]:
        grad = torch.randn_like(function(point))
        arguments = {"grad_output" if op == "stft" else "grad": grad} | arguments
        call = call_with_result(f"npu.{op}_backward", gradients(function, grad, point)[0], **arguments)
        expect(Status.PASS, call, device)
        expect(Status.ERROR, tampered(call, lambda values: values * 1.01), device)
