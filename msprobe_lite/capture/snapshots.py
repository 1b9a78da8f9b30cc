"""Copies one call's arguments and results to the host."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from msprobe_lite.capture.surroundings import Surroundings
from msprobe_lite.records.call import (
    DTYPES,
    DeviceName,
    Snapshot,
    leaves,
    map_leaves,
    short_name,
    span_of,
    stored_shape,
)
from msprobe_lite.records.call_codec import is_plain_value

MAX_CALL_BYTES = 2 << 30


class Unrecordable(Exception):
    """The call holds something that a record cannot carry."""


def stored_bytes(tensor: torch.Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    return torch.Size(stored_shape(tensor.shape, tensor.stride())).numel() * tensor.element_size()


class Copier:
    """Made before the call. Tensors that are the same view of the same memory share one snapshot."""

    def __init__(self, arguments: dict[str, Any], written: Iterable[str] = ()) -> None:
        self._live = arguments
        self._storages: dict[int, int] = {}
        self._copies: dict[tuple[Any, ...], Snapshot] = {}
        self._room = MAX_CALL_BYTES
        with unobserved():
            self.arguments: dict[str, Any] = self._copy_all(arguments)
            targets = {
                label: value
                for label, value in leaves({name: arguments.get(name) for name in written})
                if isinstance(value, torch.Tensor)
            }
            self._surroundings = {label: Surroundings(view, [*targets.values()]) for label, view in targets.items()}

    def trampled(self) -> dict[str, int]:
        with unobserved():
            return {label: count for label, around in self._surroundings.items() if (count := around.trampled())}

    def after(self, result: Any) -> tuple[Any, dict[str, Snapshot]]:
        """The result, and the arguments that changed. Schemas understate writes, so every one is read again."""
        changed = {}
        self._copies.clear()
        with unobserved():
            for (label, live), (_, before) in zip(leaves(self._live), leaves(self.arguments), strict=True):
                if not isinstance(live, torch.Tensor):
                    continue
                now = self._copy(live)
                if _same_bits(now, before):
                    self._copies[self._view_of(live)] = before
                else:
                    changed[label] = now
            self._room -= sum(snapshot.nbytes for snapshot in set(changed.values()))
            return self._copy_all(result), changed

    def _copy_all(self, values: Any) -> Any:
        tensors = {self._view_of(value): value for _, value in leaves(values) if isinstance(value, torch.Tensor)}
        self._room -= sum(stored_bytes(tensor) for view, tensor in tensors.items() if view not in self._copies)
        if self._room < 0:
            raise Unrecordable(f"its tensors exceed the limit of {MAX_CALL_BYTES / 2**30:g} GiB for one call")
        return map_leaves(self._copy, values)

    def _copy(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            view = self._view_of(value)
            if view not in self._copies:
                self._copies[view] = replace(snapshot_of(value), storage=view[0])
            return self._copies[view]
        if isinstance(value, torch.device):
            return DeviceName(value.type)
        if isinstance(value, torch._C.Generator):  # `transfer_to_npu` swaps torch.Generator for a proxy
            return None  # random operators are judged by distribution, not redrawn
        if not is_plain_value(value):
            raise Unrecordable(f"a record cannot carry its {type(value).__name__}")
        return value

    def _view_of(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else short_name(tensor.layout)
            raise Unrecordable(f"a record cannot carry its {kind} tensor")
        if short_name(tensor.dtype) not in DTYPES:
            raise Unrecordable(f"a record cannot carry its {short_name(tensor.dtype)} tensor")
        if _is_freed(tensor):
            raise Unrecordable("the memory of one of its tensors has been freed")
        memory = id(tensor) if tensor._is_zerotensor() else torch._C._storage_id(tensor)  # type: ignore[attr-defined]
        storage = self._storages.setdefault(memory, len(self._storages))
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return storage, *layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _is_freed(tensor: torch.Tensor) -> bool:
    """Sharding and offloading shrink a storage under its tensors, which `zeros_like` and its like do not mind."""
    if not tensor.numel() or tensor._is_zerotensor():
        return False
    needed = (tensor.storage_offset() + span_of(tensor.shape, tensor.stride())) * tensor.element_size()
    return tensor.untyped_storage().nbytes() < needed


def snapshot_of(tensor: torch.Tensor) -> Snapshot:
    shape, strides = tuple(tensor.shape), tuple(tensor.stride())
    source = tensor.detach()
    if tensor._is_zerotensor():
        source = torch.zeros(stored_shape(shape, strides), dtype=tensor.dtype, device="cpu")
    elif 0 in strides:
        source = source.as_strided(stored_shape(shape, strides), strides)
    # Copies between devices do not always honour these two bits, so they are taken off here and applied on the host.
    source = source.conj() if tensor.is_conj() else source
    source = source._neg_view() if tensor.is_neg() else source
    # Values, never bytes: an NPU may keep a tensor in a padded, tiled format of its own.
    values = source.cpu()
    if type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unrecordable(f"a record cannot carry its {type(tensor).__name__}")
    if source.device.type == "cpu" or not values.is_contiguous():
        values = values.clone(memory_format=torch.contiguous_format)
    values = values.conj_physical_() if tensor.is_conj() else values
    values = values.neg_() if tensor.is_neg() else values
    flags = (tensor.is_conj(), tensor.is_neg(), tensor.requires_grad)
    return Snapshot(values, shape, strides, int(tensor.storage_offset()), 0, tensor.device.type, *flags)


def _same_bits(one: Snapshot, other: Snapshot) -> bool:
    if (one.shape, one.values.shape, one.dtype) != (other.shape, other.values.shape, other.dtype):
        return False
    return one.nbytes == 0 or torch.equal(_bytes_of(one.values), _bytes_of(other.values))


def _bytes_of(values: torch.Tensor) -> torch.Tensor:
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No mode of the user's sees our copies."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    with modes, torch._C.DisableTorchFunction():
        yield
