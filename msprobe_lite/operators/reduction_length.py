"""Estimates how many terms are added up for one element of an output.

The estimates come from the shapes, so that they also serve operators that have no definition.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msprobe_lite.operators.error_model import Reduction
from msprobe_lite.operators.spec import OpSpec

Shape = tuple[int, ...]

# No kernel adds more terms than this one after another; longer sums are split.
MAX_SEQUENTIAL_TERMS = 1 << 18
# A block that computes its share of a split sum adds at least this many terms in fp32.
BLOCK_TERMS = 512


class ReductionLengths(NamedTuple):
    """The sums behind one output element."""

    # The number of terms in the longest of them.
    longest: int = 1
    # How often a device may round the partial totals of that sum to 16 bits, if that is the call's dtype.
    low_precision_totals: int = 0


def reduction_lengths(
    spec: OpSpec, inputs: Sequence[Shape], outputs: Sequence[Shape], output: Shape
) -> ReductionLengths:
    """Estimate the sums behind an element of `output`, from the shapes of the call's inputs and of all its outputs."""
    reduction, sizes = spec.error.reduction, sorted((math.prod(shape) for shape in inputs), reverse=True)
    if not sizes or spec.is_elementwise:
        return ReductionLengths()
    if reduction is Reduction.PER_TARGET:
        return ReductionLengths(_capped(math.prod(inputs[1])))
    longest_axis = max((size for shape in inputs for size in shape), default=1)
    output_size = max(math.prod(output), 1)
    if (spec.is_matmul or spec.is_convolution) and len(sizes) > 1:
        inner = math.isqrt(sizes[0] * sizes[1] // output_size)  # for [M, K] times [K, N] this is K
        return ReductionLengths(_capped(max(longest_axis, inner)), _low_precision_totals(spec, inner))
    # A norm's main output depends on sums as long as those of the statistics that it returns beside it.
    longest = sizes[0] // min((math.prod(shape) for shape in outputs if math.prod(shape)), default=1)
    split = longest if reduction is Reduction.SHARED_STATISTICS else sizes[0] // output_size
    return ReductionLengths(_capped(max(longest_axis, longest)), _low_precision_totals(spec, split))


def _low_precision_totals(spec: OpSpec, length: int) -> int:
    """Count one total for each block of a split sum. With `partial_sums`, add the levels of a tree of threads."""
    blocks = _capped(length) // BLOCK_TERMS
    if spec.error.partial_sums:
        return blocks + _capped(length).bit_length() - 1
    return blocks if spec.is_matmul or spec.is_convolution else 0


def _capped(length: int) -> int:
    return max(1, min(length, MAX_SEQUENTIAL_TERMS))
