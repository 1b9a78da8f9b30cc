"""Compares the values of two runs, step by step and rank by rank."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msprobe_lite.records.values import OUTSIDE
from msprobe_lite.report.digest import Process, rank_words, spans
from msprobe_lite.report.reading import Kept, Reader, reading
from msprobe_lite.report.values import wording
from msprobe_lite.report.values.pairing import Track, owner_of
from msprobe_lite.report.values.updates import hidden_drift, other_update
from msprobe_lite.report.values.walk import FAR, Outcome, Walk
from msprobe_lite.util.text import counted, printable

AGREE, PART, UNKNOWN = 0, 1, 2
MOST_PROCESSES = 64

Steps = dict[tuple[Process, int], Kept]


@dataclass
class Verdict:
    exit_status: int
    # The first is the headline.
    lines: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        lines = [self.lines[0], *(f"  {line}" for line in self.lines[1:])]
        lines += ["", "notes", *(f"  {note}" for note in dict.fromkeys(self.notes))] if self.notes else []
        return "".join(f"{printable(line)}\n" for line in lines)


def compare_values(old_store: Path, new_store: Path) -> Verdict:
    with reading(old_store) as old, reading(new_store) as new:
        notes: list[str] = []
        ones, twos = _latest(old, "old", notes), _latest(new, "new", notes)
        verdict = _without_common_steps(ones, twos) or _compare(old, new, ones, twos, notes)
    verdict.notes += notes
    return verdict


def _latest(store: Reader, side: str, notes: list[str]) -> Steps:
    """The restarts of a named run each count their steps from 0, and the last has the code of today."""
    every = store.kept_values()
    clients = {(kept.role, kept.rank): kept.client for kept in every}
    latest = [kept for kept in every if kept.client == clients[kept.role, kept.rank]]
    if len(latest) < len(every):
        notes.append(f"the {side} run was started more than once; its last start is compared")
    return {((kept.role, kept.rank), kept.step): kept for kept in latest}


def _without_common_steps(ones: Steps, twos: Steps) -> Verdict | None:
    if ones.keys() & twos.keys():
        return None
    if not (ones and twos):
        which = "the new run has" if ones else "the old run has" if twos else "both runs have"
        why = "they are kept when a checked step that calls a module ends, unless include or exclude omits Step.values"
        return Verdict(UNKNOWN, [f"could not compare: {which} no values", why])
    lines = [
        f"the {side} run has step {spans({step for _, step in kept})} of rank {rank_words({key[0] for key in kept})}"
        for side, kept in (("old", ones), ("new", twos))
    ]
    advice = "run both with the same steps, ranks and role"
    return Verdict(UNKNOWN, ["could not compare: the runs have no step of one rank in common", *lines, advice])


def _compare(old: Reader, new: Reader, ones: Steps, twos: Steps, notes: list[str]) -> Verdict:
    common = ones.keys() & twos.keys()
    every = sorted({process for process, _ in common})
    processes = every[:: -(-len(every) // MOST_PROCESSES)]
    if processes != every:
        notes.append(f"{len(processes)} of the {len(every):,} ranks are compared")
    for side, kept in (("old", ones), ("new", twos)):
        if alone := {process for process, _ in kept} - set(every):
            notes.append(f"only the {side} run has rank {rank_words(alone)}")
        if steps := {step for _, step in kept} - {step for _, step in common}:
            notes.append(f"only the {side} run has step {spans(steps)}")
    before: dict[Process, Outcome] = {}
    agreed: dict[int, list[Outcome]] = {}
    for step in sorted({step for process, step in common if process in processes}):
        keys = ((process, step) for process in processes if (process, step) in common)
        tracks = {key[0]: (Track(old.values_body(ones[key])), Track(new.values_body(twos[key]))) for key in keys}
        outcomes = {
            process: Walk(*both, hidden_drift(before.get(process), both[0])).run() for process, both in tracks.items()
        }
        verdicts = [
            (order, process, verdict)
            for process, outcome in outcomes.items()
            for order, verdict in _verdicts(outcome, before.get(process), f"step {step}, rank {rank_words([process])}")
        ]
        if verdicts:
            _, process, verdict = min(verdicts, key=lambda each: each[:2])
            verdict.notes += wording.structure_notes(outcomes[process])
            if agreed:
                verdict.notes.append(f"they agree in step {spans(agreed)}")
            return verdict
        before |= outcomes
        agreed[step] = list(outcomes.values())
    return _agreement(agreed, processes)


def _verdicts(outcome: Outcome, before: Outcome | None, when: str) -> Iterator[tuple[tuple[int, ...], Verdict]]:
    """Each with its place in the order of causes."""
    old, new = outcome.pairing.old, outcome.pairing.new
    if before and (words := other_update(before, outcome)):
        where = f"the runs part in the optimizer's update of their weights: before {when}"
        yield (0,), Verdict(PART, [where, words, "look at the optimizer, its groups and its learning rate"])
    if outcome.parting:
        pair = outcome.parting.pair
        phase = 3 if pair.old.role == "weight gradient" else 2 if pair.old.role.endswith("gradient") else 1
        # Another rank may have handed it over.
        is_given = old.visits[pair.visit].caller == OUTSIDE and pair.old.role in ("input", "output gradient")
        where, *lines = wording.parting_lines(outcome, outcome.parting)
        yield (phase, is_given, pair.old_position), Verdict(PART, [f"the runs part in {where}: {when}", *lines])
    elif outcome.draw:
        where, *lines = wording.draw_lines(outcome)
        yield (1, 0, outcome.draw[1].old_position), Verdict(UNKNOWN, [f"could not compare: {where}: {when}", *lines])
    elif outcome.untrained:
        label, side = outcome.untrained[0]
        where = f"the runs part in the gradients of the weights of {owner_of(label) or 'the model'}: {when}"
        names = wording.listed(f"`{label}`" for label, other in outcome.untrained if other == side)
        lines = [f"the {side} run has no gradient for {names}: frozen, or detached"]
        yield (3, 0, 0), Verdict(PART, [where, *lines, *wording.other_ties(outcome.pairing, label)])
    elif before is None and outcome.far and (old.values.trained or new.values.trained):
        advice = "a fault cannot be told from that drift; run both with step 0 among their steps"
        yield (4,), Verdict(UNKNOWN, [f"could not compare: the weights are far apart already: {when}", advice])
    elif before is None and not outcome.compared["output"]:
        why = "give attach the same model in both runs, and call it, not its forward"
        yield (4,), Verdict(UNKNOWN, [f"could not compare: no module's outputs are in both runs: {when}", why])


def _agreement(agreed: dict[int, list[Outcome]], processes: list[Process]) -> Verdict:
    outcomes = [outcome for each in agreed.values() for outcome in each]
    counts = sum((outcome.compared for outcome in outcomes), Counter[str]())
    counts["gradient"] = sum(counts.pop(role) for role in list(counts) if role.endswith("gradient"))
    lines = [
        f"the runs agree, but for rounding: step {spans(agreed)}, rank {rank_words(processes)}",
        "compared: " + ", ".join(counted(counts[role], role) for role in ("weight", "input", "output", "gradient")),
    ]
    first = max(next(iter(agreed.values())), key=lambda outcome: outcome.widest.gap)
    if (widest := first.widest).pair:
        module = wording.name_of(first.pairing.old.visits[widest.pair.visit])
        where = f"in the {widest.pair.old.role}s of {module}"
        lines.append(f"the widest gap in step {min(agreed)} is {wording.percent(widest.gap)}, {where}")
    for step, each in agreed.items():
        if far := max(each, key=lambda outcome: len(outcome.far)).far:
            tensors = f"{counted(len(far), 'tensor')} over {FAR:.0%} apart"
            lines.append(
                f"in step {step}, rounding grows by degrees until it leaves {tensors}; a fault could hide there"
            )
            break
    if first.rounding != "float32":
        lines.append(f"the coarsest rounding is that of {first.rounding}; a fault that does less can pass")
    notes = [*wording.structure_notes(outcomes[0])]
    for step, each in agreed.items():
        notes += [f"step {step}: " * (len(agreed) > 1) + note for note in wording.coverage_notes(each[0])]
    return Verdict(AGREE, lines, notes)
