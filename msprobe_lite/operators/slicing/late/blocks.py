"""Divides long tensors into blocks, and has the device reduce each block."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.gather import memory_order, without_broadcast
from msprobe_lite.operators.slicing.late.rule import PARTIAL_RESULTS

# The device works on this many elements at a time, which limits the size of its temporary tensors.
_CHUNK = 1 << 23
_MIN_BLOCK = 1 << 11


class BlockView:
    """Tensors of one shape, divided alike into blocks. There are about as many blocks as elements in a block.

    The last block also has the elements that are left over. The blocks of a vector are in its order.

    Attributes:
        count: The number of blocks.
    """

    def __init__(self, *tensors: Tensor) -> None:
        first, order = tensors[0], memory_order(tensors[0])
        views = [tensor.permute(order) for tensor in tensors]
        if all(view.is_contiguous() for view in views):
            self._tensors = [view.view(-1) for view in views]
        else:
            longest = max(range(first.dim()), key=first.size)
            self._tensors = [tensor.movedim(longest, 0) for tensor in tensors]
        self._terms, length = first.numel(), len(self._tensors[0])
        width = self._terms // length
        # A block is this many indices of the first dimension.
        self._rows = max(1, max(_MIN_BLOCK, 1 << math.isqrt(self._terms).bit_length()) // width)
        self._block, self.count = self._rows * width, max(1, length // self._rows)

    def block(self, number: int) -> list[Tensor]:
        """Return one block of each tensor, as a vector."""
        stop = None if number == self.count - 1 else (number + 1) * self._rows
        return [tensor[number * self._rows : stop].reshape(-1) for tensor in self._tensors]

    def ends(self) -> Tensor:
        """Return the last element of each block of a vector."""
        (vector,) = self._tensors
        return torch.cat([vector[self._rows - 1 :: self._rows][: self.count - 1], vector[-1:]])

    def reduce(self, function: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
        """Return the results for all blocks. `function` reduces the rows of a matrix of blocks for each tensor."""
        even = self.count if self.count * self._block == self._terms else self.count - 1
        step, parts = max(1, _CHUNK // self._block), []
        for start in range(0, even, step):
            rows = slice(start * self._rows, min(start + step, even) * self._rows)
            parts.append(function(*(tensor[rows].reshape(-1, self._block) for tensor in self._tensors)))
        if even < self.count:
            parts.append(function(*(block[None] for block in self.block(even))))
        return [torch.cat(results) if len(results) > 1 else results[0] for results in zip(*parts, strict=True)]

    def as_arguments(self, results: Sequence[Tensor]) -> Arguments:
        """Return the arguments of a slice of partial results."""
        return {PARTIAL_RESULTS: list(results), "block": self._block, "terms": self._terms}


def partial_counts(tensor: Tensor, condition: Callable[[Tensor], Tensor]) -> Arguments:
    """Return the arguments of a slice that counts the elements for which the condition holds."""
    blocks = BlockView(tensor)
    return blocks.as_arguments(blocks.reduce(lambda rows: [condition(rows).sum(1, dtype=torch.int32)]))


def count_where(tensor: Tensor, condition: Callable[[Tensor], Tensor] = Tensor.bool) -> Tensor:
    """Return, on the device, for how many elements the condition holds. By default these are all but the zeros."""
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.int64)
    stored = without_broadcast(tensor)
    total: Tensor = partial_counts(stored, condition)[PARTIAL_RESULTS][0].sum()
    return total * (tensor.numel() // stored.numel())
