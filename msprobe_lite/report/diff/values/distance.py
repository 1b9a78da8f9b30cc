"""Measures the distance between the two runs' samples of one tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msprobe_lite.records.module_values import SAMPLE_SIZE
from msprobe_lite.util.precision import MASK_LEVEL, SMALLEST_NORMAL, UNIT_ROUNDOFF

Numbers = Sequence[float]

# By floating-point dtype, the largest relative error of one rounding of a sample. Samples are stored in fp32.
SAMPLE_ROUNDOFF = UNIT_ROUNDOFF | {"float64": UNIT_ROUNDOFF["float32"]}
# A statistic of fewer elements depends too much on chance.
MIN_ELEMENTS = 16


class Distance(NamedTuple):
    """How far apart two samples are."""

    # The root mean square (rms) of the differences.
    error: float
    # The larger of the two samples' rms.
    scale: float
    # The effective number of elements, which is lower if a few large ones dominate.
    effective_count: float = 0.0
    # The fraction by which the new sample is larger than the old one, and its standard error.
    gain: float = 0.0
    gain_error: float = math.inf
    # The error without the worst tenth of the elements.
    trimmed_error: float = 0.0


def rms(numbers: Numbers) -> float:
    """Return the root mean square of the finite numbers, or 0 if there are none."""
    finite = [number for number in numbers if math.isfinite(number)]
    return math.hypot(*finite) / math.sqrt(len(finite)) if finite else 0.0


def smallest_normal(*dtypes: str) -> float:
    """Return the magnitude below which one of the dtypes, or a sample's fp32, loses relative precision."""
    return max(SMALLEST_NORMAL.get(dtype, SMALLEST_NORMAL["float32"]) for dtype in dtypes)


def distance_between(old: Numbers, new: Numbers, *, only_finite: bool = False) -> Distance:
    """Return the distance, leaving out the elements that are masked in both samples.

    It is infinite if the samples disagree on a NaN or an infinity. With `only_finite`, such elements are left out.
    """
    pairs = []
    for a, b in zip(old, new, strict=True):
        if a <= MASK_LEVEL and b <= MASK_LEVEL:
            continue
        if math.isfinite(a) and math.isfinite(b):
            pairs.append((a, b))
        elif not (only_finite or a == b or (math.isnan(a) and math.isnan(b))):
            return Distance(math.inf, 1.0, trimmed_error=math.inf)
    if not pairs or not (scale := max(map(rms, zip(*pairs, strict=True)))):
        return Distance(0.0, 0.0)
    means, errors = [(a + b) / 2 / scale for a, b in pairs], [(b - a) / scale for a, b in pairs]
    energy = math.fsum(mean * mean for mean in means)
    squares = [(a * a + b * b) / scale / scale for a, b in pairs]
    effective_count = math.fsum(squares) ** 2 / math.fsum(each * each for each in squares)
    trimmed = rms(sorted(errors, key=abs)[: len(errors) - len(errors) // 10])
    distance = Distance(rms(errors) * scale, scale, effective_count, trimmed_error=trimmed * scale)
    if effective_count < MIN_ELEMENTS or energy < 1e-6:
        return distance
    # The least-squares slope of the errors over the means.
    gain = math.fsum(mean * error for mean, error in zip(means, errors, strict=True)) / energy
    spread = math.hypot(*(mean * (error - gain * mean) for mean, error in zip(means, errors, strict=True)))
    return distance._replace(gain=gain, gain_error=spread / energy)


def factor_between(old: Numbers, new: Numbers) -> float | None:
    """Return the factor that turns the old sample into the new one, if one explains nearly all of the difference."""
    pairs = [pair for pair in zip(old, new, strict=True) if all(map(math.isfinite, pair))]
    if sum(1 for a, _ in pairs if a) < 2:
        return None
    factor = math.fsum(a * b for a, b in pairs) / math.fsum(a * a for a, _ in pairs)
    residual = rms([b - factor * a for a, b in pairs])
    explains = residual < 0.35 * rms([b - a for a, b in pairs]) and residual < 0.1 * rms([b for _, b in pairs])
    return factor if explains else None


def transposed_sample(numbers: Numbers, side: int) -> Numbers:
    """Return the sample that the transpose of a square matrix would give."""
    if side * side > SAMPLE_SIZE:
        return (*numbers[SAMPLE_SIZE // 2 :], *numbers[: SAMPLE_SIZE // 2])
    return [numbers[index % side * side + index // side] for index in range(side * side)]
