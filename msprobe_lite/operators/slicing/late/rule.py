"""Defines what a late slicing rule is given, and what it returns."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from msprobe_lite.operators.schema import Arguments, Overload
from msprobe_lite.operators.slicing.arguments import BoundArguments

# The argument by which a slice of partial results is known. It is stored in recordings.
PARTIAL_RESULTS = "partial_results"
# A longer input is checked in a window of this many elements. Up to this length, a whole call is quick to check.
LONG_INPUT, WINDOW = 1 << 20, 1 << 13


class FinishedCall(NamedTuple):
    """A call that has run, and has left its inputs as they were."""

    op: Overload
    args: BoundArguments
    # The flattened results.
    outputs: Sequence[Any]
    rng: random.Random

    def start_of(self, length: int, count: int) -> int:
        """Choose where `count` adjacent indices begin: at one of the two ends, where kernels fail most, or anywhere."""
        last = max(length - count, 0)
        return self.rng.choice((0, last, last, *(self.rng.randint(0, last) for _ in range(2))))

    def window_of(self, length: int) -> slice:
        """Choose `WINDOW` adjacent indices below `length`."""
        start = self.start_of(length, WINDOW)
        return slice(start, min(start + WINDOW, length))


class LateSlice(NamedTuple):
    """One slice, with its tensors on the device."""

    # The arguments that differ from the call's. With `PARTIAL_RESULTS` among them, no tensor of the call is kept.
    arguments: Arguments
    # What the device gave, by position. None where the slice does not produce an output.
    outputs: Sequence[Any]
    # What reports call those outputs. One without a name is a part of the call's output at its position.
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class LateRule:
    """How to slice an operator's calls once they have run.

    Attributes:
        applies: Returns whether a call is long enough to need this rule. It reads shapes and host values only.
        slices: Yields the slices. It may wait for the device only if the operator itself has just done so.
        combine: The reference for a slice of partial results, from `bench_functions/partial_results.py`.
        overwrites: The arguments beside `out=` that the call may write, since it does not read them.
        cpu_drift: For an operator whose CPU kernel in torch adds all its terms in a row: given a slice's arguments,
            how many fp32 roundings of the result each term may cost there.
    """

    applies: Callable[[BoundArguments], bool]
    slices: Callable[[FinishedCall], Iterable[LateSlice]]
    combine: Callable[..., Any] | None = None
    overwrites: frozenset[str] = frozenset()
    cpu_drift: Callable[[Arguments], float] = lambda arguments: 0.0


def is_real(value: Any) -> bool:
    """Return whether it is a tensor of booleans, integers, or real numbers of at least 16 bits."""
    if not isinstance(value, Tensor) or value.is_complex():
        return False
    return value.element_size() > 1 or not value.is_floating_point()


def row_at(tensor: Tensor, dims: Sequence[int], position: int) -> Tensor:
    """Return the view along `dims` that has this position when the other dimensions are counted in row-major order."""
    for dim in reversed(range(tensor.dim())):
        if dim not in dims:
            position, index = divmod(position, tensor.shape[dim])
            tensor = tensor.select(dim, index)
    return tensor
