"""Lists how far apart each tensor of one step is in two runs, for the page."""

from collections.abc import Iterator
from typing import NamedTuple

from msprobe_lite.records.module_values import OUTSIDE
from msprobe_lite.report.diff.values.distance import distance_between
from msprobe_lite.report.diff.values.divergence import StepComparison
from msprobe_lite.report.diff.values.matching import Pair, owner_of


class TensorGap(NamedTuple):
    """One tensor in both runs."""

    module: str
    class_name: str
    role: str
    label: str
    # Each has one entry if both runs have the same, and otherwise the old and the new one.
    dtypes: list[str]
    shapes: list[tuple[int, ...]]
    # Both are relative to the tensor's scale. The tolerance is None if the error has not decided the verdict.
    error: float | None
    tolerance: float | None
    # `first`, `differs`, `drifted`, `agrees`, `not compared`, or `later` for a tensor after the end of the search.
    verdict: str


def tensor_gaps(comparison: StepComparison, *, only_weights: bool) -> Iterator[TensorGap]:
    """Yield the matched tensors in the order of the step. `only_weights` is as for `DivergenceSearch`."""
    matching, first = comparison.matching, comparison.first_difference
    differing = {each.pair.old_position for each in (*comparison.later_differences, comparison.consequence) if each}
    # The first that has a pair's position is its verdict.
    verdicts = {
        "first": {first.pair.old_position} if first else set(),
        "differs": differing,
        "drifted": {pair.old_position for pair in comparison.drifted},
        "agrees": comparison.agreed,
        "not compared": comparison.reached,
    }
    for pair in matching.pairs:
        is_weight = pair.role.startswith("weight")
        if only_weights and not is_weight:
            continue
        position = pair.old_position
        verdict = next((name for name, positions in verdicts.items() if position in positions), "later")
        error = tolerance = None
        if measurement := comparison.measurements.get(position):
            error = measurement.error
            is_accepted = verdict in ("agrees", "drifted")
            tolerance = measurement.tolerance if (error <= measurement.tolerance) == is_accepted else None
        elif verdict != "not compared":
            error = _error(comparison, pair, only_weights)
        call = None if pair.call == OUTSIDE else matching.old.calls[pair.call]
        module = owner_of(pair.old.label) if is_weight or call is None else call.module
        class_name = call.class_name if call and call.module == module else ""
        dtypes = list(dict.fromkeys((pair.old.dtype, pair.new.dtype)))
        shapes = list(dict.fromkeys((pair.old.shape, pair.new.shape)))
        yield TensorGap(module, class_name, pair.role, pair.old.label, dtypes, shapes, error, tolerance, verdict)


def _error(comparison: StepComparison, pair: Pair, only_weights: bool) -> float | None:
    """Return the relative error of a pair that the search has not measured, if its samples are the same elements."""
    old, new = pair.old, pair.new
    have_same_elements = old.sharding == new.sharding and (old.shape == new.shape or not only_weights)
    if None in (old.start, new.start) or old.numel != new.numel or not have_same_elements:
        return None
    old_numbers, new_numbers = comparison.matching.numbers(pair)
    if pair.role in ("input gradient", "output gradient"):
        new_numbers = [number / comparison.loss_scale for number in new_numbers]
    distance = distance_between(old_numbers, new_numbers)
    return distance.error / (distance.scale or 1.0)
