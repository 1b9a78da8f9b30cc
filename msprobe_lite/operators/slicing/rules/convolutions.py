"""Slices convolutions by image and channel, or by image and group. The spatial dimensions stay whole."""

import math
from collections.abc import Iterator
from typing import Any

from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import Blocks, Layout, SlicePlan, require, sliced_length, sliced_shape


def convolution(args: BoundArguments, *, transposed: bool = False) -> Iterator[SlicePlan]:
    """Slice by image and output channel. Set `transposed` for an operator that is transposed without an argument."""
    transposed = transposed or bool(args["transposed"])
    name, rank = args.name_of("input", "self"), args["weight"].dim()
    in_channels, out_channels, weight, overrides = _channel_layouts(args, transposed, None, "out channel")
    image = ("image",) if args[name].dim() == rank else ()
    # An estimate of the output's spatial size is enough, because it only serves the budget.
    strides = list(args["stride"] or [1])
    total_stride = math.prod(strides * (rank - 2) if len(strides) == 1 else strides)
    spatial = math.prod(args[name].shape[len(image) + 1 :])
    spatial = spatial * total_stride if transposed else -(-spatial // total_stride)
    inputs = {name: (*image, in_channels), "weight": weight, "bias": (out_channels,)}
    yield SlicePlan(inputs, [(*image, out_channels, spatial)], overrides)


def convolution_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the input's gradient by image and input channel, and the parameters' gradients by both channels."""
    (wants_input, wants_weight, wants_bias), transposed = args["output_mask"], bool(args["transposed"])
    require(args["input"].dim() == args["weight"].dim())
    if wants_input:
        in_channels, out_channels, weight, overrides = _channel_layouts(args, transposed, "in channel", None)
        layout = ("image", in_channels, *args["input"].shape[2:])
        inputs = {"grad_output": ("image", out_channels), "input": layout, "weight": weight}
        yield SlicePlan(inputs, [layout], overrides | {"output_mask": [True, False, False], "bias_sizes": None})
    if wants_weight or wants_bias:
        in_channels, out_channels, weight, overrides = _channel_layouts(args, transposed, "in channel", "out channel")
        inputs = {"grad_output": (None, out_channels), "input": (None, in_channels), "weight": weight}
        overrides["output_mask"] = [False, wants_weight, wants_bias]
        overrides["bias_sizes"] = sliced_shape((out_channels,)) if wants_bias else None
        outputs = [None, weight if wants_weight else None, (out_channels,) if wants_bias else None]
        yield SlicePlan(inputs, outputs, overrides)


def _channel_layouts(
    args: BoundArguments, transposed: bool, in_axis: str | None, out_axis: str | None
) -> tuple[Any, Any, Layout, Arguments]:
    """Return the layout entries of the input and output channels, the weight's layout, and the overrides.

    Without groups the entries are `in_axis` and `out_axis`, where None keeps those channels whole. A grouped
    convolution is sliced by group instead.
    """
    (first, second, *kernel), groups = args["weight"].shape, args["groups"]
    if groups == 1:
        first_axis, second_axis = (in_axis, out_axis) if transposed else (out_axis, in_axis)
        return in_axis, out_axis, (first_axis or first, second_axis or second, *kernel), {}
    require(first % groups == 0)
    outer, inner = Blocks("group", first // groups), Blocks("group", second)
    in_channels, out_channels = (outer, inner) if transposed else (inner, outer)
    return in_channels, out_channels, (outer, second, *kernel), {"groups": sliced_length("group")}
