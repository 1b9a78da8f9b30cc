"""Slices gating by token, and the routing of tokens to experts and back by column."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantization.rounding import ROW_MAXIMA
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    WHOLE,
    Blocks,
    Computed,
    DerivedAxis,
    SliceContext,
    SlicePlan,
    require,
    sliced_length,
    sliced_shape,
)

# The arguments of routing that have the model's width.
_ROUTED = ("x", "tokens", "permuted_tokens", "expanded_permuted_rows", "skip1", "skip2", "bias")
_MAPPED = ("tokens", "permuted_tokens", "permuted_token_out_grad", "unpermuted_tokens_grad")


def gating(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the choice of experts by token."""
    layout, chosen = ("token", args["x"].shape[1]), ("token", args["k"])
    inputs = {"x": layout, "bias": WHOLE, "bias_opt": WHOLE}
    yield SlicePlan(inputs, [chosen, chosen, layout if args["out_flag"] else None])


def row_maxima(context: SliceContext) -> Tensor:
    """Return the largest magnitude of each whole row of `x`, which a slice by column needs to quantise its part."""
    lowest, highest = context.arguments["x"].detach().aminmax(dim=-1)
    return torch.maximum(-lowest, highest)


def by_column(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the routing of tokens to experts, or back, by column. Every token is kept, for the sake of their order."""
    quantizes = args["quant_mode"] == 1 and args["scale"] is None
    require(quantizes or args["quant_mode"] in (None, -1))
    operands = args.operands()
    rows = args.first("x", "tokens", "permuted_tokens", "expanded_permuted_rows")
    inputs = {name: (..., "column") if name in _ROUTED else WHOLE for name in operands}
    # An estimate of the output's rows is enough, because it only serves the budget.
    choices = args.first("expert_idx", "indices")
    output = (rows.shape[:-1].numel() if choices is None else choices.numel(), "column")
    others = [] if choices is None else [(choices.numel(),)] * (args.schema.returns - 1)
    overrides = {ROW_MAXIMA: row_maxima} if quantizes else {}
    yield SlicePlan(inputs, [output, *others], overrides, reusable=True)


def permute_grad(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by column."""
    inputs = {"grad_permuted_tokens": (None, "column"), "sorted_indices": WHOLE}
    yield SlicePlan(inputs, [(args["tokens_size_0"], "column")])


def unpermute_grad(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the rows' gradient by column, and the weights' gradient by token, with the rows of those tokens."""
    count, probs = args["permuted_tokens_size_0"], args["probs"]
    inputs = dict.fromkeys(("grad_unpermuted_tokens", "permuted_tokens"), (None, "column"))
    yield SlicePlan(inputs | dict.fromkeys(("sorted_indices", "probs"), WHOLE), [(count, "column")])
    if probs is None:
        return
    by_token = dict.fromkeys(("grad_unpermuted_tokens", "probs"), ("token",))
    plan = _by_token(args, ["sorted_indices"], probs.shape[1], by_token)
    plan.overrides["permuted_tokens_size_0"] = sliced_length("row")
    yield plan


def _by_token(args: BoundArguments, indices: list[str], per_token: int, inputs: dict[str, Any]) -> SlicePlan:
    """Return the plan for the gradient of `probs`. Each argument in `indices` gives the row of each choice."""
    choices, count = (Blocks("token", per_token),), len(args["permuted_tokens"])

    def rows(context: SliceContext) -> Tensor:
        return context.gather(context.arguments[indices[0]], choices).long().clamp(0, count - 1)

    def renumbered(context: SliceContext, whole: Tensor) -> Tensor:
        """Return 0, 1, 2 and so on, but keep the entries that name no row."""
        chosen = context.gather(whole, choices)
        places = torch.arange(len(chosen), dtype=chosen.dtype, device=chosen.device)
        return torch.where(chosen < 0, chosen, places.masked_fill(chosen >= count, len(chosen)))

    return SlicePlan(
        inputs | {"permuted_tokens": ("row",)} | dict.fromkeys(indices, Computed(renumbered, choices, traceable=True)),
        [None, ("token", args["probs"].shape[1])],
        derived={"row": DerivedAxis(rows, choices, count)},
        reusable=True,
    )


def _map_plan(args: BoundArguments, outputs: int) -> SlicePlan:
    """Return the plan by column, in which only the first output has columns."""
    operands = args.operands()
    wide = [name for name in operands if name in _MAPPED]
    # An estimate of the outputs' rows is enough, because it only serves the budget.
    rows = max(args["num_out_tokens"] or 0, *(len(operand) for operand in operands.values()))
    plan = SlicePlan(
        dict.fromkeys(operands, WHOLE) | dict.fromkeys(wide, (None, "column")),
        [(rows, "column"), *[(rows,)] * (outputs - 1)],
        reusable=True,
    )
    if args["restore_shape"]:
        plan.overrides["restore_shape"] = sliced_shape((args["restore_shape"][0], "column"))
    return plan


def by_map(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice routing by a map by column."""
    plan, unsaved = _map_plan(args, args.schema.returns), args.schema.returns == 4 and not args["drop_and_pad"]
    plan.outputs = [None if unsaved and position in (1, 2) else each for position, each in enumerate(plan.outputs)]
    yield plan


def unpermute_grad_by_map(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the rows' gradient by column, and the weights' gradient by token, unless the rows are padded."""
    require(args["probs"] is None or not args["drop_and_pad"])
    yield _map_plan(args, 1)
    if args["probs"] is not None:
        by_token = dict.fromkeys(("unpermuted_tokens_grad", "routing_map", "probs"), ("token",))
        per_token = len(args["out_index"]) // len(args["probs"])
        plan = _by_token(args, ["out_index", "permuted_token_id"], per_token, by_token)
        plan.overrides["restore_shape"] = sliced_shape(("token", args["restore_shape"][1]))
        yield plan
