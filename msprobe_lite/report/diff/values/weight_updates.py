"""Compares how the optimizers of two runs changed the weights between two recorded steps."""

import math
from collections.abc import Iterator
from statistics import median

from msprobe_lite.report.diff.values.distance import MIN_ELEMENTS, SAMPLE_ROUNDOFF, rms
from msprobe_lite.report.diff.values.divergence import StepComparison
from msprobe_lite.report.diff.values.matching import StepIndex
from msprobe_lite.report.diff.values.tolerance import WeightDrift
from msprobe_lite.util.text import pluralize

# Over more steps, two correct runs drift too far apart.
_MAX_STEPS_APART = 10
_MAX_RATIO, _MIN_COSINE = 1.25, 0.7
# Directions are compared only after a step whose largest relative error is below this.
_MAX_ERROR_FOR_COSINE = 0.2
# A rounding of its gradient can make Adam move an element the other way. If that happens to one in 64, which a sample
# can miss, the weights differ by this fraction of their update.
_UNSAMPLED_DRIFT = 0.25


def unsampled_drift(before: StepComparison | None, old: StepIndex, new: StepIndex) -> WeightDrift:
    """Return the relative errors that trained weights may have although their samples agree."""
    # A loop may update the weights without an optimizer.
    if not (old.values.trained or new.values.trained or (before and before.matching.old.weight_gradients)):
        return WeightDrift(0.0, {})
    updates = _relative_updates(before.matching.old, old) if before else ()
    by_label = {label: _UNSAMPLED_DRIFT * update for label, update in updates}
    return WeightDrift(max(SAMPLE_ROUNDOFF["bfloat16"], median(by_label.values() or [0.0])), by_label)


def _relative_updates(before: StepIndex, now: StepIndex) -> Iterator[tuple[str, float]]:
    """Yield the label of each changed matrix, and the size of its update relative to the matrix."""
    for label, position in now.weights.items():
        if label in before.weights and len(now.samples[position].shape) > 1:
            earlier, later = before.numbers(before.samples[before.weights[label]]), now.numbers(now.samples[position])
            if len(earlier) == len(later) and earlier != later and (scale := rms(later)):
                yield label, rms([b - a for a, b in zip(earlier, later, strict=True)]) / scale


def update_difference(before: StepComparison, after: StepComparison) -> tuple[str, str] | None:
    """Say how the runs' updates between the two steps differ, if they do, and in which weight if it is only one.

    Medians decide, since Adam takes a full step even for a gradient that is only rounding error.
    """
    old_run = after.matching.old
    steps = old_run.values.step - before.matching.old.values.step
    if steps > _MAX_STEPS_APART:
        return None
    ratios, cosines = [], []
    for label, (old, new) in _updates(before, after).items():
        if rms(old) and rms(new):
            ratios.append(rms(new) / rms(old))
            cosines.append(math.fsum(map(math.prod, zip(old, new, strict=True))) / len(old) / rms(old) / rms(new))
        elif len(old_run.samples[old_run.weights[label]].shape) > 1:
            return f"only the {'old' if rms(old) else 'new'} run changes `{label}`", label
    if not ratios:
        return None
    weights = pluralize(len(ratios), "weight")
    if not 1 / _MAX_RATIO < median(ratios) < _MAX_RATIO:
        return f"the new run moves its weights {median(ratios):.2g} times as far (the median of {weights})", ""
    if steps == 1 and before.largest.error < _MAX_ERROR_FOR_COSINE and median(cosines) < _MIN_COSINE:
        return f"the runs move their weights in different directions (cosine {median(cosines):.2f}, over {weights})", ""
    return None


def _updates(before: StepComparison, after: StepComparison) -> dict[str, list[list[float]]]:
    """Return the old and the new run's update of each trained weight, if one is well above the weight's rounding."""
    updates = {}
    steps = (before.matching.old, after.matching.old, before.matching.new, after.matching.new)
    for label in before.matching.old.weight_gradients:
        samples = [step.samples[step.weights[label]] for step in steps if label in step.weights]
        if len(samples) < len(steps) or len({(sample.shape, sample.sharding) for sample in samples}) > 1:
            continue
        numbers = [step.numbers(sample) for step, sample in zip(steps, samples, strict=True)]
        if min(map(len, numbers)) < MIN_ELEMENTS or not all(math.isfinite(sum(each)) for each in numbers):
            continue
        both = [[b - a for a, b in zip(*run, strict=True)] for run in (numbers[:2], numbers[2:])]
        roundoff = max(SAMPLE_ROUNDOFF.get(sample.dtype, 1.0) for sample in samples)
        if max(map(rms, both)) > 4 * roundoff * rms(numbers[0]):
            updates[label] = both
    return updates
