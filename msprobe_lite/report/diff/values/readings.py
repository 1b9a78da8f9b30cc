"""Pairs the readings that two traces have of one step, and measures the distance between two of them."""

import math
from collections.abc import Iterator
from itertools import product

from msprobe_lite.records.trace import Reading, Series, Trace, in_step_order

# The roles that a run is given, and those that its arithmetic makes.
INPUT_ROLES, RESULT_ROLES = ("batch", "input"), ("loss", "gradient", "output")
# A loss scaler multiplies by a power of two, and by more than any number of micro-batches.
_MIN_LOSS_SCALE = 2**7

# How many ranks each trace is the sum of. None unless the runs are split differently.
Ranks = tuple[int, int] | None


def comparable_readings(
    old: Trace, new: Trace, step: int, ranks: Ranks, may_scale: bool
) -> Iterator[tuple[Series, Reading, Reading]]:
    """Yield the readings that mean the same in both runs, each without its loss scale and its copies on other ranks.

    With `may_scale`, the arithmetic is coarse enough for a loss scale that was not recorded.
    """
    is_skipped = old.has_skipped_update(step) or new.has_skipped_update(step)
    for series in in_step_order(old.steps[step].keys() & new.steps[step].keys()):
        a, b, role = old.steps[step][series], new.steps[step][series], series.role
        if role == "loss scale" or (is_skipped and role in ("loss", "gradient")):
            continue
        if role == "loss":
            yield series, *_comparable_losses(old, new, step, ranks, may_scale)
        elif role == "learning rate":
            yield series, _divided(a, a.parts), _divided(b, b.parts)
        elif role == "output":
            is_scalar = a.size == a.parts or b.size == b.parts
            if a.size == b.size and a.parts == b.parts and not ranks:
                yield series, a, b
            elif not is_scalar and (both := _without_copies(a, b, ranks)):  # each part has had the same signs
                yield (
                    series,
                    both[0]._replace(numbers=both[0].numbers[:1]),
                    both[1]._replace(numbers=both[1].numbers[:1]),
                )
        elif len(a.numbers) != len(b.numbers):  # integers in one run only
            continue
        elif both := _without_copies(a, b, ranks):
            yield series, *both
        elif role in INPUT_ROLES:
            yield series, a, b


def has_squares(series: Series, reading: Reading) -> bool:
    """Return whether the reading's first number is a sum of squares."""
    return series.role in ("weight", "gradient", "output") or (series.role in INPUT_ROLES and len(reading.numbers) > 1)


def magnitude(series: Series, reading: Reading) -> float:
    """Return a reading's norm, or its absolute value. It is infinite for a NaN."""
    value = abs(reading.numbers[-1 if series.role == "learning rate" else 0])
    return math.inf if math.isnan(value) else math.sqrt(value) if has_squares(series, reading) else value


def distance(series: Series, a: Reading, b: Reading) -> float:
    """Return an estimate of the norm of the difference between the tensors behind two readings."""
    if a.size != b.size and series.role in INPUT_ROLES:
        return math.inf
    if not (math.isfinite(a.numbers[0]) and math.isfinite(b.numbers[0])):
        return math.inf if math.isfinite(a.numbers[0]) or math.isfinite(b.numbers[0]) else 0.0
    differences = [abs(x - y) for x, y in zip(a.numbers, b.numbers, strict=False) if math.isfinite(x - y)]
    if not has_squares(series, a):
        return max(differences, default=0.0)
    of_norms = abs(magnitude(series, a) - magnitude(series, b))
    if series.role == "output":
        return max(of_norms, math.hypot(*differences[1:]))
    # The error of a plain sum grows with the sum, if most of its terms have one sign.
    excess = max(abs(a.numbers[-1]), abs(b.numbers[-1])) / (magnitude(series, a) or 1.0)
    return max([of_norms, *(each / max(1.0, excess) for each in differences[1:])])


def _without_copies(a: Reading, b: Reading, ranks: Ranks) -> tuple[Reading, Reading] | None:
    """Return the readings with equal sizes. What several ranks hold alike has been counted for each of them."""
    if a.size == b.size:
        return a, b
    copies, rest = divmod(max(a.size, b.size), max(1, min(a.size, b.size)))
    if rest or not ranks or ranks[b.size > a.size] % copies:
        return None
    return (_divided(a, copies), b) if a.size > b.size else (a, _divided(b, copies))


def _comparable_losses(old: Trace, new: Trace, step: int, ranks: Ranks, may_scale: bool) -> tuple[Reading, Reading]:
    """Return the losses without their scales. Of joined ranks, it is the sum or the mean that is closest."""
    a, b = (trace.steps[step][Series("loss")] for trace in (old, new))
    x, y = old.loss(step) or 0.0, new.loss(step) or 0.0
    if ranks:
        sums_and_means = product((x, x / ranks[0], x / a.parts), (y, y / ranks[1], y / b.parts))
        x, y = min(sums_and_means, key=lambda pair: abs(pair[0] - pair[1]) / (abs(pair[0]) or 1.0))
    if may_scale and x and 2.0**-64 < y / x < 2.0**64:
        scale = 2.0 ** round(math.log2(y / x))
        scalers = (trace.steps[step].get(Series("loss scale")) for trace in (old, new))
        if max(scale, 1 / scale) >= _MIN_LOSS_SCALE or any(each and not each.numbers[0] for each in scalers):
            y /= scale
    return a._replace(numbers=(x,)), b._replace(numbers=(y,))


def _divided(reading: Reading, divisor: int) -> Reading:
    numbers = tuple(number / divisor for number in reading.numbers)
    return reading._replace(numbers=numbers, size=reading.size // divisor)
