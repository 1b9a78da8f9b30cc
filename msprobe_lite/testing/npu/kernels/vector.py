"""Implements norms, rotary embedding, activations and softmaxes."""

import math

import torch
from torch import Tensor

from msprobe_lite.testing.npu import backend
from msprobe_lite.testing.npu.kernels.primitives import row_sum, sigmoid, softmax, to_fp32
from msprobe_lite.testing.npu.registration import kernel

_FAST_SLOPE, _CUBIC, _TANH_SLOPE = 1.702, 0.044715, 2 * math.sqrt(2 / math.pi)
_MASKED = -10000.0


@kernel("npu_rms_norm")
def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the normalized input, and the reciprocal of each row's root mean square."""
    rows = to_fp32(input).flatten(-gamma.dim())
    rstd = (row_sum(rows * rows) * (1 / gamma.numel()) + epsilon).sqrt().reciprocal()
    normed = rows * rstd * to_fp32(gamma).flatten()
    return normed.to(input.dtype).reshape(input.shape), rstd.reshape(*rows.shape[:-1], *[1] * gamma.dim())


@kernel("npu_rms_norm_backward")
def rms_norm_backward(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the input and of `gamma`."""
    rows, grads = (to_fp32(values).reshape(-1, gamma.numel()) for values in (input, dy))
    rstd, scaled = rstd.reshape(-1, 1), grads * to_fp32(gamma).flatten()
    through_variance = row_sum(scaled * rows) * rstd**3 * (1 / gamma.numel())
    dx = scaled * rstd - rows * through_variance
    return dx.to(input.dtype).reshape(input.shape), row_sum((grads * rows * rstd).mT).reshape(gamma.shape)


@kernel("npu_add_rms_norm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalized sum of the inputs, its `rstd`, and the sum."""
    total = to_fp32(x1) + to_fp32(x2)
    normed, rstd = rms_norm(total, gamma, epsilon)
    return normed.to(x1.dtype), rstd, total.to(x1.dtype)


@kernel("_C_ascend::npu_add_rms_norm_bias")
def add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `add_rms_norm` and add `beta`. Like vllm-ascend's kernel, it rounds the sum and the norm before `gamma`."""
    total = x1 + x2
    normed, rstd = rms_norm(total, torch.ones_like(gamma), epsilon)
    return (to_fp32(normed) * to_fp32(gamma) + (0 if beta is None else to_fp32(beta))).to(x1.dtype), rstd, total


def _partners(width: int, rotary_mode: str) -> tuple[Tensor, Tensor]:
    """Return, for each column, the column that is rotated into it and that column's sign."""
    column = torch.arange(width)
    partner = {"half": (column + width // 2) % width, "interleave": column ^ 1}[rotary_mode]
    return partner, (column - partner).sign()


@kernel("npu_rotary_mul")
def rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    """Rotate pairs of columns by the cosines `r1` and the sines `r2`."""
    partner, sign = _partners(input.shape[-1], rotary_mode)
    x, cos, sin = (to_fp32(values.to(input.dtype)) for values in (input, r1, r2))
    return torch.addcmul(x * cos, x[..., partner], sin * sign).to(input.dtype)


@kernel("npu_rotary_mul_backward")
def rotary_mul_backward(grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> tuple[Tensor, ...]:
    """Return the gradients of the input, the cosines and the sines."""
    partner, sign = _partners(input.shape[-1], rotary_mode)
    dy, x, cos, sin = (to_fp32(values.to(input.dtype)) for values in (grad, input, r1, r2))
    dx = torch.addcmul(dy * cos, dy[..., partner], (sin * sign)[..., partner])
    if not r1.requires_grad and not r2.requires_grad:
        x = torch.ones_like(x)  # the real kernel is not given the input then, and its other results mean nothing
    dr1, dr2 = (dy * x).sum_to_size(r1.shape), (dy * x[..., partner] * sign).sum_to_size(r2.shape)
    return dx.to(input.dtype), dr1.to(r1.dtype), dr2.to(r2.dtype)


def _gated_slope(x: Tensor, gate: Tensor, gate_slope: Tensor | float) -> Tensor:
    """Return the derivative of `x * sigmoid(gate)`."""
    opened = sigmoid(gate)
    return opened + x * gate_slope * opened * sigmoid(-gate)


@kernel("npu_swiglu")
def swiglu(input: Tensor, dim: int) -> Tensor:
    """Return `silu(gate) * value`, where they are the two halves of the input."""
    gate, value = to_fp32(input).tensor_split(2, dim)
    return (gate * value / (1 + (-gate).exp())).to(input.dtype)


@kernel("npu_swiglu_backward")
def swiglu_backward(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    """Return the gradients of both halves."""
    (gate, value), grad = to_fp32(input).tensor_split(2, dim), to_fp32(grad_output)
    return torch.cat([_gated_slope(gate, gate, 1) * value * grad, gate * sigmoid(gate) * grad], dim).to(input.dtype)


@kernel("fast_gelu", "npu_fast_gelu")
def fast_gelu(input: Tensor) -> Tensor:
    """Return `x * sigmoid(1.702 * x)`."""
    x = to_fp32(input)
    # The chip's form, in which no exponent is positive.
    return (x * (_FAST_SLOPE / 2 * (x - x.abs())).exp() / (1 + (-_FAST_SLOPE * x.abs()).exp())).to(input.dtype)


@kernel("npu_fast_gelu_backward")
def fast_gelu_backward(grad: Tensor, input: Tensor) -> Tensor:
    """Return the gradient of `fast_gelu`."""
    x = to_fp32(input)
    return (to_fp32(grad) * _gated_slope(x, _FAST_SLOPE * x, _FAST_SLOPE)).to(input.dtype)


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * (-x * math.sqrt(0.5)).erfc()


def _tanh_gate(x: Tensor) -> Tensor:
    return _TANH_SLOPE * x * (1 + _CUBIC * x * x)


@kernel("npu_gelu")
def gelu(input: Tensor, approximate: str) -> Tensor:
    """Return the exact gelu, or its tanh approximation."""
    x = to_fp32(input)
    return (x * (sigmoid(_tanh_gate(x)) if approximate == "tanh" else _normal_cdf(x))).to(input.dtype)


@kernel("npu_gelu_backward")
def gelu_backward(grad_output: Tensor, input: Tensor, approximate: str) -> Tensor:
    """Return the gradient of the exact gelu, or of its tanh approximation."""
    x = to_fp32(input)
    if approximate == "tanh":
        slope = _gated_slope(x, _tanh_gate(x), _TANH_SLOPE * (1 + 3 * _CUBIC * x * x))
    else:
        slope = _normal_cdf(x) + x * (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)
    return (to_fp32(grad_output) * slope).to(input.dtype)


@kernel("aten::gelu")
def aten_gelu(self: Tensor, approximate: str) -> Tensor:
    """Run torch's gelu, which is always the tanh form unless the compatible operators are enabled."""
    return gelu(self, approximate if backend.COMPATIBLE else "tanh")


@kernel("aten::gelu_backward")
def aten_gelu_backward(grad_output: Tensor, self: Tensor, approximate: str) -> Tensor:
    """Return the gradient of `aten_gelu`."""
    return gelu_backward(grad_output, self, approximate if backend.COMPATIBLE else "tanh")


@kernel("npu_scaled_masked_softmax")
def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return the softmax of the scaled scores, with -10000 at masked positions."""
    return softmax(torch.where(mask, _MASKED, to_fp32(x) * scale)).to(x.dtype)


@kernel("npu_scaled_masked_softmax_backward")
def scaled_masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    """Return the gradient of the scores, which is zero at masked positions."""
    weighted = to_fp32(y_grad) * to_fp32(y)
    return torch.where(mask, 0, (weighted - to_fp32(y) * row_sum(weighted)) * scale).to(y.dtype)


@kernel("npu_moe_gating_top_k_softmax")
def moe_gating(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's `k` largest softmax weights, their experts, and their row indices."""
    # In a tie the last expert is chosen, whereas torch's CPU kernel chooses the first.
    weights, reversed_indices = softmax(to_fp32(x)).flip(-1).sort(dim=-1, descending=True, stable=True)
    experts = x.shape[-1] - 1 - reversed_indices[..., :k]
    if finished is not None:
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    places = torch.arange(experts.numel()).view(k, -1).mT.reshape(experts.shape)
    return weights[..., :k].to(x.dtype).contiguous(), experts.int(), places.int().contiguous()
