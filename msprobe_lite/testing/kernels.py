"""Wrong kernels. Each is given the right one, then the call's arguments."""

from collections.abc import Callable

from torch import Tensor

Kernel = Callable[..., Tensor]


def constant_at_bends(right: Kernel, grad: Tensor, input: Tensor) -> Tensor:
    return right(grad, input).masked_fill(input == -3, 0).masked_fill(input == 3, 1)
