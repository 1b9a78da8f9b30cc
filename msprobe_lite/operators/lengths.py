"""How many terms may be added up for one element of an output.

These are estimates from the shapes alone, so that they serve operators that we have never heard of.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msprobe_lite.operators.kinds import CONVOLUTIONS, PRODUCTS, is_pointwise
from msprobe_lite.operators.names import family

Shape = tuple[int, ...]

# No kernel adds more terms than this one after another; longer sums are split.
LONGEST_RUN = 1 << 18
# A block that takes part of a split sum adds at least this many terms in fp32.
BLOCK_TERMS = 512
_ONE_TERM_FOR_EACH_TARGET = ("nll_loss_forward", "nll_loss2d_forward")


class Lengths(NamedTuple):
    # Of the longest sum on which the element may rest.
    longest: int = 1
    # How often a device may round the partial totals of that sum to 16 bits, if that is the call's dtype.
    narrow_totals: int = 0


def sum_lengths(op: str, inputs: Sequence[Shape], outputs: Sequence[Shape], output: Shape) -> Lengths:
    name, sizes = family(op), sorted((math.prod(shape) for shape in inputs), reverse=True)
    if not sizes or is_pointwise(op):
        return Lengths()
    if name in _ONE_TERM_FOR_EACH_TARGET:
        return Lengths(_capped(math.prod(inputs[1])))
    longest_axis = max((size for shape in inputs for size in shape), default=1)
    own_size = max(math.prod(output), 1)
    if name in PRODUCTS | CONVOLUTIONS and len(sizes) > 1:
        inner = math.isqrt(sizes[0] * sizes[1] // own_size)  # for [M, K] times [K, N] this is K
        return Lengths(_capped(max(longest_axis, inner)), _narrow_totals(name, inner))
    # A norm's main output rests on sums as long as those that it returns beside it.
    shrinkage = sizes[0] // min((math.prod(shape) for shape in outputs if math.prod(shape)), default=1)
    split = shrinkage if "batch_norm" in name else sizes[0] // own_size
    return Lengths(_capped(max(longest_axis, shrinkage)), _narrow_totals(name, split))


def _narrow_totals(name: str, length: int) -> int:
    """Products and gradients split a long sum among blocks, and gradients also join their threads' totals in a tree."""
    blocks = _capped(length) // BLOCK_TERMS
    if name.endswith("_backward") and name not in PRODUCTS:
        return blocks + _capped(length).bit_length() - 1
    return blocks if name in PRODUCTS | CONVOLUTIONS else 0


def _capped(length: int) -> int:
    return max(1, min(length, LONGEST_RUN))
