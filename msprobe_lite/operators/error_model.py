"""Describes how much rounding error a correct kernel may have. docs/verdict.md derives each term of the bound."""

from dataclasses import dataclass, replace
from enum import Enum, auto

# The fp32 roundings that a kernel's own arithmetic may make: in general, and in a single addition or multiplication.
WORKING_ROUNDINGS = 32
BASIC_ROUNDINGS = 4


class Reduction(Enum):
    """How to estimate the number of terms that are summed for one output element."""

    # From how much smaller the outputs are than the inputs. This serves any operator.
    FROM_SHAPES = auto()
    MATMUL = auto()
    CONVOLUTION = auto()
    # One term for each element of the second input, as in `nll_loss`.
    PER_TARGET = auto()
    # Every output depends on sums as long as those of the smallest output.
    SHARED_STATISTICS = auto()


@dataclass(frozen=True, kw_only=True)
class ErrorModel:
    """The terms of the error bound that apply to an operator.

    The default suits an operator of which nothing is known. A model that is wider in any term must give its `reason`.
    """

    roundings: int = WORKING_ROUNDINGS
    # Whether an element's bound grows with the largest element of its row. False where nothing cancels inside.
    row_envelope: bool = True
    # Whether one IEEE operation gives the result, so that always rounding to one side is suspect even in fp32.
    rounds_once: bool = False
    # Whether an in-place call is checked on the term that it adds, and not on the sum.
    updates_in_place: bool = False

    # These widen the bound.
    reduction: Reduction = Reduction.FROM_SHAPES
    # Whether a long sum may be joined from partial totals that are rounded to 16 bits.
    partial_sums: bool = False
    # Whether the running total is kept in the output, and so is rounded once for each contribution.
    accumulates_in_output: bool = False
    # Whether the terms of its sum are rounded to the 16 bits of the output, whatever the dtypes of the inputs.
    rounds_terms: bool = False
    optimizer: bool = False
    underflows_in_fp16: bool = False
    # How many times a value may be rounded to the call's 16-bit dtype before it is quantised to an integer.
    roundings_before_quantizing: int = 0
    reason: str = ""


def combined(first: ErrorModel, second: ErrorModel) -> ErrorModel:
    """Return the model that has every setting in which either of the two differs from the default."""
    default = vars(ErrorModel())
    settings = {name: value for name, value in vars(second).items() if value != default[name]}
    settings["reason"] = f"{first.reason} {second.reason}".strip()
    return replace(first, **settings)


# Tighter than the default.
NO_CANCELLATION = ErrorModel(row_envelope=False)
# A device may compute a quotient or a root from an approximate reciprocal, so these keep the default roundings.
QUOTIENT_OR_ROOT = replace(NO_CANCELLATION, rounds_once=True)
BASIC_ARITHMETIC = replace(QUOTIENT_OR_ROOT, roundings=BASIC_ROUNDINGS)
UPDATE = replace(NO_CANCELLATION, updates_in_place=True)
ONE_TERM_PER_TARGET = ErrorModel(
    reduction=Reduction.PER_TARGET,
    reason="The loss adds up one score for each target, however many classes there are.",
)

# Wider than the default.
OPTIMIZER_STEP = replace(
    UPDATE,
    optimizer=True,
    reason="Computing 1 - beta loses digits, and the weight may be stored after its decay and again after its step.",
)
MATMUL = ErrorModel(
    reduction=Reduction.MATMUL,
    reason="A kernel may split the inner dimension among blocks, and round each block's total to 16 bits.",
)
CONVOLUTION = replace(MATMUL, reduction=Reduction.CONVOLUTION)
SCATTER_ADD = ErrorModel(
    accumulates_in_output=True,
    reason="Devices add the contributions up in the output itself, in any order, and round after each.",
)
GRADIENT_SUM = ErrorModel(
    partial_sums=True,
    reason="A gradient that is summed over many rows may be joined from 16-bit totals of blocks, and of threads.",
)
SCATTERED_GRADIENT = combined(SCATTER_ADD, GRADIENT_SUM)
CONVOLUTION_GRADIENT = combined(CONVOLUTION, GRADIENT_SUM)
SUM_OF_RANKS = combined(
    MATMUL,
    ErrorModel(
        partial_sums=True,
        rounds_terms=True,
        reason="Each rank rounds its product to 16 bits, and so does each step of their sum.",
    ),
)
BATCH_NORM_GRADIENT = combined(
    GRADIENT_SUM,
    ErrorModel(
        reduction=Reduction.SHARED_STATISTICS,
        reason="The input's gradient is computed from the same sums over a channel as the weight's gradient.",
    ),
)
ATTENTION = ErrorModel(
    underflows_in_fp16=True,
    reason="The attention weights and their gradients are intermediates, which are often subnormal in fp16.",
)
ATTENTION_GRADIENT = combined(ATTENTION, GRADIENT_SUM)
QUANTIZED_NORM = ErrorModel(
    roundings_before_quantizing=3,
    reason="The sum, its normalised value and the product with the weight may each be rounded to 16 bits.",
)
