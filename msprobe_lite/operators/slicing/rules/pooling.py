"""Slices pooling, upsampling and padding by image and channel."""

import math
from collections.abc import Iterator

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import SlicePlan, require, sliced_shape


def by_image_and_channel(args: BoundArguments, *, spatial_dims: int, backward: bool = False) -> Iterator[SlicePlan]:
    """Slice the dimensions before the last `spatial_dims`. With `backward`, the output has the input's shape."""
    shape = args["input_size"] or args.first("self", "input").shape
    require(len(shape) - spatial_dims in (1, 2))
    axes, spatial = ("image", "channel")[spatial_dims - len(shape) :], tuple(shape[-spatial_dims:])
    overrides = {"input_size": sliced_shape(axes + spatial)} if args["input_size"] else {}
    if not backward:  # an estimate is enough, because it only serves the budget
        spatial = args["output_size"] or (math.ceil(math.prod(spatial) * math.prod(args["scale_factors"] or ())),)
    yield SlicePlan(dict.fromkeys(args.operands(), axes), [(*axes, *spatial)] * args.schema.returns, overrides)
