"""Computes softmax, and the MoE gate and the losses that are built on it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.results import PartialOutput, require_defaults

# It is not -inf, so a fully masked row comes out uniform.
_MASKED_LOGIT = -10000.0
# The relative error of a softmax in fp32, and the weight below which it may give 0.
_SOFTMAX_ERROR, _SMALLEST_WEIGHT = 2.0**-20, 2.0**-126


def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    """Compute a softmax along the last dimension, where True in `mask` hides a logit, without `fixed_triu_mask`."""
    require_defaults(fixed_triu_mask=(fixed_triu_mask, False))
    return (scale * x).masked_fill(mask != 0, _MASKED_LOGIT).softmax(-1)


def scaled_masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    """Compute the gradient of the logits, which is zero where they are masked, without `fixed_triu_mask`."""
    require_defaults(fixed_triu_mask=(fixed_triu_mask, False))
    return (scale * y * (y_grad - (y_grad * y).sum(-1, keepdim=True))).masked_fill(mask != 0, 0)


_RANKED_AFTER_ROUNDING = "the experts are ranked by their weights in "


def gating_variants(arguments: dict[str, Any]) -> tuple[str, ...]:
    """List ranking before and after the weights are rounded to a 16-bit dtype, on which the sources disagree."""
    dtype = str(arguments["x"].dtype).removeprefix("torch.")
    return ("", _RANKED_AFTER_ROUNDING + dtype) if dtype in ("float16", "bfloat16") else ()


def gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1, *, variant: str = ""
) -> tuple[Tensor, PartialOutput, Tensor]:
    """Return the top weights, their experts and row indices. Experts that tie within rounding may come in any order."""
    experts, rows, probabilities = x.shape[-1], x.shape[:-1], x.softmax(-1)
    weights, chosen = probabilities.topk(k)
    done = x.new_zeros((*rows, 1), dtype=torch.bool) if finished is None else finished.unsqueeze(-1) != 0
    ranked_in = torch.finfo(getattr(torch, variant.removeprefix(_RANKED_AFTER_ROUNDING) or "float32"))
    tolerance = ranked_in.eps * weights.clamp(min=ranked_in.tiny) + _SOFTMAX_ERROR * weights + _SMALLEST_WEIGHT

    def resolve_ties(ids: Tensor) -> Tensor:
        """Replace each expert that ties with the reference's by the reference's, and a repeated expert by -1."""
        ids = ids.long().to(x.device)
        if ids.shape != chosen.shape:
            return ids
        known = ids.clamp(0, experts - 1)
        tied = (ids == known) & ((probabilities.gather(-1, known) - weights).abs() <= tolerance)
        twice = (ids.unsqueeze(-1) == ids.unsqueeze(-2)).sum(-1) > 1
        return torch.where(done, ids, torch.where(tied, chosen, ids).masked_fill(twice, -1))

    row_indices = torch.arange(k * rows.numel(), device=x.device).view(k, -1).T.reshape(*rows, k)
    return weights, PartialOutput(chosen.masked_fill(done, experts), resolve_ties), row_indices


def cross_entropy_with_logits(input: Tensor, labels: Tensor) -> Tensor:
    """Compute one loss for each row, against a distribution of labels."""
    return -(labels * input.log_softmax(-1)).sum(-1)


def cross_entropy_with_logits_backward(grad: Tensor, input: Tensor, labels: Tensor) -> Tensor:
    """Compute the gradient of the logits, assuming that each row of `labels` sums to 1."""
    return grad.unsqueeze(-1) * (input.softmax(-1) - labels)


def cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute the loss and the log-probabilities, with weights, `ignore_index` and smoothing, but no z-loss."""
    require_defaults(lse_square_scale_for_zloss=(lse_square_scale_for_zloss, 0), return_zloss=(return_zloss, False))
    loss = functional.cross_entropy(
        input, target.long(), weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    return loss.reshape(-1), input.log_softmax(-1)


def cross_entropy_loss_backward(
    grad_loss: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    grad_zloss: Tensor | None = None,
    lse_for_zloss: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
) -> Tensor:
    """Compute the gradient of the logits, with weights and `ignore_index`, but no smoothing or z-loss."""
    require_defaults(label_smoothing=(label_smoothing, 0), lse_square_scale_for_zloss=(lse_square_scale_for_zloss, 0))
    kept = target != ignore_index
    classes = target.long().masked_fill(~kept, 0)
    row_weights = kept.to(log_prob.dtype) * (1 if weight is None else weight[classes])
    row_weights = row_weights / row_weights.sum() if reduction == "mean" else row_weights
    return (grad_loss * row_weights).unsqueeze(-1) * (log_prob.exp() - functional.one_hot(classes, log_prob.shape[-1]))
