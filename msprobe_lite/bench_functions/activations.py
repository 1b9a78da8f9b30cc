"""Computes pointwise activations and their gradients."""

import torch
from torch import Tensor
from torch.nn import functional

_GELU_SLOPE = 1.702


def fast_gelu(input: Tensor) -> Tensor:
    """Compute `x * sigmoid(1.702 * x)`."""
    return input * (_GELU_SLOPE * input).sigmoid()


def fast_gelu_backward(grad: Tensor, input: Tensor) -> Tensor:
    """Multiply the gradient by the derivative of `fast_gelu`."""
    gate = (_GELU_SLOPE * input).sigmoid()
    return grad * gate * (1 + _GELU_SLOPE * input * (1 - gate))


def log_sigmoid_backward(grad_output: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    """Multiply the gradient by `sigmoid(-x)`.

    `buffer` is ignored: only the CPU kernel fills it.
    """
    return grad_output * (-input).sigmoid()


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Compute the erf form or the tanh form of GELU, as `approximate` says."""
    return functional.gelu(input, approximate=approximate)


def gelu_backward(grad_output: Tensor, input: Tensor, approximate: str = "none") -> Tensor:
    """Multiply the gradient by the derivative of either form of GELU."""
    grad: Tensor = torch.ops.aten.gelu_backward(grad_output, input, approximate=approximate)
    return grad


def mish(input: Tensor) -> Tensor:
    """Compute `x * tanh(softplus(x))`."""
    return input * functional.softplus(input).tanh()


def mish_backward(grad: Tensor, input: Tensor) -> Tensor:
    """Multiply the gradient by the derivative of `mish`."""
    gate = functional.softplus(input).tanh()
    return grad * (gate + input * input.sigmoid() * (1 - gate.square()))


def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """Split the input in two along `dim`, and compute `silu(first) * second`."""
    gate, value = input.chunk(2, dim)
    return functional.silu(gate) * value


def swiglu_backward(grad_output: Tensor, input: Tensor, dim: int = -1) -> Tensor:
    """Compute the gradients of both halves, and join them along `dim`."""
    gate, value = input.chunk(2, dim)
    sigmoid = gate.sigmoid()
    return torch.cat([grad_output * value * sigmoid * (1 + gate * (1 - sigmoid)), grad_output * gate * sigmoid], dim)
