"""Describes the outputs that have more than one correct value: tied indices, matrix factors and random draws."""

from dataclasses import dataclass
from enum import Enum, auto

# The deterministic operator that does the rest of a dropout once its mask is known.
DROPOUT_SCALING = "aten.native_dropout_backward.default"


@dataclass(frozen=True, kw_only=True)
class IndexTies:
    """An output of indices into `self`, in which any of several equal elements may be chosen."""

    # The position of the indices among the outputs.
    output: int = 1
    # For pooling: the indices run over this many last dimensions. With 0, they run along `dim`.
    spatial_dims: int = 0
    # No index may occur twice in a row of the output.
    unique: bool = False
    # No index may point past its own position, as in `cummax`.
    cumulative: bool = False
    # The values may tie too: any of the most frequent ones is correct.
    most_frequent: bool = False
    # With `sorted=False`, the results may come in any order.
    may_be_unsorted: bool = False


class FactorForm(Enum):
    """How the factors of a matrix are multiplied to give it back."""

    SVD = auto()
    EIGH = auto()
    EIG = auto()
    LU = auto()
    # L and U share one matrix, and the permutation is a list of pivots.
    PACKED_LU = auto()


@dataclass(frozen=True)
class Factorization:
    """A factorization in which the signs, order, basis or pivots of some outputs are the device's choice."""

    form: FactorForm
    # The positions of those outputs. The others get the usual bound.
    free_outputs: tuple[int, ...]


class Distribution(Enum):
    """The distribution from which a random operator draws. Its parameters are the call's arguments."""

    NORMAL = auto()
    UNIFORM = auto()
    EXPONENTIAL = auto()
    LOG_NORMAL = auto()
    GAMMA = auto()
    CAUCHY = auto()
    # Each row of the output is one draw, whose elements add up to 1.
    DIRICHLET = auto()
    INTEGERS = auto()
    # As INTEGERS, but the upper limit defaults to that of the dtype.
    INTEGERS_OF_DTYPE = auto()
    POISSON = auto()
    GEOMETRIC = auto()
    BINOMIAL = auto()
    BERNOULLI = auto()
    PERMUTATION = auto()
    MULTINOMIAL = auto()
    # Output 1 is a mask that keeps each element with probability 1 - p, and output 0 is the scaled input.
    DROPOUT = auto()


@dataclass(frozen=True)
class Draw:
    """The random numbers that an operator returns."""

    distribution: Distribution
    # Whether capture keeps a part of each draw, to test that the next one does not repeat it.
    tracked: bool = False
