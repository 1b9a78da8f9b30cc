"""How many terms may be added up for one element of an output."""

import math
from collections.abc import Sequence

from msprobe_lite.operators.kinds import CONVOLUTIONS, PRODUCTS, is_pointwise
from msprobe_lite.operators.names import family

Shape = tuple[int, ...]

# No kernel adds more terms than this one after another; longer sums are split.
LONGEST_RUN = 1 << 18
_ONE_TERM_FOR_EACH_TARGET = ("nll_loss_forward", "nll_loss2d_forward")


def reduction_length(op: str, inputs: Sequence[Shape], outputs: Sequence[Shape], output: Shape) -> int:
    """An estimate from the shapes alone, so that it serves operators that we have never heard of."""
    sizes = sorted((math.prod(shape) for shape in inputs), reverse=True)
    if not sizes or is_pointwise(op):
        return 1
    if family(op) in _ONE_TERM_FOR_EACH_TARGET:
        return max(1, min(math.prod(inputs[1]), LONGEST_RUN))
    longest_axis = max((size for shape in inputs for size in shape), default=1)
    if family(op) in PRODUCTS | CONVOLUTIONS and len(sizes) > 1:
        # For [M, K] times [K, N] this is K.
        shrinkage = math.isqrt(sizes[0] * sizes[1] // max(math.prod(output), 1))
    else:
        # A norm's main output rests on the sums that it returns beside it.
        shrinkage = sizes[0] // min((math.prod(shape) for shape in outputs if math.prod(shape)), default=1)
    return max(1, min(max(longest_axis, shrinkage), LONGEST_RUN))
