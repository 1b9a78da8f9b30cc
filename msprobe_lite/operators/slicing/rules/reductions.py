"""Slices reductions by the dimensions that they keep."""

from collections.abc import Iterator

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import SlicePlan, axis_per_dim, last_axis, sliced_axis
from msprobe_lite.operators.slicing.rules.along_dim import dim_list
from msprobe_lite.operators.slicing.rules.pointwise import broadcasting


def by_kept_dims(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension that is not reduced. A reduction to one number is not sliced."""
    if args["other"] is not None:  # `max` and `min` of two tensors
        yield from broadcasting(args)
        return
    layout = axis_per_dim(args["self"].shape, dim_list(args["dim"]))
    output = tuple(entry if sliced_axis(entry) else 1 for entry in layout if sliced_axis(entry) or args["keepdim"])
    yield SlicePlan({"self": layout}, [output] * args.schema.returns, prefer_whole=last_axis(layout))
