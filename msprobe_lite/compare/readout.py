"""Brings many small results from the judging device in one transfer, since each transfer waits for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Readout:
    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._values: list[Any] = []

    def later(self, tensor: Tensor) -> Callable[[], Any]:
        """For a number or a vector. The first answer that is asked for brings all."""
        position = len(self._tensors)
        self._tensors.append(tensor)
        return lambda: self._read()[position]

    def _read(self) -> list[Any]:
        unread = self._tensors[len(self._values) :]
        if all(tensor.is_cpu for tensor in unread):
            self._values += [tensor.tolist() for tensor in unread]
        else:
            joined = torch.cat([tensor.double().reshape(-1) for tensor in unread]).cpu()
            parts = joined.split([tensor.numel() for tensor in unread])
            self._values += [part.view(tensor.shape).tolist() for part, tensor in zip(parts, unread, strict=True)]
        return self._values
