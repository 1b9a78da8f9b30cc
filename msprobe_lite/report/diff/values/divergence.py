"""Searches one step of both runs for the first tensor that differs by more than rounding explains."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import median
from typing import NamedTuple

from msprobe_lite.records.module_values import OUTSIDE, ErrorSource
from msprobe_lite.report.diff.values.distance import (
    MIN_ELEMENTS,
    SAMPLE_ROUNDOFF,
    Numbers,
    distance_between,
    factor_between,
    rms,
)
from msprobe_lite.report.diff.values.matching import Matching, Pair, StepIndex, owner_of
from msprobe_lite.report.diff.values.tolerance import DriftTolerance, Measurement, WeightDrift

# A loss scaler multiplies by a power of two, and by more than any number of micro-batches.
_MIN_LOSS_SCALE = 2**7
# After a router, the fraction of the indices that near ties may change.
_MAX_CHANGED_INDICES = 0.5
# A gradient that is this much smaller than another in its step has no effect on the update.
_RESIDUE = 1e-6
# Tensors with a larger relative error are reported, even if the error grew gradually.
LARGE_ERROR = 0.25
# A difference must be this many times those between two runs of one command.
REPEAT_MARGIN = 4.0

# By the position of a sample, its relative difference from a repeat of its run.
RepeatErrors = dict[int, float]


class NotCompared(Enum):
    """Why a pair was left out."""

    NOT_SAMPLED = auto()
    SHARDED_DIFFERENTLY = auto()
    ROUTED_DIFFERENTLY = auto()
    FORWARD_NOT_COMPARED = auto()
    PASSES_DIFFER = auto()
    BATCH_SPLIT_DIFFERENTLY = auto()


class Difference(NamedTuple):
    """A pair that rounding does not explain."""

    pair: Pair
    # None unless both tensors are floating-point, and have equally many elements.
    measurement: Measurement | None = None
    # The two may be forms of one thing, such as a mask and its inverse. What is computed from them decides.
    is_of_form: bool = False


class LargestError(NamedTuple):
    """The largest relative error that was accepted as rounding, and its pair."""

    error: float = 0.0
    pair: Pair | None = None


@dataclass
class StepComparison:
    """What `DivergenceSearch` found in one step of one rank."""

    matching: Matching
    first_difference: Difference | None = None
    # If that is a difference of form, the difference in value that it has led to.
    consequence: Difference | None = None
    # If it is in a weight or a weight's gradient, the later differences of that role.
    later_differences: list[Difference] = field(default_factory=list)
    # The random operator after which the runs could not be compared, and the pair in which that showed.
    different_draw: tuple[ErrorSource, Pair] | None = None
    # The differences of form that have not led to agreeing outputs yet, and those that have.
    unresolved: list[Difference] = field(default_factory=list)
    harmless: list[Difference] = field(default_factory=list)
    # The weights that have a gradient in only one run, each with the name of the run that has none.
    missing_gradients: list[tuple[str, str]] = field(default_factory=list)
    # The pairs whose error has grown gradually beyond `LARGE_ERROR`.
    drifted: list[Pair] = field(default_factory=list)
    # By role.
    compared: Counter[str] = field(default_factory=Counter)
    not_compared: Counter[NotCompared] = field(default_factory=Counter)
    largest: LargestError = field(default_factory=LargestError)
    # The dtype or switch with the largest rounding error.
    coarsest_rounding: str = ""
    # The new run's loss scale over the old run's.
    loss_scale: float = 1.0
    # By their positions in the old run: the pairs that the search has reached, those that agree, and their errors.
    reached: set[int] = field(default_factory=set)
    agreed: set[int] = field(default_factory=set)
    measurements: dict[int, Measurement] = field(default_factory=dict)


class DivergenceSearch:
    """Compares the matched tensors of one step in order, up to the first difference.

    Args:
        old: The step in the old run.
        new: The same step in the new run.
        drift: The relative errors that the step begins with.
        noise: For each run, how far it is from its repeat.
        only_weights: The runs divide the batch differently, so only the weights and their gradients can be equal.
    """

    def __init__(
        self,
        old: StepIndex,
        new: StepIndex,
        drift: WeightDrift,
        noise: tuple[RepeatErrors, RepeatErrors],
        *,
        only_weights: bool,
    ) -> None:
        self._old, self._new, self._matching = old, new, Matching(old, new)
        self._is_trained, self._only_weights = drift.typical > 0, only_weights
        initial_noise = max(drift.typical, self._gradient_noise() if only_weights else 0.0)
        self._tolerance = DriftTolerance(self._matching, initial_noise, drift.by_label)
        self._repeat_errors, self._repeat_noise = noise, 0.0
        self._result = StepComparison(self._matching)
        # For each run, the error sources that the search has not reached yet, and the random draws that it has.
        self._sources_ahead = (deque(old.values.error_sources), deque(new.values.error_sources))
        self._draws: tuple[list[ErrorSource], list[ErrorSource]] = ([], [])
        # The calls to which a router has given other rows in each run.
        self._rerouted: set[int] = set()
        # By call, role and label.
        self._agreed: set[tuple[int, str, str]] = set()
        self._uses_fp16 = any(source.name == "float16" for sources in self._sources_ahead for source in sources)
        self._knows_loss_scale = False
        # The largest of an input's or an output's gradient so far.
        self._gradient_scale = 0.0

    def run(self) -> StepComparison:
        """Search the step, and return what was found."""
        result = self._result
        for pair in self._matching.pairs:
            if pair.old.is_gradient:
                self._end_forward()
            if result.first_difference or result.different_draw:
                self._compare_remaining_weight(pair)
                continue
            result.reached.add(pair.old_position)
            if pair.role != "weight":
                self._apply_error_sources(pair)
            if reason := self._reason_to_skip(pair):
                result.not_compared[reason] += 1
            elif difference := self._compare(pair):
                self._on_difference(difference)
            else:
                self._on_agreement(pair)
        self._end_forward()
        result.coarsest_rounding, result.missing_gradients = self._tolerance.coarsest, list(self._missing_gradients())
        return result

    def _gradient_noise(self) -> float:
        """Return the usual error of a weight's gradient, as far as rounding can explain it."""
        pairs = [pair for pair in self._matching.pairs if pair.role == "weight gradient" and _have_same_form(pair)]
        errors = [_relative_error(*self._matching.numbers(pair)) for pair in pairs]
        roundoffs = [source.roundoff for run in (self._old, self._new) for source in run.values.error_sources]
        return min(median(errors or [0.0]), 2 * math.sqrt(max([SAMPLE_ROUNDOFF["float32"], *roundoffs])))

    def _compare_remaining_weight(self, pair: Pair) -> None:
        """Go on after the search has ended: weights depend on nothing earlier, nor their gradients on each other."""
        result, role = self._result, pair.role
        has_same_role = result.first_difference is not None and result.first_difference.pair.role == role
        is_wanted = role.startswith("weight") and (has_same_role or (result.different_draw and role == "weight"))
        if not is_wanted or self._reason_to_skip(pair):
            return
        if (difference := self._compare(pair)) and not difference.is_of_form:
            if result.first_difference:
                result.later_differences.append(difference)
            else:
                result.first_difference, result.different_draw = difference, None

    def _apply_error_sources(self, pair: Pair) -> None:
        """Apply those that come before the pair, in each run."""
        positions = (pair.old_position, pair.new_position)
        runs = zip((self._old, self._new), self._sources_ahead, self._draws, positions, strict=True)
        for run, sources, draws, position in runs:
            while sources and sources[0].position <= position:
                self._tolerance.add_error_source(run, source := sources.popleft())
                if source.effect == "draws":
                    draws.append(source)

    def _reason_to_skip(self, pair: Pair) -> NotCompared | None:
        old, new = pair.old, pair.new
        if old.start is None or new.start is None:
            return NotCompared.NOT_SAMPLED
        if self._only_weights and not old.role.startswith("weight"):
            return NotCompared.BATCH_SPLIT_DIFFERENTLY
        if old.sharding != new.sharding or (self._only_weights and old.shape != new.shape):
            return NotCompared.SHARDED_DIFFERENTLY
        if self._rerouted and old.role != "weight" and not self._rerouted.isdisjoint(self._old.call_stack(pair.call)):
            return NotCompared.ROUTED_DIFFERENTLY
        if old.is_gradient and _forward_key(pair) not in self._agreed:
            return NotCompared.FORWARD_NOT_COMPARED
        if old.role == "weight gradient" and self._matching.passes_differ and not self._only_weights:
            return NotCompared.PASSES_DIFFER
        return None

    def _compare(self, pair: Pair) -> Difference | None:
        """Return the pair's difference, or count it and return None if it agrees."""
        old, new, role = pair.old, pair.new, pair.role
        positions = zip(self._repeat_errors, (pair.old_position, pair.new_position), strict=True)
        repeat_error = max(errors.get(position, 0.0) for errors, position in positions)
        self._repeat_noise = max(self._repeat_noise, repeat_error)
        if repeat_error and not (pair.is_floating and old.numel == new.numel):
            self._result.drifted.append(pair)
            return None
        if old.numel != new.numel:
            return Difference(pair, is_of_form=True)
        is_of_form = old.shape != new.shape or (role != "output" and self._matching.is_replaced(pair.call))
        if pair.is_floating:
            return self._compare_floats(pair, is_of_form)
        if self._integers_agree(pair):
            self._count_agreement(pair)
            return None
        is_mask = "bool" in (old.dtype, new.dtype) or old.dtype in SAMPLE_ROUNDOFF or new.dtype in SAMPLE_ROUNDOFF
        is_inner = role != "weight" and not self._matching.is_outermost(pair)
        return Difference(pair, None, is_of_form or is_mask or is_inner)

    def _compare_floats(self, pair: Pair, is_of_form: bool) -> Difference | None:
        role, result, (old, new) = pair.role, self._result, self._matching.numbers(pair)
        if role in ("input gradient", "output gradient"):
            scale = self._loss_scale(old, new)
            new = [number / scale for number in new]
        # A loss scaler starts with a scale that overflows.
        distance = distance_between(old, new, only_finite=self._uses_fp16 and pair.old.is_gradient)
        if role == "weight":
            measurement = self._tolerance.measure_weight(pair, distance)
        else:
            measurement = self._tolerance.measure(pair, distance, self._epsilons_differ(pair))
        result.measurements[pair.old_position] = measurement
        is_trained_weight = role == "weight" and self._is_trained and not is_of_form and math.isfinite(distance.error)
        is_noise = measurement.error <= REPEAT_MARGIN * self._repeat_noise and self._repeat_noise
        if not (measurement.ratio <= 1 or is_trained_weight or is_noise):
            return Difference(pair, measurement, is_of_form and not pair.old.is_gradient)
        self._tolerance.accept(pair, distance, measurement)
        self._count_agreement(pair)
        if not is_trained_weight and measurement.error > result.largest.error:
            result.largest = LargestError(measurement.error, pair)
        # A gradient that is only rounding error may have any direction, and so may a bias that gets no other.
        if role in ("input gradient", "output gradient"):
            self._gradient_scale = max(self._gradient_scale, distance.scale)
        is_residue = pair.old.is_gradient and distance.scale < _RESIDUE * self._gradient_scale
        if measurement.error > LARGE_ERROR and not (is_residue or (is_trained_weight and len(pair.old.shape) < 2)):
            result.drifted.append(pair)
        return None

    def _count_agreement(self, pair: Pair) -> None:
        self._result.compared[pair.role] += 1
        self._result.agreed.add(pair.old_position)

    def _integers_agree(self, pair: Pair) -> bool:
        old, new = self._matching.numbers(pair)
        differing = sum(a != b for a, b in zip(old, new, strict=True))
        is_given = pair.role == "weight" or (pair.role == "input" and self._matching.is_outermost(pair))
        if self._tolerance.routers and self._tolerance.noise and not is_given:
            return differing <= _MAX_CHANGED_INDICES * len(old)
        return not differing and (pair.old.total == pair.new.total or None in (pair.old.total, pair.new.total))

    def _epsilons_differ(self, pair: Pair) -> bool:
        if pair.role != "output":
            return False
        calls = self._matching.both_calls(pair.call)
        old, new = ({value for name, value in call.settings.items() if "eps" in name} for call in calls)
        return bool(old and new) and old != new

    def _loss_scale(self, old: Numbers, new: Numbers) -> float:
        """Return the new run's loss scale over the old run's, as the first non-zero gradient shows it."""
        if not self._knows_loss_scale and rms(old) and rms(new):
            self._knows_loss_scale, ratio = True, factor_between(old, new) or rms(new) / rms(old)
            scale = 2.0 ** round(math.log2(ratio)) if ratio > 0 else 1.0
            if self._uses_fp16 and abs(ratio / scale - 1) < 0.1 and max(scale, 1 / scale) >= _MIN_LOSS_SCALE:
                self._result.loss_scale = scale
        return self._result.loss_scale

    def _on_agreement(self, pair: Pair) -> None:
        """Note the pair. If it is an output, the differences of form that went into it are harmless."""
        result = self._result
        if not pair.old.is_gradient:
            self._agreed.add(_forward_key(pair))
        if pair.role != "output" or pair.old.dtype not in SAMPLE_ROUNDOFF:
            return
        # An untrained model's loss is nearly the same for any data, so a small output that agrees proves little.
        if pair.old.numel < MIN_ELEMENTS and self._main_output_differs_in_form():
            return
        for difference in list(result.unresolved):
            stack = list(self._old.call_stack(difference.pair.call))
            if pair.call in (stack[1:] if difference.pair.role == "output" else stack):
                result.unresolved.remove(difference)
                result.harmless.append(difference)

    def _main_output_differs_in_form(self) -> bool:
        """Return whether a module's first output is unresolved, and not only an extra one such as attention weights."""
        pairs = (difference.pair for difference in self._result.unresolved)
        return any(
            pair.old_position == min(self._old.positions[pair.call, "output"].values(), default=-1) for pair in pairs
        )

    def _on_difference(self, difference: Difference) -> None:
        pair, result = difference.pair, self._result
        if self._tolerance.is_routed(pair):
            self._rerouted.add(pair.call)
        elif difference.is_of_form:
            result.unresolved.append(difference)
        elif pair.role == "weight":
            result.first_difference = difference
        elif draw := self._different_draw(pair):
            result.different_draw = (draw, pair)
        elif cause := self._unresolved_cause(pair):
            result.unresolved.remove(cause)
            result.first_difference, result.consequence = cause, difference
        else:
            result.first_difference = difference

    def _unresolved_cause(self, pair: Pair) -> Difference | None:
        """Return the earlier difference of form that has probably made this pair differ."""
        unresolved = self._result.unresolved
        if self._main_output_differs_in_form():
            return unresolved[0]
        producer = self._matching.producer_of(pair)
        return next((each for each in unresolved if each.pair.call == producer and each.pair.role != "output"), None)

    def _end_forward(self) -> None:
        """Report the first difference of form from which no agreeing output was computed."""
        result = self._result
        if result.unresolved and not (result.first_difference or result.different_draw):
            pair = result.unresolved[0].pair
            if pair.role != "weight" and (draw := self._different_draw(pair)):
                result.different_draw = (draw, pair)
            else:
                result.first_difference = result.unresolved.pop(0)

    def _different_draw(self, pair: Pair) -> ErrorSource | None:
        """Return the first random operator so far that may have drawn other numbers in each run.

        A draw that only one run makes is a difference between the programs, so it explains nothing. Nor does one
        outside the modules, which may make data, unless the pair is the gradient that the loss passes back.
        """
        is_from_loss = pair.role == "output gradient" and self._matching.is_outermost(pair)
        old, new = ([each for each in draws if is_from_loss or each.call != OUTSIDE] for draws in self._draws)
        return next((a for a, b in zip(old, new, strict=False) if not a.draw or a.draw != b.draw), None)

    def _missing_gradients(self) -> Iterator[tuple[str, str]]:
        """Yield each weight that has a gradient in only one run, with the name of the other run."""
        for name, run, other in (("new", self._new, self._old), ("old", self._old, self._new)):
            if not run.weight_gradients:  # it keeps its gradients somewhere else
                continue
            not_called = {call.module for call in other.calls} - {call.module for call in run.calls}
            for label, position in reversed(other.weight_gradients.items()):
                is_missing = label in run.weights and label not in run.weight_gradients
                is_idle_expert = self._tolerance.routers and owner_of(label) in not_called
                if is_missing and not is_idle_expert and any(other.numbers(other.samples[position])):
                    yield label, name


def repeat_errors(run: StepIndex, repeat: StepIndex | None) -> RepeatErrors:
    """Return how far each sample of a step is from that of the run's repeat, if there is one."""
    if repeat is None:
        return {}
    matching = Matching(run, repeat)
    return {
        pair.old_position: _relative_error(*matching.numbers(pair))
        if _have_same_form(pair)
        else float(pair.old.shape != pair.new.shape)
        for pair in matching.pairs
    }


def _have_same_form(pair: Pair) -> bool:
    old, new = pair.old, pair.new
    return (old.shape, old.sharding) == (new.shape, new.sharding) and None not in (old.start, new.start)


def _relative_error(old: Numbers, new: Numbers) -> float:
    if old == new:
        return 0.0
    distance = distance_between(old, new)
    return distance.error / (distance.scale or 1.0)


def _forward_key(pair: Pair) -> tuple[int, str, str]:
    """Return the call, role and label of the pair, or of the tensor whose gradient it is."""
    role = pair.role.removesuffix(" gradient")
    return OUTSIDE if role == "weight" else pair.call, role, pair.old.label
