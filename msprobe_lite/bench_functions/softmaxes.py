"""Softmax, and the gate and the losses that are built on it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.registry import Partly, bench, only_defaults

# Not minus infinity, so a wholly hidden row comes out uniform.
_HIDDEN_LOGIT = -10000.0
# The relative error of a softmax in fp32, and the weight below which it may give 0.
_SOFTMAX_ERROR, _SMALLEST_WEIGHT = 2.0**-20, 2.0**-126


@bench("npu::npu_scaled_masked_softmax")
def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    """Along the last axis; True hides. Not `fixed_triu_mask`."""
    only_defaults(fixed_triu_mask=(fixed_triu_mask, False))
    return (scale * x).masked_fill(mask != 0, _HIDDEN_LOGIT).softmax(-1)


@bench("npu::npu_scaled_masked_softmax_backward")
def scaled_masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    """Zero where hidden. Not `fixed_triu_mask`."""
    only_defaults(fixed_triu_mask=(fixed_triu_mask, False))
    return (scale * y * (y_grad - (y_grad * y).sum(-1, keepdim=True))).masked_fill(mask != 0, 0)


_RANKED_AFTER_ROUNDING = "the experts are ranked by their weights in "


def _gating_readings(arguments: dict[str, Any]) -> tuple[str, ...]:
    dtype = str(arguments["x"].dtype).removeprefix("torch.")
    return ("", _RANKED_AFTER_ROUNDING + dtype) if dtype in ("float16", "bfloat16") else ()


@bench("npu::npu_moe_gating_top_k_softmax", readings=_gating_readings)
def gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1, *, reading: str = ""
) -> tuple[Tensor, Partly, Tensor]:
    """Weights, experts and row indices. Experts whose weights are equal but for rounding may come in any order."""
    experts, rows, shares = x.shape[-1], x.shape[:-1], x.softmax(-1)
    weights, chosen = shares.topk(k)
    done = x.new_zeros((*rows, 1), dtype=torch.bool) if finished is None else finished.unsqueeze(-1) != 0
    ranked_in = torch.finfo(getattr(torch, reading.removeprefix(_RANKED_AFTER_ROUNDING) or "float32"))
    slack = ranked_in.eps * weights.clamp(min=ranked_in.tiny) + _SOFTMAX_ERROR * weights + _SMALLEST_WEIGHT

    def untied(ids: Tensor) -> Tensor:
        """With our choice in place of each that is as good, and -1 for an expert that is named twice."""
        ids = ids.long().to(x.device)
        if ids.shape != chosen.shape:
            return ids
        known = ids.clamp(0, experts - 1)
        as_good = (ids == known) & ((shares.gather(-1, known) - weights).abs() <= slack)
        twice = (ids.unsqueeze(-1) == ids.unsqueeze(-2)).sum(-1) > 1
        return torch.where(done, ids, torch.where(as_good, chosen, ids).masked_fill(twice, -1))

    row_indices = torch.arange(k * rows.numel(), device=x.device).view(k, -1).T.reshape(*rows, k)
    return weights, Partly(chosen.masked_fill(done, experts), untied), row_indices


@bench("npu::npu_softmax_cross_entropy_with_logits")
def cross_entropy_with_logits(input: Tensor, labels: Tensor) -> Tensor:
    """One loss for each row, against a distribution."""
    return -(labels * input.log_softmax(-1)).sum(-1)


@bench("npu::npu_softmax_cross_entropy_with_logits_backward")
def cross_entropy_with_logits_backward(grad: Tensor, input: Tensor, labels: Tensor) -> Tensor:
    """Takes each row of `labels` to sum to 1."""
    return grad.unsqueeze(-1) * (input.softmax(-1) - labels)


@bench("npu::npu_cross_entropy_loss")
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
    """The loss and the log-probabilities, with weights, `ignore_index` and smoothing; not the z-loss."""
    only_defaults(lse_square_scale_for_zloss=(lse_square_scale_for_zloss, 0), return_zloss=(return_zloss, False))
    loss = functional.cross_entropy(
        input, target.long(), weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    return loss.reshape(-1), input.log_softmax(-1)


@bench("npu::npu_cross_entropy_loss_backward")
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
    """With weights and `ignore_index`; not smoothing or the z-loss."""
    only_defaults(label_smoothing=(label_smoothing, 0), lse_square_scale_for_zloss=(lse_square_scale_for_zloss, 0))
    counted = target != ignore_index
    classes = target.long().masked_fill(~counted, 0)
    shares = counted.to(log_prob.dtype) * (1 if weight is None else weight[classes])
    shares = shares / shares.sum() if reduction == "mean" else shares
    return (grad_loss * shares).unsqueeze(-1) * (log_prob.exp() - functional.one_hot(classes, log_prob.shape[-1]))
