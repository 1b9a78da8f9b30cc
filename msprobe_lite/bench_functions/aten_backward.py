"""Computes the backward operators that torch_npu uses in place of torch's own, so plain torch code calls them."""

from collections.abc import Callable

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import PartialOutput, require_defaults

_MEAN = 1


def _loss_gradient(grad: Tensor, derivative: Tensor, reduction: int) -> Tensor:
    """Apply the chain rule to an elementwise loss, and divide by the count if it was a mean."""
    return grad * derivative / (derivative.numel() if reduction == _MEAN else 1)


def _vjp(grad: Tensor, function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """Return autograd's vector-Jacobian product of the function at that point."""
    with torch.enable_grad():
        point = point.detach().requires_grad_()
        return torch.autograd.grad(function(point), point, grad)[0]


def repeat_interleave_backward(grad: Tensor, input: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    """Sum the gradient over the copies of each element."""
    total, axis = torch.zeros_like(input.flatten() if dim is None else input), dim or 0
    sources = torch.arange(total.shape[axis], device=grad.device).repeat_interleave(repeats)
    return total.index_add(axis, sources, grad).reshape(input.shape)


def gather_backward(grad: Tensor, self_size: list[int], dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    """Add the gradient at the gathered indices. Sparse gradients are not modelled."""
    require_defaults(sparse_grad=(sparse_grad, False))
    return grad.new_zeros(self_size).scatter_add(dim, index.long(), grad)


def binary_cross_entropy_with_logits_backward(
    grad_output: Tensor,
    input: Tensor,
    target: Tensor,
    weight_opt: Tensor | None,
    pos_weight_opt: Tensor | None,
    reduction: int,
) -> Tensor:
    """Compute the gradient of the logits, with `weight` and `pos_weight`."""
    positive = target if pos_weight_opt is None else target * pos_weight_opt
    derivative = (1 - target) * input.sigmoid() - positive * (-input).sigmoid()
    return _loss_gradient(grad_output, derivative if weight_opt is None else derivative * weight_opt, reduction)


def l1_loss_backward(grad_output: Tensor, input: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Compute the gradient of the input, in the broadcast shape."""
    return _loss_gradient(grad_output, (input - target).sign(), reduction)


def kl_div_backward(
    grad_output: Tensor, input: Tensor, target: Tensor, reduction: int = _MEAN, log_target: bool = False
) -> Tensor:
    """Compute the gradient of the input."""
    derivative, _ = torch.broadcast_tensors(-target.exp() if log_target else -target, input)
    return _loss_gradient(grad_output, derivative, reduction).sum_to_size(input.shape)


def kl_div_target_backward(
    grad_output: Tensor, input: Tensor, target: Tensor, reduction: int = _MEAN, log_target: bool = False
) -> PartialOutput:
    """Compute the gradient of the target, except where a probability is 0 and there is none."""
    derivative = target.exp() * (target + 1 - input) if log_target else target.log() + 1 - input
    grad = _loss_gradient(grad_output, derivative, reduction).sum_to_size(target.shape)
    return PartialOutput(grad, ignored=None if log_target else target == 0)


def renorm_backward(grad: Tensor, input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Compute the gradient of `torch.renorm`."""
    return _vjp(grad, lambda x: x.renorm(p, dim, maxnorm), input)


def fft_r2c_backward(grad: Tensor, dim: list[int], normalization: int, onesided: bool, last_dim_size: int) -> Tensor:
    """Compute the gradient of a real-to-complex Fourier transform."""
    shape = list(grad.shape)
    shape[dim[-1]] = last_dim_size
    transform = torch.ops.aten._fft_r2c
    return _vjp(grad, lambda x: transform(x, dim, normalization, onesided), grad.real.new_zeros(shape))


def fft_c2r_backward(grad: Tensor, dim: list[int], normalization: int) -> Tensor:
    """Compute the gradient of a complex-to-real Fourier transform."""
    spectrum, transform = torch.fft.rfftn(torch.zeros_like(grad), dim=dim), torch.ops.aten._fft_c2r
    return _vjp(grad, lambda x: transform(x, dim, normalization, grad.shape[dim[-1]]), spectrum)


def stft_backward(
    grad_output: Tensor,
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Tensor:
    """Compute the gradient of the signal, which the caller has padded already."""
    grad = grad_output if grad_output.is_complex() else torch.view_as_complex(grad_output.contiguous())
    window = input.real.new_ones(win_length or n_fft) if window is None else window
    settings = (n_fft, hop_length, win_length, window, normalized, onesided, True)
    return _vjp(grad, lambda x: torch.ops.aten.stft.default(x, *settings), input)
