"""Slices rotary embeddings by token. Of the table of cosines and sines, a slice holds the rows of its tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, Computed, DerivedAxis, SliceContext, SlicePlan, require


def _by_position(args: BoundArguments, inputs: list[str], outputs: list[tuple[int, ...]]) -> SlicePlan:
    """Return the plan that slices these inputs along their first dimension, given the rest of each output's shape."""
    rows, (*sections, tokens) = len(args["cos_sin_cache"]), args["positions"].shape
    require(all(len(args[name]) == tokens for name in inputs))
    layout = (*sections, "token")

    def used_rows(context: SliceContext) -> Tensor:
        return context.gather(context.arguments["positions"], layout).flatten().long().clamp(0, rows - 1)

    def renumbered(context: SliceContext, positions: Tensor) -> Tensor:
        chosen = context.gather(positions, layout)
        new = torch.arange(chosen.numel(), dtype=chosen.dtype, device=chosen.device).view(chosen.shape)
        return new.masked_fill((chosen < 0) | (chosen >= rows), -1)

    layouts = dict.fromkeys(args.operands(), WHOLE) | dict.fromkeys(inputs, ("token",))
    return SlicePlan(
        layouts | {"positions": Computed(renumbered, layout), "cos_sin_cache": ("position",)},
        [("token", *rest) for rest in outputs],
        axes={"token": tokens},
        derived={"position": DerivedAxis(used_rows, layout, rows)},
        reusable=True,
    )


def query_and_key(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an operator that rotates `query` and `key` by `positions`."""
    shapes = [tuple(args[name].shape[1:]) for name in ("query", "key")]
    yield _by_position(args, ["query", "key"], shapes[: args.schema.returns])


def fused_projection(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an operator that splits `input` into a query, a key and a value."""
    yield _by_position(args, ["input"], [(args["q_hidden_size"],), *[(args["kv_hidden_size"],)] * 2])


def with_tables(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an operator that is given each token's cosines and sines, along the dimensions that they have too."""
    cos = args["cos"]
    require(args["query"].dim() == args["key"].dim() == cos.dim())

    def layout(name: str) -> tuple[str | int, ...]:
        *leading, width = args[name].shape
        return *(f"axis{dim}" if cos.shape[dim] > 1 else size for dim, size in enumerate(leading)), width

    yield SlicePlan({name: layout(name) for name in args.operands()}, [layout("query"), layout("key")])
