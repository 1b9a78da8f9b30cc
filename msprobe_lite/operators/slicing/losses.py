"""Losses. A mean over every element cannot be cut, but its gradient can."""

from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.layouts import WHOLE, Made, Piece, Plan, numbered, require
from msprobe_lite.operators.slicing.pointwise import broadcasting
from msprobe_lite.operators.slicing.registry import Given, rule

_NONE, _MEAN, _SUM = 0, 1, 2
_IGNORED = -100


def _widened(tensor: Tensor) -> Tensor:
    """A quotient that we make for the piece must not add a 16-bit rounding of its own."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@rule(
    "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
def elementwise(given: Given) -> Iterator[Plan]:
    require(given["reduction"] == _NONE)
    yield from broadcasting(given)


@rule("""
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward
""")
def elementwise_backward(given: Given) -> Iterator[Plan]:
    source = given["self"]
    require(source.shape == given["target"].shape)
    (plan,) = broadcasting(given)
    if given["reduction"] == _MEAN:
        # In fp16 a kernel's own 1/n is subnormal, and the piece would not know how coarse it was.
        require(given["grad_output"].dim() == 0 and source.dtype != torch.float16)
        count = source.numel()
        plan.inputs["grad_output"] = Made(lambda piece, grad: _widened(grad) / count, WHOLE)
        plan.plain["reduction"] = _SUM
    yield plan


@rule("nll_loss_forward nll_loss2d_forward nll_loss nll_loss2d nll_loss_nd")
def negative_log_likelihood(given: Given) -> Iterator[Plan]:
    scores, target, ignored = given["self"], given["target"], given["ignore_index"]
    require(scores.dim() >= 2 and target.shape == scores.shape[:1] + scores.shape[2:])
    if given["reduction"] == _NONE:
        rows = numbered(target.shape)
        yield Plan({"self": (rows[0], None, *rows[1:]), "target": rows, "weight": WHOLE}, [rows])
        return
    require(given["weight"] is None and scores.shape[1] and target.dtype == torch.int64)

    def entries(piece: Piece, whole: Tensor) -> Tensor:
        return whole.gather(1, piece.arguments["target"].clamp(0, whole.shape[1] - 1).unsqueeze(1))

    # Every row is kept, with the one class that its target names.
    inputs = {
        "self": Made(entries, (target.numel(),)),
        "target": Made(lambda piece, whole: (whole == ignored) * _IGNORED, tuple(target.shape), traceable=True),
    }
    yield Plan(inputs, [WHOLE] * given.signature.returns, {"ignore_index": _IGNORED})


@rule("nll_loss_backward nll_loss2d_backward")
def negative_log_likelihood_backward(given: Given) -> Iterator[Plan]:
    require(given["self"].dim() >= 2)
    rows = numbered(given["target"].shape)
    layout = (rows[0], given["self"].shape[1], *rows[1:])
    grad = rows if given["reduction"] == _NONE else WHOLE
    # A mean divides by `total_weight`, which is given.
    yield Plan({"grad_output": grad, "self": layout, "target": rows, "weight": WHOLE}, [layout])


@rule("npu::npu_softmax_cross_entropy_with_logits npu::npu_softmax_cross_entropy_with_logits_backward")
def cross_entropy_with_logits(given: Given) -> Iterator[Plan]:
    require(given["labels"].dim() == 2)
    output = ("row",) if given["grad"] is None else ("row", given["labels"].shape[1])
    yield Plan(dict.fromkeys(given.operands(), ("row",)), [output])


@rule("npu::npu_cross_entropy_loss")
def cross_entropy(given: Given) -> Iterator[Plan]:
    layout = ("row", given["input"].shape[1])
    loss = ("row",) if given["reduction"] == "none" else None
    yield Plan({"input": layout, "target": ("row",), "weight": WHOLE}, [loss, layout])


@rule("npu::npu_cross_entropy_loss_backward")
def cross_entropy_backward(given: Given) -> Iterator[Plan]:
    layout, ignored = ("row", given["log_prob"].shape[1]), given["ignore_index"]
    plan = Plan({"grad_loss": ("row",), "log_prob": layout, "target": ("row",), "weight": WHOLE}, [layout])

    def share(piece: Piece, grad: Tensor) -> Tensor:
        target, weight = piece.arguments["target"], piece.arguments.get("weight")
        counted = target != ignored
        if weight is not None:
            counted = counted * _widened(weight[target.long().clamp(0, len(weight) - 1)])
        return torch.div(_widened(grad), counted.sum())

    if given["reduction"] == "mean":
        require(given["grad_loss"].numel() == 1)
        plan.inputs["grad_loss"], plan.plain["reduction"] = Made(share, WHOLE), "sum"
    yield plan
