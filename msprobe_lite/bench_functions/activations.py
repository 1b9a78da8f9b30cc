"""Computes pointwise activations and their gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.results import NotModelled, PartialOutput, leading_rows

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


def clipped_swiglu(
    x: Tensor,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor | PartialOutput:
    """Compute gpt-oss's SwiGLU of alternate elements or of the halves, for all rows or for those in groups."""
    output = clipped_gate(*gate_and_value(x, dim, interleaved=interleaved), limit, alpha, bias)
    if group_index is None:
        return output
    if x.dim() != 2 or dim % 2 != 1:
        raise NotModelled("the reference models `group_index` only for the rows of a matrix")
    return leading_rows(output[: int(group_index.sum())], len(x))


def gate_and_value(x: Tensor, dim: int = -1, *, interleaved: bool = False, left: bool = True) -> tuple[Tensor, Tensor]:
    """Split a GLU's input. The gate is the even elements, or else the left or the right half."""
    if interleaved:
        gate, value = torch.unflatten(x, dim, (x.shape[dim] // 2, 2)).unbind(dim % x.dim() + 1)
    else:
        gate, value = x.chunk(2, dim)[:: 1 if left else -1]
    return gate, value


def clipped_gate(gate: Tensor, value: Tensor, limit: float = 0, alpha: float = 1, bias: float = 0) -> Tensor:
    """Compute `gate * sigmoid(alpha * gate) * (value + bias)`. A positive `limit` first clips both operands."""
    if limit > 0:
        gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (value + bias)


def geglu(input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, Tensor]:
    """Multiply the GELU of one half by the other half, and return that GELU too."""
    gate, value = gate_and_value(input, dim, left=activate_left)
    activated = gelu(gate, "tanh" if approximate else "none")
    return activated * value, activated


def geglu_grad(
    grad_output: Tensor, input: Tensor, gelu: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> Tensor:
    """Compute the gradients of both halves from the saved GELU, and join them along `dim`."""
    gate, value = gate_and_value(input, dim, left=activate_left)
    halves = [gelu_backward(grad_output * value, gate, "tanh" if approximate else "none"), grad_output * gelu]
    return torch.cat(halves if activate_left else halves[::-1], dim)
