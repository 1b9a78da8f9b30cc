"""Computes fused optimizer steps and the steps of the loss scaler."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled

Scalar = float | Tensor


_AMSGRAD_VARIANTS = (
    "the maximum is stored in `max_grad_norm`",
    "the maximum is not stored",
    "the maximum is stored in v",
)


def amsgrad_variants(arguments: dict[str, Any]) -> tuple[str, ...]:
    """List the places where an `amsgrad` call may store its running maximum, on which the sources disagree."""
    return _AMSGRAD_VARIANTS if arguments.get("amsgrad") else ()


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
    variant: str = _AMSGRAD_VARIANTS[0],
) -> list[Tensor]:
    """Take one AdamW step, with `amsgrad` and `maximize`. The beta powers are those of the previous step."""
    if out is None:
        raise NotModelled("without `out` there are no weights to update")
    weight, mean, square = out
    _update_moments(mean, square, -grad if maximize else grad, beta1, beta2)
    largest = square
    if amsgrad and max_grad_norm is not None:
        largest = torch.maximum(max_grad_norm, square)
        destinations = dict(zip(_AMSGRAD_VARIANTS, (max_grad_norm, largest, square), strict=True))
        destinations[variant].copy_(largest)
    step = mean / (1 - beta1_power * beta1) / ((largest / (1 - beta2_power * beta2)).sqrt() + epsilon)
    weight.copy_(weight * (1 - lr * weight_decay) - lr * step)
    return out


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
    """Take one Adam step, with optional Nesterov momentum. The beta powers are those of this step."""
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
    """Take one Adam or AdamW step, with `amsgrad`, `maximize` and a loss scale.

    `decoupled` selects AdamW's weight decay.
    """
    if found_inf is not None and found_inf.item() > 0.5:
        return
    for position, (weight, mean, square) in enumerate(zip(input, exp_avgs, exp_avg_sqs, strict=True)):
        grad, step = _unscaled_gradient(grads[position], grad_scale, maximize), round(state_steps[position].item())
        if decoupled:
            weight.mul_(1 - lr * weight_decay)
        else:
            grad = grad + weight_decay * weight
        _update_moments(mean, square, grad, beta1, beta2)
        largest = max_exp_avg_sqs[position].clamp_(min=square) if amsgrad else square
        weight.sub_(lr * mean / (1 - beta1**step) / ((largest / (1 - beta2**step)).sqrt() + eps))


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
    """Take one SGD step, with plain or Nesterov momentum, `maximize` and a loss scale."""
    if found_inf is not None and found_inf.item() > 0.5:
        return
    for position, weight in enumerate(input):
        grad = _unscaled_gradient(grads[position], grad_scale, maximize) + weight_decay * weight
        if momentum_buffer_list:
            velocity = momentum_buffer_list[position]
            velocity.copy_(grad if is_first_step else momentum * velocity + (1 - dampening) * grad)
            grad = grad + momentum * velocity if nesterov else velocity
        weight.sub_(lr * grad)


def _unscaled_gradient(grad: Tensor, grad_scale: Tensor | None, maximize: bool) -> Tensor:
    """Remove the loss scale in place, and return the gradient to descend along."""
    if grad_scale is not None:
        grad.div_(grad_scale)  # the kernels store the unscaled gradient
    return -grad if maximize else grad


def check_and_unscale(input: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """Unscale the gradients in place, and set `found_inf` if any of them is not finite."""
    for grad in input:
        if not grad.isfinite().all():
            found_inf.fill_(1)
        grad.mul_(inv_scale.squeeze())


def update_scale(
    input: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    """Lower the loss scale after an overflow, or raise it after `growth_interval` steps without one."""
    if found_inf.item():
        growth_tracker.zero_()
        return input.mul_(scale_backoff_factor)
    if growth_tracker.add_(1).item() == growth_interval:
        growth_tracker.zero_()
        if (input * scale_growth_factor).float().isfinite().all():
            input.mul_(scale_growth_factor)
    return input
