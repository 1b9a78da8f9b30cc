"""Slices vLLM's layers by token. They write into their arguments, and return nothing."""

from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import Computed, DerivedAxis, SliceContext, SlicePlan, axis_per_dim, require


def by_token(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension but the last. A `weight` stays whole."""
    require(args["input"].dim() > 1)
    rows = axis_per_dim(args["input"].shape[:-1])
    yield SlicePlan({name: () if name == "weight" else rows for name in args.operands()}, [])


def rotary_embedding(args: BoundArguments) -> Iterator[SlicePlan]:
    """Keep the chosen tokens, and of the table one row for each."""
    table = args["cos_sin_cache"]
    require(args["positions"].shape == args["query"].shape[:1])

    def positions(context: SliceContext) -> Tensor:
        return context.gather(context.arguments["positions"], ("token",)).long()

    def renumbered(context: SliceContext, whole: Tensor) -> Tensor:
        chosen = positions(context)
        rows = torch.arange(len(chosen), dtype=whole.dtype, device=whole.device)
        return rows.masked_fill((chosen < 0) | (chosen >= len(table)), -1)

    row = DerivedAxis(lambda context: positions(context).clamp(0, len(table) - 1), ("token",), len(table))
    inputs = {"query": ("token",), "key": ("token",), "cos_sin_cache": ("row",)}
    yield SlicePlan(inputs | {"positions": Computed(renumbered, ("token",))}, [], derived={"row": row})


def onednn_mm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Keep some rows of the input, and some columns of the weight."""
    require(args["weight"] is not None and args["c"].dim() == 2)
    yield SlicePlan({"c": ("row", "column"), "a": ("row",), "bias": ("column",), "weight": (None, "column")}, [])


def by_request(args: BoundArguments) -> Iterator[SlicePlan]:
    """Keep some rows of the logits, each of which gives one token."""
    yield SlicePlan(dict.fromkeys(args.operands(), ("row",)), [("row",)])
