"""Searches two traces for the first reading that differs by more than rounding explains."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from msprobe_lite.records.trace import ALL_VECTORS, VECTORS, Reading, Series, Trace, are_identical
from msprobe_lite.report.diff.values.distance import SAMPLE_ROUNDOFF
from msprobe_lite.report.diff.values.divergence import LARGE_ERROR, REPEAT_MARGIN
from msprobe_lite.report.diff.values.readings import (
    INPUT_ROLES,
    RESULT_ROLES,
    Ranks,
    comparable_readings,
    distance,
    has_squares,
    magnitude,
)
from msprobe_lite.report.diff.values.trace_tolerance import Arithmetic, TraceTolerance

# Beyond this difference, one step of training may enlarge it by any factor.
_CHAOTIC_ERROR = 0.04
# Tensors whose norms are this far apart may differ by `LARGE_ERROR`.
_LARGE_NORM_ERROR = 0.1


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
        ranks: Ranks = None,
        repeats: Sequence[tuple[Trace, Trace]] = (),
    ) -> None:
        self._old, self._new, self._ranks, self._repeats = old, new, ranks, repeats
        self._tolerance, self._agreed_step = TraceTolerance(old, new, arithmetic), arithmetic.agreed_step
        self._result = TraceComparison()
        # The modules whose weights have another form in each run, such as one with a factor folded into it.
        self._other_forms: set[str] = set()
        self._outputs_have_differed = False

    def run(self) -> TraceComparison:
        """Search the steps that both traces have, and return what was found."""
        steps = sorted(self._old.steps.keys() & self._new.steps.keys())
        # The first step that was recorded may follow others that were not.
        self._tolerance.is_trained = any(step and Series("loss") in self._old.steps[step] for step in steps[:1])
        for step in steps:
            self._compare_step(step)
            if self._result.first_difference:
                break
        return self._result

    def _compare_step(self, step: int) -> None:
        result, tolerance, old, new = self._result, self._tolerance, self._old.steps[step], self._new.steps[step]
        result.are_identical &= all(are_identical(old[series], new[series]) for series in old.keys() & new.keys())
        if self._old.has_skipped_update(step) != self._new.has_skipped_update(step):
            a, b = (each.get(Series("loss scale"), Reading((0.0,))) for each in (old, new))
            result.limit = result.limit or TraceDifference(Cause.SKIPPED_UPDATE, step, Series("loss scale"), a, b)
        may_scale = tolerance.roundoff >= SAMPLE_ROUNDOFF["float16"]
        pairs = list(comparable_readings(self._old, self._new, step, self._ranks, may_scale))
        gradients = (magnitude(series, a) for series, a, _ in pairs if series.role == "gradient")
        gradient_norm, is_compared = max(filter(math.isfinite, gradients), default=0.0), False
        for series, a, b in pairs:
            if result.first_difference and series.role != result.first_difference.series.role:
                break
            if measured := self._measure(step, series, a, b, gradient_norm):
                is_compared |= series.role in RESULT_ROLES
                self._judge(measured)
        tolerance.end_step(has_trained=Series("loss") in old or Series("learning rate") in old)
        if tolerance.is_trained and tolerance.noise >= _CHAOTIC_ERROR:
            result.chaotic_from = min(result.chaotic_from, step + 1)
        if not (result.first_difference or result.limit):
            (result.agreed if is_compared else result.not_compared).append(step)

    def _measure(
        self, step: int, series: Series, a: Reading, b: Reading, gradient_norm: float
    ) -> TraceDifference | None:
        """Return the readings' difference and its tolerance, or None if it means nothing."""
        role, is_trained = series.role, self._tolerance.is_trained
        scale = self._tolerance.scale_of(series, a, b, gradient_norm)
        error, repeat_error = (
            distance(series, a, b) / scale,
            max(self._repeat_distances(step, series), default=0.0) / scale,
        )
        tolerance, is_given = self._tolerance.tolerance(series, a, b, repeat_error)
        if role == "weight" and error > tolerance and step == self._agreed_step:
            self._other_forms.add(series.module)
        has_other_form = role in ("weight", "gradient") and series.module in self._other_forms
        # A bias whose gradient is only rounding error takes full steps of Adam, in any direction.
        may_wander = role == "weight" and series.label == VECTORS and is_trained
        # The ranks' losses may be means over different numbers of tokens.
        may_not_add_up = role == "loss" and self._ranks and error > tolerance
        if (has_other_form or may_wander or may_not_add_up) and error < math.inf:
            return None
        return TraceDifference(Cause.RISE, step, series, a, b, error, tolerance, is_given, is_trained)

    def _repeat_distances(self, step: int, series: Series) -> Iterator[float]:
        for both in self._repeats:
            a, b = (trace.steps.get(step, {}).get(series) for trace in both)
            if a and b and series.role == "loss":
                a, b = (Reading((trace.loss(step) or 0.0,)) for trace in both)
            if a and b:
                yield distance(series, a, b)

    def _judge(self, measured: TraceDifference) -> None:
        """Note what the difference means."""
        result, series, error = self._result, measured.series, measured.error
        if result.limit and not (measured.is_given or self._is_only_nan(measured)):
            return
        if measured.is_trained and not measured.is_given and error > self._tolerance.step_error(series):
            result.first_drift = result.first_drift or measured
        if (cause := self._cause_of(measured)) is None:
            self._tolerance.accept(series, error)
            self._outputs_have_differed |= series.role == "output" and error > 0
            result.roles.add(series.role)
            if error > (result.largest.error if result.largest else 0.0):
                result.largest = measured
        elif cause is not Cause.RISE:
            result.limit = result.limit or measured._replace(cause=cause)
        elif first := result.first_difference:
            # The module with the largest difference is the best guess at its source.
            other, result.first_difference = sorted(
                (measured, first), key=lambda each: (each.series.label != ALL_VECTORS, each.error)
            )
            result.also_differ.append(other.series)
        elif not result.limit or result.limit.cause in (Cause.DRIFT, Cause.NOT_REPEATABLE):
            result.first_difference = measured

    def _cause_of(self, measured: TraceDifference) -> Cause | None:
        """Return why the runs differ here, or cannot be compared from here on, or None if they agree."""
        series, old, new, error = measured.series, measured.old, measured.new, measured.error
        if error and measured.tolerance == math.inf:
            return Cause.NOT_REPEATABLE
        if error > measured.tolerance:
            if series.role in INPUT_ROLES and self._ranks and old.size != new.size:
                return Cause.BATCH_NOT_JOINED
            if series.role == "input" and not has_squares(series, old) and self._outputs_have_differed:
                return Cause.FED_BACK
            if measured.is_given or measured.step < self._result.chaotic_from or self._is_only_nan(measured):
                return Cause.RISE
        # One flip at a kink moves a gradient's norm for a single step.
        is_first_gradient = series.role == "gradient" and self._tolerance.noise <= _LARGE_NORM_ERROR
        if error <= (
            LARGE_ERROR if is_first_gradient or series.role in ("output", *INPUT_ROLES) else _LARGE_NORM_ERROR
        ):
            return None
        return Cause.NOT_REPEATABLE if REPEAT_MARGIN * self._tolerance.repeat_noise >= error else Cause.DRIFT

    def _is_only_nan(self, measured: TraceDifference) -> bool:
        """Return whether the reading is not finite in one run, and the other run is finite throughout."""
        return measured.error == math.inf and measured.series.role not in INPUT_ROLES and not self._do_both_break

    @cached_property
    def _do_both_break(self) -> bool:
        return bool(self._old.first_non_finite() and self._new.first_non_finite())
