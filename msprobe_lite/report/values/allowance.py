"""How far apart rounding alone may have brought two tensors, given all that came before them in the step."""

import math
from collections import defaultdict
from typing import NamedTuple

from msprobe_lite.records.values import OUTSIDE, Remark
from msprobe_lite.report.values.gaps import FEW, UNITS, Gap, rms, smallest_normal
from msprobe_lite.report.values.pairing import Pair, Pairing, Track, owner_of

# The roundings that one module may add, and how many times it may enlarge the gap that it is given.
_ROUNDINGS, _GROWTH, _SHARPEST_GROWTH = 4.0, 4.0, 24.0
# Long sums in fp32 err by far more than a few roundings.
_LEAST, _LEAST_GAIN = 3e-5, 3e-6
_STANDARD_ERRORS = 6.0
# What one element on the other side of a jump does to a small tensor, or to what is made of it.
_ONE_JUMP = 0.03
# A tensor that is this much smaller than its surroundings may be what is left when they cancel.
_CANCELLED, _WEIGHT_CANCELLED = 0.1, 1e-3
# What is made of tensors so far apart may have any size.
_LOST = 0.5


class Measure(NamedTuple):
    # Both as shares of the tensor's size.
    gap: float
    allowed: float
    # The larger of the gap's and the gain's share of what is allowed.
    used: float


