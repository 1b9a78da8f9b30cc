"""How far apart rounding alone may have brought two tensors, given all that came before them in the step."""

import math
from collections import defaultdict
from typing import NamedTuple

from msprobe_lite.records.values import OUTSIDE, Remark
from msprobe_lite.report.values.gaps import UNITS, Gap, rms, smallest_normal
from msprobe_lite.report.values.pairing import Pair, Pairing, owner_of

# The roundings that one module may add, and how many times it may enlarge the gap that it is given.
_ROUNDINGS, _GROWTH, _SHARP_GROWTH = 4.0, 4.0, 12.0
# Long sums in fp32 err by far more than a few roundings.
_LEAST, _LEAST_GAIN = 3e-5, 3e-6
_STANDARD_ERRORS = 6.0
# Of a slope that jumps: one element on the other side, in a small tensor.
_LEAST_AFTER_A_KINK = 0.03
# A gradient that is this much smaller than its surroundings may be what is left when they cancel.
_CANCELLED = 0.1
_FEW = 16
# Two unrelated tensors are 1.4 apart.
BLIND = 0.7


class Measure(NamedTuple):
    # Each as a share of the tensor's size.
    gap: float
    allowed: float
    inherited: float
    # The larger of the gap's and the gain's share of what is allowed.
    used: float


class Allowance:
    """Is shown the pairs in the order of the step. A fault is a jump, where rounding grows by degrees."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self.unit, self.coarsest = UNITS["float32"], "float32"
        self.noise = self._forward_noise = self._last_size = 0.0
        self._has_kinks = self.has_choices = self._is_sharp = False
        # By the old run's visit: the largest gap that came into its code, and how much its outputs matter.
        self._local: defaultdict[int, float] = defaultdict(float)
        self._stakes: defaultdict[int, float] = defaultdict(float)
        self._sizes: dict[tuple[int, str, str], float] = {}
        self._sharp_visits: set[int] = set()
        self._summed_in: dict[int, float] = {}
        self._gradient_sizes: defaultdict[str, float] = defaultdict(float)
        for label, position in pairing.old.held[OUTSIDE, "weight gradient"].items():
            size = rms(pairing.old.numbers(pairing.old.samples[position]))
            self._gradient_sizes[owner_of(label)] = max(self._gradient_sizes[owner_of(label)], size)
        sizes = sorted(self._gradient_sizes.values())
        self._usual_gradient = sizes[len(sizes) // 2] if sizes else 0.0

    def hear(self, remark: Remark, visit: int) -> None:
        if remark.effect == "rounds":
            self._round(remark.unit, remark.words)
        elif remark.effect == "sharpens" and visit != OUTSIDE:
            self._sharp_visits.add(visit)
        elif remark.effect == "accumulates":
            self._summed_in[visit] = remark.unit
        self._has_kinks |= remark.effect == "kinks"
        self.has_choices |= remark.effect == "chooses"
        self._is_sharp |= remark.effect == "sharpens"

    def of_weight(self, pair: Pair, gap: Gap) -> Measure:
        """Before any training, only a cast lies between them."""
        unit = max(UNITS[pair.old.dtype], UNITS[pair.new.dtype])
        share = gap.error / max(gap.size, smallest_normal(pair.old.dtype, pair.new.dtype))
        allowed = max(2 * unit, _LEAST)
        return Measure(share, allowed, 0.0, share / allowed)

    def measure(self, pair: Pair, gap: Gap, has_other_settings: bool) -> Measure:
        for dtype in (pair.old.dtype, pair.new.dtype):
            self._round(UNITS[dtype], dtype)
        is_gradient = pair.old.role.endswith("gradient")
        inherited = max(self.noise, self._local[self._code_of(pair)])
        is_sharp = self._is_sharp or self._code_of(pair) in self._sharp_visits
        growth = _SHARP_GROWTH if is_sharp else _GROWTH
        allowed = max(_LEAST, _ROUNDINGS * self.unit) + growth * inherited
        # The share of the elements that fall on the other side is about the gap, and each is wholly different.
        jumps = self.has_choices or (is_gradient and self._has_kinks)
        if jumps:
            allowed += max(_LEAST_AFTER_A_KINK if is_gradient else 0.0, 2 * math.sqrt(self._forward_noise))
        long_sum = self._long_sum(pair)
        allowed += long_sum
        # Among few elements, chance decides how large the gap is beside their size.
        allowed *= 1 + 4 / max(gap.weight, 1.0)
        size = max(gap.size, self._least_size(pair), smallest_normal(pair.old.dtype, pair.new.dtype))
        share = (gap.trimmed if jumps else gap.error) / size
        least_gain = 0.0 if has_other_settings else _LEAST_GAIN
        allowed_gain = max(least_gain, 2 * self.unit) + 2 * inherited + long_sum + _STANDARD_ERRORS * gap.gain_error
        used = max(share / allowed, abs(gap.gain) / allowed_gain if 2 * gap.size > size else 0.0)
        return Measure(share, allowed, inherited, used)

    def accept(self, pair: Pair, gap: Gap, measure: Measure) -> None:
        """Its gap is rounding, which what follows inherits."""
        role, visit = pair.old.role, pair.visit
        if role == "weight gradient" or not math.isfinite(gap.error):
            return
        own = max(measure.gap, min(gap.error / gap.size, 1.0) if gap.size and gap.weight >= _FEW else 0.0)
        caller = self._pairing.old.visits[visit].caller
        for code in (visit,) if role in ("weight", "input", "output gradient") else (caller,):
            self._local[code] = max(self._local[code], own)
        if role != "weight":
            self._is_sharp = False
            self.noise = max(self.noise, measure.gap if gap.weight >= _FEW else measure.gap / 4)
        if role in ("input", "output"):
            self._forward_noise = self.noise
            self._sizes[visit, role, pair.old.label] = gap.size
            self._last_size = gap.size if pair.old.numel >= _FEW else self._last_size
        elif role == "output gradient":
            self._stakes[visit] = max(self._stakes[visit], gap.size * self._leverage(pair))

    def _long_sum(self, pair: Pair) -> float:
        if pair.old.role != "weight gradient" or pair.visit not in self._summed_in:
            return 0.0
        old = self._pairing.old
        outputs = sum(old.samples[position].numel for position in old.held[pair.visit, "output"].values())
        return _ROUNDINGS * self._summed_in[pair.visit] * math.sqrt(outputs / pair.old.numel)

    def _round(self, unit: float, words: str) -> None:
        if unit > self.unit:
            self.unit, self.coarsest = unit, words

    def _code_of(self, pair: Pair) -> int:
        is_callers = pair.old.role in ("input", "output gradient")
        return self._pairing.old.visits[pair.visit].caller if is_callers else pair.visit

    def _leverage(self, pair: Pair) -> float:
        """Times a gradient's size, this is how much the loss depends on its tensor."""
        return self._sizes.get((pair.visit, pair.old.role.partition(" ")[0], pair.old.label), 0.0) * pair.old.numel

    def _least_size(self, pair: Pair) -> float:
        """What is zero but for rounding, as the gradient of a bias before a norm is, has no size of its own."""
        role = pair.old.role
        if role == "weight gradient":
            siblings = self._gradient_sizes[owner_of(pair.old.label)] if len(pair.old.shape) < 2 else 0.0
            return max(siblings, _CANCELLED**3 * self._usual_gradient)
        if role in ("input", "output"):
            return _CANCELLED * self._last_size if pair.old.numel < _FEW and role == "output" else 0.0
        leverage = self._leverage(pair)
        return _CANCELLED * self._stakes[self._code_of(pair)] / leverage if leverage else 0.0
