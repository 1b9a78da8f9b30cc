"""Fused optimizer steps, and the loss scaler's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import NotModelled, bench

Scalar = float | Tensor


_MAXIMUM_KEPT = ("the maximum is stored in `max_grad_norm`", "the maximum is not stored", "the maximum is stored in v")


def _adam_w_readings(arguments: dict[str, Any]) -> tuple[str, ...]:
    return _MAXIMUM_KEPT if arguments.get("amsgrad") else ()


@bench("npu::npu_apply_adam_w", writes="out", readings=_adam_w_readings)
def apply_adam_w(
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
    out: list[Tensor] | None = None,
    *,
    reading: str = _MAXIMUM_KEPT[0],
) -> list[Tensor]:
    """With `amsgrad` and `maximize`. The powers are those of the step before."""
    if out is None:
        raise NotModelled("without `out` there are no weights to update")
    weight, mean, square = out
    _update_moments(mean, square, -grad if maximize else grad, beta1, beta2)
    largest = square
    if amsgrad and max_grad_norm is not None:
        largest = torch.maximum(max_grad_norm, square)
        homes = dict(zip(_MAXIMUM_KEPT, (max_grad_norm, largest, square), strict=True))
        homes[reading].copy_(largest)
    step = mean / (1 - beta1_power * beta1) / ((largest / (1 - beta2_power * beta2)).sqrt() + epsilon)
    weight.copy_(weight * (1 - lr * weight_decay) - lr * step)
    return out


@bench("npu::npu_apply_adam", writes="out")
def apply_adam(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_locking: bool | None,
    use_nesterov: bool | None,
    out: list[Tensor] | None = None,
) -> list[Tensor]:
    """With Nesterov's variant. The powers are those of this step."""
    if out is None:
        raise NotModelled("without `out` there are no weights to update")
    weight, mean, square = out
    _update_moments(mean, square, grad, beta1, beta2)
    direction = beta1 * mean + (1 - beta1) * grad if use_nesterov else mean
    weight.sub_(lr * (1 - beta2_power) ** 0.5 / (1 - beta1_power) * direction / (square.sqrt() + epsilon))
    return out


def _update_moments(mean: Tensor, square: Tensor, grad: Tensor, beta1: float, beta2: float) -> None:
    mean.copy_(beta1 * mean + (1 - beta1) * grad)
    square.copy_(beta2 * square + (1 - beta2) * grad.square())


def fused_adam(
    input: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    lr: Scalar,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    *,
    decoupled: bool,
) -> None:
    """With `amsgrad`, `maximize` and a loss scale."""
    if found_inf is not None and found_inf.item() > 0.5:
        return
    for position, (weight, mean, square) in enumerate(zip(input, exp_avgs, exp_avg_sqs, strict=True)):
        grad, step = _descent(grads[position], grad_scale, maximize), round(state_steps[position].item())
        if decoupled:
            weight.mul_(1 - lr * weight_decay)
        else:
            grad = grad + weight_decay * weight
        _update_moments(mean, square, grad, beta1, beta2)
        largest = max_exp_avg_sqs[position].clamp_(min=square) if amsgrad else square
        weight.sub_(lr * mean / (1 - beta1**step) / ((largest / (1 - beta2**step)).sqrt() + eps))


_ADAM_STATE = "self exp_avgs exp_avg_sqs max_exp_avg_sqs"
bench("aten::_fused_adam_", writes=_ADAM_STATE)(partial(fused_adam, decoupled=False))
bench("aten::_fused_adamw_", writes=_ADAM_STATE)(partial(fused_adam, decoupled=True))


@bench("aten::_fused_sgd_", writes="self momentum_buffer_list")
def fused_sgd(
    input: list[Tensor],
    grads: list[Tensor],
    momentum_buffer_list: list[Tensor],
    weight_decay: float,
    momentum: float,
    lr: Scalar,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """With momentum, Nesterov's variant, `maximize` and a loss scale."""
    if found_inf is not None and found_inf.item() > 0.5:
        return
    for position, weight in enumerate(input):
        grad = _descent(grads[position], grad_scale, maximize) + weight_decay * weight
        if momentum_buffer_list:
            velocity = momentum_buffer_list[position]
            velocity.copy_(grad if is_first_step else momentum * velocity + (1 - dampening) * grad)
            grad = grad + momentum * velocity if nesterov else velocity
        weight.sub_(lr * grad)


def _descent(grad: Tensor, grad_scale: Tensor | None, maximize: bool) -> Tensor:
    if grad_scale is not None:
        grad.div_(grad_scale)  # the kernels store the unscaled gradient
    return -grad if maximize else grad


@bench("aten::_amp_foreach_non_finite_check_and_unscale_", writes="self found_inf")
def check_and_unscale(input: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """The unscaled gradients, and whether any is not finite."""
    for grad in input:
        if not grad.isfinite().all():
            found_inf.fill_(1)
        grad.mul_(inv_scale.squeeze())


@bench("aten::_amp_update_scale_", writes="self growth_tracker")
def update_scale(
    input: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    """Growth and back-off of the loss scale."""
    if found_inf.item():
        growth_tracker.zero_()
        return input.mul_(scale_backoff_factor)
    if growth_tracker.add_(1).item() == growth_interval:
        growth_tracker.zero_()
        if (input * scale_growth_factor).float().isfinite().all():
            input.mul_(scale_growth_factor)
    return input
