"""Computes the geometry of the page's charts, in SVG units. The template draws it."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple

from msprobe_lite.records.findings import WORST_FIRST
from msprobe_lite.records.result import ULP_EDGES, OutputResult, PlotData

# The edges of a chart's plotting area.
LEFT, RIGHT, TOP, BOTTOM = 50, 330, 10, 170
_FULL_WIDTH_RIGHT = 1090
_MAX_BARS = 200


class Box(NamedTuple):
    """A rectangle. `kind` is its CSS class, and `title` its tooltip."""

    x: float
    y: float
    width: float
    height: float
    kind: str
    title: str = ""
    opacity: float = 1.0


class Chart(NamedTuple):
    """The shapes of one chart. A dot is its x, y and CSS class. A tick is its position and label."""

    boxes: list[Box]
    dots: list[tuple[float, float, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    right: int = RIGHT


def error_map(output: OutputResult, plot: PlotData) -> Chart:
    """Return a heat map of where the marked elements are in the tensor."""
    grid, boxes = plot.grid, []
    rows, columns = math.prod(output.shape[:-1]), math.prod(output.shape[-1:])
    max_count = max([1, *(count or 0 for line in grid for count in line)])

    def index_range(cell: int, cells: int, size: int) -> str:
        first, last = -(-cell * size // cells), -(-(cell + 1) * size // cells) - 1
        return f"{first:,}" if first == last else f"{first:,} to {last:,}"

    for y, line in enumerate(grid):
        for x, count in enumerate(line):
            width, height = (RIGHT - LEFT) / len(line), (BOTTOM - TOP) / len(grid)
            frame = (LEFT + x * width, TOP + y * height, width, height)
            if count:
                where = f"row {index_range(y, len(grid), rows)}, column {index_range(x, len(line), columns)}"
                boxes.append(Box(*frame, "marked", f"{count:,} in {where}", 0.35 + 0.65 * count / max_count))
            elif count is not None:
                boxes.append(Box(*frame, "clean"))
    x_ticks = [(LEFT + 4.0, "0"), (RIGHT - 8.0, f"{columns - 1:,}")]
    return Chart(boxes, [], x_ticks[:columns], [(TOP + 4.0, "0"), (BOTTOM - 4.0, f"{rows - 1:,}")][:rows])


def scatter(plot: PlotData) -> Chart:
    """Return a scatter plot of error against value.

    Errors are on a log scale. Zero and non-finite errors, and non-finite values, are drawn along the edges.
    """
    points = [(*point, "other") for point in plot.other_points] + [(*point, "marked") for point in plot.marked_points]
    values = [value for value, _, _ in points if math.isfinite(value)] or [0.0]
    exponents = [math.log10(error) for _, error, _ in points if 0 < error < math.inf] or [0.0]
    low, high = min(values), max(values)
    min_exponent, max_exponent = math.floor(min(exponents)), math.floor(max(exponents)) + 1
    has_nonfinite_values = any(not math.isfinite(value) for value, _, _ in points)
    start, end = LEFT + 14, RIGHT - (64 if has_nonfinite_values else 18)

    def x_of(value: float) -> float:
        if not math.isfinite(value):
            return RIGHT - 14
        half_range = high / 2 - low / 2  # halved, so that it cannot overflow
        return start + (end - start) * ((value / 2 - low / 2) / half_range if half_range else 0.5)

    def y_of_exponent(exponent: float) -> float:
        return BOTTOM - 24 - (BOTTOM - TOP - 48) * (exponent - min_exponent) / (max_exponent - min_exponent)

    def y_of(error: float) -> float:
        return y_of_exponent(math.log10(error)) if 0 < error < math.inf else TOP + 7 if error else BOTTOM - 7

    x_ticks: list[tuple[float, str]] = []
    worst = max(plot.marked_points, key=lambda point: point[1], default=(low, 0))[0]
    for value in filter(math.isfinite, (worst, low, high, 0.0 if low < 0 < high else low)):
        if all(abs(x_of(value) - x) > 44 for x, _ in x_ticks):
            x_ticks.append((x_of(value), f"{value:.3g}"))
    tick_exponents = range(max_exponent, min_exponent - 1, -math.ceil((max_exponent - min_exponent) / 5))
    return Chart(
        [],
        [(x_of(value), y_of(error), kind) for value, error, kind in points],
        x_ticks + [(RIGHT - 14.0, "inf, NaN")] * has_nonfinite_values,
        [(TOP + 7, "inf"), *((y_of_exponent(each), f"1e{each}") for each in tick_exponents), (BOTTOM - 7, "0")],
    )


def ulp_bars(plot: PlotData) -> Chart:
    """Return histograms of the device's and the peer's errors in ULPs.

    Counts are on a log scale, so that one element is visible beside a million.
    """
    labels = [*("½" if edge < 1 else f"{edge:g}" if edge < 1024 else f"{edge / 1024:g}k" for edge in ULP_EDGES), "more"]
    pairs = list(zip_longest(plot.device_ulps, plot.peer_ulps, fillvalue=0))
    decades = len(str(max(map(max, pairs))))
    slot, boxes = (RIGHT - LEFT) / len(labels), []

    def height(count: int) -> float:
        return (BOTTOM - TOP - 6) * (math.log10(count) + 0.5) / (decades + 0.5)

    for position, (label, pair) in enumerate(zip(labels, pairs, strict=False)):
        for side, (kind, count) in enumerate(zip(("marked", "peer"), pair, strict=True)):
            if count > 0:
                x, title = LEFT + slot * (position + 0.12 + 0.38 * side), f"{count:,} elements, up to {label} ULP"
                boxes.append(Box(x, BOTTOM - height(count), slot * 0.38, height(count), kind, title))
    x_ticks = [(LEFT + slot * (position + 0.5), label) for position, label in enumerate(labels)]
    y_ticks = [
        (BOTTOM - height(10**power), f"{10**power:,}" if power < 5 else f"1e{power}") for power in range(decades + 1)
    ]
    return Chart(boxes, [], x_ticks, y_ticks)


def trend(steps: Mapping[int, Counter[str]], statuses: tuple[str, ...] = WORST_FIRST) -> Chart:
    """Return a stacked bar of the calls by status for each checked step, or for several if there are many."""
    numbers = sorted(steps)
    bin_size = math.ceil(len(numbers) / _MAX_BARS) or 1
    bins = [numbers[start : start + bin_size] for start in range(0, len(numbers), bin_size)]
    counts = [{status: sum(steps[step][status] for step in each) for status in statuses} for each in bins]
    max_total = max((sum(each.values()) for each in counts), default=0) or 1
    slot, boxes = (_FULL_WIDTH_RIGHT - LEFT) / max(len(bins), 1), []
    width = min(slot * 0.8, 60)
    for position, (members, by_status) in enumerate(zip(bins, counts, strict=True)):
        y, label = float(BOTTOM), str(members[0]) if len(members) == 1 else f"{members[0]} to {members[-1]}"
        for status, count in by_status.items():
            if count:
                height = max((BOTTOM - TOP - 8) * count / max_total, 2)
                y -= height
                title = f"step {label}: {count:,} {status}"
                boxes.append(Box(LEFT + slot * (position + 0.5) - width / 2, y, width, height, status, title))
    labeled_positions = range(0, len(bins), math.ceil(50 / slot))
    x_ticks = [(LEFT + slot * (position + 0.5), str(bins[position][0])) for position in labeled_positions]
    return Chart(boxes, [], x_ticks, [(BOTTOM, "0"), (TOP + 8, f"{max_total:,}")], _FULL_WIDTH_RIGHT)
