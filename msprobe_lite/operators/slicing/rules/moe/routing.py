"""Slices gating by token, and the routing of tokens to experts and back by column."""

from collections.abc import Iterator

import torch
from torch import Tensor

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
)

# The arguments of routing that have the model's width.
_ROUTED = ("x", "tokens", "permuted_tokens", "expanded_permuted_rows", "skip1", "skip2", "bias")


def gating(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the choice of experts by token."""
    layout, chosen = ("token", args["x"].shape[1]), ("token", args["k"])
    inputs = {"x": layout, "bias": WHOLE, "bias_opt": WHOLE}
    yield SlicePlan(inputs, [chosen, chosen, layout if args["out_flag"] else None])


def by_column(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the routing of tokens to experts, or back, by column. Every token is kept, for the sake of their order."""
    require(args["quant_mode"] in (None, -1))
    operands = args.operands()
    rows = args.first("x", "tokens", "permuted_tokens", "expanded_permuted_rows")
    inputs = {name: (..., "column") if name in _ROUTED else WHOLE for name in operands}
    # An estimate of the output's rows is enough, because it only serves the budget.
    choices = args.first("expert_idx", "indices")
    output = (rows.shape[:-1].numel() if choices is None else choices.numel(), "column")
    others = [] if choices is None else [(choices.numel(),)] * (args.schema.returns - 1)
    yield SlicePlan(inputs, [output, *others])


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
    choices = (Blocks("token", probs.shape[1]),)

    def rows(context: SliceContext) -> Tensor:
        return context.gather(context.arguments["sorted_indices"], choices).long().clamp(0, count - 1)

    def renumbered(context: SliceContext, indices: Tensor) -> Tensor:
        """Return 0, 1, 2 and so on, but keep the entries that name no row."""
        chosen = context.gather(indices, choices)
        places = torch.arange(len(chosen), dtype=chosen.dtype, device=chosen.device)
        return torch.where(chosen < 0, chosen, places.masked_fill(chosen >= count, len(chosen)))

    by_token = dict.fromkeys(("grad_unpermuted_tokens", "probs"), ("token",))
    yield SlicePlan(
        by_token | {"permuted_tokens": ("row",), "sorted_indices": Computed(renumbered, choices, traceable=True)},
        [None, ("token", probs.shape[1])],
        {"permuted_tokens_size_0": sliced_length("row")},
        derived={"row": DerivedAxis(rows, choices, count)},
        reusable=True,
    )
