"""Slices operators that quantise, by the rows or blocks that have scales of their own."""

from collections.abc import Iterator

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import SlicePlan, axis_per_dim, require


def dynamic_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice per-token quantisation by token."""
    require(args["quant_mode"] in (None, "pertoken") and args["group_index"] is None)
    name = args.name_of("input", "self")
    layout = axis_per_dim(args[name].shape, [-1])
    yield SlicePlan({name: layout, "smooth_scales": (..., *layout)}, [layout, layout[:-1]])
