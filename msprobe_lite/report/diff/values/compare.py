"""Compares two whole runs, process by process."""

from collections import Counter
from collections.abc import Callable

from msprobe_lite.report.diff.values import messages, trace_messages
from msprobe_lite.report.diff.values.pairing import CannotJoin, pairings
from msprobe_lite.report.diff.values.process_comparison import ProcessComparison, first_finding
from msprobe_lite.report.diff.values.result import AGREE, CANNOT_COMPARE, ValuesDiff
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.diff.values.settings import differing_settings, merged_settings
from msprobe_lite.report.formatting import format_ranges, format_ranks
from msprobe_lite.util.text import pluralize

_TRACED = {
    "batch": "the batch",
    "input": "the batch",
    "loss": "the loss",
    "output": "the output",
    "gradient": "norms of gradients",
    "weight": "norms of weights",
    "learning rate": "the learning rate",
}


def compare_run_values(
    old: RunValues,
    new: RunValues,
    *,
    old_again: RunValues | None = None,
    new_again: RunValues | None = None,
    on_process: Callable[[ProcessComparison], None] = lambda process: None,
) -> ValuesDiff:
    """Find the first place where two runs differ by more than rounding explains.

    Args:
        old: The run that is trusted.
        new: The run under test.
        old_again: A second run of the old one's command. A difference must also exceed those between the two.
        new_again: The same for the new one.
        on_process: Gets the comparison of each process that has steps in both runs.

    Returns:
        The place and its likely cause, or what was compared if the runs agree, or why they cannot be compared.
    """
    runs = {"old": old, "new": new}
    notes = [
        f"the {name} run was started more than once; its last start is compared"
        for name in runs
        if runs[name].was_restarted
    ]
    try:
        compared = [ProcessComparison((old, new), each, (old_again, new_again)) for each in pairings(old, new, notes)]
    except CannotJoin as reason:
        return ValuesDiff(
            CANNOT_COMPARE, ["could not compare: the runs are sharded differently", str(reason)], notes=notes
        )
    if not (compared := [each for each in compared if each.steps[0] & each.steps[1]]):
        return _nothing_in_common(runs)
    for each in compared:
        on_process(each)
    finding = first_finding([each.finding for each in compared if each.finding])
    agreed = set.intersection(*({*each.trace.agreed, *each.value_steps} for each in compared))
    if finding:
        diff, ends = finding.diff, [each.finding.step for each in compared if each.finding]
        diff.agreed_steps = sorted(step for step in agreed if step < min(ends))
        diff.notes += [f"they agree in step {format_ranges(diff.agreed_steps)}"] if diff.agreed_steps else []
        _allow_for_unknown_shards(diff, old, new)
    else:
        diff = _agreement(compared, sorted(agreed))
    diff.settings = differing_settings(*(merged_settings(each.settings[run] for each in compared) for run in (0, 1)))
    diff.notes += notes
    return diff


def _nothing_in_common(runs: dict[str, RunValues]) -> ValuesDiff:
    if empty := [name for name, run in runs.items() if not run.processes]:
        which = "both runs have" if empty[1:] else f"the {empty[0]} run has"
        why = "they are recorded in a step that calls a module, unless include or exclude omits Step.values"
        return ValuesDiff(CANNOT_COMPARE, [f"could not compare: {which} no values", why])
    lines = ["could not compare: the runs have no step of one rank in common"]
    for name, run in runs.items():
        first = run.processes[min(run.processes)]
        steps = format_ranges(first.values.keys() | first.trace().steps.keys())
        lines.append(f"the {name} run has step {steps} of rank {format_ranks(run.processes)}")
    return ValuesDiff(CANNOT_COMPARE, [*lines, "run both with the same steps, ranks and role"])


