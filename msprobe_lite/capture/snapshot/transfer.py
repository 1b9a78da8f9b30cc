"""Brings the gathered tensors of one slice to the host together, since each transfer costs more than its bytes."""

import ctypes
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.devices import has_events
from msprobe_lite.capture.snapshot.host_copy import HostCopy, have_same_bits
from msprobe_lite.operators.slicing.gather import GatherPlan, gather_dtype
from msprobe_lite.records.call import TensorSnapshot, stored_shape

# Each tensor starts at a multiple of this many bytes, as it would in memory of its own.
ALIGNMENT = 512


class Transfer:
    """A buffer on the device that gathers write into, and that is then copied to the host in one piece.

    Args:
        capacity: Its size in bytes.
        device: The device of all its tensors.

    Example:
        transfer = Transfer(1 << 16, x.device)
        copy = transfer.gather(x, plan_gather(x, {0: rows}), rows, storage=0)
        transfer.start()
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.device, self._capacity, self._used = device, capacity + -capacity % ALIGNMENT, 0
        # The buffer as each dtype: on the device until `start`, and then on the host. It travels as bytes, because a
        # copy of bools or floats may change the bits of another dtype's values.
        self._views = {torch.uint8: torch.empty(self._capacity, dtype=torch.uint8, device=device)}

    def has_room(self, nbytes: int) -> bool:
        """Return whether a tensor of this size still fits."""
        return self._used + nbytes <= self._capacity

    def gather(self, tensor: Tensor, plan: GatherPlan, index: Tensor, storage: int) -> "TransferredCopy":
        """Gather from a tensor into the buffer. Autograd must be off, because it refuses `out=`."""
        dtype = gather_dtype(tensor.dtype)
        copy = TransferredCopy(self, self._used, tensor, plan, storage)
        out = self.memory(dtype).as_strided(*plan.selected, self._used // dtype.itemsize)
        plan.select(tensor if dtype == tensor.dtype else tensor.view(dtype), index, out)
        self._used += copy.nbytes + -copy.nbytes % ALIGNMENT
        return copy

    def start(self) -> None:
        """Queue the copy to the host, and release the device's memory."""
        if self.device.type != "cpu":
            used = self._views[torch.uint8][: self._used]
            self._views = {torch.uint8: used.to("cpu", non_blocking=has_events(self.device))}

    def memory(self, dtype: torch.dtype) -> Tensor:
        """Return the buffer as a flat tensor of a dtype."""
        if (view := self._views.get(dtype)) is None:
            view = self._views[dtype] = self._views[torch.uint8].view(dtype)
        return view


class TransferredCopy(HostCopy):
    """The copy of one gathered tensor, which lies in a `Transfer` from the byte `start` on."""

    def __init__(self, transfer: Transfer, start: int, source: Tensor, plan: GatherPlan, storage: int) -> None:
        self._transfer, self._start, self._plan, self._storage = transfer, start, plan, storage
        self._dtype, self._requires_grad = source.dtype, source.requires_grad

    @property
    def nbytes(self) -> int:
        """The size of the copy."""
        return self._plan.numel * self._dtype.itemsize

    def has_same_bits(self, other: Any) -> bool:
        """Return whether the other is a copy with the same shape, dtype and bits."""
        if isinstance(other, TransferredCopy) and (self._plan, self._dtype) == (other._plan, other._dtype):
            return self._bytes() == other._bytes()
        return isinstance(other, HostCopy) and have_same_bits(self.snapshot, other.snapshot)

    @cached_property
    def snapshot(self) -> TensorSnapshot:
        """The values in row-major order, in memory of their own, with the layout that the gather gave them."""
        shape, strides, transfer = self._plan.shape, self._plan.strides, self._transfer
        stored = stored_shape(shape, strides) if 0 in strides else shape
        view = transfer.memory(self._dtype).as_strided(stored, strides, self._start // self._dtype.itemsize)
        values = view.clone(memory_format=torch.contiguous_format)
        return TensorSnapshot(
            values, shape, strides, 0, self._storage, transfer.device.type, requires_grad=self._requires_grad
        )

    def _bytes(self) -> bytes:
        return ctypes.string_at(self._transfer.memory(torch.uint8).data_ptr() + self._start, self.nbytes)
