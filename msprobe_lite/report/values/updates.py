"""Whether the optimizers of two runs moved the weights alike, between two steps that both have kept."""

import math
from collections.abc import Iterator
from statistics import median

from msprobe_lite.records.values import OUTSIDE
from msprobe_lite.report.values.gaps import FEW, UNITS, rms
from msprobe_lite.report.values.pairing import Track
from msprobe_lite.report.values.walk import Outcome
from msprobe_lite.util.text import counted

# Over more steps, healthy runs go their own ways.
_LONGEST = 10
_MOST_RATIO, _LEAST_COSINE, _QUIET = 1.25, 0.7, 0.2
# Adam may move an element the other way for a rounding of its gradient. If one in 64 does, which a sample can miss, the
# weights are apart by this share of their move.
_HIDDEN_SHARE = 0.25


def hidden_drift(before: Outcome | None, now: Track) -> float:
    """How far apart trained weights may be, as a share of their size, although their samples agree."""
    moves = list(_relative_moves(before.pairing.old, now)) if before else []
    return max(UNITS["bfloat16"], _HIDDEN_SHARE * median(moves or [0.0]))


def _relative_moves(then: Track, now: Track) -> Iterator[float]:
    """Of the matrices that have moved."""
    earlier = then.held[OUTSIDE, "weight"]
    for label, position in now.held[OUTSIDE, "weight"].items():
        if label in earlier and len(now.samples[position].shape) > 1:
            was, numbers = then.numbers(then.samples[earlier[label]]), now.numbers(now.samples[position])
            if len(was) == len(numbers) and was != numbers and (size := rms(numbers)):
                yield rms([one - two for one, two in zip(numbers, was, strict=True)]) / size


def other_update(before: Outcome, after: Outcome) -> str:
    """In words, if they did not. Adam makes a full step of a gradient that is all rounding, so medians decide."""
    steps = after.pairing.old.values.step - before.pairing.old.values.step
    ratios, cosines = [], []
    for label, (old, new) in _moves(before, after).items() if steps <= _LONGEST else ():
        if rms(old) and rms(new):
            ratios.append(rms(new) / rms(old))
            cosines.append(math.fsum(map(math.prod, zip(old, new, strict=True))) / len(old) / rms(old) / rms(new))
        elif len(after.pairing.old.samples[after.pairing.old.held[OUTSIDE, "weight"][label]].shape) > 1:
            return f"only the {'old' if rms(old) else 'new'} run changes `{label}`"
    weights = counted(len(ratios), "weight")
    if ratios and not 1 / _MOST_RATIO < median(ratios) < _MOST_RATIO:
        return f"the new run moves its weights {median(ratios):.2g} times as far (the median of {weights})"
    is_quiet = steps == 1 and before.widest.gap < _QUIET
    if ratios and is_quiet and median(cosines) < _LEAST_COSINE:
        return f"the runs move their weights in other directions (a cosine of {median(cosines):.2f}, over {weights})"
    return ""


def _moves(before: Outcome, after: Outcome) -> dict[str, list[list[float]]]:
    """Of the trained weights whose moves stand clear of their own rounding."""
    moves = {}
    tracks = (before.pairing.old, after.pairing.old, before.pairing.new, after.pairing.new)
    for label in before.pairing.old.held[OUTSIDE, "weight gradient"]:
        places = [track.held[OUTSIDE, "weight"].get(label) for track in tracks]
        samples = [track.samples[at] for track, at in zip(tracks, places, strict=True) if at is not None]
        if len(samples) < len(tracks) or len({(sample.shape, sample.sharding) for sample in samples}) > 1:
            continue
        numbers = [track.numbers(sample) for track, sample in zip(tracks, samples, strict=True)]
        if min(map(len, numbers)) < FEW or not all(math.isfinite(sum(each)) for each in numbers):
            continue
        both = [[now - was for was, now in zip(*numbers[at : at + 2], strict=True)] for at in (0, 2)]
        if max(map(rms, both)) > 4 * max(UNITS.get(sample.dtype, 1.0) for sample in samples) * rms(numbers[0]):
            moves[label] = both
    return moves
