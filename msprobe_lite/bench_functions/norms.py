"""Normalisations."""

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.registry import bench


@bench("npu::npu_layer_norm_eval")
def layer_norm_eval(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """The output alone."""
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


@bench("aten::cudnn_batch_norm", "aten::miopen_batch_norm")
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
    """In training and in evaluation, with the running statistics."""
    statistics = (running_mean, running_var)
    outputs = torch.native_batch_norm(input, weight, bias, *statistics, training, exponential_average_factor, epsilon)
    return outputs if training else outputs[:1]


@bench("aten::cudnn_batch_norm_backward", "aten::miopen_batch_norm_backward")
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
    """Despite its name, `save_var` is the inverse standard deviation."""
    backward = torch.ops.aten.native_batch_norm_backward
    return tuple(backward(grad_output, input, weight, None, None, save_mean, save_var, True, epsilon, [True] * 3))


@bench("aten::_fused_rms_norm")
def rms_norm(input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """The output and its `rstd`."""
    rstd = (input.square().mean(_last_axes(normalized_shape), keepdim=True) + eps).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


@bench("aten::_fused_rms_norm_backward")
def rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: list[bool],
) -> tuple[Tensor, Tensor]:
    """Both gradients, from the `rstd` that it is given."""
    normalized = input * rstd
    scaled = grad_out if weight is None else grad_out * weight
    along = (scaled * normalized).mean(_last_axes(normalized_shape), keepdim=True)
    return rstd * (scaled - normalized * along), (grad_out * normalized).sum_to_size(normalized_shape)


def _last_axes(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))


@bench("npu::npu_rms_norm")
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Over as many axes as `gamma` has."""
    return rms_norm(input, list(gamma.shape), gamma, epsilon)


@bench("npu::npu_rms_norm_backward")
def npu_rms_norm_backward(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """Both gradients, from the `rstd` that it is given."""
    return rms_norm_backward(dy, input, list(gamma.shape), rstd, gamma, [True, True])


@bench("npu::npu_add_rms_norm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """The norm of the sum, its `rstd`, and the sum."""
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@bench("npu::npu_group_norm_silu")
def group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each group's mean and `rstd`."""
    variance, mean = torch.var_mean(input.reshape(len(input), group, -1), -1, correction=0)
    return functional.silu(functional.group_norm(input, group, weight, bias, eps)), mean, (variance + eps).rsqrt()
