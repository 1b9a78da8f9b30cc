"""Finds the matrices that are multiplied for each output of a matmul."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from msprobe_lite.operators.schema import Arguments
from msprobe_lite.util import interrupts


class MatmulOperands(NamedTuple):
    """The operands of one output, which is `alpha * left @ right + beta * bias`."""

    left: Tensor
    right: Tensor
    bias: Tensor | None = None
    alpha: float = 1
    beta: float = 1

    @property
    def multiply_adds(self) -> int:
        """The number of multiplications that the matmul needs."""
        return self.left.numel() * self.right.shape[-1]


OperandsFn = Callable[[Arguments], list[MatmulOperands]]


def mm(arguments: Arguments, right: str = "mat2") -> list[MatmulOperands]:
    """Return the operands of a plain matmul of `self` and the argument named `right`."""
    return [MatmulOperands(arguments["self"], arguments[right])]


def addmm(arguments: Arguments, left: str = "mat1", right: str = "mat2") -> list[MatmulOperands]:
    """Return the operands of a matmul that is added to `self`."""
    beta = arguments.get("beta", 1)
    bias = arguments["self"] if beta else None
    return [MatmulOperands(arguments[left], arguments[right], bias, arguments.get("alpha", 1), beta)]


def linear(arguments: Arguments) -> list[MatmulOperands]:
    """Return the operands of a linear layer, whose weight is stored transposed."""
    return [MatmulOperands(arguments["input"], arguments["weight"].mT, arguments.get("bias"))]


def matmul_backward(arguments: Arguments) -> list[MatmulOperands]:
    """Return the operands of the two gradients of a matmul."""
    grad, left, right = arguments["grad"], arguments["self"], arguments["other"]
    of_left = MatmulOperands(grad, right.mT)
    if right.dim() > 2:
        return [of_left, MatmulOperands(left.mT, grad)]
    # A matrix gets the sum over the batch. `view` raises where that would need a copy.
    return [of_left, MatmulOperands(left.view(-1, left.shape[-1]).mT, grad.view(-1, grad.shape[-1]))]


def checked_operands(find: OperandsFn, arguments: Arguments) -> list[MatmulOperands]:
    """Return what `find` gives if those are real matrices of one dtype, or batches of them, and otherwise nothing."""
    try:
        found = find(arguments)
    except (KeyError, RuntimeError, IndexError) as error:
        if interrupts.is_from_signal_handler(error):
            raise
        return []
    matrices = [matrix for operands in found for matrix in (operands.left, operands.right)]
    are_real = all(each.dim() > 1 and each.is_floating_point() and each.element_size() > 1 for each in matrices)
    return found if are_real and all(each.numel() and each.dtype == matrices[0].dtype for each in matrices) else []
