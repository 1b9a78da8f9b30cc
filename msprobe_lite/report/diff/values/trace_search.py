"""Searches two traces for the first reading that differs by more than rounding explains.

Training enlarges any difference, but only gradually. So a fault shows as a sudden rise over the differences so far.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import product
from statistics import median
from typing import NamedTuple

from msprobe_lite.records.trace import VECTORS, Reading, Series, Trace, are_identical, in_step_order
from msprobe_lite.report.diff.values.distance import SAMPLE_ROUNDOFF
from msprobe_lite.report.diff.values.divergence import LARGE_ERROR, REPEAT_MARGIN

# The lowest tolerance, and the roundings that a step may add.
_MIN_ERROR, _ROUNDINGS = 1e-4, 8.0
# Adam takes a full step in the direction of a gradient that is only rounding error.
_MIN_TRAINED_ERROR = 1e-3
# The factor by which one step may enlarge the largest difference so far.
_GROWTH = 10.0
# Tensors whose norms are this far apart may differ by `LARGE_ERROR`.
_LARGE_NORM_ERROR = 0.1
# Four signed sums estimate a difference only to within this factor.
_ESTIMATE_MARGIN = 3.0
# The change in a gradient's norm, and in a loss or an output, from elements on the other side of a kink or a router.
_GRADIENT_FLIP_ERROR, _ROUTER_FLIP_ERROR = 0.1, 0.03
# A reading that is this much smaller than its neighbours may be what is left after terms cancel.
_CANCELLATION = 0.1
# A CPU adds up the squares of a tensor one after the other, and each addition may lose this much.
_CPU_ERROR_PER_TERM, _MAX_SUM_ERROR = 2.0**-31, 0.05
_SAME_RATE = 1e-5
_MIN_LOSS_SCALE = 2**7


class Arithmetic(NamedTuple):
    """What module values have shown of the two runs' arithmetic. The defaults are for runs without any."""

    roundoff: float = 0.0
    # The largest relative error of a tensor in the first step, if that step agrees.
    first_error: float = 0.0
    has_kinks: bool = True
    has_routers: bool = False
    # How many elements a module's output usually has.
    activations: int = 1
    # The first step, if the modules' outputs agree in it.
    agreed_step: int | None = None


class Cause(Enum):
    """Why a reading was noted."""

    # Rounding does not explain it.
    RISE = auto()
    # The rest say why no later loss, gradient or output can be judged.
    DRIFT = auto()
    NOT_REPEATABLE = auto()
    FED_BACK = auto()
    SKIPPED_UPDATE = auto()
    BATCH_NOT_JOINED = auto()


class TraceDifference(NamedTuple):
    """One reading that differs between the runs."""

    cause: Cause
    step: int
    series: Series
    # Each has been divided by its loss scale, or by its number of copies.
    old: Reading
    new: Reading
    error: float = 0.0
    tolerance: float = 0.0
    # Whether the reading does not follow from the run's own arithmetic, as a batch or a learning rate does not.
    is_given: bool = False
    # Whether a backward pass has come before this step.
    is_trained: bool = False


@dataclass
class TraceComparison:
    """What `TraceSearch` found."""

    first_difference: TraceDifference | None = None
    # The other series of that role which differ in the same step.
    also_differ: list[Series] = field(default_factory=list)
    # From this on, only what is given could be compared.
    limit: TraceDifference | None = None
    # The first difference after an update that one step's rounding does not explain, though its growth may.
    first_drift: TraceDifference | None = None
    # From this step on, training has enlarged the differences so much that a sudden rise proves nothing.
    chaotic_from: float = math.inf
    largest: TraceDifference | None = None
    # The steps in which a loss, gradients or an output were compared and agree, and those that have no such pair.
    agreed: list[int] = field(default_factory=list)
    not_compared: list[int] = field(default_factory=list)
    roles: set[str] = field(default_factory=set)
    are_identical: bool = True


