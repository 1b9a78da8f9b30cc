"""How far apart two samples of a tensor are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msprobe_lite.records.values import ELEMENTS

Numbers = Sequence[float]

# By dtype, the largest relative error of one rounding. Samples are kept in fp32.
UNITS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-24}
# Below this a dtype rounds to a fixed step.
_SMALLEST_NORMAL = {"float16": 2.0**-14}
_TINY = 2.0**-126
# Masks hide with -inf, the lowest number, or -10,000 as bf16 has it.
_HIDDEN = -9984.0
# Among fewer elements, chance has too large a part in any statistic.
FEW = 16


class Gap(NamedTuple):
    # The root mean squares of the differences, and of the larger side.
    error: float
    size: float
    # How many elements carry the sample, were they all of one size.
    weight: float = 0.0
    # By what share the new side is the larger, and the standard error of that.
    gain: float = 0.0
    gain_error: float = math.inf
    # The error without the worst tenth of the elements.
    trimmed: float = 0.0


def rms(numbers: Numbers) -> float:
    finite = [number for number in numbers if math.isfinite(number)]
    return math.hypot(*finite) / math.sqrt(len(finite)) if finite else 0.0


def smallest_normal(*dtypes: str) -> float:
    return max(_SMALLEST_NORMAL.get(dtype, _TINY) for dtype in dtypes)


def gap_between(old: Numbers, new: Numbers, *, only_finite: bool = False) -> Gap:
    pairs = []
    for one, two in zip(old, new, strict=True):
        if one <= _HIDDEN and two <= _HIDDEN:
            continue
        if math.isfinite(one) and math.isfinite(two):
            pairs.append((one, two))
        elif not (only_finite or one == two or (math.isnan(one) and math.isnan(two))):
            return Gap(math.inf, 1.0, trimmed=math.inf)
    if not pairs or not (size := max(map(rms, zip(*pairs, strict=True)))):
        return Gap(0.0, 0.0)
    means, errors = [(one + two) / 2 / size for one, two in pairs], [(two - one) / size for one, two in pairs]
    energy = math.fsum(mean * mean for mean in means)
    sizes = [(one * one + two * two) / size / size for one, two in pairs]
    weight = math.fsum(sizes) ** 2 / math.fsum(each * each for each in sizes)
    trimmed = rms(sorted(errors, key=abs)[: len(errors) - len(errors) // 10])
    gap = Gap(rms(errors) * size, size, weight, trimmed=trimmed * size)
    if weight < FEW or energy < 1e-6:
        return gap
    gain = math.fsum(mean * error for mean, error in zip(means, errors, strict=True)) / energy
    spread = math.hypot(*(mean * (error - gain * mean) for mean, error in zip(means, errors, strict=True)))
    return gap._replace(gain=gain, gain_error=spread / energy)


def factor_between(old: Numbers, new: Numbers) -> float | None:
    """By which the new side is the old one, if that explains nearly all of their difference."""
    pairs = [pair for pair in zip(old, new, strict=True) if all(map(math.isfinite, pair))]
    if sum(1 for one, _ in pairs if one) < 2:
        return None
    factor = math.fsum(one * two for one, two in pairs) / math.fsum(one * one for one, _ in pairs)
    rest = rms([two - factor * one for one, two in pairs])
    is_all = rest < 0.35 * rms([two - one for one, two in pairs]) and rest < 0.1 * rms([two for _, two in pairs])
    return factor if is_all else None


def transposed(numbers: Numbers, side: int) -> Numbers:
    """The sample that a square matrix's transpose would give."""
    if side * side > ELEMENTS:
        return (*numbers[ELEMENTS // 2 :], *numbers[: ELEMENTS // 2])
    return [numbers[place % side * side + place // side] for place in range(side * side)]