class Allowance:
    """Is shown the pairs in the order of the step. A fault is a jump, where rounding grows by degrees."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self.unit, self.coarsest = UNITS["float32"], "float32"
        # The widest gap so far that was rounding.
        self.noise = self._forward_noise = 0.0
        self._has_kinks = False
        # All that follows is by the old run's visit. These hand out rows by a choice, as a layer of experts does.
        self.routers: set[int] = set()
        self._sharp: set[int] = set()
        self._summed_in: dict[int, float] = {}
        # Of what came into its own code: the widest gap, the largest tensor, and how much the loss depends on it.
        self._gaps: defaultdict[int, float] = defaultdict(float)
        self._largest: defaultdict[int, float] = defaultdict(float)
        self._stakes: defaultdict[int, float] = defaultdict(float)
        self._sizes: dict[tuple[int, str, str], float] = {}
        self._gradient_sizes: defaultdict[str, float] = defaultdict(float)
        for label, position in pairing.old.held[OUTSIDE, "weight gradient"].items():
            size = rms(pairing.old.numbers(pairing.old.samples[position]))
            self._gradient_sizes[owner_of(label)] = max(self._gradient_sizes[owner_of(label)], size)
        sizes = sorted(self._gradient_sizes.values())
        self._usual_gradient = sizes[len(sizes) // 2] if sizes else 0.0

    def hear(self, track: Track, remark: Remark) -> None:
        visit = self._pairing.shared_visit(track, remark.visit)
        if remark.effect == "rounds":
            self._round(remark.unit, remark.words)
        elif remark.effect == "sharpens":
            self._sharp.add(visit)
        elif remark.effect == "accumulates":
            self._summed_in[visit] = remark.unit
        elif remark.effect == "kinks":
            self._has_kinks = True
        elif remark.effect == "chooses" and remark.visit != OUTSIDE:
            # A module that chooses and then returns leaves the routing to its caller.
            routes = track.calls_after(remark.visit, remark.position)
            self.routers.add(visit if routes else self._pairing.shared_visit(track, track.visits[remark.visit].caller))

    def is_routed(self, pair: Pair) -> bool:
        """Whether it is an input whose rows a choice may have picked."""
        callers = list(self._pairing.old.lineage(pair.visit))[1:3] if self.routers and self.noise else []
        return pair.old.role == "input" and not self.routers.isdisjoint(callers)

    def of_weight(self, pair: Pair, gap: Gap) -> Measure:
        """Before any training, only a cast lies between them."""
        allowed = max(2 * UNITS[pair.old.dtype], 2 * UNITS[pair.new.dtype], _LEAST)
        share = gap.error / max(gap.size, smallest_normal(pair.old.dtype, pair.new.dtype))
        return Measure(share, allowed, share / allowed)

    def measure(self, pair: Pair, gap: Gap, has_other_epsilon: bool) -> Measure:
        for dtype in (pair.old.dtype, pair.new.dtype):
            self._round(UNITS[dtype], dtype)
        code = self._pairing.code_of(pair)
        inherited, jumps, long_sum = max(self.noise, self._gaps[code]), self._jumps(pair), self._long_sum(pair)
        # A softmax turns the absolute error of its scores, which are products of these tensors, into a relative one.
        sharpness = min(self._largest[code] ** 2, _SHARPEST_GROWTH) if code in self._sharp else 0.0
        grown = max(_GROWTH * inherited, sharpness * max(inherited, self.unit))
        # Among few elements, chance decides how large the gap is beside their size.
        allowed = (max(_LEAST, _ROUNDINGS * self.unit) + grown + jumps + long_sum) * (1 + 4 / max(gap.weight, 1.0))
        size = max(gap.size, self._least_size(pair, code), smallest_normal(pair.old.dtype, pair.new.dtype))
        share = (gap.trimmed if jumps else gap.error) / size
        least_gain = max(2 * self.unit, 0.0 if has_other_epsilon else _LEAST_GAIN)
        allowed_gain = least_gain + (grown + jumps) / 2 + long_sum + _STANDARD_ERRORS * gap.gain_error
        has_gain = 2 * gap.size > size and inherited < _LOST
        used = max(share / allowed, abs(gap.gain) / allowed_gain if has_gain else 0.0)
        return Measure(share, allowed, used)

    def accept(self, pair: Pair, gap: Gap, measure: Measure) -> None:
        """Its gap is rounding, which what follows inherits."""
        role, old = pair.old.role, self._pairing.old
        if role == "weight gradient":
            return
        goes_in = role in ("weight", "input", "output gradient")
        code = pair.visit if goes_in else self._pairing.shared_visit(old, old.visits[pair.visit].caller)
        whole = min(gap.error / gap.size, 1.0) if pair.old.numel >= FEW and gap.size else 0.0
        self._gaps[code] = max(self._gaps[code], measure.gap, whole)
        if role != "weight":
            self.noise = max(self.noise, measure.gap if gap.weight >= FEW else measure.gap / 4)
        if role in ("input", "output"):
            self._forward_noise, self._sizes[pair.visit, role, pair.old.label] = self.noise, gap.size
            self._largest[code] = max(self._largest[code], gap.size)
        elif role == "output gradient":
            self._stakes[code] = max(self._stakes[code], gap.size * self._leverage(pair))

    def _round(self, unit: float, words: str) -> None:
        if unit > self.unit:
            self.unit, self.coarsest = unit, words

    def _jumps(self, pair: Pair) -> float:
        """The share of the elements that fall on the other side is about the gap, and each is wholly different."""
        many = 2 * math.sqrt(self._forward_noise)
        if pair.old.role.endswith("gradient"):
            return max(many, _ONE_JUMP) if self._has_kinks or self.routers else 0.0
        if not self.routers or self.is_routed(pair):
            return 0.0
        return min(many, _ONE_JUMP) if self.routers.isdisjoint(self._pairing.old.lineage(pair.visit)) else many

    def _long_sum(self, pair: Pair) -> float:
        if pair.old.role != "weight gradient" or pair.visit not in self._summed_in:
            return 0.0
        old = self._pairing.old
        outputs = sum(old.samples[position].numel for position in old.held[pair.visit, "output"].values())
        return _ROUNDINGS * self._summed_in[pair.visit] * math.sqrt(outputs / pair.old.numel)

    def _leverage(self, pair: Pair) -> float:
        """Times a gradient's size, this is how much the loss depends on its tensor."""
        return self._sizes.get((pair.visit, pair.old.role.partition(" ")[0], pair.old.label), 0.0) * pair.old.numel

    def _least_size(self, pair: Pair, code: int) -> float:
        """What is zero but for rounding, as the gradient of a bias before a norm is, has no size of its own."""
        role = pair.old.role
        if role == "weight gradient":
            siblings = self._gradient_sizes[owner_of(pair.old.label)] if len(pair.old.shape) < 2 else 0.0
            return max(siblings, _WEIGHT_CANCELLED * self._usual_gradient)
        if role in ("input", "output"):
            return _CANCELLED * self._largest[code] if pair.old.numel < FEW and code != OUTSIDE else 0.0
        leverage = self._leverage(pair)
        return _CANCELLED * self._stakes[code] / leverage if leverage else 0.0
