"""Tells whether tensors share memory, without reading any value."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.records.call import storage_span


def storage_id(tensor: Tensor) -> int:
    """Return a number that is equal for tensors that share a storage."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined,no-any-return]


def view_key(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for tensors that show the same memory in the same way."""
    bits = (tensor.is_conj(), tensor.is_neg())
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, bits


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """Return the start and the end of the tensor in its storage, in bytes."""
    start = int(tensor.storage_offset())
    end = start + storage_span(tensor.shape, tensor.stride())
    return start * tensor.element_size(), end * tensor.element_size()


def is_freed(tensor: Tensor) -> bool:
    """Return whether the tensor's storage has become too small to hold it.

    Sharding and offloading shrink storages, and operators such as `zeros_like` still accept their tensors.
    """
    if not tensor.numel() or tensor._is_zerotensor():
        return False
    span = tensor.numel() if tensor.is_contiguous() else storage_span(tensor.shape, tensor.stride())
    return tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * tensor.element_size()


def overlaps(one: Tensor, other: Tensor) -> bool:
    """Return whether the byte ranges of two tensors intersect. Interleaved views count as overlapping."""
    if storage_id(one) != storage_id(other) or not (one.numel() and other.numel()):
        return False
    (start, end), (other_start, other_end) = byte_range(one), byte_range(other)
    return start < other_end and other_start < end
