"""Goes through one step of both runs, to the first tensor that is further apart than rounding explains."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msprobe_lite.records.values import OUTSIDE, Remark
from msprobe_lite.report.values.allowance import BLIND, Allowance, Measure
from msprobe_lite.report.values.gaps import UNITS, Numbers, factor_between, gap_between, rms
from msprobe_lite.report.values.pairing import Pair, Pairing, Track, owner_of

# A loss scaler multiplies by a power of two, and by more than any count of micro-batches.
_LEAST_LOSS_SCALE = 2**7
# After a choice, the share of the indices that near ties may change.
_TIPPED = 0.5
TOO_FAR = "rounding or drift had grown so large by then that it could hide any fault"


class Difference(NamedTuple):
    pair: Pair
    # None unless both are floating, and have as many elements.
    measure: Measure | None = None
    # They may be two ways to write one thing, such as a mask. The code that takes them decides.
    is_of_form: bool = False


class Widest(NamedTuple):
    gap: float = 0.0
    pair: Pair | None = None


@dataclass
class Outcome:
    pairing: Pairing
    parting: Difference | None = None
    # The random operator after which the runs could not be compared, and where that showed.
    draw: tuple[Remark, Pair] | None = None
    # Differences of form that have not led to agreeing outputs, and those that have.
    suspects: list[Difference] = field(default_factory=list)
    harmless: list[Difference] = field(default_factory=list)
    # Those after the first, of weights or of their gradients.
    others: list[Difference] = field(default_factory=list)
    # By role.
    compared: Counter[str] = field(default_factory=Counter)
    # By reason.
    passed_over: Counter[str] = field(default_factory=Counter)
    # The weights that have a gradient in one run alone, each with the run that has none.
    untrained: list[tuple[str, str]] = field(default_factory=list)
    widest: Widest = field(default_factory=Widest)
    noise: float = 0.0
    most_used: float = 0.0
    rounding: str = ""
    loss_scale: float = 1.0


class Walk:
    def __init__(self, old: Track, new: Track) -> None:
        self._old, self._new, self._pairing = old, new, Pairing(old, new)
        self._allowance, self._outcome = Allowance(self._pairing), Outcome(self._pairing)
        self._old_visit = {two: one for one, two in self._pairing.visits.items()}
        self._unheard = (deque(old.values.remarks), deque(new.values.remarks))
        self._draws: tuple[list[Remark], list[Remark]] = ([], [])
        self._choosers: set[int] = set()
        # The calls that a tipped choice has given other tokens, and the tensors that agreed.
        self._rerouted: set[int] = set()
        self._agreed: set[tuple[int, str, str]] = set()
        self._has_drifted = old.values.trained or new.values.trained
        self._has_scale = False
        self._has_half = any(remark.words == "float16" for track in (old, new) for remark in track.values.remarks)

    def run(self) -> Outcome:
        outcome = self._outcome
        for pair in self._pairing.pairs:
            role = pair.old.role
            if outcome.parting or outcome.draw:
                # The weights owe nothing to what came before them, nor their gradients to each other.
                if role == "weight" or (outcome.parting and outcome.parting.pair.old.role == role == "weight gradient"):
                    self._go_on_with(pair)
                continue
            if role != "weight":
                self._hear_remarks(pair)
            if reason := self._why_not(pair):
                outcome.passed_over[reason] += 1
            elif (difference := self._judge(pair)) is None:
                self._agree(pair)
            else:
                self._differ(difference)
        if not (outcome.parting or outcome.draw) and outcome.suspects:
            outcome.parting = outcome.suspects.pop(0)
        outcome.rounding, outcome.noise = self._allowance.coarsest, self._allowance.noise
        outcome.untrained = list(self._untrained())
        return outcome

    def _untrained(self) -> Iterator[tuple[str, str]]:
        """A run with no gradients at all keeps them elsewhere, and an expert that is given no token has none."""
        tracks = {"new": self._old, "old": self._new}
        if not all(track.held[OUTSIDE, "weight gradient"] for track in tracks.values()):
            return
        for (side, track), other in zip(tracks.items(), (self._new, self._old), strict=True):
            called, also_called = ({visit.module for visit in each.visits} for each in (track, other))
            for label, position in reversed(track.held[OUTSIDE, "weight gradient"].items()):
                is_missing = (
                    label in other.held[OUTSIDE, "weight"] and label not in other.held[OUTSIDE, "weight gradient"]
                )
                is_idle = self._allowance.has_choices and owner_of(label) in called - also_called
                if is_missing and not is_idle and any(track.numbers(track.samples[position])):
                    yield label, side

    def _go_on_with(self, pair: Pair) -> None:
        if not self._why_not(pair) and (difference := self._judge(pair)) and not difference.is_of_form:
            if self._outcome.parting:
                self._outcome.others.append(difference)
            else:
                self._outcome.parting, self._outcome.draw = difference, None

    def _hear_remarks(self, pair: Pair) -> None:
        for side, position in enumerate((pair.old_position, pair.new_position)):
            while self._unheard[side] and self._unheard[side][0].position <= position:
                remark = self._unheard[side].popleft()
                visit = self._old_visit.get(remark.visit, OUTSIDE) if side else remark.visit
                self._allowance.hear(remark, visit)
                if remark.effect == "draws":
                    self._draws[side].append(remark)
                elif remark.effect == "chooses" and visit != OUTSIDE:
                    self._choosers |= {visit, self._old.visits[visit].caller}

    def _why_not(self, pair: Pair) -> str:
        old, new = pair.old, pair.new
        of, _, is_gradient = old.role.partition(" ")
        if not (old.numel or new.numel) or old.start is None or new.start is None:
            return "they are empty, or of a kind that is not sampled"
        if old.sharding != new.sharding:
            return "the runs shard them differently"
        if self._rerouted and old.role != "weight" and self._rerouted.intersection(self._old.lineage(pair.visit)):
            return "rounding tipped a choice, such as a router's, and their modules were given other rows"
        if is_gradient and (OUTSIDE if of == "weight" else pair.visit, of, old.label) not in self._agreed:
            return "they are gradients of tensors that were not compared, or differ in form"
        if old.role == "weight gradient" and self._old.passes != self._new.passes:
            return "they are gradients that add up another number of passes in each run"
        return ""

    def _judge(self, pair: Pair) -> Difference | None:
        old, new, role = pair.old, pair.new, pair.old.role
        if old.numel != new.numel:
            return Difference(pair, is_of_form=True)
        is_whole = old.dtype not in UNITS or new.dtype not in UNITS
        is_of_form = old.shape != new.shape or (role != "output" and self._pairing.is_replaced(pair.visit))
        ones, twos = self._old.numbers(old), self._new.numbers(new)
        if is_whole:
            is_data = role == "weight" or self._old.visits[pair.visit].caller == OUTSIDE
            is_mask = "bool" in (old.dtype, new.dtype) or (old.dtype in UNITS) != (new.dtype in UNITS)
            differs = not self._are_the_same(pair, ones, twos)
            return Difference(pair, None, is_of_form or is_mask or not is_data) if differs else self._count(pair)
        if role in ("input gradient", "output gradient"):
            scale = self._loss_scale(ones, twos)
            twos = [number / scale for number in twos]
        # A loss scaler begins with a scale that overflows.
        gap = gap_between(ones, twos, only_finite=self._has_half and role.endswith("gradient"))
        if role == "weight":
            measure = self._allowance.of_weight(pair, gap)
        else:
            measure = self._allowance.measure(pair, gap, self._has_other_epsilon(pair))
        has_drifted = role == "weight" and self._has_drifted and not is_of_form and math.isfinite(gap.error)
        if not measure.used <= 1 and not has_drifted:
            return Difference(pair, measure, is_of_form and not role.endswith("gradient"))
        self._allowance.accept(pair, gap, measure)
        if measure.allowed > BLIND:
            self._outcome.passed_over[TOO_FAR] += 1
            return None
        if not has_drifted:
            self._outcome.most_used = max(self._outcome.most_used, measure.used)
            if measure.gap > self._outcome.widest.gap:
                self._outcome.widest = Widest(measure.gap, pair)
        return self._count(pair)

    def _count(self, pair: Pair) -> Difference | None:
        self._outcome.compared[pair.old.role] += 1
        return None

    def _are_the_same(self, pair: Pair, ones: Numbers, twos: Numbers) -> bool:
        differing = sum(one != two for one, two in zip(ones, twos, strict=True))
        if self._allowance.has_choices and pair.old.role != "weight" and self._old.visits[pair.visit].caller != OUTSIDE:
            return differing <= _TIPPED * len(ones)
        return not differing and (pair.old.total == pair.new.total or None in (pair.old.total, pair.new.total))

    def _has_other_epsilon(self, pair: Pair) -> bool:
        old, new = self._old.visits[pair.visit], self._new.visits[self._pairing.visits.get(pair.visit, 0)]
        ones, twos = ({value for name, value in each.settings.items() if "eps" in name} for each in (old, new))
        return pair.old.role == "output" and bool(ones and twos) and ones != twos

    def _loss_scale(self, ones: Numbers, twos: Numbers) -> float:
        """The first gradient tells."""
        if not self._has_scale and rms(ones) and rms(twos):
            self._has_scale, ratio = True, factor_between(ones, twos) or rms(twos) / rms(ones)
            scale = 2.0 ** round(math.log2(ratio)) if ratio > 0 else 1.0
            if self._has_half and abs(ratio / scale - 1) < 0.1 and max(scale, 1 / scale) >= _LEAST_LOSS_SCALE:
                self._outcome.loss_scale = scale
        return self._outcome.loss_scale

    def _agree(self, pair: Pair) -> None:
        role, outcome = pair.old.role, self._outcome
        self._agreed.add((OUTSIDE if role == "weight" else pair.visit, role, pair.old.label))
        if role == "output" and outcome.suspects and pair.old.dtype in UNITS:
            for suspect in list(outcome.suspects):
                lineage = list(self._old.lineage(suspect.pair.visit))
                # A second output, such as attention's weights, is harmless only if the caller's outputs agree.
                if pair.visit in lineage[suspect.pair.old.role == "output" :]:
                    outcome.suspects.remove(suspect)
                    outcome.harmless.append(suspect)

    def _differ(self, difference: Difference) -> None:
        pair, outcome = difference.pair, self._outcome
        callers = list(self._old.lineage(pair.visit))[1:]
        if pair.old.role == "input" and self._allowance.noise and self._choosers.intersection(callers[:2]):
            self._rerouted.add(pair.visit)
        elif difference.is_of_form:
            outcome.suspects.append(difference)
        elif pair.old.role != "weight" and (draw := self._other_draw()):
            outcome.draw = (draw, pair)
        else:
            outcome.parting = difference

    def _other_draw(self) -> Remark | None:
        """A draw that only one run makes is a difference between the programs, and excuses nothing."""
        return next((one for one, two in zip(*self._draws, strict=False) if not one.draw or one.draw != two.draw), None)
