"""One tensor on its way to the host."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.devices import has_events
from msprobe_lite.records.call import Snapshot, stored_shape


class Unrecordable(Exception):
    """The call holds something that a record cannot carry."""


class Staged:
    """Unless it `waits`, the copy is only queued, and `snapshot` must not be read until the device has got that far."""

    def __init__(self, tensor: Tensor, storage: int = 0, *, waits: bool = True) -> None:
        shape, strides, device = tuple(tensor.shape), tensor.stride(), tensor.device
        self._conj, self._neg = tensor.is_conj(), tensor.is_neg()
        self._layout = (shape, strides, int(tensor.storage_offset()), storage, device.type)
        self._requires_grad = tensor.requires_grad
        source = tensor.detach() if self._requires_grad else tensor
        if tensor._is_zerotensor():
            source = torch.zeros(stored_shape(shape, strides), dtype=tensor.dtype, device="cpu")
        elif 0 in strides:
            source = source.as_strided(stored_shape(shape, strides), strides)
        # Copies between devices do not always honour these two bits, so they are taken off here and applied later.
        source = source.conj() if self._conj else source
        source = source._neg_view() if self._neg else source
        self._order: list[int] = []
        self._is_pinned = not (waits or source.is_cpu) and has_events(device)
        # Values, never bytes: an NPU may keep a tensor in a padded, tiled format of its own.
        if source.is_cpu:
            self._values = source.clone(memory_format=torch.contiguous_format)
        elif not self._is_pinned:
            self._values = source.cpu()
        else:
            if not source.is_contiguous():  # an NPU would wait for the copy
                self._order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
                source = source.permute(self._order).contiguous()
            self._values = source.to("cpu", non_blocking=True)
        if type(self._values).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Unrecordable(f"a record cannot carry its {type(tensor).__name__}")

    @property
    def nbytes(self) -> int:
        return self._values.numel() * self._values.element_size()

    def numbers(self) -> Any:
        """Of a contiguous tensor."""
        return self._values.tolist()

    def has_same_bits(self, other: "Staged") -> bool:
        one, two = self._values, other._values
        if (self._layout[0], one.shape, one.dtype) != (other._layout[0], two.shape, two.dtype):
            return False
        if self._order != other._order:
            one, two = self.snapshot.values, other.snapshot.values
        return not one.numel() or torch.equal(_bytes_of(one), _bytes_of(two))

    @cached_property
    def snapshot(self) -> Snapshot:
        values = self._values
        if self._order:
            values = values.permute([self._order.index(axis) for axis in range(len(self._order))])
        # Pinned memory is scarce, and a frame may wait long for its server.
        if self._is_pinned or self._conj or self._neg or not values.is_contiguous():
            values = values.clone(memory_format=torch.contiguous_format)
        values = values.conj_physical_() if self._conj else values
        values = values.neg_() if self._neg else values
        return Snapshot(values, *self._layout, self._conj, self._neg, self._requires_grad)


def _bytes_of(values: Tensor) -> Tensor:
    flat = values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8)
    return flat.view(torch.int64) if len(flat) % 8 == 0 else flat
