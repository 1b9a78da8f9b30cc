"""Decides how far apart rounding alone may have moved two readings, given all the steps before.

Training enlarges any difference, but only gradually. So a fault shows as a sudden rise over the differences so far.
"""

import math
from statistics import median
from typing import NamedTuple

from msprobe_lite.records.trace import VECTORS, Reading, Series, Trace
from msprobe_lite.report.diff.values.distance import SAMPLE_ROUNDOFF
from msprobe_lite.report.diff.values.divergence import REPEAT_MARGIN
from msprobe_lite.report.diff.values.readings import INPUT_ROLES, RESULT_ROLES, has_squares, magnitude

# The roundings that a step may add.
_ROUNDINGS = 8.0
# The lowest tolerance, and that after an update: Adam takes a full step for a gradient that is only rounding error.
_MIN_ERROR, _MIN_TRAINED_ERROR = 1e-4, 1e-3
_SAME_RATE = 1e-5
# The factor by which one step may enlarge the largest difference so far. A loss changes less than gradients do.
_GROWTH, _LOSS_GROWTH = 6.0, 2.0
# Four signed sums estimate a difference only to within this factor.
_ESTIMATE_MARGIN = 3.0
# An element on the other side of a kink or a router's threshold changes a gradient's norm by the first number over the
# root of a layer's size, within the two limits.
_ONE_FLIP, _MIN_FLIP_ERROR, _MAX_FLIP_ERROR = 12.0, 0.1, 0.4
# What a token that goes to another expert changes in a loss or an output.
_ROUTER_FLIP_ERROR = 0.03
# A reading that is this much smaller than its step's gradients may be what is left after terms cancel.
_CANCELLATION = 0.1
# A CPU adds up the squares of a tensor one after the other, and each addition may lose this much.
_CPU_ERROR_PER_TERM, _MAX_SUM_ERROR = 2.0**-31, 0.05


class Arithmetic(NamedTuple):
    """What the module values of the first step have shown. The defaults are for runs without any."""

    roundoff: float = 0.0
    # The largest relative error of a tensor that was accepted as rounding.
    first_error: float = 0.0
    has_kinks: bool = True
    has_routers: bool = False
    # How many elements a module's output usually has.
    activations: float = math.inf
    # That step's number, if the modules' outputs agree in it.
    agreed_step: int | None = None


