"""Slices normalisations by whatever has its own statistics, and their parameters' gradients by column or channel."""

from collections.abc import Iterator

from msprobe_lite.bench_functions.quantization.quantized_norms import unused_quantized_outputs
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    EMPTY,
    WHOLE,
    Blocks,
    Layout,
    SlicePlan,
    axis_per_dim,
    require,
    sliced_length,
    sliced_shape,
    with_entry,
)

# The names that these operators give their arguments.
_ACTIVATIONS = ("input", "self", "x", "x1", "x2", "grad_out", "grad_output", "dy")
_PARAMETERS = ("weight", "bias", "gamma", "beta")
_STATISTICS = ("mean", "rstd")
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "save_var")


def _rows_and_width(args: BoundArguments) -> tuple[Layout, Layout]:
    """Return the layout of the leading dimensions, and the shape that is normalised."""
    require(args["normalized_shape"] or args["gamma"] is not None)
    width = tuple(args["normalized_shape"] or args["gamma"].shape)
    shape = args.first(*_ACTIVATIONS).shape
    require(width and shape[-len(width) :] == width)
    return axis_per_dim(shape[: -len(width)]), width


def _by_row(rows: Layout) -> dict[str, Layout]:
    return dict.fromkeys(_ACTIVATIONS + _STATISTICS, rows) | dict.fromkeys(_PARAMETERS, WHOLE)


def _output_mask(args: BoundArguments) -> list[bool]:
    return list(args["output_mask"] or [True] * args.schema.returns)


def _output_mask_override(args: BoundArguments, mask: list[bool]) -> dict[str, list[bool]]:
    return {} if args["output_mask"] is None else {"output_mask": mask}


def layer_norm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice a layer norm or an RMS norm by row."""
    rows, width = _rows_and_width(args)
    third = rows + width if args["x2"] is not None else rows  # the sum of a fused add, or else a statistic
    yield SlicePlan(_by_row(rows), [rows + width, rows, third][: args.schema.returns])


def quantized_norm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice a norm with two quantised outputs by row. It also returns the sum, and may return the scales of both."""
    rows, width = _rows_and_width(args)
    unspecified = unused_quantized_outputs(args)
    outputs = [rows + width] * 3 + [rows] * (args.schema.returns - 3)
    outputs_in_use = [None if position in unspecified else layout for position, layout in enumerate(outputs)]
    yield SlicePlan(dict.fromkeys(args.operands(), WHOLE) | _by_row(rows), outputs_in_use)


def layer_norm_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the input's gradient by row, and the parameters' gradients by column."""
    rows, width = _rows_and_width(args)
    wants_input, *wants_parameters = _output_mask(args)
    if wants_input:
        overrides = _output_mask_override(args, [True] + [False] * len(wants_parameters))
        yield SlicePlan(_by_row(rows), [rows + width], overrides)
    if any(wants_parameters):
        # The statistics are arguments, so a column does not depend on the other columns.
        columns = axis_per_dim(width, name="column")
        inputs = dict.fromkeys(_ACTIVATIONS + _PARAMETERS, (..., *columns)) | dict.fromkeys(_STATISTICS, WHOLE)
        shape = {"normalized_shape": sliced_shape(columns)} if args["normalized_shape"] else {}
        outputs = [None, *(columns if wanted else None for wanted in wants_parameters)]
        yield SlicePlan(inputs, outputs, _output_mask_override(args, [False, *wants_parameters]) | shape)


def _by_channel(args: BoundArguments, layout: Layout) -> dict[str, object]:
    # Statistics that were not saved are empty.
    vectors = {name: ("channel",) for name in _PER_CHANNEL if args[name] is not None and args[name].numel()}
    return dict.fromkeys(_ACTIVATIONS, layout) | vectors | dict.fromkeys(("reserve", "reserveSpace"), EMPTY)


def batch_norm(args: BoundArguments, *, always_training: bool = False) -> Iterator[SlicePlan]:
    """Slice by channel, and in evaluation by image too. Set `always_training` if there is no `training` argument."""
    images, _, *spatial = args["input"].shape
    training = always_training or args["training"]
    layout = (images if training else "image", "channel", *spatial)
    yield SlicePlan(_by_channel(args, layout), [layout, ("channel",), ("channel",)] if training else [layout])


def batch_norm_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice all three gradients by channel."""
    images, _, *spatial = args["input"].shape
    layout = (images, "channel", *spatial)
    outputs = zip((layout, ("channel",), ("channel",)), _output_mask(args), strict=True)
    yield SlicePlan(_by_channel(args, layout), [output if wanted else None for output, wanted in outputs])


def weight_norm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice a weight normalisation, or its gradient, along the one dimension that it does not reduce."""
    shape, dim = args.first("v", "saved_v").shape, args["dim"]
    layout = with_entry(tuple(shape), dim, "row")
    yield SlicePlan(dict.fromkeys(args.operands(), layout), [layout, with_entry((1,) * len(shape), dim, "row")])


def _by_group(args: BoundArguments, image: str | int) -> SlicePlan:
    """Return the plan of a group norm. `image` is the layout entry of the first dimension."""
    _, channels, *spatial = args["input"].shape
    groups = args.name_of("group", "num_groups")
    require(channels % args[groups] == 0)
    group = Blocks("group", channels // args[groups])
    layout, statistic = (image, group, *spatial), (image, "group")
    inputs = dict.fromkeys(_ACTIVATIONS, layout) | dict.fromkeys(_PARAMETERS, (group,))
    lengths = {groups: "group", "N": image, "C": group}
    overrides = {name: sliced_length(entry) for name, entry in lengths.items() if name in args}
    return SlicePlan(inputs | dict.fromkeys(_STATISTICS, statistic), [layout, statistic, statistic], overrides)


def group_norm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by image and group."""
    yield _by_group(args, "image")


def group_norm_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the input's gradient by image and group, and the parameters' gradients by group."""
    wants_input, *wants_parameters = _output_mask(args)
    if wants_input:
        plan = _by_group(args, "image")
        yield SlicePlan(plan.inputs, plan.outputs[:1], plan.overrides | {"output_mask": [True, False, False]})
    if any(wants_parameters):
        plan = _by_group(args, len(args["input"]))
        outputs = [None, *(plan.inputs["weight"] if wanted else None for wanted in wants_parameters)]
        yield SlicePlan(plan.inputs, outputs, plan.overrides | {"output_mask": [False, *wants_parameters]})
