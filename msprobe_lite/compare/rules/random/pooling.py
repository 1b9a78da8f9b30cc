"""Tests the draws of many small calls together, such as the one token that each decoding step samples."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Hashable

import torch

from msprobe_lite.compare.floats import epsilon
from msprobe_lite.compare.outputs import returned_output
from msprobe_lite.compare.replay.operator import CPU, Replay, output_label
from msprobe_lite.compare.rules.random.distributions import LOG_ODDS, Quantiles, quantiles_of_ends
from msprobe_lite.compare.slices import split_slices
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status

# A call with more draws shows a fault by itself.
MAX_POOLED_DRAWS = 1 << 10
# A test starts again after this many draws. Short tests notice a fault that begins late, and long ones a small fault.
_LENGTHS = (16, 256, 4096)
# Few bins show a small shift, and many show a value that keeps coming.
_BINS = (2, 8, 64, 1024)
# The weight, in draws, of the first guess that all bins are equally likely.
_PRIOR_DRAWS = 4
# A call adds to at most 4 series. All their tests together have a false-positive rate below 1e-10 for each call.
_LIMIT = LOG_ODDS + math.log(4 * len(_LENGTHS) * len(_BINS))


class _SequentialTest:
    """Compares two predictions of each quantile's bin: by the bins of the earlier quantiles, and by chance.

    For correct draws, the ratio of the two likelihoods has an expected value of at most 1 at any time. So it exceeds
    `x` with a probability of at most `1 / x`, however few draws there are.
    """

    def __init__(self, length: int, bins: int) -> None:
        self._length, self._bins = length, bins
        self._counts: Counter[int] = Counter()
        self._draws, self.log_odds = 0, 0.0

    def add(self, quantile: float, slack: float) -> None:
        if self._draws == self._length:
            self._counts, self._draws, self.log_odds = Counter(), 0, 0.0
        place = min(int(quantile * self._bins), self._bins - 1)
        predicted = (self._counts[place] + _PRIOR_DRAWS / self._bins) / (self._draws + _PRIOR_DRAWS)
        # Rounding may move each of the bin's two edges by `slack`.
        self.log_odds += math.log(predicted / (1 / self._bins + 2 * slack))
        self._counts[place] += 1
        self._draws += 1

    def describe(self) -> str:
        ((place, count),) = self._counts.most_common(1)
        return (
            f"its draws do not follow their distribution: of the last {self._draws:,} calls checked, {count:,} "
            f"drew between its quantiles {place / self._bins:.3g} and {(place + 1) / self._bins:.3g}"
        )


class DrawPool:
    """Follows the first and the last draw of each operator's small calls. It serves one process."""

    def __init__(self) -> None:
        self._tests: dict[Hashable, list[_SequentialTest]] = defaultdict(
            lambda: [_SequentialTest(length, bins) for length in _LENGTHS for bins in _BINS]
        )
        # For each operator, the generator's states before its latest draws. A dict, to keep their order.
        self._states: dict[str, dict[bytes, None]] = defaultdict(dict)
        # Places a draw within the quantiles that its value covers.
        self._random = random.Random(0)

    def add(self, call: Call) -> Result | None:
        """Add a random call's draws, and return an error if they and the earlier ones are too unlikely together."""
        if not self._is_independent(call):
            return None
        for series, (low, high, slack) in enumerate(_quantiles(call)):
            tests, quantile = self._tests[call.op, series], self._random.uniform(low, high)
            for test in tests:
                test.add(quantile, slack)
            if (worst := max(tests, key=lambda test: test.log_odds)).log_odds > _LIMIT:
                output = OutputResult(output_label(0), Status.ERROR, RuleName.RANDOM, worst.describe())
                return Result(call.op, call.origin, Status.ERROR, output.message, (output,))
        return None

    def _is_independent(self, call: Call) -> bool:
        """Return False if the generator has been set back, as by seeding or checkpointing: repeats are then correct."""
        (before, after), seen = call.generator_states, self._states[call.op]
        if before in seen and before != after:
            return False
        seen[before] = None
        if len(seen) > max(_LENGTHS):
            del seen[next(iter(seen))]
        return True


def _quantiles(call: Call) -> list[Quantiles]:
    replay = Replay(next(split_slices(call)), CPU)
    assert replay.spec.draw is not None
    drawn = returned_output(replay, 0).got
    try:
        if not 0 < drawn.numel() <= MAX_POOLED_DRAWS:
            return []
        floats = [dtype for dtype in (torch.float32, drawn.dtype, *replay.dtypes) if dtype.is_floating_point]
        return quantiles_of_ends(
            replay.spec.draw.distribution, drawn, replay.fp64_arguments(), max(floats, key=epsilon)
        )
    except (AttributeError, IndexError, RuntimeError):
        return []  # the output has a wrong type, shape or range, which the check of the call itself reports
