"""Has the device write the minimum and maximum of tensors, and remembers which memory each pair describes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from msprobe_lite.capture import devices
from msprobe_lite.capture.screening import Screening, magnitudes, write_extremes
from msprobe_lite.capture.staging import Staged

_SLOTS = 2048
_MOST_STORAGES = 20_000
storage_id: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


class Batch:
    """The slots of one buffer between two copies to the host."""

    __slots__ = ("copy", "kind", "non_finite", "sources", "used")

    def __init__(self, kind: tuple[torch.device, torch.dtype]) -> None:
        self.kind, self.used = kind, 0
        self.copy: Staged | None = None
        # By slot, the minimum and maximum of those that are not finite. None until the copy has been read.
        self.non_finite: dict[int, tuple[float, float]] | None = None
        # By slot, the call that made its -inf.
        self.sources: dict[int, Any] = {}

    def read(self) -> None:
        if (copy := self.copy) is not None:
            pairs = enumerate(zip(*copy.numbers(), strict=True))
            self.non_finite = {
                slot: (low, high) for slot, (low, high) in pairs if not -math.inf < low <= high < math.inf
            }
            self.copy = None


# Where the minimum and maximum of a tensor, or of a group of tensors, will be.
Slot = tuple[Batch, int]


class _Buffer:
    def __init__(self, kind: tuple[torch.device, torch.dtype]) -> None:
        with torch.inference_mode(False):
            self.values = torch.zeros(2, _SLOTS, device=kind[0], dtype=kind[1])
            self.lowest, self.highest = (row.unbind() for row in self.values.unbind())
        self.batch = Batch(kind)


class Extremes:
    """Each pair goes straight into one buffer, which is read in one copy. Its caller hides it from modes."""

    def __init__(self, screening: Screening) -> None:
        self._screening = screening
        self._buffers: dict[tuple[torch.device, torch.dtype], _Buffer] = {}
        # Those that this step may use. None where the screen is off.
        self._open: dict[tuple[torch.device, torch.dtype], _Buffer | None] = {}
        self._copied: list[Batch] = []

    @property
    def has_copies(self) -> bool:
        return bool(self._copied)

    def of(self, tensor: Tensor) -> Slot | None:
        """Launches the reduction. Returns None if the screen is off for the tensor's device and dtype."""
        kind = (tensor.device, tensor.dtype)
        buffer = self._open.get(kind) or self._buffer(kind)
        if buffer is None:
            return None
        if buffer.batch.used == _SLOTS:
            self._copy(buffer)
        batch = buffer.batch
        slot, batch.used = batch.used, batch.used + 1
        write_extremes(tensor, buffer.lowest[slot], buffer.highest[slot])
        return batch, slot

    def of_group(self, tensors: list[Tensor]) -> Slot | None:
        """The tensors share a device and a dtype. Unless they are scalars, a -inf among them reads as +inf."""
        first = tensors[0]
        if len(tensors) == 1:
            return self.of(first)
        if self._buffer((first.device, first.dtype)) is None:
            return None
        return self.of(magnitudes(tensors) if any(map(Tensor.dim, tensors)) else torch.stack(tensors))

    def is_finite_on_host(self, slot: Slot) -> bool:
        """Reads a slot of the CPU at once, right after it was written."""
        batch, index = slot
        return self._buffers[batch.kind].highest[index].item() < math.inf

    def is_capturing_graph(self) -> bool:
        return any(devices.is_capturing_graph(kind[0]) for kind, buffer in self._buffers.items() if buffer.batch.used)

    def copies(self) -> list[Batch]:
        """Queues the copies of all slots that are in use, and returns their batches."""
        for buffer in self._buffers.values():
            if buffer.batch.used:
                self._copy(buffer)
        self._open.clear()
        copied, self._copied = self._copied, []
        return copied

    def _buffer(self, kind: tuple[torch.device, torch.dtype]) -> _Buffer | None:
        if kind not in self._open:
            is_allowed = self._screening.allows(*kind)
            if is_allowed and kind not in self._buffers:
                self._buffers[kind] = _Buffer(kind)
            self._open[kind] = self._buffers[kind] if is_allowed else None
        return self._open[kind]

    def _copy(self, buffer: _Buffer) -> None:
        batch = buffer.batch
        batch.copy = Staged(buffer.values, waits=False)
        self._copied.append(batch)
        buffer.batch = Batch(batch.kind)
        buffer.values.zero_()


class Contents:
    """Remembers which slot describes the present values of a storage, or of a view of one."""

    def __init__(self) -> None:
        self._whole: dict[int, Slot] = {}
        self._views: dict[int, dict[tuple[Any, ...], Slot]] = {}
        # With each one's bytes. A weak reference frees the memory, but keeps a new storage from getting the address.
        self._anchors: dict[int, tuple[StorageWeakRef, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._anchors)

    def find(self, tensor: Tensor, storage: int) -> Slot | None:
        slot = self._whole.get(storage)
        if slot is not None and slot[0].kind[1] is tensor.dtype:
            return slot
        views = self._views.get(storage)
        return views.get(_view_of(tensor)) if views else None

    def note(self, tensors: list[Tensor], slot: Slot, older: set[int] | None = None) -> None:
        """`older` has the storages that existed before the call. A tensor in any other fills its storage."""
        if len(self._anchors) >= _MOST_STORAGES:
            self.clear()
        for tensor in tensors:
            address = storage_id(tensor)
            if (anchor := self._anchors.get(address)) is None:
                storage = tensor.untyped_storage()
                anchor = self._anchors[address] = (StorageWeakRef(storage), storage.nbytes())
            if older is not None and address not in older:
                older.add(address)  # two outputs may share one
                self._whole[address] = slot
            elif tensor.nbytes == anchor[1] and tensor.is_contiguous():
                self._whole[address] = slot
            else:
                self._whole.pop(address, None)
                self._views.setdefault(address, {})[_view_of(tensor)] = slot

    def forget(self, storage: int) -> None:
        self._whole.pop(storage, None)
        self._views.pop(storage, None)

    def clear(self) -> None:
        self._whole.clear()
        self._views.clear()
        self._anchors.clear()


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    """A transpose has the same elements, so it gets the same key."""
    return tensor.dtype, tensor.storage_offset(), *sorted(zip(tensor.stride(), tensor.shape, strict=True))
