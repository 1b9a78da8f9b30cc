"""Reads many small results from the checking device in one transfer, since each transfer waits for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class BatchedRead:
    """Collects scalars and short vectors, and copies them all to the host when the first is needed.

    A tensor on the CPU needs no transfer, so it is read by itself.
    """

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._values: list[Any] = []

    def defer(self, tensor: Tensor) -> Callable[[], Any]:
        """Add a tensor to the batch, and return a function that gives it as a number or a list."""
        if tensor.is_cpu:
            return tensor.tolist
        position = len(self._tensors)
        self._tensors.append(tensor)
        return lambda: self._read()[position]

    def defer_optional(self, compute: Callable[[Tensor], Tensor], values: Tensor) -> Callable[[], Any]:
        """Defer `compute(values)`, which may never be read. On the CPU, it is computed only when it is read."""
        return (lambda: compute(values).tolist()) if values.is_cpu else self.defer(compute(values))

    def defer_differs(self, one: Tensor, other: Tensor) -> Callable[[], bool]:
        """Defer whether two tensors of one shape differ in any element. NaN differs from everything."""
        if one.is_cpu and one.dtype == other.dtype:
            return lambda: not torch.equal(one, other)
        return self.defer((one != other).any())

    def _read(self) -> list[Any]:
        if unread := self._tensors[len(self._values) :]:
            flat = torch.cat([tensor.double().reshape(-1) for tensor in unread]).cpu()
            copies = flat.split([tensor.numel() for tensor in unread])
            self._values += [copy.view(tensor.shape).tolist() for copy, tensor in zip(copies, unread, strict=True)]
        return self._values
