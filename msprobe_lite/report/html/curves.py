"""Reduces a run's traces to the curves of its timeline, in a size that does not grow with the run."""

import math
from itertools import groupby
from typing import Any

from msprobe_lite.errors import FormatError
from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.records.trace import CurvePoint, StepReadings, Trace, add_reading
from msprobe_lite.report.html.shell import number
from msprobe_lite.report.store.reader import RunReader
from msprobe_lite.report.store.rows import ValuesEntry

_MAX_PROCESSES = 4
_MAX_BUCKETS = 500
# The readings of a step may be spread over several chunks, so the latest steps are not final yet.
_OPEN_STEPS = 16
_QUANTITIES = CurvePoint._fields[1:]
_BEFORE_ANY_STEP = -1


class TraceCurves:
    """The curves and the settings of the first and the last rank of each role. In a pipeline, the last has the loss.

    Example:
        curves = TraceCurves()
        with open_run(store) as reader:
            curves.update(reader)
    """

    def __init__(self) -> None:
        self._by_client: dict[str, _ProcessCurves] = {}

    def update(self, reader: RunReader) -> None:
        """Read the chunks that have not been read yet. Of several starts of a process, the last one counts."""
        entries = reader.values_entries(is_trace=True)
        clients = {(entry.role, entry.rank): entry.client for entry in entries}
        by_role = (list(processes) for _, processes in groupby(sorted(clients), lambda process: process[0]))
        shown = sorted({processes[end] for processes in by_role for end in (0, -1)})[:_MAX_PROCESSES]
        self._by_client = {clients[each]: self._by_client.get(clients[each]) or _ProcessCurves(each) for each in shown}
        for entry in entries:
            if curves := self._by_client.get(entry.client):
                curves.add(entry, reader)

    def data(self) -> list[dict[str, Any]]:
        """Return the role, the rank, the settings and the curves of each process. A curve is its steps and values."""
        return [each.data() for each in self._by_client.values()]


class _ProcessCurves:
    """The trace of one process. Only its latest steps are kept whole."""

    def __init__(self, process: RoleRank) -> None:
        self._process, self._open = process, Trace()
        self._curves = {name: _Curve() for name in _QUANTITIES}
        self._last_sequence = -1
        self._is_damaged = False

    def add(self, entry: ValuesEntry, reader: RunReader) -> None:
        if entry.sequence <= self._last_sequence:
            return
        try:
            chunk = Trace([reader.values_body(entry)])
        except FormatError:  # the verdicts matter more than the curves
            chunk, self._is_damaged = Trace(), True
        self._last_sequence = entry.sequence
        self._open.settings = chunk.settings | self._open.settings
        for step, readings in chunk.steps.items():
            for series, reading in readings.items():
                add_reading(self._open.steps.setdefault(step, {}), series, reading)
        if len(self._open.steps) > 8 * _OPEN_STEPS:
            self._close_early_steps()

    def data(self) -> dict[str, Any]:
        points = [point for point in self._open.curve() if point.step != _BEFORE_ANY_STEP]
        data = dict(zip(("role", "rank"), self._process, strict=True))
        for name, curve in self._curves.items():
            data[name] = curve.with_points([(point.step, getattr(point, name)) for point in points]).data()
        return data | {"settings": self._open.settings, "is_damaged": self._is_damaged}

    def _close_early_steps(self) -> None:
        points = list(self._open.curve())[:-_OPEN_STEPS]
        for name, curve in self._curves.items():
            self._curves[name] = curve.with_points(
                [(point.step, getattr(point, name)) for point in points if point.step != _BEFORE_ANY_STEP]
            )
        # A large model's modules are read in turn, so later norms need each one's latest gradients.
        latest: StepReadings = {}
        for point in points:
            readings = self._open.steps.pop(point.step).items()
            latest |= {
                series: each
                for series, each in readings
                if series.role == "gradient" and math.isfinite(each.numbers[0])
            }
        self._open.steps[_BEFORE_ANY_STEP] = latest


class _Curve:
    """The lowest, the highest and the first non-finite value in each bucket of steps, so that no spike is lost."""

    def __init__(self, points: list[tuple[int, float]] | None = None, width: int = 1) -> None:
        self._points, self._width = points or [], width

    def with_points(self, new: list[tuple[int, float | None]]) -> "_Curve":
        points = sorted([*self._points, *((step, value) for step, value in new if value is not None)])
        if len(points) <= 3 * _MAX_BUCKETS:
            return _Curve(points, self._width)
        width = self._width
        while points[-1][0] - points[0][0] >= width * (_MAX_BUCKETS - 1):
            width *= 2
        kept = set()
        for _, bucket in groupby(points, lambda point: point[0] // width):
            members = list(bucket)
            finite = sorted((point for point in members if math.isfinite(point[1])), key=lambda point: point[1])
            kept |= {*finite[:1], *finite[-1:], *[point for point in members if not math.isfinite(point[1])][:1]}
        return _Curve(sorted(kept), width)

    def data(self) -> dict[str, Any]:
        steps, values = [step for step, _ in self._points], [number(value) for _, value in self._points]
        return {"steps": steps, "values": values, "is_thinned": self._width > 1}
