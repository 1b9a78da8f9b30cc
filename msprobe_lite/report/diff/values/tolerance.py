"""Decides how far apart rounding alone may have moved two tensors, given all that came before them in the step."""

import math
from collections import defaultdict
from typing import NamedTuple

from msprobe_lite.records.module_values import OUTSIDE, ErrorSource
from msprobe_lite.report.diff.values.distance import MIN_ELEMENTS, SAMPLE_ROUNDOFF, Distance, rms, smallest_normal
from msprobe_lite.report.diff.values.matching import Matching, Pair, StepIndex, owner_of

# The roundings that one module may add.
_ROUNDINGS = 4.0
# The factor by which one module may enlarge the error of its inputs, and the largest such factor for a softmax.
_GROWTH, _MAX_SOFTMAX_GROWTH = 4.0, 24.0
# The lowest tolerances, since a long sum in fp32 has far more error than a few roundings.
_MIN_ERROR, _MIN_GAIN = 3e-5, 3e-6
# How many standard errors a gain must stand out by.
_STANDARD_ERRORS = 6.0
# The error that one element on the other side of a discontinuity causes in a small tensor, or in what follows from it.
_ONE_FLIP_ERROR = 0.03
# A tensor that is this much smaller than those around it may be what is left after they cancel.
_CANCELLATION, _WEIGHT_GRADIENT_CANCELLATION = 0.1, 1e-3
# After a relative error this large, a gain means nothing.
_MAX_ERROR_FOR_GAIN = 0.5
# What is left after a cancellation is random. So a gain this large and this uniform counts in a small tensor too.
# A gain near 2 only says that one sample is nearly zero.
_MIN_CLEAR_GAIN, _MAX_CLEAR_GAIN, _CLEAR_GAIN_STANDARD_ERRORS = 0.25, 1.8, 100.0


class Measurement(NamedTuple):
    """The error of one pair, and how it compares with the tolerance."""

    # Both are relative to the tensor's scale.
    error: float
    tolerance: float
    # The error or the gain over its tolerance, whichever is larger. Above 1, rounding does not explain the pair.
    ratio: float


class WeightDrift(NamedTuple):
    """The relative errors that rounding may have left in the weights before a step."""

    # It is 0 if neither run has updated its weights.
    typical: float
    # A matrix with small elements, such as an embedding, can be much further off than the others.
    by_label: dict[str, float]


