"""Has the device write the minimum and maximum of tensors to slots, and remembers which memory each slot describes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from msprobe_lite.capture import devices
from msprobe_lite.capture.monitors.screen_support import DeviceDtype, ScreenSupport, magnitudes, write_min_max
from msprobe_lite.capture.snapshot.host_copy import HostCopy
from msprobe_lite.capture.torch_compat.state import storage_id

_SLOTS = 2048
_MAX_STORAGES = 20_000


class SlotBatch:
    """The slots of one buffer that are filled between two copies to the host."""

    __slots__ = ("copy", "device", "dtype", "non_finite", "sources", "used")

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.used = device, dtype, 0
        self.copy: HostCopy | None = None
        # By slot, the maximum of each one that has a NaN or an infinity of either sign. None until `read`.
        self.non_finite: dict[int, float] | None = None
        # By slot, the output that made its -inf. The monitor fills this in.
        self.sources: dict[int, Any] = {}

    def read(self) -> None:
        """Fill in `non_finite`. The device must have made the copy."""
        if (copy := self.copy) is not None:
            pairs = enumerate(zip(*copy.tolist(), strict=True))
            self.non_finite = {slot: high for slot, (low, high) in pairs if not -math.inf < low <= high < math.inf}
            self.copy = None


# Where the minimum and maximum of a tensor, or of a group of tensors, will be.
Slot = tuple[SlotBatch, int]


class _Buffer:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.values = torch.zeros(2, _SLOTS, device=device, dtype=dtype)
            self.minima, self.maxima = (row.unbind() for row in self.values.unbind())
        self.batch = SlotBatch(device, dtype)


class MinMaxBuffers:
    """One buffer for each device and dtype, which reductions write directly and one copy reads.

    The caller must disable dispatch modes.
    """

    def __init__(self, support: ScreenSupport) -> None:
        self._support = support
        self._buffers: dict[DeviceDtype, _Buffer] = {}
        # Those that this step may use. None where the screen is off.
        self._usable: dict[DeviceDtype, _Buffer | None] = {}
        self._copied: list[SlotBatch] = []

    @property
    def has_copies(self) -> bool:
        """Whether a full buffer has been copied, which `copy_to_host` has not returned yet."""
        return bool(self._copied)

    def reduce(self, tensors: list[Tensor]) -> Slot | None:
        """Launch the reduction of tensors that share a device and a dtype. Return None where the screen is off.

        In a group of several tensors that are not scalars, a -inf reads as +inf.
        """
        tensor = tensors[0]
        key = (tensor.device, tensor.dtype)
        buffer = self._usable.get(key) or self._buffer_for(key)
        if buffer is None:
            return None
        if len(tensors) > 1:
            return self.reduce([magnitudes(tensors) if any(map(Tensor.dim, tensors)) else torch.stack(tensors)])
        if buffer.batch.used == _SLOTS:
            self._copy(buffer)
        batch = buffer.batch
        index, batch.used = batch.used, batch.used + 1
        write_min_max(tensor, buffer.minima[index], buffer.maxima[index])
        return batch, index

    def is_finite_on_host(self, slot: Slot) -> bool:
        """Return whether a slot on the CPU that has just been written has neither a NaN nor +inf."""
        batch, index = slot
        return self._buffers[batch.device, batch.dtype].maxima[index].item() < math.inf

    def is_capturing_graph(self) -> bool:
        """Return whether a copy of the slots in use would become a part of the user's graph."""
        return any(devices.is_capturing_graph(each.batch.device) for each in self._buffers.values() if each.batch.used)

    def copy_to_host(self) -> list[SlotBatch]:
        """Queue the copies of all slots that are in use, and return their batches."""
        for buffer in self._buffers.values():
            if buffer.batch.used:
                self._copy(buffer)
        self._usable.clear()
        copied, self._copied = self._copied, []
        return copied

    def _buffer_for(self, key: DeviceDtype) -> _Buffer | None:
        if key not in self._usable:
            is_allowed = self._support.allows(*key)
            if is_allowed and key not in self._buffers:
                self._buffers[key] = _Buffer(*key)
            self._usable[key] = self._buffers[key] if is_allowed else None
        return self._usable[key]

    def _copy(self, buffer: _Buffer) -> None:
        batch = buffer.batch
        batch.copy = HostCopy(buffer.values, blocking=False)
        self._copied.append(batch)
        buffer.batch = SlotBatch(batch.device, batch.dtype)
        buffer.values.zero_()


class SlotIndex:
    """Remembers which slot describes the current values of a storage, or of a view of one."""

    def __init__(self) -> None:
        self._whole: dict[int, Slot] = {}
        self._views: dict[int, dict[tuple[Any, ...], Slot]] = {}
        # Each with its bytes. A weak reference lets the memory be freed, but keeps a new storage from getting the id.
        self._storages: dict[int, tuple[StorageWeakRef, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._storages)

    def find(self, tensor: Tensor, storage: int) -> Slot | None:
        """Return the slot that covers the tensor, if there is one. `storage` is the tensor's `storage_id`."""
        slot = self._whole.get(storage)
        if slot is not None and slot[0].dtype is tensor.dtype:
            return slot
        views = self._views.get(storage)
        return views.get(_view_key(tensor)) if views else None

    def add(self, tensors: list[Tensor], slot: Slot, existing: set[int] | None = None) -> None:
        """Record that the slot describes these tensors.

        For outputs, `existing` has the storages from before the call. A tensor in any other storage fills that storage.
        """
        if len(self._storages) >= _MAX_STORAGES:
            self.clear()
        for tensor in tensors:
            key = storage_id(tensor)
            if (entry := self._storages.get(key)) is None:
                storage = tensor.untyped_storage()
                entry = self._storages[key] = (StorageWeakRef(storage), storage.nbytes())
            if existing is not None and key not in existing:
                existing.add(key)  # two outputs may share one
                self._whole[key] = slot
            elif tensor.nbytes == entry[1] and tensor.is_contiguous():
                self._whole[key] = slot
            else:
                self._whole.pop(key, None)
                self._views.setdefault(key, {})[_view_key(tensor)] = slot

    def forget(self, storage: int) -> None:
        """Drop the slots of one storage, because it may have been written."""
        self._whole.pop(storage, None)
        self._views.pop(storage, None)

    def clear(self) -> None:
        """Drop the slots of all storages."""
        self._whole.clear()
        self._views.clear()
        self._storages.clear()


def _view_key(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key for the tensor's elements. A transpose has the same elements, so it gets the same key."""
    return tensor.dtype, tensor.storage_offset(), *sorted(zip(tensor.stride(), tensor.shape, strict=True))
