"""Implements the two fused Adams. Both read and write `out`, although their schemas do not say so. Scalars are fp32."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.primitives import to_fp32
from msprobe_lite.testing.npu.registration import kernel


def _in_fp32(*scalars: float) -> tuple[Tensor, ...]:
    return torch.tensor(scalars, dtype=torch.float32).unbind()


def _moments(out: list[Tensor], grad: Tensor, beta1: Tensor, beta2: Tensor) -> tuple[Tensor, Tensor]:
    m, v = to_fp32(out[1]), to_fp32(out[2])
    return m + (1 - beta1) * (grad - m), v + (1 - beta2) * (grad * grad - v)


def _store(out: list[Tensor], *values: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.copy_(value) for tensor, value in zip(out, values, strict=True))


@kernel("npu_apply_adam_w", "npu_apply_adam")
def without_out(**_arguments: Any) -> None:
    """Reject a call without `out`, as torch_npu does."""
    raise RuntimeError("the NPU's Adams need `out=(var, m, v)`")


@kernel("npu_apply_adam_w.out")
def adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    out: list[Tensor],
) -> tuple[Tensor, ...]:
    """Apply one AdamW step. The beta powers are those of the previous step."""
    power1, power2, rate, decay, first, second = _in_fp32(beta1_power, beta2_power, lr, weight_decay, beta1, beta2)
    m, v = _moments(out, -to_fp32(grad) if maximize else to_fp32(grad), first, second)
    largest = torch.maximum(to_fp32(max_grad_norm), v) if amsgrad and max_grad_norm is not None else v
    denominator = largest.sqrt() / (1 - power2 * second).sqrt() + epsilon
    return _store(out, to_fp32(out[0]) * (1 - rate * decay) - rate / (1 - power1 * first) * m / denominator, m, v)


@kernel("npu_apply_adam.out")
def adam(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_locking: bool | None,
    use_nesterov: bool | None,
    out: list[Tensor],
) -> tuple[Tensor, ...]:
    """Apply one Adam step. The beta powers are those of this step."""
    power1, power2, rate, first, second = _in_fp32(beta1_power, beta2_power, lr, beta1, beta2)
    m, v = _moments(out, to_fp32(grad), first, second)
    direction = m + (1 - first) * (to_fp32(grad) - m) if use_nesterov else m
    step = rate * (1 - power2).sqrt() / (1 - power1)
    return _store(out, to_fp32(out[0]) - direction * step / (v.sqrt() + epsilon), m, v)