class TraceTolerance:
    """Tracks the differences that build up through a run. It must be given the readings in order.

    Attributes:
        roundoff: That of the coarsest arithmetic so far.
        noise: The largest relative difference of a result that was accepted in an earlier step.
        repeat_noise: The largest relative difference so far between a run and its repeat.
        is_trained: Whether the weights may have been updated.
    """

    def __init__(self, old: Trace, new: Trace, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self.roundoff = max(arithmetic.roundoff, old.roundoff, new.roundoff, SAMPLE_ROUNDOFF["float32"])
        self.noise = self.repeat_noise = self._noise_with_this_step = 0.0
        self.is_trained = False
        is_on_cpu = any("cpu" in trace.settings.get("device", "cpu") for trace in (old, new))
        self._error_per_term = _CPU_ERROR_PER_TERM if is_on_cpu else 0.0
        # By series: its largest accepted difference, and its last magnitude.
        self._own_noise: dict[Series, float] = {}
        self._magnitudes: dict[Series, float] = {}
        # By series of weights: the first norm, and the largest relative change from it.
        self._first_norms: dict[Series, float] = {}
        self._movements: dict[Series, float] = {}
        losses = [loss for step in old.steps if (loss := old.loss(step)) is not None and math.isfinite(loss)]
        # A loss that takes both signs, as a policy's does, is a difference of larger terms.
        self._signed_loss_scale = max(map(abs, losses)) if losses and min(losses) <= 0 <= max(losses) else None

    def scale_of(self, series: Series, a: Reading, b: Reading, gradient_norm: float) -> float:
        """Take note of two readings, and return what their difference is relative to."""
        self.roundoff = max(self.roundoff, _own_roundoff(a, b))
        if (own := max(magnitude(series, a), magnitude(series, b))) == math.inf:
            return 1.0
        earlier, self._magnitudes[series] = self._magnitudes.get(series, 0.0), own
        if series.role == "weight" and series.label != VECTORS and own:
            first = self._first_norms.setdefault(series, own)
            self._movements[series] = max(self._movements.get(series, 0.0), abs(own - first) / max(own, first))
        floors = [earlier / 2] if series.role in RESULT_ROLES else []
        floors += [_CANCELLATION * gradient_norm] if series.role in ("loss", "gradient") else []
        if series.role == "loss" and self._signed_loss_scale is not None:
            floors += [self._signed_loss_scale, gradient_norm]
        return max([own, *floors]) or 1.0

    def tolerance(self, series: Series, a: Reading, b: Reading, repeat_error: float) -> tuple[float, bool]:
        """Return the readings' tolerance, and whether they are given to the runs and not computed by them."""
        role = series.role
        if role == "learning rate" or (role in INPUT_ROLES and not has_squares(series, a)):
            return math.inf if repeat_error else _SAME_RATE * (role == "learning rate"), True
        self.repeat_noise = max(self.repeat_noise, repeat_error)
        measuring = min(self._error_per_term * a.size, _MAX_SUM_ERROR) + REPEAT_MARGIN * self.repeat_noise
        if role == "weight":
            return measuring + max(_MIN_ERROR, 2 * _own_roundoff(a, b)) + self._update_error(
                series
            ), not self.is_trained
        # An input that has stayed far closer than the results does not come from them.
        if role in INPUT_ROLES and _GROWTH**2 * self._own_noise.get(series, math.inf) <= self.noise:
            return measuring + self.step_error(series), True
        grown = _GROWTH * self.noise
        if role == "loss":
            grown = max(_LOSS_GROWTH * self.noise, _GROWTH * self._own_noise.get(series, 0.0))
        return measuring + self.step_error(series, grown), False

    def step_error(self, series: Series, grown: float = 0.0) -> float:
        """Return the difference that one step's rounding may cause, if the earlier differences have `grown` to this."""
        arithmetic, role = self._arithmetic, series.role
        error = max(_MIN_TRAINED_ERROR if self.is_trained else _MIN_ERROR, _ROUNDINGS * self.roundoff)
        # Until the trace has shown the usual differences, module values stand in for them.
        error = max(error, arithmetic.first_error if role == "output" or series not in self._own_noise else 0.0)
        flips = _ROUTER_FLIP_ERROR if arithmetic.has_routers and role in RESULT_ROLES else 0.0
        if role == "gradient" and (arithmetic.has_kinks or arithmetic.has_routers):
            flips = min(max(_MIN_FLIP_ERROR, _ONE_FLIP / math.sqrt(arithmetic.activations)), _MAX_FLIP_ERROR)
        elif role == "output" and flips and self.roundoff >= SAMPLE_ROUNDOFF["float16"]:
            flips = _MAX_FLIP_ERROR  # many tokens go to another expert, and one token may be the whole output
        return error * (_ESTIMATE_MARGIN if role == "output" else 1.0) + max(flips, grown)

    def accept(self, series: Series, error: float) -> None:
        """Accept a difference as rounding, which later steps inherit."""
        self._own_noise[series] = max(self._own_noise.get(series, 0.0), error)
        if series.role in RESULT_ROLES:
            self._noise_with_this_step = max(self._noise_with_this_step, error)

    def end_step(self, has_trained: bool) -> None:
        """Go on to the next step."""
        self.noise, self.is_trained = self._noise_with_this_step, self.is_trained or has_trained

    def _update_error(self, series: Series) -> float:
        """Return the part of the weights' movement that rounding may have turned another way."""
        if not self.is_trained:
            return 0.0
        movement = max(self._movements.get(series, 0.0), median(self._movements.values() or [0.0]))
        error = max(self.roundoff, self.noise)
        return error + movement * min(1.0, 4 * math.sqrt(error))


def _own_roundoff(a: Reading, b: Reading) -> float:
    return max(SAMPLE_ROUNDOFF.get(a.dtype, 0.0), SAMPLE_ROUNDOFF.get(b.dtype, 0.0))
