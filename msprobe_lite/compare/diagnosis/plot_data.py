"""Computes the data that a report plots for an output that did not pass. Its size does not depend on the tensor's."""

import math

import torch
from msgspec import structs
from torch import Tensor

from msprobe_lite.compare.diagnosis.messages import format_value, unravel_index
from msprobe_lite.compare.floats import equal_nan, to_fp64, ulp
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.operators.slicing.rules import foreach, losses, pointwise
from msprobe_lite.records.result import ULP_EDGES, OutputResult, PlotAxis, PlotData, WorstElement
from msprobe_lite.util.memory import OutOfMemory

_GRID_ROWS, _GRID_COLUMNS = 24, 32
# The scatter plot has this many of the marked elements, and as many of the others.
_POINTS = 48
_WORST_ELEMENTS = 8
# How many inputs are tried as the x axis of the scatter plot.
_MAX_OPERANDS = 4
# A foreach call may have hundreds of wrong outputs, and its verdict has to fit in one message.
_MAX_PLOTS_PER_CALL = 3
_EXPECTED = "expected value"
# These arguments only receive the result.
_OUT_ARGUMENTS = ("out", "grad_input")
# torch does not tag every elementwise operator, so the way in which a call is sliced also counts.
_ELEMENTWISE_SLICING = (
    pointwise.broadcasting,
    pointwise.with_buffer,
    pointwise.like_input,
    foreach.elementwise,
    losses.elementwise_backward,
)
_GOLDEN_RATIO = 0.6180339887498949


def plot_data_for(
    replay: Replay, output: Output, expected: Tensor, used: Tensor, allowed: Tensor | None = None, near: float = 1.0
) -> PlotData | None:
    """Return the plot data of an output, or None if computing it fails, since the verdict must not be lost.

    Args:
        replay: The call.
        output: The output that did not pass.
        expected: Its expected values.
        used: The share of its bound that each element uses. Under an exact rule, whether each is wrong.
        allowed: The allowed errors, or None under an exact rule.
        near: If no element is beyond its bound, those that use more than this share are marked.
    """
    try:
        return _compute_plot_data(replay, output, to_fp64(expected), used, allowed, near)
    except (Exception, OutOfMemory):
        return None


def limit_plot_data(verdicts: list[OutputResult]) -> tuple[OutputResult, ...]:
    """Drop the plot data of all but the few worst outputs."""
    ranked = sorted((each.status, each.plot_data.severity, at) for at, each in enumerate(verdicts) if each.plot_data)
    dropped = {at for _, _, at in ranked[:-_MAX_PLOTS_PER_CALL]}
    return tuple(structs.replace(each, plot_data=None) if at in dropped else each for at, each in enumerate(verdicts))


def _compute_plot_data(
    replay: Replay, output: Output, expected: Tensor, used: Tensor, allowed: Tensor | None, near: float
) -> PlotData:
    got, shape = to_fp64(output.got), output.got.shape
    error = _error(output, got, expected)
    device_ulps = peer_ulps = None
    if allowed is None:
        marks, marked, scores = "wrong", used, error
    else:
        spacing, peer = ulp(expected.abs().nan_to_num(0), output.got.dtype), replay.value(replay.peer, output.label)
        error = error.masked_fill(used == 0, 0)
        device_ulps, scores = error / spacing, used
        if peer.shape == shape:
            peer_ulps = _error(output, to_fp64(peer.to(output.got.dtype)), expected) / spacing
        marks, marked = _choose_marks(used, device_ulps, near)
    hits, others = marked.flatten().nonzero().flatten(), (~marked).flatten().nonzero().flatten()
    severity = _severity(error.flatten()[hits], expected)
    max_ulps = _max_ulps(error.flatten()[hits], expected.flatten()[hits], output.got.dtype)
    worst = hits[scores.flatten()[hits].topk(min(_WORST_ELEMENTS, len(hits))).indices]
    hits, others = torch.cat([worst, _subsample(hits)]).unique(), _subsample(others)
    inputs, shown, split = _inputs(replay, shape), torch.cat([hits, others]), len(hits)
    axes = {f"input {label}": _on_axis(values, shown) for label, values in inputs.items()}
    is_elementwise = _is_elementwise(replay) and bool(inputs)
    candidates = list(axes) if is_elementwise else [_EXPECTED, *axes]
    axes[_EXPECTED] = _on_axis(expected, shown)
    # The axis that best separates the marked elements from the others says most about the fault.
    x_label = min(candidates, key=lambda label: _overlap(axes[label][:split], axes[label][split:]))
    points = tuple(zip(axes.pop(x_label).tolist(), error.flatten()[shown].tolist(), strict=True))
    grid, checked_rows, checked_columns = _grid(output, marked)

    def element(position: int) -> WorstElement:
        at = unravel_index(position, shape)
        index = tuple(output.index_map.index(at)) if output.index_map else at
        bound = None if allowed is None else float(allowed.expand(shape)[at])
        values = {label: format_value(each[at]) for label, each in inputs.items() if is_elementwise}
        return WorstElement(index, format_value(got[at]), format_value(expected[at]), float(error[at]), bound, values)

    return PlotData(
        marks=marks,
        severity=severity,
        grid=grid,
        against=x_label,
        marked_points=points[:split],
        other_points=points[split:],
        device_ulps=_histogram(device_ulps),
        peer_ulps=_histogram(peer_ulps),
        peer=replay.native_device.type,
        worst=tuple(map(element, worst.tolist())),
        other_axes=tuple(PlotAxis(label, tuple(values.tolist())) for label, values in axes.items()),
        checked_rows=checked_rows,
        checked_columns=checked_columns,
        max_ulps=max_ulps,
    )


