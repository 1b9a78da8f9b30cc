"""Copies one tensor from its device to the host."""

import ctypes
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.devices import has_events
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.slicing.memory import is_freed as is_freed
from msprobe_lite.records.call import TensorSnapshot, stored_shape
from msprobe_lite.records.tree import map_leaves

_MAX_BYTES_COMPARED_IN_PYTHON = 1 << 18


class HostCopy:
    """A copy of one tensor on the host, which the device may still be making.

    Args:
        tensor: A strided tensor. An expanded axis is copied once.
        storage: The number that tells which tensors of a call share a storage.
        blocking: If False, the copy is only queued, and must not be read until the device has made it.
    """

    def __init__(self, tensor: Tensor, storage: int = 0, *, blocking: bool = True) -> None:
        shape, strides, device = tuple(tensor.shape), tensor.stride(), tensor.device
        self._conj, self._neg = tensor.is_conj(), tensor.is_neg()
        self._layout = (shape, strides, int(tensor.storage_offset()), storage, device.type)
        self._requires_grad = tensor.requires_grad
        source = tensor.detach() if self._requires_grad else tensor
        if tensor._is_zerotensor():
            source = torch.zeros(stored_shape(shape, strides), dtype=tensor.dtype, device="cpu")
        elif 0 in strides:
            source = source.as_strided(stored_shape(shape, strides), strides)
        # A copy between devices may ignore these two bits, so they are cleared here and applied in `snapshot`.
        source = source.conj() if self._conj else source
        source = source._neg_view() if self._neg else source
        # The permutation of the axes in the copy. Empty if there is none.
        self._order: list[int] = []
        self._is_pinned = not (blocking or source.is_cpu) and has_events(device)
        # Copy values, never raw bytes: an NPU may keep a tensor in a padded, tiled format of its own.
        if source.is_cpu:
            self._values = source.clone(memory_format=torch.contiguous_format)
        elif not self._is_pinned:
            self._values = source.cpu()
        else:
            if not source.is_contiguous():  # an NPU would block on the copy
                self._order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
                source = source.permute(self._order).contiguous()
            self._values = source.to("cpu", non_blocking=True)
        if type(self._values).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise NotCapturable(f"its {type(tensor).__name__} cannot be captured")

    @property
    def nbytes(self) -> int:
        """The size of the copy."""
        return self._values.numel() * self._values.element_size()

    def tolist(self) -> Any:
        """Return the values as Python numbers. The tensor must have been contiguous."""
        return self._values.tolist()

    def has_same_bits(self, other: Any) -> bool:
        """Return whether the other is a copy with the same shape, dtype and bits."""
        if type(other) is not HostCopy:
            return isinstance(other, HostCopy) and have_same_bits(self.snapshot, other.snapshot)
        one, two = self._values, other._values
        if (self._layout[0], one.shape, one.dtype) != (other._layout[0], two.shape, two.dtype):
            return False
        if self._order != other._order:
            one, two = self.snapshot.values, other.snapshot.values
        return _is_same_memory(one, two)

    @cached_property
    def snapshot(self) -> TensorSnapshot:
        """The values in row-major order, with the layout that the tensor had on its device."""
        values = self._values
        if self._order:
            values = values.permute([self._order.index(axis) for axis in range(len(self._order))])
        # Pinned memory is scarce, and a call may wait a long time for the server.
        if self._is_pinned or self._conj or self._neg or not values.is_contiguous():
            values = values.clone(memory_format=torch.contiguous_format)
        values = values.conj_physical_() if self._conj else values
        values = values.neg_() if self._neg else values
        return TensorSnapshot(values, *self._layout, self._conj, self._neg, self._requires_grad)


def have_same_bits(one: TensorSnapshot, other: TensorSnapshot) -> bool:
    """Return whether two snapshots have the same shape, dtype and bits."""
    is_alike = (one.shape, one.values.shape, one.dtype) == (other.shape, other.values.shape, other.dtype)
    return is_alike and _is_same_memory(one.values, other.values)


def snapshot_of(tensor: Tensor) -> TensorSnapshot:
    """Copy a tensor to the host, and wait for the copy."""
    return HostCopy(tensor).snapshot


def resolve_copies(values: Any) -> Any:
    """Return the nested values with each `HostCopy` replaced by its snapshot."""
    return map_leaves(lambda value: value.snapshot if isinstance(value, HostCopy) else value, values)


def stored_bytes(tensor: Tensor) -> int:
    """Return the size that a copy of the tensor would have, or 0 if it is sparse or nested."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    strides = tensor.stride()
    count = torch.Size(stored_shape(tensor.shape, strides)).numel() if 0 in strides else tensor.numel()
    return count * tensor.element_size()


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    """Compare two host tensors of one shape and dtype. Every call into torch would hand the GIL over."""
    if not (nbytes := one.numel() * one.element_size()):
        return True
    if nbytes <= _MAX_BYTES_COMPARED_IN_PYTHON and one.is_contiguous() and other.is_contiguous():
        return ctypes.string_at(one.data_ptr(), nbytes) == ctypes.string_at(other.data_ptr(), nbytes)
    return torch.equal(_as_bits(one), _as_bits(other))


def _as_bits(values: Tensor) -> Tensor:
    """Return the memory as a flat tensor of integers, 64 bits wide if possible since those compare faster."""
    flat = values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8)
    return flat.view(torch.int64) if len(flat) % 8 == 0 else flat
