"""Defines what capture hands to the comparison for work of many kernels, which the training host runs again."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# The tensors that a run has produced, by label.
Outputs = dict[str, Tensor]
# A perturbation is this many times the rounding that it stands for, so that it also crosses nearby kinks and ties.
PERTURBATION_FACTOR = 4
# Relative to the epsilon. A kernel in fp32 rounds many times, as in a sum. One in 16 bits rounds only its result.
_ROUNDING_IN_16_BITS, _ROUNDING_IN_32_BITS = 0.5, 32.0


@dataclass(frozen=True)
class ShadowRuns:
    """Other runs of the same work on the same inputs. All but the first are made only when they are needed."""

    # What ran them, for messages, as in "eager code".
    name: str
    # In the dtypes of the work itself.
    native: Outputs
    # In a wider dtype, where there is one.
    wide: Callable[[], Outputs]
    # Like `wide`, with each result moved by up to `perturbation_size`. Takes a seed, and 1 or -1 for the direction.
    perturbed: Callable[[int, int], Outputs]
    # For outputs that are lists of elements: takes a label and a position, and returns the index in the real tensor.
    index_of: Callable[[str, int], tuple[int, ...]] | None = None


def perturbation_size(epsilon: float) -> float:
    """Return by how much, at most, a perturbed run changes a result whose dtype has this epsilon. It is relative."""
    return PERTURBATION_FACTOR * epsilon * (_ROUNDING_IN_16_BITS if epsilon > 1e-6 else _ROUNDING_IN_32_BITS)
