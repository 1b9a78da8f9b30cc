"""Normalisations: by what has its own statistics, and for the weights' gradients by column or channel."""

from collections.abc import Iterator

from msprobe_lite.operators.slicing.layouts import (
    EMPTIED,
    WHOLE,
    Blocks,
    Layout,
    Plan,
    counted,
    numbered,
    require,
    sized,
)
from msprobe_lite.operators.slicing.registry import Given, rule

_ACTIVATIONS = ("input", "self", "x1", "x2", "grad_out", "grad_output", "dy")
_PARAMETERS = ("weight", "bias", "gamma")
_STATISTICS = ("mean", "rstd")
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "save_var")


def _rows_and_width(given: Given) -> tuple[Layout, Layout]:
    require(given["normalized_shape"] or given["gamma"] is not None)
    width = tuple(given["normalized_shape"] or given["gamma"].shape)
    shape = given.first(*_ACTIVATIONS).shape
    require(width and shape[-len(width) :] == width)
    return numbered(shape[: -len(width)]), width


def _by_row(rows: Layout) -> dict[str, Layout]:
    return dict.fromkeys(_ACTIVATIONS + _STATISTICS, rows) | dict.fromkeys(_PARAMETERS, WHOLE)


def _wanted(given: Given) -> list[bool]:
    return list(given["output_mask"] or [True] * given.signature.returns)


def _asking_for(given: Given, wanted: list[bool]) -> dict[str, list[bool]]:
    return {} if given["output_mask"] is None else {"output_mask": wanted}


@rule("""
    native_layer_norm layer_norm rms_norm _fused_rms_norm npu::npu_rms_norm npu::npu_add_rms_norm
    npu::npu_layer_norm_eval
""")
def layer_norm(given: Given) -> Iterator[Plan]:
    rows, width = _rows_and_width(given)
    third = rows + width if given["x2"] is not None else rows
    yield Plan(_by_row(rows), [rows + width, rows, third][: given.signature.returns])


@rule("native_layer_norm_backward _fused_rms_norm_backward npu::npu_rms_norm_backward")
def layer_norm_backward(given: Given) -> Iterator[Plan]:
    rows, width = _rows_and_width(given)
    of_input, *of_weights = _wanted(given)
    if of_input:
        yield Plan(_by_row(rows), [rows + width], _asking_for(given, [True] + [False] * len(of_weights)))
    if any(of_weights):
        # The statistics are given, so a column owes nothing to the others.
        columns = numbered(width, name="column")
        inputs = dict.fromkeys(_ACTIVATIONS + _PARAMETERS, (..., *columns)) | dict.fromkeys(_STATISTICS, WHOLE)
        shape = {"normalized_shape": sized(columns)} if given["normalized_shape"] else {}
        outputs = [None, *(columns if wanted else None for wanted in of_weights)]
        yield Plan(inputs, outputs, _asking_for(given, [False, *of_weights]) | shape)


def _by_channel(given: Given, layout: Layout) -> dict[str, object]:
    # Statistics that were not saved are empty.
    vectors = {name: ("channel",) for name in _PER_CHANNEL if given[name] is not None and given[name].numel()}
    return dict.fromkeys(_ACTIVATIONS, layout) | vectors | dict.fromkeys(("reserve", "reserveSpace"), EMPTIED)


@rule("""
    batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_no_update
    _batch_norm_with_update cudnn_batch_norm miopen_batch_norm
""")
def batch_norm(given: Given) -> Iterator[Plan]:
    images, _, *plane = given["input"].shape
    training = given["training"] or given.signature.family == "_batch_norm_with_update"
    layout = (images if training else "image", "channel", *plane)
    yield Plan(_by_channel(given, layout), [layout, ("channel",), ("channel",)] if training else [layout])


@rule("native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward")
def batch_norm_backward(given: Given) -> Iterator[Plan]:
    images, _, *plane = given["input"].shape
    layout = (images, "channel", *plane)
    outputs = zip((layout, ("channel",), ("channel",)), _wanted(given), strict=True)
    yield Plan(_by_channel(given, layout), [output if wanted else None for output, wanted in outputs])


def _by_group(given: Given, image: object) -> Plan:
    _, channels, *plane = given["input"].shape
    groups = given.name_of("group", "num_groups")
    require(channels % given[groups] == 0)
    group = Blocks("group", channels // given[groups])
    layout, statistic = (image, group, *plane), (image, "group")
    inputs = dict.fromkeys(_ACTIVATIONS, layout) | dict.fromkeys(_PARAMETERS, (group,))
    sizes = {groups: "group", "N": image, "C": group}
    plain = {name: counted(entry) for name, entry in sizes.items() if name in given}
    return Plan(inputs | dict.fromkeys(_STATISTICS, statistic), [layout, statistic, statistic], plain)


@rule("native_group_norm group_norm npu::npu_group_norm_silu")
def group_norm(given: Given) -> Iterator[Plan]:
    yield _by_group(given, "image")


@rule("native_group_norm_backward")
def group_norm_backward(given: Given) -> Iterator[Plan]:
    of_input, *of_weights = _wanted(given)
    if of_input:
        plan = _by_group(given, "image")
        yield Plan(plan.inputs, plan.outputs[:1], plan.plain | {"output_mask": [True, False, False]})
    if any(of_weights):
        plan = _by_group(given, len(given["input"]))
        outputs = [None, *(plan.inputs["weight"] if wanted else None for wanted in of_weights)]
        yield Plan(plan.inputs, outputs, plan.plain | {"output_mask": [False, *of_weights]})