def _choose_marks(used: Tensor, ulps: Tensor, near: float) -> tuple[str, Tensor]:
    """Return the strictest criterion that marks any element, and its mask. A bias puts none beyond its bound."""
    criteria = [("beyond the bound", used > 1), ("near the bound", used > near), ("not the nearest value", ulps > 0.5)]
    return next(((name, mask) for name, mask in criteria if mask.any()), criteria[0])


def _error(output: Output, got: Tensor, expected: Tensor) -> Tensor:
    dtype = torch.complex128 if got.is_complex() or expected.is_complex() else torch.float64
    correct = equal_nan(got, expected) | (got.isinf() & equal_nan(got, expected.to(output.got.dtype)))
    error = (got.to(dtype) - expected.to(dtype)).abs().nan_to_num(math.inf, math.inf)
    return error.masked_fill(correct if output.ignored is None else correct | output.ignored, 0)


def _severity(errors: Tensor, expected: Tensor) -> float:
    sizes = (expected.abs() if expected.is_complex() else expected.double()).nan_to_num(0, 0, 0)
    largest = errors.max() if len(errors) else errors.sum()
    return float((largest / sizes.square().mean().sqrt()).nan_to_num(0, math.inf))


def _max_ulps(errors: Tensor, expected: Tensor, dtype: torch.dtype) -> float | None:
    if not (dtype.is_floating_point and len(errors)):
        return None
    return float((errors / ulp(expected.abs().double().nan_to_num(0, 0), dtype)).max())


def _subsample(positions: Tensor) -> Tensor:
    """Return a few of the positions, in steps of the golden ratio. Even steps could all fall into one column."""
    if len(positions) <= _POINTS:
        return positions
    fractions = (torch.arange(_POINTS, dtype=torch.float64) * _GOLDEN_RATIO).frac()
    return positions[(fractions * len(positions)).long().to(positions.device)]


def _is_elementwise(replay: Replay) -> bool:
    return replay.spec.is_elementwise or replay.spec.slicing in _ELEMENTWISE_SLICING


def _inputs(replay: Replay, shape: torch.Size) -> dict[str, Tensor]:
    """Return the first few tensor arguments that have a value for each output element, in the output's shape.

    `self` comes first, since a kernel's branches depend on it more often than on a gradient.
    """

    def fits(own: tuple[int, ...]) -> bool:
        broadcasts = len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))
        return broadcasts if _is_elementwise(replay) else own == shape

    labels = [label for label, each in replay.tensors.items() if fits(each.shape) and label not in _OUT_ARGUMENTS]
    labels.sort(key=lambda label: label != "self")
    return {label: replay.to_device(replay.tensors[label]).expand(shape) for label in labels[:_MAX_OPERANDS]}


def _on_axis(values: Tensor, positions: Tensor) -> Tensor:
    """Return the values at these flat positions as real numbers."""
    values = to_fp64(values).flatten()[positions.to(values.device)]
    return values.abs() if values.is_complex() else values.double()


def _overlap(marked: Tensor, others: Tensor) -> int:
    """Return how many of the other values lie within the range of the marked ones: 0, 1 or 2 quarters.

    The steps are coarse, so that chance does not choose the axis.
    """
    if not len(marked) or not len(others):
        return 0
    shares = [
        float(((rest >= hits.min()) & (rest <= hits.max())).double().mean())
        for hits, rest in ((marked, others), (marked.abs(), others.abs()))
    ]
    return min(int(4 * min(shares)), 2)


def _histogram(ulps: Tensor | None) -> tuple[int, ...]:
    if ulps is None:
        return ()
    bins = torch.bucketize(ulps.flatten(), ulps.new_tensor(ULP_EDGES))
    return tuple(bins.bincount(minlength=len(ULP_EDGES) + 1).tolist())


def _grid(
    output: Output, marked: Tensor
) -> tuple[tuple[tuple[int | None, ...], ...], tuple[int, ...], tuple[int, ...]]:
    """Return a plot's `grid`, `checked_rows` and `checked_columns`. The leading axes are flattened into rows."""
    index_map, shape = output.index_map, tuple(marked.shape) or (1,)
    full_shape = (index_map.full.shape if index_map else shape) or (1,)
    positions = [torch.arange(size) for size in shape]
    if index_map:
        positions = [index_map.along(dim, each) for dim, each in enumerate(positions)]
    rows = torch.zeros(1, dtype=torch.int64)
    for along_axis, size in zip(positions[:-1], full_shape, strict=False):
        rows = (rows[:, None] * size + along_axis).flatten()
    all_rows = math.prod(full_shape[:-1])
    height, width = min(_GRID_ROWS, all_rows), min(_GRID_COLUMNS, full_shape[-1])
    row_cells, column_cells = rows * height // all_rows, positions[-1] * width // full_shape[-1]
    row, column = marked.reshape(len(rows), -1).nonzero().cpu().unbind(1)
    counts = (row_cells[row] * width + column_cells[column]).bincount(minlength=height * width).view(height, width)
    checked_rows = tuple(row_cells.bincount(minlength=height).tolist())
    checked_columns = tuple(column_cells.bincount(minlength=width).tolist())
    grid = tuple(
        tuple(count if checked_rows[y] and checked_columns[x] else None for x, count in enumerate(line))
        for y, line in enumerate(counts.tolist())
    )
    return grid, checked_rows, checked_columns
