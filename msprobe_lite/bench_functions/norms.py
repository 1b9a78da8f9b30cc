"""Computes normalisations and their gradients."""

import torch
from torch import Tensor
from torch.nn import functional


def layer_norm_eval(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Compute a layer norm, without its statistics."""
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


def batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
) -> tuple[Tensor, ...]:
    """Compute a batch norm for training or evaluation, and update the running statistics."""
    statistics = (running_mean, running_var)
    outputs = torch.native_batch_norm(input, weight, bias, *statistics, training, exponential_average_factor, epsilon)
    return outputs if training else outputs[:1]


def batch_norm_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor,
    save_var: Tensor,
    epsilon: float,
    reserveSpace: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Compute the three gradients from the saved statistics.

    Despite its name, `save_var` is the inverse standard deviation.
    """
    backward = torch.ops.aten.native_batch_norm_backward
    return tuple(backward(grad_output, input, weight, None, None, save_mean, save_var, True, epsilon, [True] * 3))


def rms_norm(input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Compute an RMS norm and its `rstd`."""
    rstd = (input.square().mean(_last_axes(normalized_shape), keepdim=True) + eps).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


def rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: list[bool],
) -> tuple[Tensor, Tensor]:
    """Compute the gradients of the input and the weight from the saved `rstd`."""
    normalized = input * rstd
    scaled = grad_out if weight is None else grad_out * weight
    row_mean = (scaled * normalized).mean(_last_axes(normalized_shape), keepdim=True)
    return rstd * (scaled - normalized * row_mean), (grad_out * normalized).sum_to_size(normalized_shape)


def _last_axes(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Compute an RMS norm and its `rstd`, over as many dimensions as `gamma` has."""
    return rms_norm(input, list(gamma.shape), gamma, epsilon)


def npu_rms_norm_backward(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the gradients of the input and `gamma` from the saved `rstd`."""
    return rms_norm_backward(dy, input, list(gamma.shape), rstd, gamma, [True, True])


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """Return the RMS norm of `x1 + x2`, its `rstd`, and the sum."""
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the RMS norm of `x1 + x2` with a bias added, its `rstd`, and the sum."""
    normalized, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    return normalized if beta is None else normalized + beta, rstd, total


def gemma_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Compute an RMS norm whose weight is `1 + gamma`, and its `rstd`."""
    return npu_rms_norm(input, 1 + gamma, epsilon)


def group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the SiLU of a group norm, and each group's mean and `rstd`."""
    variance, mean = torch.var_mean(input.reshape(len(input), group, -1), -1, correction=0)
    return functional.silu(functional.group_norm(input, group, weight, bias, eps)), mean, (variance + eps).rsqrt()
