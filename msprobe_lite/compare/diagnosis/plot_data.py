"""Computes the data that a report plots for an output that did not pass. Its size does not depend on the tensor's."""

import math
from collections.abc import Iterator

import torch
from msgspec import structs
from torch import Tensor

from msprobe_lite.compare.diagnosis.messages import format_value, unravel_index
from msprobe_lite.compare.floats import equal_nan, to_fp64, ulp
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.records.result import ULP_EDGES, OutputResult, PlotData, WorstElement
from msprobe_lite.util.memory import OutOfMemory

_GRID_ROWS, _GRID_COLUMNS = 24, 32
# The scatter plot has this many of the marked elements, and as many of the others.
_POINTS = 48
_WORST_ELEMENTS = 8
# How many inputs are tried as the x axis of the scatter plot.
_MAX_OPERANDS = 4
# A foreach call may have hundreds of wrong outputs, and its verdict has to fit in one message.
_MAX_PLOTS_PER_CALL = 3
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
    worst = hits[scores.flatten()[hits].topk(min(_WORST_ELEMENTS, len(hits))).indices]
    hits, others = torch.cat([worst, _subsample(hits)]).unique(), _subsample(others)
    # The axis that best separates the marked elements from the others says most about the fault.
    x_label, x_values = min(_x_axes(replay, expected), key=lambda axis: _overlap(axis[1][hits], axis[1][others]))

    def points(positions: Tensor) -> tuple[tuple[float, float], ...]:
        return tuple(zip(x_values[positions].tolist(), error.flatten()[positions].tolist(), strict=True))

    def element(position: int) -> WorstElement:
        at = unravel_index(position, shape)
        index = tuple(output.index_map.index(at)) if output.index_map else at
        bound = None if allowed is None else float(allowed.expand(shape)[at])
        return WorstElement(index, format_value(got[at]), format_value(expected[at]), float(error[at]), bound)

    return PlotData(
        marks=marks,
        severity=severity,
        grid=_grid(output, marked),
        against=x_label,
        marked_points=points(hits),
        other_points=points(others),
        device_ulps=_histogram(device_ulps),
        peer_ulps=_histogram(peer_ulps),
        peer=replay.native_device.type,
        worst=tuple(map(element, worst.tolist())),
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


def _subsample(positions: Tensor) -> Tensor:
    """Return a few of the positions, in steps of the golden ratio. Even steps could all fall into one column."""
    if len(positions) <= _POINTS:
        return positions
    fractions = (torch.arange(_POINTS, dtype=torch.float64) * _GOLDEN_RATIO).frac()
    return positions[(fractions * len(positions)).long().to(positions.device)]


def _x_axes(replay: Replay, expected: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the label and the flat values of each candidate for the x axis, the preferred one first."""
    operands = [
        (label, each) for label, each in replay.tensors.items() if each.shape == expected.shape and label != "out"
    ]
    inputs = [(f"input {label}", replay.to_device(snapshot)) for label, snapshot in operands[:_MAX_OPERANDS]]
    result = [("expected value", expected)]
    for label, values in inputs + result if replay.spec.is_elementwise else result + inputs:
        yield label, (to_fp64(values).abs() if values.is_complex() else values.double()).flatten()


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


def _grid(output: Output, marked: Tensor) -> tuple[tuple[int | None, ...], ...]:
    """Count the marked elements in each cell of the full tensor, whose leading axes are flattened into rows."""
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
    checked_rows, checked_columns = set(row_cells.unique().tolist()), set(column_cells.unique().tolist())
    return tuple(
        tuple(count if y in checked_rows and x in checked_columns else None for x, count in enumerate(line))
        for y, line in enumerate(counts.tolist())
    )
