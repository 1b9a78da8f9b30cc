"""The records in which rules describe a correct output, for reproducers that run without a reference."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ExpectedLayout:
    """The shape and the dtype that an output must have. A dtype of None allows any."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None


@dataclass(frozen=True)
class GainLimits:
    """Limits on the error that all elements share, for a fault that stays within each element's bound."""

    # The reference, rounded to the output's dtype. Errors are measured from it.
    nearest: Tensor
    # Each has the weights with which the errors add up to a gain, and the largest gain that is correct.
    limits: list[tuple[Tensor, float]]
    # A gain counts only if it is also this many standard errors.
    sigmas: float


@dataclass(frozen=True)
class ExpectedValues:
    """The expected value of each element, and its allowed error. An infinite one lets the element be anything."""

    values: Tensor
    allowed: Tensor
    gain: GainLimits | None = None

    @classmethod
    def exactly(cls, values: Tensor) -> "ExpectedValues":
        """Return the record that allows no error."""
        return cls(values, torch.zeros(()))


@dataclass(frozen=True)
class ExpectedDraw:
    """How many elements of a Bernoulli draw or of dropout's output must be non-zero."""

    # Marks the elements that are counted.
    counted: Tensor
    count: float
    # How far the count may be off by chance.
    margin: float
    # For dropout: the values of the elements that are kept.
    kept: ExpectedValues | None = None