class TraceSearch:
    """Compares two traces step by step, up to the first difference.

    Args:
        old: The trace of the run that is trusted.
        new: That of the run under test.
        arithmetic: Sets the tolerances.
        ranks: How many ranks each trace is the sum of, if the runs are split differently.
        repeats: Pairs of traces that should be equal, whose differences any other one must exceed.
    """

    def __init__(
        self,
        old: Trace,
        new: Trace,
        arithmetic: Arithmetic,
        ranks: tuple[int, int] | None = None,
        repeats: Sequence[tuple[Trace, Trace]] = (),
    ) -> None:
        self._old, self._new, self._arithmetic, self._ranks, self._repeats = old, new, arithmetic, ranks, repeats
        self._roundoff = max(arithmetic.roundoff, old.roundoff, new.roundoff, SAMPLE_ROUNDOFF["float32"])
        is_on_cpu = any("cpu" in trace.settings.get("device", "cpu") for trace in (old, new))
        self._error_per_term = _CPU_ERROR_PER_TERM if is_on_cpu else 0.0
        self._result = TraceComparison()
        # The largest relative differences so far: between the runs, by series too, and between a run and its repeat.
        self._noise = self._repeat_noise = 0.0
        self._own_noise: dict[Series, float] = {}
        # By series: its last magnitude, and for weights the first norm and the farthest that it has been from it.
        self._magnitudes: dict[Series, float] = {}
        self._first_norms: dict[Series, float] = {}
        self._movements: dict[Series, float] = {}
        # The modules whose weights have another form in each run, such as one with a factor folded into it.
        self._other_forms: set[str] = set()
        self._is_trained = self._outputs_have_differed = False
        losses = [loss for step in old.steps if (loss := old.loss(step)) is not None and math.isfinite(loss)]
        # A loss that takes both signs, as a policy's does, is a difference of larger terms.
        self._signed_loss_scale = max(map(abs, losses)) if losses and min(losses) <= 0 <= max(losses) else None

    def run(self) -> TraceComparison:
        """Search the steps that both traces have, and return what was found."""
        result = self._result
        for step in sorted(self._old.steps.keys() & self._new.steps.keys()):
            self._compare_step(step)
            if result.first_difference:
                break
        return result

    def _compare_step(self, step: int) -> None:
        result, old, new = self._result, self._old.steps[step], self._new.steps[step]
        # The first steps that were recorded may follow others that were not.
        self._is_trained |= step > 0 and Series("loss") in old and not (result.agreed or result.not_compared)
        if self._old.has_skipped_update(step) != self._new.has_skipped_update(step):
            nothing = Reading((0.0,))
            scalers = (each.get(Series("loss scale"), nothing) for each in (old, new))
            result.limit = result.limit or TraceDifference(Cause.SKIPPED_UPDATE, step, Series("loss scale"), *scalers)
        pairs = list(self._pairs(step))
        gradients = (_magnitude(series, a) for series, a, _ in pairs if series.role == "gradient")
        gradient_norm = max(filter(math.isfinite, gradients), default=0.0)
        noise, is_compared = self._noise, False
        for series, a, b in pairs:
            if result.first_difference and series.role != result.first_difference.series.role:
                break
            if (measured := self._measure(step, series, a, b, gradient_norm)) is None:
                continue
            is_compared |= series.role in ("loss", "gradient", "output")
            if self._judge(measured) and series.role in ("loss", "gradient", "output"):
                noise = max(noise, measured.error)
        self._noise = noise
        self._is_trained |= Series("loss") in old or Series("learning rate") in old
        if self._is_trained and _GROWTH * noise >= LARGE_ERROR:
            result.chaotic_from = min(result.chaotic_from, step + 1)
        if not (result.first_difference or result.limit):
            (result.agreed if is_compared else result.not_compared).append(step)

    def _pairs(self, step: int) -> Iterator[tuple[Series, Reading, Reading]]:
        """Yield the readings that mean the same in both runs."""
        result, old, new = self._result, self._old.steps[step], self._new.steps[step]
        is_skipped = self._old.has_skipped_update(step) or self._new.has_skipped_update(step)
        for series in in_step_order(old.keys() & new.keys()):
            a, b, role = old[series], new[series], series.role
            result.are_identical &= are_identical(a, b)
            if role == "loss scale" or (is_skipped and role in ("loss", "gradient")):
                continue
            if role == "loss":
                yield series, *self._comparable_losses(step, a, b)
            elif role == "learning rate":
                yield series, _divided(a, a.parts), _divided(b, b.parts)
            elif role == "output":
                is_scalar = a.size == a.parts or b.size == b.parts
                if a.size == b.size and a.parts == b.parts and not self._ranks:
                    yield series, a, b
                elif not is_scalar and (both := self._without_copies(a, b)):
                    yield series, *(each._replace(numbers=each.numbers[:1]) for each in both)  # type: ignore[misc]
            elif len(a.numbers) != len(b.numbers):  # integers in one run only
                continue
            elif both := self._without_copies(a, b):
                yield series, *both
            elif role in ("batch", "input"):
                yield series, a, b

    def _without_copies(self, a: Reading, b: Reading) -> tuple[Reading, Reading] | None:
        """Return the readings with equal sizes. What several ranks hold alike has been counted for each of them."""
        if a.size == b.size:
            return a, b
        copies, rest = divmod(max(a.size, b.size), max(1, min(a.size, b.size)))
        if rest or not self._ranks or self._ranks[b.size > a.size] % copies:
            return None
        return (_divided(a, copies), b) if a.size > b.size else (a, _divided(b, copies))

    def _comparable_losses(self, step: int, a: Reading, b: Reading) -> tuple[Reading, Reading]:
        """Return the losses without their scales. Of joined ranks, it is the sum or the mean that is closest."""
        old, new = self._old.loss(step) or 0.0, self._new.loss(step) or 0.0
        if self._ranks:
            old_ranks, new_ranks = self._ranks
            sums_and_means = product((old, old / old_ranks, old / a.parts), (new, new / new_ranks, new / b.parts))
            old, new = min(sums_and_means, key=lambda pair: abs(pair[0] - pair[1]) / (abs(pair[0]) or 1.0))
        if self._roundoff >= SAMPLE_ROUNDOFF["float16"] and old and 0 < (ratio := new / old) < math.inf:
            scale = 2.0 ** round(math.log2(ratio))  # a framework's scale, which was not recorded
            new /= (
                scale
                if max(scale, 1 / scale) >= _MIN_LOSS_SCALE or _has_unknown_scale(self._old, self._new, step)
                else 1
            )
        return a._replace(numbers=(old,)), b._replace(numbers=(new,))

    def _measure(
        self, step: int, series: Series, a: Reading, b: Reading, gradient_norm: float
    ) -> TraceDifference | None:
        """Return the readings' difference and its tolerance, or None if it means nothing."""
        role, roundoff = series.role, max(SAMPLE_ROUNDOFF.get(each.dtype, 0.0) for each in (a, b))
        self._roundoff = max(self._roundoff, roundoff)
        magnitude = max(_magnitude(series, a), _magnitude(series, b))
        scale = max(magnitude, self._min_scale(series, gradient_norm)) or 1.0
        self._magnitudes[series] = magnitude if math.isfinite(magnitude) else 0.0
        is_exact = role == "learning rate" or (role in ("batch", "input") and len(a.numbers) == 1)
        error = _distance(series, a, b) / (scale if math.isfinite(scale) else 1.0)
        repeat_error = max((each / scale for each in self._repeat_distances(step, series)), default=0.0)
        if is_exact:
            tolerance, is_given = _SAME_RATE * (role == "learning rate") + (math.inf if repeat_error else 0.0), True
        else:
            self._repeat_noise = max(self._repeat_noise, repeat_error)
            tolerance, is_given = self._tolerance(series, a, roundoff)
        if role == "weight":
            self._note_movement(series, magnitude)
        # A bias whose gradient is only rounding error takes full steps of Adam, in any direction.
        is_free = role == "weight" and series.label == VECTORS and self._is_trained and math.isfinite(error)
        if role == "weight" and error > tolerance and step == self._arithmetic.agreed_step:
            self._other_forms.add(series.module)
        is_free |= role in ("weight", "gradient") and series.module in self._other_forms
        # The ranks' losses may be means over different numbers of tokens.
        if is_free or (role == "loss" and self._ranks and tolerance < error < math.inf):
            return None
        return TraceDifference(Cause.RISE, step, series, a, b, error, tolerance, is_given, self._is_trained)

    def _tolerance(self, series: Series, reading: Reading, own_roundoff: float) -> tuple[float, bool]:
        """Return the tolerance of a floating-point reading, and whether the reading is given to the run."""
        role = series.role
        summing = min(self._error_per_term * reading.size, _MAX_SUM_ERROR) + REPEAT_MARGIN * self._repeat_noise
        if role == "weight":
            tolerance = max(_MIN_ERROR, 2 * own_roundoff) + summing
            if self._is_trained:
                movement = max(self._movements.get(series, 0.0), median(self._movements.values() or [0.0]))
                error = max(self._roundoff, self._noise)
                tolerance += error + movement * min(1.0, 4 * math.sqrt(error))
            return tolerance, not self._is_trained
        tolerance = self._step_error(series) + summing
        # An input that has stayed far closer than the outputs does not come from them.
        if role in ("batch", "input") and _GROWTH**2 * self._own_noise.get(series, math.inf) <= self._noise:
            return tolerance, True
        return tolerance + _GROWTH * self._noise, False

    def _step_error(self, series: Series) -> float:
        """Return the difference that the rounding of one step may cause."""
        arithmetic = self._arithmetic
        lowest = _MIN_TRAINED_ERROR if self._is_trained else _MIN_ERROR
        error = max(lowest, _ROUNDINGS * self._roundoff, arithmetic.first_error)
        if series.role == "gradient":
            return error + _GRADIENT_FLIP_ERROR * (arithmetic.has_kinks or arithmetic.has_routers)
        if series.role == "output":
            # In 16 bits, many tokens go to another expert, and one token may be the whole output.
            flips = LARGE_ERROR if self._roundoff >= SAMPLE_ROUNDOFF["float16"] else _ROUTER_FLIP_ERROR
            return _ESTIMATE_MARGIN * error + flips * arithmetic.has_routers
        return error + _ROUTER_FLIP_ERROR * (series.role == "loss" and arithmetic.has_routers)

    def _min_scale(self, series: Series, gradient_norm: float) -> float:
        if series.role == "loss" and self._signed_loss_scale is not None:
            return max(self._signed_loss_scale, gradient_norm)
        earlier = self._magnitudes.get(series, 0.0)
        if series.role in ("loss", "gradient"):
            return max(earlier / 2, _CANCELLATION * gradient_norm)
        return earlier / 2 if series.role == "output" else 0.0

    def _repeat_distances(self, step: int, series: Series) -> Iterator[float]:
        for both in self._repeats:
            a, b = (trace.steps.get(step, {}).get(series) for trace in both)
            if a and b and series.role == "loss":
                a, b = (a._replace(numbers=(trace.loss(step) or 0.0,)) for trace in both)
            if a and b:
                yield _distance(series, a, b)

    def _note_movement(self, series: Series, norm: float) -> None:
        first = self._first_norms.setdefault(series, norm)
        if series.label != VECTORS and 0 < norm < math.inf:
            self._movements[series] = max(self._movements.get(series, 0.0), abs(norm - first) / max(norm, first))

    def _judge(self, measured: TraceDifference) -> bool:
        """Note what the difference means, and return whether it is accepted as rounding."""
        result, series, error, tolerance = self._result, measured.series, measured.error, measured.tolerance
        if result.limit and not measured.is_given:
            return False
        if (cause := self._cause_of(measured)) is Cause.RISE:
            if result.first_difference:
                result.also_differ.append(series)
            elif not result.limit or result.limit.cause in (Cause.DRIFT, Cause.NOT_REPEATABLE):
                result.first_difference = measured
        elif cause:
            result.limit = result.limit or measured._replace(cause=cause)
        if not measured.is_given and self._is_trained and error > min(tolerance, self._step_error(series)):
            result.first_drift = result.first_drift or measured
        if cause is None:
            result.roles.add(series.role)
            self._own_noise[series] = max(self._own_noise.get(series, 0.0), error)
            self._outputs_have_differed |= series.role == "output" and error > 0
            if error > (result.largest.error if result.largest else 0.0):
                result.largest = measured
        return cause is None

    def _cause_of(self, measured: TraceDifference) -> Cause | None:
        role, error, tolerance = measured.series.role, measured.error, measured.tolerance
        if not error:
            return None
        if tolerance == math.inf:
            return Cause.NOT_REPEATABLE
        if error > tolerance and role in ("batch", "input"):
            if self._ranks and measured.old.parts * measured.new.parts > 1 and measured.old.size != measured.new.size:
                return Cause.BATCH_NOT_JOINED
            if role == "input" and len(measured.old.numbers) == 1 and self._outputs_have_differed:
                return Cause.FED_BACK
        if error > tolerance and (tolerance < LARGE_ERROR or (error == math.inf and not self._is_chaotic(measured))):
            return Cause.RISE
        if error > (LARGE_ERROR if role in ("output", "batch", "input") else _LARGE_NORM_ERROR):
            return Cause.NOT_REPEATABLE if REPEAT_MARGIN * self._repeat_noise >= error else Cause.DRIFT
        return None

    def _is_chaotic(self, measured: TraceDifference) -> bool:
        return measured.step >= self._result.chaotic_from


