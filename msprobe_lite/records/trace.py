"""The trace: a few numbers from every step of one process, and its settings."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.envelope import BodyKind, Bytes, pack_envelope, read_header
from msprobe_lite.records.codec.escaping import to_msgpack
from msprobe_lite.records.module_values import Count, ValuesHeader

# What is measured, in the order of a step. A batch is an input of a pass with gradients.
TraceRole = Literal["batch", "input", "weight", "output", "loss", "loss scale", "gradient", "learning rate"]
# The label of the weights or gradients with one dimension, such as biases and norms. The others have none.
VECTORS = "vectors"
# The label of all vectors together, whatever their modules.
ALL_VECTORS = "all vectors"
# Separates the values of a setting that has several, such as the weight decays of an optimizer's groups.
ALTERNATIVES = " | "
# Up to here every step is traced. Then every second one is, up to twice as many, then every fourth, and so on.
_UNTHINNED_STEPS = 1 << 17


class Series(NamedTuple):
    """Identifies one quantity over the steps, in the same way in every run."""

    role: TraceRole
    # The path of a model, or of a top module in it.
    module: str = ""
    # An argument's name, unless it is the first; `VECTORS` or `ALL_VECTORS`; or an optimizer's number, from the second.
    label: str = ""


class Reading(NamedTuple):
    """The value of a series in one step. Every number is a sum, so micro-batches and shards add up.

    | Role | `numbers` |
    |---|---|
    | weight, gradient | the sum of squares |
    | batch, input | for integers the sum, and otherwise the sum of squares and the sum |
    | output | the sum of squares, and up to four sums with random signs |
    | loss | the value that was differentiated |
    | loss scale | the scale, or 0 if it is not known, and 1 if the update was skipped |
    | learning rate | the lowest and the highest among the optimizer's groups |
    """

    numbers: tuple[float, ...]
    # How many elements went into it, in how many parts.
    size: Count = 1
    parts: Count = 1
    dtype: str = ""

    def plus(self, other: "Reading | None") -> "Reading":
        """Return the sum of two readings. It has only the numbers that both have."""
        if other is None:
            return self
        numbers = tuple(a + b for a, b in zip(self.numbers, other.numbers, strict=False))
        return Reading(numbers, self.size + other.size, self.parts + other.parts, self.dtype)


StepReadings = dict[Series, Reading]


class TraceHeader(ValuesHeader, frozen=True):
    """The fields of `TraceChunk` that the server reads. `step` is the first one in it."""


class TraceChunk(TraceHeader, frozen=True):
    """The readings of some steps. Those of one step may be spread over several chunks."""

    world_size: Count
    # The relative error of the coarsest arithmetic that autocast or a switch of the device has allowed so far.
    roundoff: float
    # Those that no earlier chunk has had.
    settings: dict[str, str]
    series: list[Series]
    # By step and by the position in `series`.
    readings: dict[Count, dict[Count, Reading]]


class CurvePoint(NamedTuple):
    """What a plot of a run shows for one step. Each value is None if the step has none."""

    step: int
    loss: float | None
    gradient_norm: float | None
    learning_rate: float | None


class Trace:
    """The whole trace of one process.

    Args:
        bodies: Its chunks, in order.

    Attributes:
        steps: The readings of each step.
        settings: By name, the value that each setting had first.
    """

    def __init__(self, bodies: Iterable[Bytes] = ()) -> None:
        self.steps: dict[int, StepReadings] = {}
        self.settings: dict[str, str] = {}
        self.world_size, self.roundoff = 1, 0.0
        for chunk in map(_decode_trace, bodies):
            self.settings = chunk.settings | self.settings
            self.world_size, self.roundoff = max(self.world_size, chunk.world_size), max(self.roundoff, chunk.roundoff)
            for step, readings in chunk.readings.items():
                for position, reading in readings.items():
                    add_reading(self.steps.setdefault(step, {}), chunk.series[position], reading)

    def loss(self, step: int) -> float | None:
        """Return the sum of the step's losses, without a loss scaler's factor if that is known."""
        loss, scaler = (self.steps[step].get(Series(role)) for role in ("loss", "loss scale"))
        scale = scaler.numbers[0] / scaler.parts if scaler else 0.0
        return loss.numbers[0] / (scale or 1.0) if loss else None

    def has_skipped_update(self, step: int) -> bool:
        """Return whether a loss scaler has skipped an update in the step."""
        scaler = self.steps[step].get(Series("loss scale"))
        return bool(scaler and any(scaler.numbers[1:]))

    def curve(self) -> Iterator[CurvePoint]:
        """Yield the loss, the norm of this process's gradients, and the highest learning rate of each step.

        If the modules of a large model are read in turn, the norm has each one's latest gradients.
        """
        squares: dict[Series, float] = {}
        for step, readings in sorted(self.steps.items()):
            gradients = {
                series: reading.numbers[0]
                for series, reading in readings.items()
                if series.role == "gradient" and series.label != VECTORS
            }
            squares |= gradients
            rate = readings.get(Series("learning rate"))
            norm = math.sqrt(abs(sum(squares.values()))) if gradients else None
            yield CurvePoint(step, self.loss(step), norm, rate.numbers[-1] / rate.parts if rate else None)
            squares = {series: value for series, value in squares.items() if math.isfinite(value)}

    def first_non_finite(self) -> tuple[int, Series] | None:
        """Return the first step with a NaN or an infinity, and where in the step it was first.

        An infinity in an input or an output may be a mask, and does not count. Nor does a step that a loss scaler has
        skipped, unless its loss is NaN.
        """
        for step, readings in sorted(self.steps.items()):
            is_skipped = self.has_skipped_update(step)
            for series in in_step_order(readings):
                value = readings[series].numbers[0]
                may_be_infinite = is_skipped or series.role in ("batch", "input", "output")
                is_bad = math.isnan(value) or (math.isinf(value) and not may_be_infinite)
                if is_bad and not (is_skipped and series.role == "gradient"):
                    return step, series
        return None

    def first_unequal(self, other: "Trace") -> tuple[int, Series] | None:
        """Return the first reading that both traces have, and that is not the same bit for bit. Any NaNs are equal."""
        for step in sorted(self.steps.keys() & other.steps.keys()):
            own, others = self.steps[step], other.steps[step]
            for series in in_step_order(own.keys() & others.keys()):
                if not are_identical(own[series], others[series]):
                    return step, series
        return None


_ROLE_ORDER = {role: position for position, role in enumerate(TraceRole.__args__)}  # type: ignore[attr-defined]


def in_step_order(series: Iterable[Series]) -> list[Series]:
    """Sort series so that a cause comes before its effects."""
    return sorted(series, key=lambda each: (_ROLE_ORDER[each.role], each))


def are_identical(one: Reading, other: Reading) -> bool:
    """Return whether two readings have the same size and the same bits. Any two NaNs are equal."""
    return one.size == other.size and (one.numbers == other.numbers or repr(one.numbers) == repr(other.numbers))


def add_reading(readings: StepReadings, series: Series, reading: Reading) -> None:
    """Add a reading to what a step has of its series."""
    earlier = readings.get(series)
    readings[series] = reading if earlier is None else earlier.plus(reading)


def is_traced(step: int) -> bool:
    """Return whether the trace has this step. A very long run, such as a server's, is thinned out."""
    return not step % (1 << (step // _UNTHINNED_STEPS).bit_length())


def encode_trace(chunk: TraceChunk, sequence: int) -> bytes:
    """Return the body for a chunk."""
    return pack_envelope(BodyKind.TRACE, sequence, to_msgpack(chunk))


def _decode_trace(body: Bytes) -> TraceChunk:
    chunk = read_header(body, TraceChunk)
    for readings in chunk.readings.values():
        if not all(at < len(chunk.series) and each.numbers and each.parts for at, each in readings.items()):
            raise FormatError(f"the trace from step {chunk.step} on has a reading without a series or a number")
    return chunk