class DriftTolerance:
    """Tracks the rounding error that builds up through one step. It must be given the pairs in the step's order.

    Rounding error grows gradually from one module to the next, so a fault shows as a sudden rise.

    Attributes:
        noise: The largest relative error so far that was accepted as rounding.
        coarsest: The dtype or switch with the largest rounding error so far.
        routers: The calls that select rows for their submodules, as a mixture of experts does.
    """

    def __init__(self, matching: Matching, initial_noise: float, weight_drifts: dict[str, float]) -> None:
        self._matching, self._weight_drifts = matching, weight_drifts
        self._roundoff, self.coarsest = SAMPLE_ROUNDOFF["float32"], "float32"
        self.noise, self._forward_noise = initial_noise, 0.0
        self._has_kinks = False
        self.routers: set[int] = set()
        self._softmax_calls: set[int] = set()
        # By call, the roundoff of the dtype in which it adds up a weight's gradient.
        self._accumulation_roundoffs: dict[int, float] = {}
        # By call, the largest of what has entered its own code: error, scale, and effect on the loss.
        self._max_errors: defaultdict[int, float] = defaultdict(float)
        self._max_scales: defaultdict[int, float] = defaultdict(float)
        self._max_loss_effects: defaultdict[int, float] = defaultdict(float)
        # By call, role and label, the scale of each input and output.
        self._scales: dict[tuple[int, str, str], float] = {}
        # By module, the scale of its largest weight gradient.
        self._gradient_scales: defaultdict[str, float] = defaultdict(float)
        for label, position in matching.old.weight_gradients.items():
            scale = rms(matching.old.numbers(matching.old.samples[position]))
            self._gradient_scales[owner_of(label)] = max(self._gradient_scales[owner_of(label)], scale)
        scales = sorted(self._gradient_scales.values())
        self._median_gradient_scale = scales[len(scales) // 2] if scales else 0.0

    def add_error_source(self, run: StepIndex, source: ErrorSource) -> None:
        """Widen the later tolerances for an operator of either run."""
        call = self._matching.nearest_matched(run, source.call)
        if source.effect == "rounds":
            self._add_rounding(source.roundoff, source.name)
        elif source.effect == "sharpens":
            self._softmax_calls.add(call)
        elif source.effect == "accumulates":
            self._accumulation_roundoffs[call] = source.roundoff
        elif source.effect == "kinks":
            self._has_kinks = True
        elif source.effect == "chooses" and source.call != OUTSIDE:
            # If the module selects and then returns, its caller does the routing.
            routes = run.calls_submodule_at(source.call, source.position)
            self.routers.add(call if routes else self._matching.nearest_matched(run, run.calls[source.call].caller))

    def is_routed(self, pair: Pair) -> bool:
        """Return whether the pair is an input whose rows a router may have selected differently in each run."""
        callers = list(self._matching.old.call_stack(pair.call))[1:3] if self.routers and self.noise else []
        return pair.role == "input" and not self.routers.isdisjoint(callers)

    def measure_weight(self, pair: Pair, distance: Distance) -> Measurement:
        """Measure a weight. Before any training, only a cast may lie between the two runs."""
        tolerance = max(2 * SAMPLE_ROUNDOFF[pair.old.dtype], 2 * SAMPLE_ROUNDOFF[pair.new.dtype], _MIN_ERROR)
        error = distance.error / max(distance.scale, smallest_normal(pair.old.dtype, pair.new.dtype))
        return Measurement(error, tolerance, error / tolerance)

    def measure(self, pair: Pair, distance: Distance, epsilons_differ: bool) -> Measurement:
        """Measure an activation or a gradient. If the module's epsilons differ, a smaller gain is enough to fail."""
        for dtype in (pair.old.dtype, pair.new.dtype):
            self._add_rounding(SAMPLE_ROUNDOFF[dtype], dtype)
        producer = self._matching.producer_of(pair)
        inherited = max(self.noise, self._max_errors[producer])
        flips, long_sum = self._flip_error(pair), self._long_sum_error(pair)
        # A softmax turns the absolute error of its scores, which are products of these tensors, into a relative one.
        has_softmax = producer in self._softmax_calls
        softmax_growth = min(self._max_scales[producer] ** 2, _MAX_SOFTMAX_GROWTH) if has_softmax else 0.0
        grown = max(_GROWTH * inherited, softmax_growth * max(inherited, self._roundoff))
        # With few elements, the ratio of error to scale varies much by chance.
        chance = 1 + 4 / max(distance.effective_count, 1.0)
        tolerance = (max(_MIN_ERROR, _ROUNDINGS * self._roundoff) + grown + flips + long_sum) * chance
        clear_gain = max(_MIN_CLEAR_GAIN, _CLEAR_GAIN_STANDARD_ERRORS * distance.gain_error)
        min_scale = 0.0 if clear_gain < abs(distance.gain) < _MAX_CLEAR_GAIN else self._min_scale(pair, producer)
        scale = max(distance.scale, min_scale, smallest_normal(pair.old.dtype, pair.new.dtype))
        error = (distance.trimmed_error if flips else distance.error) / scale
        min_gain = max(2 * self._roundoff, 0.0 if epsilons_differ else _MIN_GAIN)
        gain_tolerance = min_gain + (grown + flips) / 2 + long_sum + _STANDARD_ERRORS * distance.gain_error
        tests_gain = 2 * distance.scale > scale and inherited < _MAX_ERROR_FOR_GAIN
        ratio = max(error / tolerance, abs(distance.gain) / gain_tolerance if tests_gain else 0.0)
        return Measurement(error, tolerance, ratio)

    def accept(self, pair: Pair, distance: Distance, measurement: Measurement) -> None:
        """Accept the pair's error as rounding, which later tensors inherit."""
        role, error = pair.role, measurement.error
        if role == "weight gradient":
            return
        consumer = pair.call if role == "weight" or pair.comes_from_caller else self._matching.matched_caller(pair.call)
        has_scale = pair.old.numel >= MIN_ELEMENTS and distance.scale
        untrimmed = min(distance.error / distance.scale, 1.0) if has_scale else 0.0
        unsampled = self._weight_drifts.get(pair.old.label, 0.0) if role == "weight" else 0.0
        self._max_errors[consumer] = max(self._max_errors[consumer], error, untrimmed, unsampled)
        if role != "weight":
            self.noise = max(self.noise, error if distance.effective_count >= MIN_ELEMENTS else error / 4)
        if role in ("input", "output"):
            self._forward_noise, self._scales[pair.call, role, pair.old.label] = self.noise, distance.scale
            self._max_scales[consumer] = max(self._max_scales[consumer], distance.scale)
        elif role == "output gradient":
            loss_effect = distance.scale * self._loss_effect_factor(pair)
            self._max_loss_effects[consumer] = max(self._max_loss_effects[consumer], loss_effect)

    def _add_rounding(self, roundoff: float, name: str) -> None:
        if roundoff > self._roundoff:
            self._roundoff, self.coarsest = roundoff, name

    def _flip_error(self, pair: Pair) -> float:
        """Return the error from elements that rounding has moved across a kink or a router's threshold.

        The fraction of such elements is about the noise, and each of them is completely different.
        """
        many_flips = 2 * math.sqrt(self._forward_noise)
        if pair.old.is_gradient:
            return max(many_flips, _ONE_FLIP_ERROR) if self._has_kinks or self.routers else 0.0
        if not self.routers or self.is_routed(pair):
            return 0.0
        is_in_router = not self.routers.isdisjoint(self._matching.old.call_stack(pair.call))
        return many_flips if is_in_router else min(many_flips, _ONE_FLIP_ERROR)

    def _long_sum_error(self, pair: Pair) -> float:
        """Return the error of a weight gradient that is added up in low precision, row by row."""
        if pair.role != "weight gradient" or pair.call not in self._accumulation_roundoffs:
            return 0.0
        old = self._matching.old
        outputs = sum(old.samples[position].numel for position in old.positions[pair.call, "output"].values())
        return _ROUNDINGS * self._accumulation_roundoffs[pair.call] * math.sqrt(outputs / pair.old.numel)

    def _loss_effect_factor(self, pair: Pair) -> float:
        """Return the factor that turns a gradient's scale into the effect that its tensor has on the loss."""
        return self._scales.get((pair.call, pair.role.removesuffix(" gradient"), pair.old.label), 0.0) * pair.old.numel

    def _min_scale(self, pair: Pair, producer: int) -> float:
        """Return a lower limit for the pair's scale, taken from the tensors around it.

        A tensor that is zero except for rounding, like the gradient of a bias before a norm, has no scale of its own.
        """
        if pair.role == "weight gradient":
            siblings = self._gradient_scales[owner_of(pair.old.label)] if len(pair.old.shape) < 2 else 0.0
            return max(siblings, _WEIGHT_GRADIENT_CANCELLATION * self._median_gradient_scale)
        if pair.role in ("input", "output"):
            is_small = pair.old.numel < MIN_ELEMENTS and producer != OUTSIDE
            return _CANCELLATION * self._max_scales[producer] if is_small else 0.0
        factor = self._loss_effect_factor(pair)
        return _CANCELLATION * self._max_loss_effects[producer] / factor if factor else 0.0
