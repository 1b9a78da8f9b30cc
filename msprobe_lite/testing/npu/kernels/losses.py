"""The two cross-entropies."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.units import row_sum, softmax, widened
from msprobe_lite.testing.npu.launching import kernel


def _log_probabilities(logits: Tensor) -> Tensor:
    shifted = widened(logits) - widened(logits).amax(-1, keepdim=True)
    return shifted - row_sum(shifted.exp()).log()


@kernel("npu_softmax_cross_entropy_with_logits")
def with_logits(input: Tensor, labels: Tensor) -> Tensor:
    return -row_sum(widened(labels) * _log_probabilities(input)).squeeze(-1).to(input.dtype)


@kernel("npu_softmax_cross_entropy_with_logits_backward")
def with_logits_backward(grad: Tensor, input: Tensor, labels: Tensor) -> Tensor:
    return ((softmax(widened(input)) - widened(labels)) * widened(grad).unsqueeze(-1)).to(input.dtype)


def _shares(target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each row's class, and what its loss counts for."""
    counted = target != ignore_index
    classes = target * counted
    shares = counted.float() if weight is None else widened(weight)[classes] * counted
    return classes, shares / row_sum(shares) if reduction == "mean" else shares


@kernel("npu_cross_entropy_loss")
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int
) -> tuple[Tensor, ...]:
    log_prob, (classes, shares) = _log_probabilities(input), _shares(target, weight, reduction, ignore_index)
    losses = -log_prob[torch.arange(len(input)), classes] * shares
    loss = losses if reduction == "none" else row_sum(losses)
    return loss.to(input.dtype), log_prob.to(input.dtype), input.new_empty(0), input.new_empty(0)


@kernel("npu_cross_entropy_loss_backward")
def cross_entropy_backward(
    grad_loss: Tensor, log_prob: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int
) -> Tensor:
    classes, shares = _shares(target, weight, reduction, ignore_index)
    shares = shares * widened(grad_loss)
    grads = widened(log_prob).exp() * shares[:, None]
    grads[torch.arange(len(grads)), classes] -= shares
    return grads.to(log_prob.dtype)
