"""Slices the fused operators that also exchange data between ranks.

The slices of all members must together be a smaller call of the whole group. Each member picks its indices from the
same seed, so every plan fixes the number of indices of each axis, and lists the axes that the members share first.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.parallel.expert_parallel import BOOKKEEPING, by_expert
from msprobe_lite.bench_functions.quantization.rounding import ROW_MAXIMA
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    EMPTY,
    WHOLE,
    DerivedAxis,
    Layout,
    SliceContext,
    SlicePlan,
    axis_per_dim,
    require,
)
from msprobe_lite.operators.slicing.rules.moe.groups import row_of_each_part
from msprobe_lite.operators.slicing.rules.moe.routing import row_maxima

_ROWS, _COLUMNS = 6, 32
# The work of joining tokens grows with the square of the group, so a large group takes fewer columns of them.
_TOKEN_COLUMNS_OF_GROUP, _MIN_TOKEN_COLUMNS = 256, 4
# One row of each segment is taken, at one of this many places from its first row to its last.
_PLACES = 64


def _matmul_plan(args: BoundArguments, input_row: str, rows: int, outputs: list[Any]) -> SlicePlan:
    """Slice by column, and by the same rows of each member's share, which has `rows` of them."""
    require(args["input"].dim() == args["x2"].dim() == 2)
    has_mx_scales = args["x2_scale"] is not None and args["x2_scale"].dim() == 3
    by_column = (None, "column") if has_mx_scales else (..., "column")
    by_row = {name: (input_row,) for name in ("input", "x1_scale") if args[name] is not None and args[name].dim()}
    return SlicePlan(
        by_row | {"x2": (None, "column"), "x2_scale": by_column, "bias": ("column",)},
        outputs,
        axes={"row": rows, "column": args["x2"].shape[1]},
        derived={"row of all": row_of_each_part(rows, args["world_size"], args["input"].device)},
        counts={"row": _ROWS, "column": _COLUMNS},
    )


def mm_reduce_scatter(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row and column of the output."""
    require(len(args["input"]) % args["world_size"] == 0)
    yield _matmul_plan(args, "row of all", len(args["input"]) // args["world_size"], [("row", "column")])


def all_gather_mm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row of the input, and by column."""
    gathered = ("row of all", args["input"].shape[-1]) if args["gather_output"] else None
    yield _matmul_plan(args, "row", len(args["input"]), [("row of all", "column"), gathered])


def mm_all_reduce(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row and column."""
    *shape, _ = args["x1"].shape
    require(args["x2"].dim() == 2 and (len(shape) == 1 or args["pertoken_scale"] is None))
    rows: Layout = axis_per_dim(shape)
    by_row = dict.fromkeys(("x1", "pertoken_scale"), rows) | {"x3": (*rows, "column")}
    yield SlicePlan(
        by_row | dict.fromkeys(("x2", "bias", "dequant_scale"), (..., "column")),
        [(*rows, "column")],
        axes=dict(zip(rows, shape, strict=True)) | {"column": args["x2"].shape[1]},
        counts=dict.fromkeys(rows, _ROWS) | {"column": _COLUMNS},
    )


def _token_plan(args: BoundArguments, by_column: Sequence[str], outputs: list[Any]) -> SlicePlan:
    inputs: dict[str, Any] = dict.fromkeys(args.operands(), WHOLE) | dict.fromkeys(by_column, (..., "column"))
    columns = min(_COLUMNS, max(_MIN_TOKEN_COLUMNS, _TOKEN_COLUMNS_OF_GROUP // args["ep_world_size"]))
    return SlicePlan(inputs | dict.fromkeys(BOOKKEEPING, EMPTY), outputs, counts={"column": columns})


def dispatch(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by column. To quantise them, the slice is also given the largest magnitude of each whole row."""
    # These lengths only serve the estimate of the slice's size.
    rows, experts = args["expert_ids"].numel(), args["moe_expert_num"]
    counts = [(experts // args["ep_world_size"],), (experts,)]
    plan = _token_plan(args, ["x"], [(rows, "column"), (rows,) if args["quant_mode"] else None, None, *counts])
    if args["quant_mode"]:
        plan.overrides[ROW_MAXIMA] = row_maxima
    yield plan


def combine(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by column."""
    yield _token_plan(args, ["expand_x", "shared_expert_x"], [(len(args["expert_ids"]), "column")])


def _row_of_each_segment(lengths: Sequence[int], device: torch.device) -> DerivedAxis:
    """Return the axis that takes one row of each segment that has any. Its sender and its receiver take the same."""
    spans = [
        (start, length - 1) for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False) if length
    ]
    require(spans)

    def indices(context: SliceContext) -> Tensor:
        starts, lasts = torch.tensor(spans, device="cpu").to(device, non_blocking=True).unbind(1)
        return starts + lasts * context.index("place", device)[0] // (_PLACES - 1)

    return DerivedAxis(indices, (len(spans),), sum(lengths))


def _exchange_plan(args: BoundArguments, sent: Sequence[int], received: Sequence[int]) -> SlicePlan:
    """Slice by segment and column. `sent` and `received` are the segments of the input and the output, in order."""
    rows, device = args["gmm_x"], args["gmm_x"].device
    require(sum(sent) == len(rows))
    weight, shared = ("column", None) if args["trans_gmm_weight"] else (None, "column"), args["mm_x"] is not None
    inputs = {"gmm_x": ("sent row",), "gmm_weight": (None, *weight), "mm_x": ("shared row",)}
    inputs["mm_weight"] = ("shared column",) if args["trans_mm_weight"] else (None, "shared column")
    permuted = ("received row", rows.shape[1]) if args["permute_out_flag"] else None
    return SlicePlan(
        inputs,
        [("received row", "column"), ("shared row", "shared column") if shared else None, permuted],
        {name: [min(count, 1) for count in args[name]] for name in ("send_counts", "recv_counts")},
        axes={"place": _PLACES, "column": args["gmm_weight"].shape[1 + weight.index("column")]},
        derived={
            "sent row": _row_of_each_segment(sent, device),
            "received row": _row_of_each_segment(received, device),
        },
        counts={"place": 1, "column": _COLUMNS // 2}
        | ({"shared row": _ROWS, "shared column": _COLUMNS} if shared else {}),
    )


def alltoallv_gmm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice one row of what each rank sends to each expert, and by column."""
    yield _exchange_plan(args, args["send_counts"], by_expert(args["recv_counts"], args["ep_world_size"]))


def gmm_alltoallv(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice one row of what each expert sends to each rank, and by column."""
    yield _exchange_plan(args, by_expert(args["send_counts"], args["ep_world_size"]), args["recv_counts"])
