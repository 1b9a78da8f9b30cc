"""Pointwise activations."""

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.registry import bench

_GELU_SLOPE = 1.702


@bench("npu::fast_gelu", "npu::npu_fast_gelu")
def fast_gelu(input: Tensor) -> Tensor:
    """x sigmoid(1.702 x)."""
    return input * (_GELU_SLOPE * input).sigmoid()


@bench("npu::npu_fast_gelu_backward")
def fast_gelu_backward(grad: Tensor, input: Tensor) -> Tensor:
    """The slope of `fast_gelu`, times the gradient."""
    gate = (_GELU_SLOPE * input).sigmoid()
    return grad * gate * (1 + _GELU_SLOPE * input * (1 - gate))


@bench("aten::log_sigmoid_backward.default")
def log_sigmoid_backward(grad_output: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    """The buffer is the CPU's own shortcut; other devices leave it empty."""
    return grad_output * (-input).sigmoid()


@bench("npu::npu_gelu")
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Both forms, as `approximate` says."""
    return functional.gelu(input, approximate=approximate)


@bench("npu::npu_gelu_backward")
def gelu_backward(grad_output: Tensor, input: Tensor, approximate: str = "none") -> Tensor:
    """Both forms, as `approximate` says."""
    grad: Tensor = torch.ops.aten.gelu_backward(grad_output, input, approximate=approximate)
    return grad


@bench("npu::npu_mish")
def mish(input: Tensor) -> Tensor:
    """x tanh(softplus(x))."""
    return input * functional.softplus(input).tanh()


@bench("npu::npu_mish_backward")
def mish_backward(grad: Tensor, input: Tensor) -> Tensor:
    """The slope of mish, times the gradient."""
    gate = functional.softplus(input).tanh()
    return grad * (gate + input * input.sigmoid() * (1 - gate.square()))


@bench("npu::npu_swiglu")
def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim` gates the second."""
    gate, value = input.chunk(2, dim)
    return functional.silu(gate) * value


@bench("npu::npu_swiglu_backward")
def swiglu_backward(grad_output: Tensor, input: Tensor, dim: int = -1) -> Tensor:
    """The gradients of both halves, joined."""
    gate, value = input.chunk(2, dim)
    opening = gate.sigmoid()
    return torch.cat([grad_output * value * opening * (1 + gate * (1 - opening)), grad_output * gate * opening], dim)
