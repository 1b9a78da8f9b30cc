"""Follows the weights of two ranks, and decides which differences between them are faults.

Equal first values prove nothing: shards start as zeros, as ones or from one seed. So a difference needs one of three
kinds of evidence that the two are copies. Their framework says so, their gradients are the same, or the ranks train one
model and nothing in its forward pass suggests that this weight is split.
"""

import math
import statistics
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from msprobe_lite.records.invariants import SAMPLED_ELEMENTS, Exchange, Weight, WeightSamples
from msprobe_lite.service.runs.replicas.shards import possible_shards

# A difference counts if it is this share of how far the weight has moved. Another order of summation gives far less.
# The second share applies if the gradients are the same.
_SHARES_OF_MOVEMENT = 0.05, 0.005
# Rounding to the weight's dtype moves single elements by a whole unit. So this share of those that moved must differ.
_SHARE_OF_ELEMENTS, _MIN_ELEMENTS = 0.25, 3
# A gradient that is this much smaller than the typical one is rounding noise, which Adam scales up to whole steps.
# The second share applies if other copies differ by rounding too.
_NOISE_SHARES = 1e-4, 3e-2
# Gradients count as the same if one is a multiple of the other to within this, as after clipping by another norm.
_PROPORTIONAL_ERROR = 1e-6
_MIN_DISTINCT_VALUES = 4
# Without other evidence, copies may differ for this many updates, in case they are averaged now and then.
_PATIENCE = 16
_MIN_UNSYNCHRONIZED = 3


class Evidence(Enum):
    """Why two tensors that differ are taken for copies."""

    DECLARED = "declared"
    SAME_GRADIENTS = "same gradients"
    TIED = "tied"
    ONE_MODEL = "one model"


class Drift(NamedTuple):
    """A weight whose copies have come apart."""

    weight: Weight
    # The name that the other rank has for it.
    other_name: str
    evidence: Evidence
    # The steps of the last sample in which they were equal, if any, and of the first in which they differed.
    equal_step: int | None
    step: int
    # The norm of the difference, relative to that of the weight.
    error: float
    has_same_gradients: bool


@dataclass(slots=True)
class _History:
    first: bytes
    started_equal: bool
    # The values and the step of the last sample in which the copies were equal.
    equal: bytes = b""
    equal_step: int | None = None
    has_moved: bool = False
    # The update and the step since which they differ, the samples since then, and those with the same gradients.
    since: tuple[int, int] | None = None
    differing: int = 0
    same_gradients: int = 0
    # They have been equal again after differing, as in local SGD.
    is_averaged: bool = False


