"""Slices losses and their gradients. A mean over all elements cannot be sliced, but its gradient can."""

from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, Computed, SliceContext, SlicePlan, axis_per_dim, require
from msprobe_lite.operators.slicing.rules.pointwise import broadcasting

# The values of aten's `reduction` argument.
_NONE, _MEAN, _SUM = 0, 1, 2
_IGNORE_INDEX = -100


def _at_least_fp32(tensor: Tensor) -> Tensor:
    """Upcast a 16-bit tensor, so that a division that is made for the slice adds no 16-bit rounding."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def elementwise(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an elementwise loss along every dimension, if it has no reduction."""
    require(args["reduction"] == _NONE)
    yield from broadcasting(args)


def elementwise_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the gradient of an elementwise loss. A mean becomes a sum whose incoming gradient is divided."""
    source = args.first("self", "input")
    require(source.shape == args["target"].shape)
    (plan,) = broadcasting(args)
    if args["reduction"] == _MEAN:
        # In fp16 the kernel's own 1/n is subnormal, and the slice could not reproduce that rounding.
        require(args["grad_output"].dim() == 0 and source.dtype != torch.float16)
        count = source.numel()
        plan.inputs["grad_output"] = Computed(lambda context, grad: _at_least_fp32(grad) / count, WHOLE)
        plan.overrides["reduction"] = _SUM
    yield plan


def nll_loss(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row if there is no reduction. Otherwise keep every row, with only its target's class."""
    scores, target, ignore_index = args["self"], args["target"], args["ignore_index"]
    require(scores.dim() >= 2 and target.shape == scores.shape[:1] + scores.shape[2:])
    if args["reduction"] == _NONE:
        rows = axis_per_dim(target.shape)
        yield SlicePlan({"self": (rows[0], None, *rows[1:]), "target": rows, "weight": WHOLE}, [rows])
        return
    require(scores.shape[1] and target.dtype == torch.int64)
    if args["weight"] is not None:
        yield _weighted_nll_loss(args)
        return

    def target_scores(context: SliceContext, whole: Tensor) -> Tensor:
        return whole.gather(1, context.arguments["target"].clamp(0, whole.shape[1] - 1).unsqueeze(1))

    def class_zero_or_ignored(context: SliceContext, whole: Tensor) -> Tensor:
        return torch.mul(whole == ignore_index, _IGNORE_INDEX)

    inputs = {
        "self": Computed(target_scores, (target.numel(),)),
        "target": Computed(class_zero_or_ignored, tuple(target.shape), traceable=True),
    }
    yield SlicePlan(inputs, [WHOLE] * args.schema.returns, {"ignore_index": _IGNORE_INDEX})


def _weighted_nll_loss(args: BoundArguments) -> SlicePlan:
    """Keep every row with only its target's class, whose weight moves into the score. All rows then weigh the same."""
    ignore_index, count = args["ignore_index"], args["target"].numel()
    # In 16 bits, the products and the mean weight would add roundings that the kernel does not make.
    require(args["self"].element_size() >= 4)

    def row_weights(context: SliceContext) -> tuple[Tensor, Tensor]:
        """Return each row's class, and its weight."""
        target, weight = context.arguments["target"], context.arguments["weight"]
        classes = target.clamp(0, len(weight) - 1)
        return classes, weight[classes].masked_fill(target == ignore_index, 0)

    def weighted_scores(context: SliceContext, whole: Tensor) -> Tensor:
        classes, weights = row_weights(context)
        scores = whole.gather(1, classes.unsqueeze(1)).masked_fill(
            (context.arguments["target"] == ignore_index).unsqueeze(1), 0
        )
        return scores * (weights / weights.mean()).nan_to_num(0).unsqueeze(1)

    inputs = {
        "self": Computed(weighted_scores, (count,)),
        "target": Computed(lambda context, whole: torch.zeros_like(whole), (count,)),
        "weight": Computed(lambda context, whole: row_weights(context)[1].mean().view(1), (1,)),
    }
    return SlicePlan(inputs, [WHOLE] * args.schema.returns, {"ignore_index": _IGNORE_INDEX})


def nll_loss_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row. A mean divides by `total_weight`, which is an argument, so it needs no change."""
    require(args["self"].dim() >= 2)
    rows = axis_per_dim(args["target"].shape)
    layout = (rows[0], args["self"].shape[1], *rows[1:])
    grad = rows if args["reduction"] == _NONE else WHOLE
    yield SlicePlan({"grad_output": grad, "self": layout, "target": rows, "weight": WHOLE}, [layout])


def cross_entropy_with_logits(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice a cross entropy against soft labels, or its gradient, by row."""
    require(args["labels"].dim() == 2)
    output = ("row",) if args["grad"] is None else ("row", args["labels"].shape[1])
    yield SlicePlan(dict.fromkeys(args.operands(), ("row",)), [output])


def cross_entropy(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row. With a reduction, the slice produces only the log-probabilities."""
    layout = ("row", args["input"].shape[1])
    loss = ("row",) if args["reduction"] == "none" else None
    yield SlicePlan({"input": layout, "target": ("row",), "weight": WHOLE}, [loss, layout])


def cross_entropy_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row. A mean becomes a sum whose incoming gradient is divided by the weight of all rows."""
    layout, ignore_index = ("row", args["log_prob"].shape[1]), args["ignore_index"]
    plan = SlicePlan({"grad_loss": ("row",), "log_prob": layout, "target": ("row",), "weight": WHOLE}, [layout])

    def divided_by_total_weight(context: SliceContext, grad: Tensor) -> Tensor:
        target, weight = context.arguments["target"], context.arguments.get("weight")
        row_weights = target != ignore_index
        if weight is not None:
            row_weights = row_weights * _at_least_fp32(weight[target.long().clamp(0, len(weight) - 1)])
        return torch.div(_at_least_fp32(grad), row_weights.sum())

    if args["reduction"] == "mean":
        require(args["grad_loss"].numel() == 1)
        plan.inputs["grad_loss"] = Computed(divided_by_total_weight, WHOLE)
        plan.overrides["reduction"] = "sum"
    yield plan
