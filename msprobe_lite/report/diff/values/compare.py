"""Compares the values of two runs, step by step and rank by rank."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.report.diff.values import messages
from msprobe_lite.report.diff.values.divergence import LARGE_ERROR, DivergenceSearch, StepComparison
from msprobe_lite.report.diff.values.matching import StepIndex, owner_of
from msprobe_lite.report.diff.values.weight_updates import unsampled_drift, update_difference
from msprobe_lite.report.formatting import format_ranges, format_ranks
from msprobe_lite.report.store.reader import RunReader, open_run
from msprobe_lite.report.store.rows import ValuesEntry
from msprobe_lite.util.text import escape_controls, pluralize

# The exit statuses.
AGREE, DIFFER, CANNOT_COMPARE = 0, 1, 2
_MAX_RANKS = 64
# The order in which a step's findings on different ranks may have caused each other.
_UPDATE, _FORWARD, _BACKWARD, _WEIGHT_GRADIENTS, _INCONCLUSIVE = range(5)

# A run's recorded steps, by rank and step number.
_Steps = dict[tuple[RoleRank, int], ValuesEntry]


@dataclass
class ValuesDiff:
    """The result of `diff --values`."""

    exit_status: int
    # The first is the headline.
    lines: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text for a terminal, with control characters escaped."""
        lines = [self.lines[0], *(f"  {line}" for line in self.lines[1:])]
        lines += ["", "notes", *(f"  {note}" for note in dict.fromkeys(self.notes))] if self.notes else []
        return "".join(f"{escape_controls(line)}\n" for line in lines)


def compare_values(old_store: Path, new_store: Path) -> ValuesDiff:
    """Find the first place where the values of two runs differ by more than rounding explains.

    Args:
        old_store: The `.sqlite` file of the run that is trusted.
        new_store: That of the run under test.

    Returns:
        The place and its likely cause, or what was compared if the runs agree, or why they cannot be compared.

    Example:
        print(compare_values(find_store(Path("gpu_run")), find_store(Path("npu_run"))).text)
    """
    with open_run(old_store) as old, open_run(new_store) as new:
        notes: list[str] = []
        old_steps, new_steps = _latest_steps(old, "old", notes), _latest_steps(new, "new", notes)
        if old_steps.keys() & new_steps.keys():
            ranks = _choose_ranks(old_steps, new_steps, notes)
            diff = _compare_steps(old, new, old_steps, new_steps, ranks)
        else:
            diff = _nothing_in_common(old_steps, new_steps)
    diff.notes += notes
    return diff


def _latest_steps(store: RunReader, name: str, notes: list[str]) -> _Steps:
    """Return the steps of each rank's last start. Each restart counts from step 0, and the last has the newest code."""
    entries = store.values_entries()
    last_clients = {(entry.role, entry.rank): entry.client for entry in entries}
    latest = [entry for entry in entries if entry.client == last_clients[entry.role, entry.rank]]
    if len(latest) < len(entries):
        notes.append(f"the {name} run was started more than once; its last start is compared")
    return {((entry.role, entry.rank), entry.step): entry for entry in latest}


def _nothing_in_common(old: _Steps, new: _Steps) -> ValuesDiff:
    if not (old and new):
        which = "the new run has" if old else "the old run has" if new else "both runs have"
        why = "they are recorded in a checked step that calls a module, unless include or exclude omits Step.values"
        return ValuesDiff(CANNOT_COMPARE, [f"could not compare: {which} no values", why])
    lines = ["could not compare: the runs have no step of one rank in common"]
    for name, steps in (("old", old), ("new", new)):
        numbers, ranks = format_ranges({step for _, step in steps}), format_ranks({rank for rank, _ in steps})
        lines.append(f"the {name} run has step {numbers} of rank {ranks}")
    return ValuesDiff(CANNOT_COMPARE, [*lines, "run both with the same steps, ranks and role"])


