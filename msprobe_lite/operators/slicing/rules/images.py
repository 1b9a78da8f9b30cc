"""Slices operators that rearrange or resample images, by image and channel, and where possible by position too."""

import math
from collections.abc import Iterator

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, Blocks, SlicePlan, axis_per_dim, require, sliced_length


def pixel_shuffle(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice `pixel_shuffle` or its inverse along every dimension, by the blocks that are exchanged."""
    factor, batch = args.first("upscale_factor", "downscale_factor"), axis_per_dim(args["self"].shape[:-3])
    deep = (*batch, Blocks("channel", factor * factor), "row", "column")
    wide = (*batch, "channel", Blocks("row", factor), Blocks("column", factor))
    source, output = (deep, wide) if args["upscale_factor"] else (wide, deep)
    yield SlicePlan({"self": source}, [output], prefer_whole="column")


def patches(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice `im2col`, which makes a column of each patch, or `col2im`, by image and channel."""
    source, size = args["self"], args["output_size"]
    image = ("image",) if source.dim() == (3 if size else 4) else ()
    columns = (*image, Blocks("channel", math.prod(args["kernel_size"])))
    if size:
        yield SlicePlan({"self": columns}, [(*image, "channel", *size)])
    else:  # an estimate of the number of patches is enough, because it only serves the budget
        count = -(-math.prod(source.shape[-2:]) // math.prod(args["stride"]))
        yield SlicePlan({"self": (*image, "channel")}, [(*columns, count)])


def grid_sample(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by image, channel, and point of the grid."""
    points = axis_per_dim(args["grid"].shape[1:-1])
    yield SlicePlan({"input": ("image", "channel"), "grid": ("image", *points)}, [("image", "channel", *points)])


def grid_sample_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the input's gradient by image and channel, and the grid's by image and point."""
    (_, _, *spatial), grid = args["input"].shape, args["grid"].shape
    if args["output_mask"][0]:
        layout = ("image", "channel", *spatial)
        yield SlicePlan({"grad_output": ("image", "channel"), "input": layout, "grid": ("image",)}, [layout])
    if args["output_mask"][1]:
        layout = ("image", *axis_per_dim(grid[1:-1]), grid[-1])
        inputs = {"grad_output": ("image", None, *layout[1:-1]), "input": ("image",), "grid": layout}
        yield SlicePlan(inputs, [None, layout], {"output_mask": [False, True]})


def regions(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the pooling of regions by region and channel. A region names its image, so all images are kept."""
    output = ("region", "channel", args["pooled_height"], args["pooled_width"])
    require(args["rois"].dim() == 2)
    yield SlicePlan({"input": (None, "channel"), "rois": ("region",)}, [output] * args.schema.returns)


def regions_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the gradient of the pooling of regions by channel."""
    inputs = {"grad": (None, "channel"), "argmax": (None, "channel"), "rois": WHOLE}
    output = (args["batch_size"], "channel", args["height"], args["width"])
    yield SlicePlan(inputs, [output], {"channels": sliced_length("channel")})