def _allow_for_unknown_shards(diff: ValuesDiff, old: RunValues, new: RunValues) -> None:
    """Withdraw a difference in the batch or the weights if the runs have different ranks, and no traces to join."""
    are_traced = all(process.chunks for run in (old, new) for process in run.processes.values())
    if (
        not are_traced
        and old.processes.keys() != new.processes.keys()
        and diff.first
        and diff.first.role in ("batch", "weight")
    ):
        why = (
            "could not compare: the runs may be sharded differently, and one has no trace from which to join the shards"
        )
        diff.exit_status, diff.lines = CANNOT_COMPARE, [why, *diff.lines[:2], "record both with this release"]


def _agreement(compared: list[ProcessComparison], agreed: list[int]) -> ValuesDiff:
    """Describe runs in which nothing differs: what was compared and what was not, and how large a fault could pass."""
    joined = [each.pairing.where for each in compared if not each.pairing.process]
    ranks = [each.pairing.process for each in compared if each.pairing.process]
    where = "; ".join([*([f"rank {format_ranks(ranks)}"] if ranks else []), *joined])
    missed = set[int]()
    for each in compared:
        missed |= {*each.trace.not_compared, *range(each.untraced_count)} - {*each.trace.agreed, *each.value_steps}
    # A process may have ended in the middle of its last step.
    missed -= {max(each.steps[0] & each.steps[1]) for each in compared if agreed and not each.untraced_count}
    if missed or not agreed:
        has_trace = not any(each.untraced_count for each in compared)
        why = (
            "they have no loss, gradients or output in common there"
            if has_trace
            else "one run has no trace; record it with this release"
        )
        diff = ValuesDiff(
            CANNOT_COMPARE, [f"could not compare: step {format_ranges(missed or compared[0].steps[0])}, {where}", why]
        )
        diff.lines += [f"the runs agree in step {format_ranges(agreed)}"] if agreed else []
    else:
        diff = ValuesDiff(AGREE, [f"the runs agree within rounding error: step {format_ranges(agreed)}, {where}"])
    diff.agreed_steps = agreed
    for position, name in enumerate(("old", "new")):
        if extra := set().union(*(each.steps[position] - each.steps[1 - position] for each in compared)) - missed:
            diff.lines.append(f"not compared: step {format_ranges(extra)}, which only the {name} run has")
    diff.lines += [*_trace_lines(compared), *_values_lines(compared)]
    if first := compared[0].first_step:
        diff.notes += messages.structure_notes(first)
    diff.notes += compared[0].notes
    return diff


def _trace_lines(compared: list[ProcessComparison]) -> list[str]:
    traces = [each.trace for each in compared]
    if not (
        names := dict.fromkeys(name for role, name in _TRACED.items() if any(role in each.roles for each in traces))
    ):
        return []
    lines = [f"compared by the trace: {', '.join(names)}"]
    if all(each.are_identical for each in traces):
        lines.append("the traces are the same bit for bit")
    elif largest := max(filter(None, (each.largest for each in traces)), key=lambda each: each.error, default=None):
        place = f"{trace_messages.subject(largest.series)} in step {largest.step}"
        lines.append(f"its largest difference is {messages.percent(largest.error)}, in {place}")
    return lines


def _values_lines(compared: list[ProcessComparison]) -> list[str]:
    if not (firsts := [each.first_step for each in compared if each.first_step]):
        return []
    counts = sum((each.tensors for each in compared), Counter[str]())
    counts["gradient"] = sum(counts.pop(role) for role in list(counts) if role.endswith("gradient"))
    steps = format_ranges({step for each in compared for step in each.value_steps})
    tensors = ", ".join(
        pluralize(counts[role], role) for role in ("weight", "input", "output", "gradient") if counts[role]
    )
    lines = [f"compared module by module, in step {steps}: {tensors}"] if tensors else []
    worst = max(firsts, key=lambda comparison: comparison.largest.error)
    if pair := worst.largest.pair:
        error, where = messages.percent(worst.largest.error), messages.tensors_of(worst.matching, pair)
        lines.append(f"the largest difference in step {worst.matching.old.values.step} is {error}, in {where}")
    if worst.coarsest_rounding != "float32":
        lines.append(f"the coarsest rounding is that of {worst.coarsest_rounding}; a smaller fault can pass")
    return lines
