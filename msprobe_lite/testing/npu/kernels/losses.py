"""Implements the two fused cross-entropies."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.primitives import row_sum, softmax, to_fp32
from msprobe_lite.testing.npu.registration import kernel


def _log_probabilities(logits: Tensor) -> Tensor:
    shifted = to_fp32(logits) - to_fp32(logits).amax(-1, keepdim=True)
    return shifted - row_sum(shifted.exp()).log()


@kernel("npu_softmax_cross_entropy_with_logits")
def with_logits(input: Tensor, labels: Tensor) -> Tensor:
    """Return each row's cross-entropy with soft labels."""
    return -row_sum(to_fp32(labels) * _log_probabilities(input)).squeeze(-1).to(input.dtype)


@kernel("npu_softmax_cross_entropy_with_logits_backward")
def with_logits_backward(grad: Tensor, input: Tensor, labels: Tensor) -> Tensor:
    """Return the gradient of the logits for soft labels."""
    return ((softmax(to_fp32(input)) - to_fp32(labels)) * to_fp32(grad).unsqueeze(-1)).to(input.dtype)


def _row_weights(target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return each row's class, and the weight of its loss."""
    counted = target != ignore_index
    classes = target * counted
    weights = counted.float() if weight is None else to_fp32(weight)[classes] * counted
    return classes, weights / row_sum(weights) if reduction == "mean" else weights


@kernel("npu_cross_entropy_loss")
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int
) -> tuple[Tensor, ...]:
    """Return the loss for class indices, the log probabilities, and two unused outputs."""
    log_prob, (classes, weights) = _log_probabilities(input), _row_weights(target, weight, reduction, ignore_index)
    losses = -log_prob[torch.arange(len(input)), classes] * weights
    loss = losses if reduction == "none" else row_sum(losses)
    return loss.to(input.dtype), log_prob.to(input.dtype), input.new_empty(0), input.new_empty(0)


@kernel("npu_cross_entropy_loss_backward")
def cross_entropy_backward(
    grad_loss: Tensor, log_prob: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int
) -> Tensor:
    """Return the gradient of the logits, from the saved log probabilities."""
    classes, weights = _row_weights(target, weight, reduction, ignore_index)
    weights = weights * to_fp32(grad_loss)
    grads = to_fp32(log_prob).exp() * weights[:, None]
    grads[torch.arange(len(grads)), classes] -= weights
    return grads.to(log_prob.dtype)
