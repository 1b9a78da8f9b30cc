"""Lays out the charts of a page, in the units of their SVG. The template draws them."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple

from msprobe_lite.records.result import ULP_EDGES, OutputResult, Picture
from msprobe_lite.report.digest import WORST_FIRST

LEFT, RIGHT, TOP, BOTTOM = 50, 330, 10, 170
_WIDE_RIGHT = 1090
_MOST_BARS = 200


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    kind: str
    title: str = ""
    opacity: float = 1.0


class Chart(NamedTuple):
    boxes: list[Box]
    dots: list[tuple[float, float, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    right: int = RIGHT


def error_map(output: OutputResult, picture: Picture) -> Chart:
    grid, boxes = picture.grid, []
    rows, columns = math.prod(output.shape[:-1]), math.prod(output.shape[-1:])
    most = max([1, *(count or 0 for line in grid for count in line)])

    def part(cell: int, cells: int, size: int) -> str:
        first, last = -(-cell * size // cells), -(-(cell + 1) * size // cells) - 1
        return f"{first:,}" if first == last else f"{first:,} to {last:,}"

    for y, line in enumerate(grid):
        for x, count in enumerate(line):
            width, height = (RIGHT - LEFT) / len(line), (BOTTOM - TOP) / len(grid)
            frame = (LEFT + x * width, TOP + y * height, width, height)
            if count:
                title = f"{count:,} in row {part(y, len(grid), rows)}, column {part(x, len(line), columns)}"
                boxes.append(Box(*frame, "marked", title, 0.35 + 0.65 * count / most))
            elif count is not None:
                boxes.append(Box(*frame, "clean"))
    x_ticks = [(LEFT + 4.0, "0"), (RIGHT - 8.0, f"{columns - 1:,}")]
    return Chart(boxes, [], x_ticks[:columns], [(TOP + 4.0, "0"), (BOTTOM - 4.0, f"{rows - 1:,}")][:rows])


def scatter(picture: Picture) -> Chart:
    """The errors on a log scale, with lanes of their own for what such a scale has no place for."""
    points = [(*point, "other") for point in picture.other_points] + [(*p, "marked") for p in picture.marked_points]
    xs = [x for x, _, _ in points if math.isfinite(x)] or [0.0]
    decades = [math.log10(error) for _, error, _ in points if 0 < error < math.inf] or [0.0]
    low, high, least, most = min(xs), max(xs), math.floor(min(decades)), math.floor(max(decades)) + 1
    odd_inputs = any(not math.isfinite(x) for x, _, _ in points)
    start, end = LEFT + 14, RIGHT - (64 if odd_inputs else 18)

    def across(x: float) -> float:
        if not math.isfinite(x):
            return RIGHT - 14
        reach = high / 2 - low / 2  # halved, so that it cannot overflow
        return start + (end - start) * ((x / 2 - low / 2) / reach if reach else 0.5)

    def up(decade: float) -> float:
        return BOTTOM - 24 - (BOTTOM - TOP - 48) * (decade - least) / (most - least)

    def height(error: float) -> float:
        return up(math.log10(error)) if 0 < error < math.inf else TOP + 7 if error else BOTTOM - 7

    x_ticks: list[tuple[float, str]] = []
    worst = max(picture.marked_points, key=lambda point: point[1], default=(low, 0))[0]
    for x in filter(math.isfinite, (worst, low, high, 0.0 if low < 0 < high else low)):
        if all(abs(across(x) - taken) > 44 for taken, _ in x_ticks):
            x_ticks.append((across(x), f"{x:.3g}"))
    y_ticks = [(up(decade), f"1e{decade}") for decade in range(most, least - 1, -math.ceil((most - least) / 5))]
    return Chart(
        [],
        [(across(x), height(error), kind) for x, error, kind in points],
        x_ticks + [(RIGHT - 14.0, "inf, NaN")] * odd_inputs,
        [(TOP + 7, "inf"), *y_ticks, (BOTTOM - 7, "0")],
    )


def ulp_bars(picture: Picture) -> Chart:
    """On a log scale, so that one element shows beside a million."""
    names = [*("½" if edge < 1 else f"{edge:g}" if edge < 1024 else f"{edge / 1024:g}k" for edge in ULP_EDGES), "more"]
    pairs = list(zip_longest(picture.device_ulps, picture.peer_ulps, fillvalue=0))
    decades = len(str(max(map(max, pairs))))
    slot, boxes = (RIGHT - LEFT) / len(names), []

    def height(count: int) -> float:
        return (BOTTOM - TOP - 6) * (math.log10(count) + 0.5) / (decades + 0.5)

    for position, (name, pair) in enumerate(zip(names, pairs, strict=False)):
        for side, (kind, count) in enumerate(zip(("marked", "peer"), pair, strict=True)):
            if count > 0:
                x, title = LEFT + slot * (position + 0.12 + 0.38 * side), f"{count:,} elements, up to {name} ULP"
                boxes.append(Box(x, BOTTOM - height(count), slot * 0.38, height(count), kind, title))
    x_ticks = [(LEFT + slot * (position + 0.5), name) for position, name in enumerate(names)]
    y_ticks = [
        (BOTTOM - height(10**power), f"{10**power:,}" if power < 5 else f"1e{power}") for power in range(decades + 1)
    ]
    return Chart(boxes, [], x_ticks, y_ticks)


def trend(steps: Mapping[int, Counter[str]], statuses: tuple[str, ...] = WORST_FIRST) -> Chart:
    """A bar for each watched step, or for neighbouring ones where there are many."""
    numbers = sorted(steps)
    size = math.ceil(len(numbers) / _MOST_BARS) or 1
    bins = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    counts = [{status: sum(steps[step][status] for step in each) for status in statuses} for each in bins]
    most = max((sum(each.values()) for each in counts), default=0) or 1
    slot, boxes = (_WIDE_RIGHT - LEFT) / max(len(bins), 1), []
    width = min(slot * 0.8, 60)
    for position, (members, each) in enumerate(zip(bins, counts, strict=True)):
        floor, name = float(BOTTOM), str(members[0]) if len(members) == 1 else f"{members[0]} to {members[-1]}"
        for status, count in each.items():
            if count:
                height = max((BOTTOM - TOP - 8) * count / most, 2)
                floor -= height
                title = f"step {name}: {count:,} {status}"
                boxes.append(Box(LEFT + slot * (position + 0.5) - width / 2, floor, width, height, status, title))
    x_ticks = [(LEFT + slot * (at + 0.5), str(bins[at][0])) for at in range(0, len(bins), math.ceil(50 / slot))]
    return Chart(boxes, [], x_ticks, [(BOTTOM, "0"), (TOP + 8, f"{most:,}")], _WIDE_RIGHT)
