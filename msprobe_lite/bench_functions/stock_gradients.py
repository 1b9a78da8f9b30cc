"""Backward operators that torch_npu puts in place of torch's own formulas, so that plain torch code meets them."""

from collections.abc import Callable

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import Partly, bench, only_defaults

_MEAN = 1


def _per_element(grad: Tensor, slope: Tensor, reduction: int) -> Tensor:
    return grad * slope / (slope.numel() if reduction == _MEAN else 1)


def _pulled_back(grad: Tensor, function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    with torch.enable_grad():
        point = point.detach().requires_grad_()
        return torch.autograd.grad(function(point), point, grad)[0]


@bench("npu::repeat_interleave_backward_int", "npu::repeat_interleave_backward_tensor")
def repeat_interleave_backward(grad: Tensor, input: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    """The sum over each element's copies."""
    total, axis = torch.zeros_like(input.flatten() if dim is None else input), dim or 0
    owners = torch.arange(total.shape[axis], device=grad.device).repeat_interleave(repeats)
    return total.index_add(axis, owners, grad).reshape(input.shape)


@bench("npu::npu_gather_backward")
def gather_backward(grad: Tensor, self_size: list[int], dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    """Dense gradients only."""
    only_defaults(sparse_grad=(sparse_grad, False))
    return grad.new_zeros(self_size).scatter_add(dim, index.long(), grad)


@bench("npu::npu_binary_cross_entropy_with_logits_backward")
def binary_cross_entropy_backward(
    grad_output: Tensor,
    input: Tensor,
    target: Tensor,
    weight_opt: Tensor | None,
    pos_weight_opt: Tensor | None,
    reduction: int,
) -> Tensor:
    """With both kinds of weight."""
    positive = target if pos_weight_opt is None else target * pos_weight_opt
    slope = (1 - target) * input.sigmoid() - positive * (-input).sigmoid()
    return _per_element(grad_output, slope if weight_opt is None else slope * weight_opt, reduction)


@bench("npu::l1_loss_backward")
def l1_loss_backward(grad_output: Tensor, input: Tensor, target: Tensor, reduction: int) -> Tensor:
    """The gradient of the input, in the broadcast shape."""
    return _per_element(grad_output, (input - target).sign(), reduction)


@bench("npu::kl_div_backward")
def kl_div_backward(
    grad_output: Tensor, input: Tensor, target: Tensor, reduction: int = _MEAN, log_target: bool = False
) -> Tensor:
    """The gradient of the input."""
    slope, _ = torch.broadcast_tensors(-target.exp() if log_target else -target, input)
    return _per_element(grad_output, slope, reduction).sum_to_size(input.shape)


@bench("npu::kl_div_target_backward")
def kl_div_target_backward(
    grad_output: Tensor, input: Tensor, target: Tensor, reduction: int = _MEAN, log_target: bool = False
) -> Partly:
    """The gradient of the target, except at a probability of 0, where there is none."""
    slope = target.exp() * (target + 1 - input) if log_target else target.log() + 1 - input
    grad = _per_element(grad_output, slope, reduction).sum_to_size(target.shape)
    return Partly(grad, free=None if log_target else target == 0)


@bench("npu::npu_renorm_backward")
def renorm_backward(grad: Tensor, input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """The derivative of `torch.renorm`."""
    return _pulled_back(grad, lambda x: x.renorm(p, dim, maxnorm), input)


@bench("npu::fft_r2c_backward")
def fft_r2c_backward(grad: Tensor, dim: list[int], normalization: int, onesided: bool, last_dim_size: int) -> Tensor:
    """The derivative of a real signal's transform."""
    shape = list(grad.shape)
    shape[dim[-1]] = last_dim_size
    transform = torch.ops.aten._fft_r2c
    return _pulled_back(grad, lambda x: transform(x, dim, normalization, onesided), grad.real.new_zeros(shape))


@bench("npu::fft_c2r_backward")
def fft_c2r_backward(grad: Tensor, dim: list[int], normalization: int) -> Tensor:
    """The derivative of the transform back to a real signal."""
    spectrum, transform = torch.fft.rfftn(torch.zeros_like(grad), dim=dim), torch.ops.aten._fft_c2r
    return _pulled_back(grad, lambda x: transform(x, dim, normalization, grad.shape[dim[-1]]), spectrum)


@bench("npu::stft_backward")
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
    """The gradient of the signal, which arrives padded."""
    grad = grad_output if grad_output.is_complex() else torch.view_as_complex(grad_output.contiguous())
    window = input.real.new_ones(win_length or n_fft) if window is None else window
    settings = (n_fft, hop_length, win_length, window, normalized, onesided, True)
    return _pulled_back(grad, lambda x: torch.ops.aten.stft.default(x, *settings), input)
