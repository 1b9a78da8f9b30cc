"""Finds, for each call and tensor of one run's step, the one that stands for it in the other's."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msprobe_lite.records.body import Bytes
from msprobe_lite.records.values import OUTSIDE, Role, Sample, decode_values, numbers_of
from msprobe_lite.report.values.gaps import Numbers

GRADIENT_OF: dict[Role, Role] = {"input": "input gradient", "output": "output gradient"}


class Track:
    """One run's values of one step."""

    def __init__(self, body: Bytes) -> None:
        self.values, self._numbers = decode_values(body)
        self.visits, self.samples = self.values.visits, self.values.samples
        self.passes: Counter[str] = Counter()
        # By the number of the pass and the module's path.
        self.calls: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self.pass_of: list[int] = []
        for number, visit in enumerate(self.visits):
            self.passes[visit.module] += visit.caller == OUTSIDE
            self.pass_of.append(self.passes[visit.module] if visit.caller == OUTSIDE else self.pass_of[visit.caller])
            self.calls[self.pass_of[-1], visit.module].append(number)
        self.passes = +self.passes
        # Each sample's position, by its visit and role and then its label. Weights belong to no visit.
        self.held: defaultdict[tuple[int, Role], dict[str, int]] = defaultdict(dict)
        for position, sample in enumerate(self.samples):
            holder = OUTSIDE if sample.role.startswith("weight") else sample.visit
            self.held[holder, sample.role].setdefault(sample.label, position)

    def numbers(self, sample: Sample) -> Numbers:
        return numbers_of(sample, self._numbers)

    def lineage(self, visit: int) -> Iterator[int]:
        """It, and its callers from the nearest on."""
        while visit != OUTSIDE:
            yield visit
            visit = self.visits[visit].caller

    def calls_after(self, visit: int, position: int) -> bool:
        """Whether that call goes on to call a module."""
        following = (sample.visit for sample in self.samples[position : position + 1])
        return any(each != visit and visit in self.lineage(each) for each in following)

    def children(self, visit: int) -> list[str]:
        return list(dict.fromkeys(each.module for each in self.visits if each.caller == visit))


class Pair(NamedTuple):
    # The old run's call that it belongs to. For a weight, the first call of its module or of one that holds it.
    visit: int
    old: Sample
    new: Sample
    # Where each lies among its run's samples.
    old_position: int
    new_position: int


def owner_of(weight: str) -> str:
    return weight.rpartition(".")[0]


class Pairing:
    def __init__(self, old: Track, new: Track) -> None:
        self.old, self.new = old, new
        # Which of a module's calls is which is known only if both runs make as many.
        self.visits = {
            one: two
            for key, ones in old.calls.items()
            if len(twos := new.calls.get(key, [])) == len(ones)
            for one, two in zip(ones, twos, strict=True)
        }
        self._first_calls = {old.visits[visit].module: visit for visit in reversed(range(len(old.visits)))}
        # The labels of the inputs and outputs that have no partner, in the old run and in the new.
        self.unpaired: dict[tuple[int, Role], tuple[list[str], list[str]]] = {}
        placed = [*self._of_weights(), *(each for visit in self.visits for each in self._of_call(visit))]
        # In the order in which the old run's step uses them.
        self.pairs = [pair for _, pair in sorted(placed, key=lambda item: item[0])]
        self._old_visits = {two: one for one, two in self.visits.items()}

    def shared_visit(self, track: Track, visit: int) -> int:
        """The nearest call at or around that one which both runs make, by the old run's number."""
        if track is self.old:
            return next((each for each in track.lineage(visit) if each in self.visits), OUTSIDE)
        return next((self._old_visits[each] for each in track.lineage(visit) if each in self._old_visits), OUTSIDE)

    def code_of(self, pair: Pair) -> int:
        """The call whose own code has made that tensor."""
        is_callers = pair.old.role in ("input", "output gradient")
        return self.shared_visit(self.old, self.old.visits[pair.visit].caller) if is_callers else pair.visit

    def is_outermost(self, pair: Pair) -> bool:
        return self.old.visits[pair.visit].caller == OUTSIDE

    def is_replaced(self, visit: int) -> bool:
        return visit in self.visits and self.old.visits[visit].kind != self.new.visits[self.visits[visit]].kind

    def holder_of(self, weight: Sample) -> int:
        path = owner_of(weight.label)
        while path and path not in self._first_calls:
            path = owner_of(path)
        return self._first_calls.get(path, weight.visit)

    def _pair(self, visit: int, one: int, two: int) -> Pair:
        return Pair(visit, self.old.samples[one], self.new.samples[two], one, two)

    def _of_weights(self) -> Iterator[tuple[float, Pair]]:
        # A call has begun once its inputs are taken, and at the latest before the next call's.
        begun, later = [0.0] * len(self.old.visits), float(len(self.old.samples))
        for visit in reversed(range(len(begun))):
            inputs, outputs = (self.old.held[visit, role].values() for role in GRADIENT_OF)
            begun[visit] = max(inputs) + 0.25 if inputs else min([later, *outputs]) - 0.25
            later = min([*inputs, *outputs, later])
        for role in ("weight", "weight gradient"):
            for label, one in self.old.held[OUTSIDE, role].items():
                if (two := self.new.held[OUTSIDE, role].get(label)) is not None:
                    pair = self._pair(self.holder_of(self.old.samples[one]), one, two)
                    yield begun[pair.visit] if role == "weight" else one, pair

    def _of_call(self, visit: int) -> Iterator[tuple[float, Pair]]:
        other = self.visits[visit]
        for role, gradient in GRADIENT_OF.items():
            ones, twos = self.old.held[visit, role], self.new.held[other, role]
            partners = {label: label for label in ones if label in twos}
            # A fused module may give its arguments other names, or return a tuple for a tensor.
            spare = [label for label in twos if label not in ones]
            for label in (label for label in ones if label not in twos):
                numel = self.old.samples[ones[label]].numel
                if partner := next((each for each in spare if self.new.samples[twos[each]].numel == numel), None):
                    partners[label] = partner
                    spare.remove(partner)
            self.unpaired[visit, role] = ([label for label in ones if label not in partners], spare)
            for each in (role, gradient):
                for label, partner in partners.items():
                    one, two = self.old.held[visit, each].get(label), self.new.held[other, each].get(partner)
                    if one is not None and two is not None:
                        yield one, self._pair(visit, one, two)
