"""Copies tensors on their device, and keeps a shadow run from taking the memory that the user's run needs."""

import weakref
from collections.abc import Sequence
from itertools import compress
from typing import ClassVar

import psutil
import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot.host_copy import stored_bytes
from msprobe_lite.capture.torch_compat.state import storage_id
from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.call import storage_span

# This share of a device's memory is left free.
_RESERVE = 0.1
# Copies that wait for a backward pass may take this share of it. The run's own peak is still to come.
_KEPT_SHARE = 0.02
# The free memory is asked for again after so many bytes.
_BYTES_BETWEEN_QUERIES = 64 << 20
# A tensor with wider gaps than this is copied without them.
_MAX_SPAN_PER_ELEMENT = 4
_WIDENED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class NoMemory(NotCapturable):
    """A shadow run does not fit beside the user's run."""

    def __init__(self) -> None:
        super().__init__("a second run of it does not fit in the device's memory; use a smaller batch")


def spare_bytes(device: torch.device) -> int:
    """Return how much memory a shadow run may still take on a device."""
    backend = device_module(device.type)
    if device.type != "cpu" and (info := devices.query_or_none(lambda: backend.mem_get_info(device))):
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(info[0] + cached - _RESERVE * info[1])
    host = psutil.virtual_memory()
    return int(host.available - _RESERVE * host.total)


class MemoryGuard:
    """Counts what a run allocates, and raises `NoMemory` before the device has too little left."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._bytes = device, 0

    def reserve(self, nbytes: int) -> None:
        """Raise `NoMemory` unless this much can be allocated."""
        self._bytes += nbytes
        if self._bytes >= _BYTES_BETWEEN_QUERIES:
            self._bytes = 0
            if nbytes > spare_bytes(self._device):
                raise NoMemory


class Kept:
    """Copies of tensors that are kept while the user's run goes on: a few on the device, and the rest on the host.

    Raises:
        NoMemory: The host has no room for them.
    """

    _on_devices: ClassVar["weakref.WeakSet[Kept]"] = weakref.WeakSet()

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._device = devices.device_of(tensors, None)
        self._nbytes = sum(map(stored_bytes, tensors))
        info = devices.query_or_none(lambda: device_module(self._device.type).mem_get_info(self._device))
        limit = _KEPT_SHARE * info[1] if info else 0
        stays = self._nbytes + sum(each._nbytes for each in [*self._on_devices]) <= limit
        MemoryGuard(self._device if stays else devices.CPU).reserve(self._nbytes)
        self._copies = copy_tensors(tensors, device=None if stays else devices.CPU)
        self._moved = [each.device != tensor.device for each, tensor in zip(self._copies, tensors, strict=True)]
        if stays:
            self._on_devices.add(self)

    def take(self) -> list[Tensor]:
        """Return the copies on their device, and let go of them."""
        copies, self._copies = self.peek(), []
        self._on_devices.discard(self)
        return copies

    def peek(self) -> list[Tensor]:
        """Return the copies on their device, and keep them. They must not be written."""
        copies = self._copies
        moved = list(compress(copies, self._moved))
        MemoryGuard(self._device).reserve(sum(map(stored_bytes, moved)))
        returned = iter(copy_tensors(moved, device=self._device))
        return [next(returned) if was_moved else each for each, was_moved in zip(copies, self._moved, strict=True)]


def widened(dtype: torch.dtype, precision: torch.dtype | None) -> torch.dtype:
    """Return the dtype that stands for `dtype` in a run at this precision. None keeps every dtype."""
    if precision is torch.float64 and dtype is torch.complex64:
        return torch.complex128
    return precision if precision is not None and dtype in _WIDENED_DTYPES else dtype


def copy_tensors(
    tensors: Sequence[Tensor], precision: torch.dtype | None = None, device: torch.device | None = None
) -> list[Tensor]:
    """Return detached copies with the same strides. Those that overlap in memory overlap in the copy too."""
    copies: dict[int, Tensor] = {}
    for group in _overlapping(tensors):
        first = group[0].detach()
        dtype, start = widened(first.dtype, precision), int(first.storage_offset())
        length = max(map(_end, group)) - start
        if len(group) == 1 and (first.is_contiguous() or length > _MAX_SPAN_PER_ELEMENT * first.numel()):
            copies[id(group[0])] = first.to(device or first.device, dtype, copy=True)
            continue
        flat = first.as_strided((length,), (1,)).to(device or first.device, dtype, copy=True)
        for each in group:
            copies[id(each)] = flat.as_strided(each.shape, each.stride(), each.storage_offset() - start)
    return [copies[id(tensor)] for tensor in tensors]


def _overlapping(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group the tensors whose memory overlaps. Each group starts with the one that begins first."""
    groups: list[list[Tensor]] = []
    key, end = None, 0
    for tensor in sorted(tensors, key=lambda each: (storage_id(each), str(each.dtype), each.storage_offset())):
        if (storage_id(tensor), tensor.dtype) != key or tensor.storage_offset() >= end or not tensor.numel():
            groups.append([])
            key, end = (storage_id(tensor), tensor.dtype), 0
        groups[-1].append(tensor)
        end = max(end, _end(tensor))
    return groups


def _end(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) + (storage_span(tensor.shape, tensor.stride()) if tensor.numel() else 0)