def _choose_ranks(old: _Steps, new: _Steps, notes: list[str]) -> list[RoleRank]:
    """Return the ranks to compare, evenly spaced among those of both runs, and note what is left out."""
    common = old.keys() & new.keys()
    common_ranks = sorted({rank for rank, _ in common})
    chosen = common_ranks[:: -(-len(common_ranks) // _MAX_RANKS)]
    if chosen != common_ranks:
        notes.append(f"{len(chosen)} of the {len(common_ranks):,} ranks are compared")
    for name, steps in (("old", old), ("new", new)):
        if extra_ranks := {rank for rank, _ in steps} - set(common_ranks):
            notes.append(f"only the {name} run has rank {format_ranks(extra_ranks)}")
        if extra_steps := {step for _, step in steps} - {step for _, step in common}:
            notes.append(f"only the {name} run has step {format_ranges(extra_steps)}")
    return chosen


def _compare_steps(
    old: RunReader, new: RunReader, old_steps: _Steps, new_steps: _Steps, ranks: list[RoleRank]
) -> ValuesDiff:
    common = old_steps.keys() & new_steps.keys()
    previous: dict[RoleRank, StepComparison] = {}
    agreed: dict[int, list[StepComparison]] = {}
    for step in sorted({step for rank, step in common if rank in ranks}):
        comparisons = {}
        for rank in (rank for rank in ranks if (rank, step) in common):
            old_step = StepIndex(old.values_body(old_steps[rank, step]))
            new_step = StepIndex(new.values_body(new_steps[rank, step]))
            drift = unsampled_drift(previous.get(rank), old_step)
            comparisons[rank] = DivergenceSearch(old_step, new_step, drift).run()
        found = [
            (order, rank, diff)
            for rank, comparison in comparisons.items()
            for order, diff in _findings(comparison, previous.get(rank), f"step {step}, rank {format_ranks([rank])}")
        ]
        if found:
            _, rank, diff = min(found, key=lambda each: each[:2])
            diff.notes += messages.structure_notes(comparisons[rank])
            if agreed:
                diff.notes.append(f"they agree in step {format_ranges(agreed)}")
            return diff
        previous |= comparisons
        agreed[step] = list(comparisons.values())
    return _agreement(agreed, ranks)


def _findings(
    comparison: StepComparison, previous: StepComparison | None, when: str
) -> Iterator[tuple[tuple[int, ...], ValuesDiff]]:
    """Yield what one rank's step shows, each with a sort key that puts a cause before its effects."""
    matching = comparison.matching

    def differ(where: str, *lines: str) -> ValuesDiff:
        return ValuesDiff(DIFFER, [f"the runs first differ in {where}: {when}", *lines])

    def cannot_compare(why: str, *lines: str) -> ValuesDiff:
        return ValuesDiff(CANNOT_COMPARE, [f"could not compare: {why}: {when}", *lines])

    if previous and (how := update_difference(previous, comparison)):
        headline = f"the runs first differ in the optimizer's update of their weights: before {when}"
        yield (_UPDATE,), ValuesDiff(DIFFER, [headline, how, "look at the optimizer, its groups and its learning rate"])
    if difference := comparison.first_difference:
        pair = difference.pair
        phase = _WEIGHT_GRADIENTS if pair.role == "weight gradient" else _BACKWARD if pair.old.is_gradient else _FORWARD
        may_be_from_other_rank = matching.is_outermost(pair) and pair.comes_from_caller
        order = (phase, may_be_from_other_rank, pair.old_position)
        yield order, differ(*messages.difference_lines(comparison, difference))
    elif draw := comparison.different_draw:
        yield (_FORWARD, 0, draw[1].old_position), cannot_compare(*messages.draw_lines(matching, *draw))
    elif comparison.missing_gradients:
        label, run = comparison.missing_gradients[0]
        names = messages.short_list(f"`{label}`" for label, other in comparison.missing_gradients if other == run)
        where = f"the gradients of the weights of {owner_of(label) or 'the model'}"
        evidence = f"the {run} run has no gradient for {names}: frozen, or detached"
        yield (_WEIGHT_GRADIENTS, 0, 0), differ(where, evidence, *messages.tie_lines(matching, label))
    elif previous is None and comparison.drifted and (matching.old.values.trained or matching.new.values.trained):
        advice = "that drift would hide a fault; run both with step 0 among their steps"
        yield (_INCONCLUSIVE,), cannot_compare("the weights are far apart already", advice)
    elif previous is None and not comparison.compared["output"]:
        advice = "give attach the same model in both runs, and call the model, not its forward"
        yield (_INCONCLUSIVE,), cannot_compare("no module's outputs are in both runs", advice)


def _agreement(agreed: dict[int, list[StepComparison]], ranks: list[RoleRank]) -> ValuesDiff:
    """Describe runs that agree: what was compared, and how large a fault could have passed."""
    comparisons = [comparison for each in agreed.values() for comparison in each]
    counts = sum((comparison.compared for comparison in comparisons), Counter[str]())
    counts["gradient"] = sum(counts.pop(role) for role in list(counts) if role.endswith("gradient"))
    lines = [
        f"the runs agree within rounding error: step {format_ranges(agreed)}, rank {format_ranks(ranks)}",
        "compared: " + ", ".join(pluralize(counts[role], role) for role in ("weight", "input", "output", "gradient")),
    ]
    first_step = min(agreed)
    worst = max(agreed[first_step], key=lambda comparison: comparison.largest.error)
    if pair := worst.largest.pair:
        error, where = messages.percent(worst.largest.error), messages.tensors_of(worst.matching, pair)
        lines.append(f"the largest difference in step {first_step} is {error}, in {where}")
    for step, each in agreed.items():
        if drifted := max(len(comparison.drifted) for comparison in each):
            size = f"over {LARGE_ERROR:.0%} in {pluralize(drifted, 'tensor')}"
            lines.append(f"in step {step}, rounding error grows gradually to {size}; a fault could hide there")
            break
    if worst.coarsest_rounding != "float32":
        lines.append(f"the coarsest rounding is that of {worst.coarsest_rounding}; a smaller fault can pass")
    notes = [*messages.structure_notes(comparisons[0])]
    for step, each in agreed.items():
        prefix = f"step {step}: " if len(agreed) > 1 else ""
        notes += [prefix + note for note in messages.coverage_notes(each[0])]
    return ValuesDiff(AGREE, lines, notes)
