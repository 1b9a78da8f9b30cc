"""The two Adams. Both read and write `out`, though their schemas admit neither. Their scalars are fp32."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.units import widened
from msprobe_lite.testing.npu.launching import kernel


def _in_fp32(*scalars: float) -> tuple[Tensor, ...]:
    return torch.tensor(scalars, dtype=torch.float32).unbind()


def _moments(out: list[Tensor], grad: Tensor, beta1: Tensor, beta2: Tensor) -> tuple[Tensor, Tensor]:
    m, v = widened(out[1]), widened(out[2])
    return m + (1 - beta1) * (grad - m), v + (1 - beta2) * (grad * grad - v)


def _stored(out: list[Tensor], *values: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.copy_(value) for tensor, value in zip(out, values, strict=True))


@kernel("npu_apply_adam_w", "npu_apply_adam")
def without_out(**_arguments: Any) -> None:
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
    """The powers are those of the step before."""
    power1, power2, rate, decay, first, second = _in_fp32(beta1_power, beta2_power, lr, weight_decay, beta1, beta2)
    m, v = _moments(out, -widened(grad) if maximize else widened(grad), first, second)
    largest = torch.maximum(widened(max_grad_norm), v) if amsgrad and max_grad_norm is not None else v
    spread = largest.sqrt() / (1 - power2 * second).sqrt() + epsilon
    return _stored(out, widened(out[0]) * (1 - rate * decay) - rate / (1 - power1 * first) * m / spread, m, v)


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
    """The powers are those of this step."""
    power1, power2, rate, first, second = _in_fp32(beta1_power, beta2_power, lr, beta1, beta2)
    m, v = _moments(out, widened(grad), first, second)
    direction = m + (1 - first) * (widened(grad) - m) if use_nesterov else m
    step = rate * (1 - power2).sqrt() / (1 - power1)
    return _stored(out, widened(out[0]) - direction * step / (v.sqrt() + epsilon), m, v)
