"""How many indices of each axis fit into a number of bytes."""

from functools import lru_cache

# Each tensor of a piece: its bytes for one index of each axis, and the axes along which it is cut.
Costs = tuple[tuple[int, tuple[str, ...]], ...]

# The first, the last, and one that rotates.
_AT_LEAST = 3
_SHORT_AXIS = 8
_INDEX_BYTES = 8


def nbytes(costs: Costs, axes: dict[str, int], counts: dict[str, int]) -> int:
    total = sum(_INDEX_BYTES * count for axis, count in counts.items() if count < axes[axis])
    for size, cut in costs:
        for axis in cut:
            size *= counts.get(axis, axes[axis])
        total += size
    return total


@lru_cache(maxsize=1024)
def counts_within(costs: Costs, lengths: tuple[tuple[str, int], ...], row: str | None, budget: int) -> dict[str, int]:
    axes = dict(lengths)
    counts = {axis: min(length, _AT_LEAST) for axis, length in lengths}

    def grow(axis: str, count: int) -> bool:
        fits = counts[axis] < count <= axes[axis] and nbytes(costs, axes, counts | {axis: count}) <= budget
        counts[axis] = count if fits else counts[axis]
        return fits

    while nbytes(costs, axes, counts) > budget and max(counts.values(), default=1) > 1:
        counts[max(counts, key=counts.__getitem__)] -= 1
    for axis in sorted(axes, key=lambda axis: (axis != row, axes[axis])):
        if axis == row or axes[axis] <= _SHORT_AXIS:
            grow(axis, axes[axis])
    for share in (1, 4, 16):  # the axes grow in turn, by ever smaller shares
        growing = list(reversed(axes))
        while growing:
            growing = [axis for axis in growing if grow(axis, min(axes[axis], counts[axis] - counts[axis] // -share))]
    return counts
