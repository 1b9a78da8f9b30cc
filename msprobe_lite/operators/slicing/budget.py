"""Chooses how many indices of each axis fit into a byte budget, and which ones to take."""

import math
from functools import lru_cache

# For each tensor of a slice: its bytes for one index of each axis, and the axes along which it is sliced.
Costs = tuple[tuple[int, tuple[str, ...]], ...]

# The first index, the last, and one that rotates.
_MIN_INDICES = 3
# An axis of at most this length is taken whole if it fits.
_SHORT_AXIS = 8
# A longer axis is likely to be tiled by a kernel.
_TILED_AXIS = 64
# The bias tests need about this many elements of an output to tell a small gain from chance.
_MIN_OUTPUT_ELEMENTS = 160
_INDEX_BYTES = 8


def nbytes(costs: Costs, axes: dict[str, int], counts: dict[str, int]) -> int:
    """Return the size of a slice that takes `counts` indices of each axis. An axis without a count is whole."""
    total = sum(_INDEX_BYTES * count for axis, count in counts.items() if count < axes[axis])
    for size, sliced_axes in costs:
        for axis in sliced_axes:
            size *= counts.get(axis, axes[axis])
        total += size
    return total


@lru_cache(maxsize=1024)
def counts_within(
    costs: Costs,
    lengths: tuple[tuple[str, int], ...],
    prefer_whole: str | None,
    budget: int,
    fixed: tuple[tuple[str, int], ...] = (),
) -> dict[str, int]:
    """Return how many indices of each axis fit into the budget, or 1 of each if nothing fits.

    An axis in `fixed` gets the count that is given there, or all of its indices if it has fewer.
    """
    axes = dict(lengths)
    given = dict(fixed)
    counts = {axis: min(length, given.get(axis, _MIN_INDICES)) for axis, length in lengths}
    free = [axis for axis in axes if axis not in given]

    def grow(axis: str, count: int) -> bool:
        fits = counts[axis] < count <= axes[axis] and nbytes(costs, axes, counts | {axis: count}) <= budget
        counts[axis] = count if fits else counts[axis]
        return fits

    while nbytes(costs, axes, counts) > budget and any(counts[axis] > 1 for axis in free):
        counts[max(free, key=counts.__getitem__)] -= 1
    for axis in sorted(free, key=lambda axis: (axis != prefer_whole, axes[axis])):
        if axis == prefer_whole or axes[axis] <= _SHORT_AXIS:
            grow(axis, axes[axis])
    for divisor in (1, 4, 16):  # the axes grow in turn: by their own size, then by a quarter, then by a sixteenth
        growing = free[::-1]
        while growing:
            growing = [axis for axis in growing if grow(axis, min(axes[axis], counts[axis] - counts[axis] // -divisor))]
    return counts


@lru_cache(maxsize=1024)
def raised_counts(
    costs: Costs,
    outputs: Costs,
    lengths: tuple[tuple[str, int], ...],
    start: tuple[tuple[str, int], ...],
    fixed: tuple[str, ...],
    limit: int,
) -> dict[str, int]:
    """Return the counts in `start`, raised where the slice would miss faults, as far as `limit` bytes allow.

    A long axis gets its first, its last and one other index. An output that grows faster than the inputs, as a
    matmul's does, gets enough elements for the bias tests. `outputs` is like `costs`, but counts elements.
    """
    axes, counts = dict(lengths), dict(start)
    free = [axis for axis in axes if axis not in fixed]
    with_ends = counts | {axis: max(counts[axis], _MIN_INDICES) for axis in free if axes[axis] > _TILED_AXIS}
    if nbytes(costs, axes, with_ends) <= limit:
        counts = with_ends
    _, heaviest_axes = max(costs, default=(0, ()))
    for elements, output_axes in outputs:
        if set(output_axes) - set(fixed) <= set(heaviest_axes):
            continue
        while elements * math.prod(counts[axis] for axis in output_axes) < _MIN_OUTPUT_ELEMENTS:
            options = [
                counts | {axis: counts[axis] + 1} for axis in free if axis in output_axes and counts[axis] < axes[axis]
            ]
            if not (fitting := [each for each in options if nbytes(costs, axes, each) <= limit]):
                break
            counts = min(fitting, key=lambda each: nbytes(costs, axes, each) / math.prod(each.values()))
    return counts


def rotating_spans(length: int, count: int, turn: int) -> list[range]:
    """Choose `count` indices of an axis: some at each end, and the rest spread between them.

    Kernels often go wrong at the ends, where tiles are incomplete. The indices in between change with `turn`.
    """
    if count >= length:
        return [range(length)]
    if count < _MIN_INDICES:
        start = (0, length - count, turn // 3 % (length - count + 1))[turn % 3]
        return [range(start, start + count)]
    ends = max(1, count // 4)
    between, room = count - 2 * ends, length - 2 * ends
    stride = max(1, room // between - 1 | 1)  # odd, so that the indices fall on different lanes of a tile
    start = ends + turn % (room - (between - 1) * stride)
    return [range(ends), range(start, start + (between - 1) * stride + 1, stride), range(length - ends, length)]
