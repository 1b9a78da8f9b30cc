"""Pointwise activations."""

from torch import Tensor

from msprobe_lite.bench_functions.registry import bench

_GELU_SLOPE = 1.702


@bench("npu::fast_gelu", "npu::npu_fast_gelu")
def fast_gelu(input: Tensor) -> Tensor:
    return input * (_GELU_SLOPE * input).sigmoid()


@bench("npu::npu_fast_gelu_backward", "npu::fast_gelu_backward")
def fast_gelu_backward(grad: Tensor, input: Tensor) -> Tensor:
    gate = (_GELU_SLOPE * input).sigmoid()
    return grad * gate * (1 + _GELU_SLOPE * input * (1 - gate))


@bench("aten::log_sigmoid_backward.default")
def log_sigmoid_backward(grad_output: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    """The buffer is the CPU's own shortcut; other devices leave it empty."""
    return grad_output * (-input).sigmoid()
