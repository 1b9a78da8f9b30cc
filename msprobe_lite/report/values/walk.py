"""Goes through one step of both runs, to the first tensor that is further apart than rounding explains."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msprobe_lite.records.values import OUTSIDE, Remark
from msprobe_lite.report.values.allowance import Allowance, Measure
from msprobe_lite.report.values.gaps import FEW, UNITS, Numbers, factor_between, gap_between, rms
from msprobe_lite.report.values.pairing import Pair, Pairing, Track, owner_of

# A loss scaler multiplies by a power of two, and by more than any count of micro-batches.
_LEAST_LOSS_SCALE = 2**7
# After a choice, the share of the indices that near ties may change.
_TIPPED = 0.5
# Tensors further apart are not said to agree, even if they came there by degrees.
FAR = 0.25


class Difference(NamedTuple):
    pair: Pair
    # None unless both are floating, and have as many elements.
    measure: Measure | None = None
    # They may be two ways to write one thing, such as a mask. What is made of them decides.
    is_of_form: bool = False


class Widest(NamedTuple):
    gap: float = 0.0
    pair: Pair | None = None


@dataclass
class Outcome:
    pairing: Pairing
    parting: Difference | None = None
    # If that is one of form, the difference in value that it has led to.
    consequence: Difference | None = None
    # The random operator after which the runs could not be compared, and where that showed.
    draw: tuple[Remark, Pair] | None = None
    # Differences of form that have not led to agreeing outputs yet, and those that have.
    suspects: list[Difference] = field(default_factory=list)
    harmless: list[Difference] = field(default_factory=list)
    # Those after the first, of weights or of their gradients.
    others: list[Difference] = field(default_factory=list)
    # The weights that have a gradient in one run alone, each with the run that has none.
    untrained: list[tuple[str, str]] = field(default_factory=list)
    # The tensors that have drifted further apart than `FAR`.
    far: list[Pair] = field(default_factory=list)
    # By role, and by reason.
    compared: Counter[str] = field(default_factory=Counter)
    passed_over: Counter[str] = field(default_factory=Counter)
    widest: Widest = field(default_factory=Widest)
    rounding: str = ""
    loss_scale: float = 1.0


class Walk:
    def __init__(self, old: Track, new: Track, drift: float) -> None:
        """`drift` is the gap that the step begins with, if either run has trained."""
        self._old, self._new, self._pairing = old, new, Pairing(old, new)
        self._allowance, self._outcome = Allowance(self._pairing), Outcome(self._pairing)
        self._unheard = (deque(old.values.remarks), deque(new.values.remarks))
        self._draws: tuple[list[Remark], list[Remark]] = ([], [])
        # The calls that a tipped choice has given other rows, and the tensors that agreed.
        self._rerouted: set[int] = set()
        self._agreed: set[tuple[int, str, str]] = set()
        self._is_trained = old.values.trained or new.values.trained
        self._allowance.noise = drift if self._is_trained else 0.0
        self._has_half = any(remark.words == "float16" for track in (old, new) for remark in track.values.remarks)
        self._knows_scale = False

    def run(self) -> Outcome:
        outcome = self._outcome
        for pair in self._pairing.pairs:
            if pair.old.role.endswith("gradient"):
                self._convict_suspect()
            if outcome.parting or outcome.draw:
                self._go_on_with(pair)
                continue
            if pair.old.role != "weight":
                self._hear_remarks(pair)
            if reason := self._why_not(pair):
                outcome.passed_over[reason] += 1
            elif difference := self._judge(pair):
                self._differ(difference)
            else:
                self._agree(pair)
        self._convict_suspect()
        outcome.rounding, outcome.untrained = self._allowance.coarsest, list(self._untrained())
        return outcome

    def _go_on_with(self, pair: Pair) -> None:
        """Weights owe nothing to what came before them, nor their gradients to each other."""
        outcome, role = self._outcome, pair.old.role
        is_alike = outcome.parting is not None and outcome.parting.pair.old.role == role
        is_due = role.startswith("weight") and (is_alike or (outcome.draw is not None and role == "weight"))
        if is_due and not self._why_not(pair) and (difference := self._judge(pair)) and not difference.is_of_form:
            if outcome.parting:
                outcome.others.append(difference)
            else:
                outcome.parting, outcome.draw = difference, None

    def _hear_remarks(self, pair: Pair) -> None:
        sides = zip((self._old, self._new), self._unheard, self._draws, pair[-2:], strict=True)
        for track, unheard, draws, position in sides:
            while unheard and unheard[0].position <= position:
                self._allowance.hear(track, remark := unheard.popleft())
                if remark.effect == "draws":
                    draws.append(remark)

    def _why_not(self, pair: Pair) -> str:
        old, new = pair.old, pair.new
        of, _, is_gradient = old.role.partition(" ")
        if old.start is None or new.start is None:
            return "they are empty, or of a kind that is not sampled"
        if old.sharding != new.sharding:
            return "the runs shard them differently"
        if self._rerouted and old.role != "weight" and not self._rerouted.isdisjoint(self._old.lineage(pair.visit)):
            return "rounding tipped a choice, such as a router's, and their modules were given other rows"
        if is_gradient and (OUTSIDE if of == "weight" else pair.visit, of, old.label) not in self._agreed:
            return "they are gradients of tensors that were not compared, or differ in form"
        if old.role == "weight gradient" and self._has_other_passes():
            return "they are gradients that add up another number of passes in each run"
        return ""

    def _has_other_passes(self) -> bool:
        return any(self._new.passes.get(module, count) != count for module, count in self._old.passes.items())

    def _judge(self, pair: Pair) -> Difference | None:
        old, new, role = pair.old, pair.new, pair.old.role
        if old.numel != new.numel:
            return Difference(pair, is_of_form=True)
        is_of_form = old.shape != new.shape or (role != "output" and self._pairing.is_replaced(pair.visit))
        ones, twos = self._old.numbers(old), self._new.numbers(new)
        if old.dtype not in UNITS or new.dtype not in UNITS:
            is_mask = "bool" in (old.dtype, new.dtype) or old.dtype in UNITS or new.dtype in UNITS
            is_inner = role != "weight" and not self._pairing.is_outermost(pair)
            if not self._are_the_same(pair, ones, twos):
                return Difference(pair, None, is_of_form or is_mask or is_inner)
            self._outcome.compared[role] += 1
            return None
        if role in ("input gradient", "output gradient"):
            scale = self._loss_scale(ones, twos)
            twos = [number / scale for number in twos]
        # A loss scaler begins with a scale that overflows.
        gap = gap_between(ones, twos, only_finite=self._has_half and role.endswith("gradient"))
        if role == "weight":
            measure = self._allowance.of_weight(pair, gap)
        else:
            measure = self._allowance.measure(pair, gap, self._has_other_epsilon(pair))
        has_drifted = role == "weight" and self._is_trained and not is_of_form and math.isfinite(gap.error)
        if not (measure.used <= 1 or has_drifted):
            return Difference(pair, measure, is_of_form and not role.endswith("gradient"))
        self._allowance.accept(pair, gap, measure)
        self._count(pair, Measure(0.0, 0.0, 0.0) if has_drifted else measure)
        return None

    def _count(self, pair: Pair, measure: Measure) -> None:
        outcome = self._outcome
        outcome.compared[pair.old.role] += 1
        if measure.gap > outcome.widest.gap:
            outcome.widest = Widest(measure.gap, pair)
        if measure.gap > FAR:
            outcome.far.append(pair)

    def _are_the_same(self, pair: Pair, ones: Numbers, twos: Numbers) -> bool:
        differing = sum(one != two for one, two in zip(ones, twos, strict=True))
        is_given = pair.old.role == "weight" or (pair.old.role == "input" and self._pairing.is_outermost(pair))
        if self._allowance.routers and self._allowance.noise and not is_given:
            return differing <= _TIPPED * len(ones)
        return not differing and (pair.old.total == pair.new.total or None in (pair.old.total, pair.new.total))

    def _has_other_epsilon(self, pair: Pair) -> bool:
        if pair.old.role != "output":
            return False
        visits = (self._old.visits[pair.visit], self._new.visits[self._pairing.visits[pair.visit]])
        ones, twos = ({value for name, value in each.settings.items() if "eps" in name} for each in visits)
        return bool(ones and twos) and ones != twos

    def _loss_scale(self, ones: Numbers, twos: Numbers) -> float:
        """The first gradient tells."""
        if not self._knows_scale and rms(ones) and rms(twos):
            self._knows_scale, ratio = True, factor_between(ones, twos) or rms(twos) / rms(ones)
            scale = 2.0 ** round(math.log2(ratio)) if ratio > 0 else 1.0
            if self._has_half and abs(ratio / scale - 1) < 0.1 and max(scale, 1 / scale) >= _LEAST_LOSS_SCALE:
                self._outcome.loss_scale = scale
        return self._outcome.loss_scale

    def _agree(self, pair: Pair) -> None:
        role, outcome = pair.old.role, self._outcome
        self._agreed.add((OUTSIDE if role == "weight" else pair.visit, role, pair.old.label))
        # An untrained model's loss is much the same for any data, so it excuses little.
        if role == "output" and pair.old.dtype in UNITS and (pair.old.numel >= FEW or not self._form_has_spread()):
            for suspect in list(outcome.suspects):
                if pair.visit in list(self._old.lineage(suspect.pair.visit))[suspect.pair.old.role == "output" :]:
                    outcome.suspects.remove(suspect)
                    outcome.harmless.append(suspect)

    def _form_has_spread(self) -> bool:
        """Whether a module's main output differs in form, and not only such a one as attention's weights."""
        pairs = (suspect.pair for suspect in self._outcome.suspects)
        return any(
            pair.old_position == min(self._old.held[pair.visit, "output"].values(), default=-1) for pair in pairs
        )

    def _differ(self, difference: Difference) -> None:
        pair, outcome = difference.pair, self._outcome
        if self._allowance.is_routed(pair):
            self._rerouted.add(pair.visit)
        elif difference.is_of_form:
            outcome.suspects.append(difference)
        elif pair.old.role != "weight" and (draw := self._other_draw(pair)):
            outcome.draw = (draw, pair)
        else:
            code = self._pairing.code_of(pair)
            given = (each for each in outcome.suspects if each.pair.visit == code and each.pair.old.role != "output")
            cause = outcome.suspects[0] if self._form_has_spread() else next(given, None)
            if cause and pair.old.role != "weight":
                outcome.suspects.remove(cause)
                outcome.parting, outcome.consequence = cause, difference
            else:
                outcome.parting = difference

    def _convict_suspect(self) -> None:
        """The forward pass is over, and nothing that was made of it has agreed."""
        outcome = self._outcome
        if outcome.suspects and not (outcome.parting or outcome.draw):
            first = outcome.suspects[0]
            if first.pair.old.role != "weight" and (draw := self._other_draw(first.pair)):
                outcome.draw = (draw, first.pair)
            else:
                outcome.parting = outcome.suspects.pop(0)

    def _other_draw(self, pair: Pair) -> Remark | None:
        """One that only one run makes is a difference between the programs. One outside the modules may be data."""
        in_loss = pair.old.role == "output gradient" and self._pairing.is_outermost(pair)
        ones, twos = ([each for each in draws if in_loss or each.visit != OUTSIDE] for draws in self._draws)
        return next((one for one, two in zip(ones, twos, strict=False) if not one.draw or one.draw != two.draw), None)

    def _untrained(self) -> Iterator[tuple[str, str]]:
        """A run with no gradients at all keeps them elsewhere, and an expert that is given no token has none."""
        for side, track, other in (("new", self._old, self._new), ("old", self._new, self._old)):
            has, lacks = (each.held[OUTSIDE, "weight gradient"] for each in (track, other))
            idle = {visit.module for visit in track.visits} - {visit.module for visit in other.visits}
            for label in (label for label in reversed(has) if lacks and label not in lacks):
                is_idle = self._allowance.routers and owner_of(label) in idle
                is_there = label in other.held[OUTSIDE, "weight"]
                if is_there and not is_idle and any(track.numbers(track.samples[has[label]])):
                    yield label, side
