"""The two factors of each output of a matrix product."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from msprobe_lite.operators.names import family, is_foreach
from msprobe_lite.util import interrupts


class Factors(NamedTuple):
    """The output is `alpha * left @ right + beta * term`."""

    left: Tensor
    right: Tensor
    term: Tensor | None = None
    alpha: float = 1
    beta: float = 1

    @property
    def work(self) -> int:
        return self.left.numel() * self.right.shape[-1]


Arguments = dict[str, Any]


def _added_to(left: str, right: str) -> Callable[[Arguments], list[Factors]]:
    def factors(given: Arguments) -> list[Factors]:
        beta = given.get("beta", 1)
        return [Factors(given[left], given[right], given["self"] if beta else None, given.get("alpha", 1), beta)]

    return factors


def _linear(given: Arguments) -> list[Factors]:
    return [Factors(given["input"], given["weight"].mT, given.get("bias"))]


def _gradients(given: Arguments) -> list[Factors]:
    grad, left, right = given["grad"], given["self"], given["other"]
    if right.dim() > 2:
        return [Factors(grad, right.mT), Factors(left.mT, grad)]
    # A matrix gets the sum over the batch. `view` refuses where that would take a copy.
    return [Factors(grad, right.mT), Factors(left.view(-1, left.shape[-1]).mT, grad.view(-1, grad.shape[-1]))]


_PRODUCTS: dict[str, Callable[[Arguments], list[Factors]]] = {
    "mm": lambda given: [Factors(given["self"], given["mat2"])],
    "bmm": lambda given: [Factors(given["self"], given["mat2"])],
    "matmul": lambda given: [Factors(given["self"], given["other"])],
    "addmm": _added_to("mat1", "mat2"),
    "baddbmm": _added_to("batch1", "batch2"),
    "linear": _linear,
    "npu::npu_linear": _linear,
    "matmul_backward": _gradients,
}


def factors_of(op: str, arguments: Arguments) -> list[Factors]:
    """By output. Empty for anything but a product of real matrices, or of batches of them."""
    if is_foreach(op):
        return []
    try:
        found = _PRODUCTS[family(op)](arguments)
    except (KeyError, RuntimeError, IndexError) as error:
        if interrupts.is_users(error):
            raise
        return []
    matrices = [matrix for factors in found for matrix in factors[:2]]
    fit = all(each.dim() > 1 and each.is_floating_point() and each.element_size() > 1 for each in matrices)
    return found if fit and all(each.numel() and each.dtype == matrices[0].dtype for each in matrices) else []