def _has_unknown_scale(old: Trace, new: Trace, step: int) -> bool:
    scalers = (trace.steps[step].get(Series("loss scale")) for trace in (old, new))
    return any(scaler and not scaler.numbers[0] for scaler in scalers)


def _divided(reading: Reading, divisor: int) -> Reading:
    numbers = tuple(number / divisor for number in reading.numbers)
    return reading._replace(numbers=numbers, size=reading.size // divisor)


def _magnitude(series: Series, reading: Reading) -> float:
    """Return a reading's norm, or its absolute value. It is infinite for a NaN."""
    first = reading.numbers[-1 if series.role == "learning rate" else 0]
    if math.isnan(first):
        return math.inf
    return math.sqrt(abs(first)) if has_squares(series, reading) else abs(first)


def has_squares(series: Series, reading: Reading) -> bool:
    """Return whether the reading's first number is a sum of squares."""
    return series.role in ("weight", "gradient", "output") or (
        series.role != "learning rate" and len(reading.numbers) > 1
    )


def _distance(series: Series, a: Reading, b: Reading) -> float:
    """Return an estimate of the norm of the difference between the tensors behind two readings."""
    if a.size != b.size and series.role in ("batch", "input"):
        return math.inf
    if not (math.isfinite(a.numbers[0]) and math.isfinite(b.numbers[0])):
        return math.inf if math.isfinite(a.numbers[0]) or math.isfinite(b.numbers[0]) else 0.0
    differences = [abs(x - y) for x, y in zip(a.numbers, b.numbers, strict=False) if math.isfinite(x - y)]
    if not has_squares(series, a):
        return max(differences, default=0.0)
    of_norms = abs(_magnitude(series, a) - _magnitude(series, b))
    if series.role == "output":
        return max(of_norms, math.hypot(*differences[1:]))
    # The error of a plain sum grows with the sum, if most of its terms have one sign.
    total = max(abs(a.numbers[-1]), abs(b.numbers[-1]))
    share = 1 / max(1.0, total / (_magnitude(series, a) or 1.0))
    return max([of_norms, *(each * share for each in differences[1:])])
