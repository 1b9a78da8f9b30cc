"""Turns the comparison of one step's module values into results."""

from collections.abc import Iterator
from typing import NamedTuple

from msprobe_lite.records.module_values import OUTSIDE
from msprobe_lite.report.diff.values import messages
from msprobe_lite.report.diff.values.divergence import LARGE_ERROR, Difference, StepComparison
from msprobe_lite.report.diff.values.matching import Matching, Pair, owner_of
from msprobe_lite.report.diff.values.pairing import Pairing
from msprobe_lite.report.diff.values.result import CANNOT_COMPARE, DIFFER, FirstDifference, MovedRole, ValuesDiff
from msprobe_lite.report.diff.values.weight_updates import update_difference
from msprobe_lite.util.text import pluralize

# The order in which a step's findings on different ranks may have caused each other.
UPDATE, FORWARD, BACKWARD, WEIGHT_GRADIENTS, TRACE, OPTIMIZER, INCONCLUSIVE = range(7)


class Finding(NamedTuple):
    """A result that one process gives, with a key that sorts a cause before its effects."""

    step: int
    order: tuple[int, ...]
    diff: ValuesDiff


def step_findings(comparison: StepComparison, previous: StepComparison | None, pairing: Pairing) -> Iterator[Finding]:
    """Yield what one step shows. `previous` is the last step before it that was compared."""
    matching = comparison.matching
    step, is_trained = matching.old.values.step, matching.old.values.trained or matching.new.values.trained
    when = f"step {step}, {pairing.where}"
    start = FirstDifference(step, pairing.process, "output", is_exact=not pairing.is_joined)

    def differ(order: tuple[int, ...], first: FirstDifference, where: str, *lines: str) -> Finding:
        return Finding(step, order, ValuesDiff(DIFFER, [f"the runs first differ in {where}: {when}", *lines], first))

    def cannot_compare(order: tuple[int, ...], first: FirstDifference, why: str, *lines: str) -> Finding:
        return Finding(step, order, ValuesDiff(CANNOT_COMPARE, [f"could not compare: {why}: {when}", *lines], first))

    if previous and (update := update_difference(previous, comparison)):
        how, weight = update
        headline = f"the runs first differ in the optimizer's update of their weights: before {when}"
        first = start._replace(role="update", module=owner_of(weight) if weight else None, label=weight)
        advice = "look at the optimizer, its groups and its learning rate"
        yield Finding(step, (UPDATE,), ValuesDiff(DIFFER, [headline, how, advice], first))
    if difference := comparison.first_difference:
        pair = difference.pair
        phase = WEIGHT_GRADIENTS if pair.role == "weight gradient" else BACKWARD if pair.old.is_gradient else FORWARD
        may_be_from_other_rank = matching.is_outermost(pair) and pair.comes_from_caller
        order = (phase, may_be_from_other_rank, pair.old_position)
        yield differ(order, _located(start, matching, difference), *messages.difference_lines(comparison, difference))
    elif draw := comparison.different_draw:
        first = _located(start, matching, Difference(draw[1]))
        yield cannot_compare((FORWARD, 0, draw[1].old_position), first, *messages.draw_lines(matching, *draw))
    elif comparison.missing_gradients:
        label, run = comparison.missing_gradients[0]
        names = messages.short_list(f"`{label}`" for label, other in comparison.missing_gradients if other == run)
        where = f"the gradients of the weights of {owner_of(label) or 'the model'}"
        evidence = f"the {run} run has no gradient for {names}: frozen, or detached"
        first = start._replace(role="gradient", module=owner_of(label), label=label)
        yield differ((WEIGHT_GRADIENTS, 0, 0), first, where, evidence, *messages.tie_lines(matching, label))
    elif drifted := comparison.drifted:
        first = _located(start, matching, Difference(drifted[0]))
        size = f"{pluralize(len(drifted), 'tensor')} over {LARGE_ERROR:.0%} apart"
        evidence = f"the difference grows gradually to {size}, first in {messages.tensors_of(matching, drifted[0])}"
        if previous is None and is_trained:
            advice = "that drift would hide a fault; run both with step 0 among their steps"
            yield cannot_compare((INCONCLUSIVE,), first, "the weights are far apart already", advice)
        else:
            advice = "rounding error can grow like that, but it could hide a fault; compare in fp32"
            yield cannot_compare((INCONCLUSIVE,), first, "the runs have drifted apart", evidence, advice)
    elif previous is None and not (comparison.compared["output"] or pairing.is_joined):
        advice = "give attach the same model in both runs, and call the model, not its forward"
        yield cannot_compare((INCONCLUSIVE,), start, "no module's outputs are in both runs", advice)


def _located(start: FirstDifference, matching: Matching, difference: Difference) -> FirstDifference:
    """Return `start` with the tensor, and with the module whose weights or own code have made it differ."""
    pair = difference.pair
    call = pair.call if pair.role.startswith("weight") else matching.producer_of(pair)
    module, class_name = None, ""
    if call != OUTSIDE:
        module = matching.old.calls[call].module
        class_name = (matching.both_calls(call)[1] if call in matching.calls else matching.old.calls[call]).class_name
    if pair.role.startswith("weight") and module != owner_of(pair.old.label):  # its module is never called
        module, class_name = owner_of(pair.old.label), ""
    size = difference.measurement.error if difference.measurement else None
    if lone := matching.lone_producer(pair):
        return start._replace(role="output", module=lone.module, class_name=lone.class_name, size=size)
    return start._replace(
        role=_role_of(matching, pair), module=module, class_name=class_name, label=pair.old.label, size=size
    )


def _role_of(matching: Matching, pair: Pair) -> MovedRole:
    if pair.old.is_gradient:
        return "gradient"
    if pair.role == "input":
        is_data = matching.is_outermost(pair) and matching.old.calls[pair.call].module == matching.old.calls[0].module
        return "batch" if is_data else "input"
    return "weight" if pair.role == "weight" else "output"
