"""Matches each module call and tensor in one run's step with its counterpart in the other run's.

A call is identified by its number. Unless a name says otherwise, that is its number in the old run.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msprobe_lite.records.codec.envelope import Bytes
from msprobe_lite.records.module_values import OUTSIDE, ModuleCall, Role, Sample, decode_values, unpack_numbers
from msprobe_lite.report.diff.values.distance import SAMPLE_ROUNDOFF, Numbers

_GRADIENT_OF: dict[Role, Role] = {"input": "input gradient", "output": "output gradient"}


class StepIndex:
    """One run's values of one step, with tables to look them up.

    A pass is one call of an outermost module, such as one micro-batch.

    Attributes:
        passes: By path, the number of passes of each outermost module.
        pass_of: For each call, the number of its pass, from 1.
        calls_of: By the number of a pass and a module's path, that module's calls.
        positions: By a call and a role, and then by label, each sample's position. Weights are under `OUTSIDE`.
        weights: By label, the position of each weight.
        weight_gradients: By label, the position of each weight's gradient.
    """

    def __init__(self, body: Bytes) -> None:
        self.values, self._numbers = decode_values(body)
        self.calls, self.samples = self.values.calls, self.values.samples
        self.passes: Counter[str] = Counter()
        self.pass_of: list[int] = []
        self.calls_of: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        for number, call in enumerate(self.calls):
            if call.caller == OUTSIDE:
                self.passes[call.module] += 1
            self.pass_of.append(self.passes[call.module] if call.caller == OUTSIDE else self.pass_of[call.caller])
            self.calls_of[self.pass_of[-1], call.module].append(number)
        self.positions: defaultdict[tuple[int, Role], dict[str, int]] = defaultdict(dict)
        for position, sample in enumerate(self.samples):
            owner = OUTSIDE if sample.role.startswith("weight") else sample.call
            self.positions[owner, sample.role].setdefault(sample.label, position)
        self.weights = self.positions[OUTSIDE, "weight"]
        self.weight_gradients = self.positions[OUTSIDE, "weight gradient"]

    def numbers(self, sample: Sample) -> Numbers:
        """Return the sampled elements."""
        return unpack_numbers(sample, self._numbers)

    def call_stack(self, call: int) -> Iterator[int]:
        """Yield the call, and then its callers from the innermost on."""
        while call != OUTSIDE:
            yield call
            call = self.calls[call].caller

    def calls_submodule_at(self, call: int, position: int) -> bool:
        """Return whether the sample at that position belongs to a module that this call has called."""
        following = (sample.call for sample in self.samples[position : position + 1])
        return any(each != call and call in self.call_stack(each) for each in following)

    def children(self, call: int) -> list[str]:
        """Return the paths of the modules that the call calls directly."""
        return list(dict.fromkeys(each.module for each in self.calls if each.caller == call))


class Pair(NamedTuple):
    """One tensor in both runs."""

    # The call that it belongs to. For a weight, the first call of its module, or of the nearest one that contains it.
    call: int
    old: Sample
    new: Sample
    # The position of each among its run's samples.
    old_position: int
    new_position: int

    @property
    def role(self) -> Role:
        """The role, which is the same in both runs."""
        return self.old.role

    @property
    def is_floating(self) -> bool:
        """Whether it has a floating-point dtype in both runs."""
        return self.old.dtype in SAMPLE_ROUNDOFF and self.new.dtype in SAMPLE_ROUNDOFF

    @property
    def comes_from_caller(self) -> bool:
        """Whether the module receives it, and does not compute it."""
        return self.role in ("input", "output gradient")


def owner_of(weight: str) -> str:
    """Return the path of the module that owns a weight."""
    return weight.rpartition(".")[0]


class Matching:
    """The calls and tensors that one step has in both runs.

    Attributes:
        calls: For each matched call of the old run, the number of the new run's call.
        pairs: The matched tensors, in the order in which the old run's step uses them.
        unpaired: By a call and a role, the labels that have no partner: those of the old run, and those of the new.
    """

    def __init__(self, old: StepIndex, new: StepIndex) -> None:
        self.old, self.new = old, new
        # The calls of a module can be matched only if both runs make equally many.
        self.calls = {
            old_call: new_call
            for key, old_calls in old.calls_of.items()
            if len(new_calls := new.calls_of.get(key, [])) == len(old_calls)
            for old_call, new_call in zip(old_calls, new_calls, strict=True)
        }
        self._old_calls = {new_call: old_call for old_call, new_call in self.calls.items()}
        self._first_calls = {old.calls[call].module: call for call in reversed(range(len(old.calls)))}
        self.unpaired: dict[tuple[int, Role], tuple[list[str], list[str]]] = {}
        timed = [*self._weight_pairs(), *(each for call in self.calls for each in self._activation_pairs(call))]
        self.pairs = [pair for _, pair in sorted(timed, key=lambda item: item[0])]

    @property
    def passes_differ(self) -> bool:
        """Whether an outermost module of both runs is called more often in one of them."""
        return any(self.new.passes.get(module, count) != count for module, count in self.old.passes.items())

    def numbers(self, pair: Pair) -> tuple[Numbers, Numbers]:
        """Return the sampled elements of the old run and of the new one."""
        return self.old.numbers(pair.old), self.new.numbers(pair.new)

    def both_calls(self, call: int) -> tuple[ModuleCall, ModuleCall]:
        """Return a matched call's record in the old run and in the new one."""
        return self.old.calls[call], self.new.calls[self.calls[call]]

    def nearest_matched(self, run: StepIndex, call: int) -> int:
        """Return the old run's number for the innermost matched call that is, or contains, a call of either run."""
        if run is self.old:
            return next((each for each in run.call_stack(call) if each in self.calls), OUTSIDE)
        return next((self._old_calls[each] for each in run.call_stack(call) if each in self._old_calls), OUTSIDE)

    def matched_caller(self, call: int) -> int:
        """Return the innermost matched call that contains this one."""
        return self.nearest_matched(self.old, self.old.calls[call].caller)

    def producer_of(self, pair: Pair) -> int:
        """Return the call whose own code has computed the tensor."""
        return self.matched_caller(pair.call) if pair.comes_from_caller else pair.call

    def is_outermost(self, pair: Pair) -> bool:
        """Return whether the tensor belongs to a module that no other module has called."""
        return self.old.calls[pair.call].caller == OUTSIDE

    def is_replaced(self, call: int) -> bool:
        """Return whether the call's module has another class in the new run."""
        return call in self.calls and len({each.class_name for each in self.both_calls(call)}) > 1

    def lone_producer(self, pair: Pair) -> ModuleCall | None:
        """Return a module that only one run calls, if the tensor is its output, and a matched tensor is its input.

        A run shows no call of a module that it has compiled.
        """
        if pair.role not in ("input", "output") or (caller := self.producer_of(pair)) not in self.calls:
            return None
        for run, other, parent, sample in (
            (self.old, self.new, caller, pair.old),
            (self.new, self.old, self.calls[caller], pair.new),
        ):
            known = {call.module for call in other.calls}
            # Equal numbers are stored once, so equal tensors have the same start.
            matched = {
                each.start for each in run.samples if run.calls[each.call].module in known and not each.is_gradient
            }
            for number, call in enumerate(run.calls):
                if call.caller == parent and call.module not in known:
                    inputs, outputs = (
                        {run.samples[at].start for at in run.positions[number, role].values()} for role in _GRADIENT_OF
                    )
                    if sample.start in outputs and inputs <= matched - {sample.start}:
                        return call
        return None

    def _call_owning(self, weight: Sample) -> int:
        path = owner_of(weight.label)
        while path and path not in self._first_calls:
            path = owner_of(path)
        return self._first_calls.get(path, weight.call)

    def _pair(self, call: int, old_position: int, new_position: int) -> Pair:
        return Pair(call, self.old.samples[old_position], self.new.samples[new_position], old_position, new_position)

    def _weight_pairs(self) -> Iterator[tuple[float, Pair]]:
        """Yield the weights and their gradients, each with its sort key. A weight sorts where its call starts."""
        # A call starts just after its inputs. Without any, it starts just before its outputs or the next call's inputs.
        starts, next_start = [0.0] * len(self.old.calls), float(len(self.old.samples))
        for call in reversed(range(len(starts))):
            inputs, outputs = (self.old.positions[call, role].values() for role in _GRADIENT_OF)
            starts[call] = max(inputs) + 0.25 if inputs else min([next_start, *outputs]) - 0.25
            next_start = min([*inputs, *outputs, next_start])
        for role in ("weight", "weight gradient"):
            for label, old_position in self.old.positions[OUTSIDE, role].items():
                if (new_position := self.new.positions[OUTSIDE, role].get(label)) is not None:
                    pair = self._pair(self._call_owning(self.old.samples[old_position]), old_position, new_position)
                    yield starts[pair.call] if role == "weight" else old_position, pair

    def _activation_pairs(self, call: int) -> Iterator[tuple[float, Pair]]:
        """Yield a call's inputs, outputs and their gradients, each with its sort key."""
        for role, gradient_role in _GRADIENT_OF.items():
            partners = self._match_labels(call, role)
            for each in (role, gradient_role):
                old, new = self.old.positions[call, each], self.new.positions[self.calls[call], each]
                for label, partner in partners.items():
                    if label in old and partner in new:
                        yield old[label], self._pair(call, old[label], new[partner])

    def _match_labels(self, call: int, role: Role) -> dict[str, str]:
        """Return the new run's label for each of the old run's, and note those without a partner in `unpaired`."""
        old, new = self.old.positions[call, role], self.new.positions[self.calls[call], role]
        partners = {label: label for label in old if label in new}
        # A fused module may rename its arguments, or return a tuple in place of a tensor. Those are matched by size.
        spare = [label for label in new if label not in old]
        for label in (label for label in old if label not in new):
            numel = self.old.samples[old[label]].numel
            if partner := next((each for each in spare if self.new.samples[new[each]].numel == numel), None):
                partners[label] = partner
                spare.remove(partner)
        self.unpaired[call, role] = ([label for label in old if label not in partners], spare)
        return partners