class RankPair:
    """The history of the weights that two ranks have in common, in one series of updates."""

    def __init__(self, ranks: tuple[int, int]) -> None:
        self._ranks = ranks
        self._histories: dict[str, _History] = {}
        # For a weight that is tied to an embedding of the other rank: the name that it has there.
        self._tied: dict[str, str] | None = None
        self._waiting: list[Drift] = []
        self.updates = -1

    def compare(self, own: WeightSamples, others: WeightSamples, step: int) -> list[Drift]:
        """Add the samples of both ranks after the same update, and return the weights that have drifted for certain."""
        self.updates = own.updates
        pairs = self._match(own, others)
        is_noisy = False
        for weight, other in pairs:
            is_noisy |= self._update(weight, other, own.updates, step)
        differing = [(weight, other) for weight, other in pairs if self._histories[weight.name].since]
        drifts = [*self._drifts(pairs, differing, own.exchanges, is_noisy)] if differing else []
        self._waiting = drifts
        return [each for each in drifts if each.evidence is not Evidence.ONE_MODEL or self._has_waited(each)]

    def finish(self) -> list[Drift]:
        """Return the weights that still differed in the last samples."""
        waiting, self._waiting = self._waiting, []
        return waiting

    def _has_waited(self, drift: Drift) -> bool:
        since = self._histories[drift.weight.name].since
        return since is not None and self.updates - since[0] >= _PATIENCE

    def _match(self, own: WeightSamples, others: WeightSamples) -> list[tuple[Weight, Weight]]:
        by_name = {each.name: each for each in others.weights}
        if self._tied is None:
            self._tied = _tied_names(own, others)
        pairs = ((each, by_name.get(self._tied.get(each.name, each.name))) for each in own.weights)
        return [(a, b) for a, b in pairs if b is not None and (a.shape, a.copy_group) == (b.shape, b.copy_group)]

    def _update(self, weight: Weight, other: Weight, updates: int, step: int) -> bool:
        """Add one sample to a weight's history. Return whether its copies differ, but only by rounding."""
        length = min(len(weight.values), len(other.values))
        own, others = weight.values[:length], other.values[:length]
        history = self._histories.setdefault(weight.name, _History(own, own == others))
        history.has_moved |= own != history.first
        if own == others:
            history.is_averaged |= history.since is not None
            history.equal, history.equal_step, history.since = own, step, None
            return False
        has_same_gradients = _are_proportional(weight.gradient, other.gradient)
        is_suspect = has_same_gradients or bool(history.since and history.same_gradients)
        if history.equal and _is_rounding(history.equal, own, others, _SHARES_OF_MOVEMENT[is_suspect]):
            history.since = None
            return True
        if history.since is None:
            history.since, history.differing, history.same_gradients = (updates, step), 0, 0
        history.differing += 1
        history.same_gradients += has_same_gradients
        return False

    def _drifts(
        self,
        pairs: list[tuple[Weight, Weight]],
        differing: list[tuple[Weight, Weight]],
        exchanges: tuple[Exchange, ...] | None,
        is_noisy: bool,
    ) -> Iterator[Drift]:
        histories = self._histories
        in_step = {name for name, each in histories.items() if each.has_moved and not (each.since or each.is_averaged)}
        is_one_model = self._is_one_model(len(in_step), len(differing), exchanges)
        never_equal = {name for name, each in histories.items() if not each.started_equal}
        maybe_shards = possible_shards([weight for weight, _ in pairs], never_equal, in_step, exchanges)
        sizes = [size for weight, _ in pairs if (size := _root_mean_square(weight.gradient)) > 0]
        noise = _NOISE_SHARES[is_noisy] * statistics.median(sizes or [0])
        unsynchronized = sum(histories[weight.name].same_gradients >= 2 for weight, _ in differing)
        for weight, other in differing:
            history = histories[weight.name]
            if history.differing < 2 or history.is_averaged:
                continue
            is_noise = all(0 < _root_mean_square(each.gradient) < noise for each in (weight, other))
            # Copies that were never equal have not been broadcast, which shows in all of them.
            has_same_gradients = history.same_gradients >= 2 and bool(
                history.equal or unsynchronized >= max(_MIN_UNSYNCHRONIZED, len(differing) / 2)
            )
            if weight.declared_by and other.declared_by and (has_same_gradients or not is_noise):
                evidence = Evidence.DECLARED
            elif has_same_gradients:
                evidence = Evidence.SAME_GRADIENTS
            elif weight.name != other.name:
                evidence = Evidence.TIED
            elif is_one_model and history.equal and not (is_noise or weight.name in maybe_shards):
                evidence = Evidence.ONE_MODEL
            else:
                continue
            assert history.since is not None
            error = _distance(weight.values, other.values) / (math.hypot(*_floats(weight.values)) or math.inf)
            yield Drift(weight, other.name, evidence, history.equal_step, history.since[1], error, has_same_gradients)

    def _is_one_model(self, in_step: int, differing: int, exchanges: tuple[Exchange, ...] | None) -> bool:
        """Return whether the two ranks hold the same layers of one model, and not two models or two stages."""
        histories = self._histories.values()
        if any(each.pattern and set(self._ranks) <= set(each.members) for each in exchanges or ()):
            has_shards = not all(history.started_equal for history in histories)
            return bool(in_step or has_shards) and not any(history.is_averaged for history in histories)
        # Two stages of a pipeline may share an embedding, and number their own layers alike.
        may_be_stages = exchanges is None or any(not each.pattern for each in exchanges)
        return in_step >= (differing if may_be_stages else 1)


def _tied_names(own: WeightSamples, others: WeightSamples) -> dict[str, str]:
    """Pair an embedding with another rank's matrix that has the same random values, as the ends of a pipeline do."""

    def key(weight: Weight) -> tuple[tuple[int, ...], bytes]:
        return weight.shape, weight.values[: 4 * min(SAMPLED_ELEMENTS // 2, math.prod(weight.shape))]

    own_names, names = ({each.name for each in samples.weights} for samples in (own, others))
    candidates = defaultdict(list)
    for weight in others.weights:
        if weight.name not in own_names and len(set(_floats(weight.values))) >= _MIN_DISTINCT_VALUES:
            candidates[key(weight)].append(weight)
    return {
        weight.name: other.name
        for weight in own.weights
        for other in (candidates.get(key(weight), ()) if weight.name not in names else ())
        if (weight.role == "embedding") != (other.role == "embedding")
    }


def _is_rounding(equal: bytes, own: bytes, others: bytes, share: float) -> bool:
    """Return whether rounding explains a difference between two copies that once both had the values `equal`."""
    triples = [*zip(_floats(equal), _floats(own), _floats(others), strict=False)]
    moved, differing = sum(not a == b == c for a, b, c in triples), sum(b != c for _, b, c in triples)
    if differing < max(_SHARE_OF_ELEMENTS * moved, min(_MIN_ELEMENTS, len(triples))):
        return True
    # A NaN is the gradient check's to report.
    return not _distance(own, others) > share * max(_distance(own, equal), _distance(others, equal))


def _floats(data: bytes) -> "array[float]":
    return array("f", data[: len(data) // 4 * 4])


def _distance(one: bytes, other: bytes) -> float:
    length = min(len(one), len(other))
    return math.dist(_floats(one[:length]), _floats(other[:length]))


def _root_mean_square(data: bytes) -> float:
    values = _floats(data[: 4 * SAMPLED_ELEMENTS])
    return math.hypot(*values) / math.sqrt(len(values) or 1)


def _are_proportional(one: bytes, other: bytes) -> bool:
    ones, others = _floats(one), _floats(other)
    if len(ones) != len(others) or len(set(ones)) < _MIN_DISTINCT_VALUES:
        return False
    size, other_size = math.hypot(*ones), math.hypot(*others)
    if one == other or not (0 < size < math.inf and 0 < other_size < math.inf):
        return one == other and math.isfinite(size)
    return math.dist([each / size for each in ones], [each / other_size for each in others]) <= _PROPORTIONAL_ERROR
