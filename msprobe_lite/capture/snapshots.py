"""Copies one call's arguments and results to the host."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from msprobe_lite.capture.staging import Staged, Unrecordable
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
    tensors_in,
)
from msprobe_lite.records.call_codec import is_plain_value

MAX_CALL_BYTES = 2 << 30
_CARRIED = frozenset(DTYPES.values())


class TooLarge(Unrecordable):
    def __init__(self, limit: int) -> None:
        decimal = f"{limit / 1e9:.3g} GB" if limit >= 999e6 else f"{limit / 1e6:.3g} MB"
        size = f"{limit / 2**30:g} GiB" if limit % 2**30 == 0 else decimal
        super().__init__(f"its tensors exceed the limit of {size} for one call")


def stored_bytes(tensor: Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    strides = tensor.stride()
    count = torch.Size(stored_shape(tensor.shape, strides)).numel() if 0 in strides else tensor.numel()
    return count * tensor.element_size()


class Copier:
    """Made before the call. Tensors that are the same view of the same memory share one snapshot.

    Unless it `waits`, its copies are only queued, and nothing may be read from it until the device has made them.
    """

    def __init__(
        self, arguments: dict[str, Any], written: Iterable[str] = (), *, limit: int | None = None, waits: bool = True
    ) -> None:
        self._live, self._waits = arguments, waits
        self._limit = MAX_CALL_BYTES if limit is None else limit
        self._storages: dict[int, int] = {}
        self._written = set(written)
        self.nbytes = 0
        with unobserved():
            self._before = self._staged(arguments, {})
            targets = {
                label: value
                for label, value in leaves({name: arguments.get(name) for name in self._written})
                if isinstance(value, Tensor)
            }
            reach = self._limit // 16
            self._surroundings = {
                label: Surroundings(view, [*targets.values()], reach, waits) for label, view in targets.items()
            }

    def queue_after(self, result: Any, arguments: dict[str, Any] | None = None) -> None:
        """Schemas understate writes, so every argument is read again: these, if they were gathered anew."""
        copies: dict[Any, Staged] = {}
        live, self._live = self._live if arguments is None else arguments, {}
        with unobserved():
            # Those that have not changed will not be sent twice.
            spent, self.nbytes = self.nbytes, 0
            self._now = self._staged(live, copies)
            written = {value for _, value in leaves({name: self._now.get(name) for name in self._written})}
            self.nbytes = spent + sum(value.nbytes for value in written if isinstance(value, Staged))
            self._result = self._staged(result, copies)
            for around in self._surroundings.values():
                around.queue_after()

    def let_go(self) -> None:
        """In place of `queue_after`, where only the arguments are wanted."""
        self._live = {}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        with unobserved():
            arguments: dict[str, Any] = map_leaves(_snapshot, self._before)
        return arguments

    def outcome(self) -> tuple[Any, dict[str, Snapshot]]:
        """The result, and the arguments that changed."""
        changed, kept = {}, {}
        with unobserved():
            for (label, before), (_, now) in zip(leaves(self._before), leaves(self._now), strict=True):
                if isinstance(now, Staged):
                    if now in kept or now.has_same_bits(before):
                        kept[now] = before
                    else:
                        changed[label] = now.snapshot
            return map_leaves(lambda value: _snapshot(kept.get(value, value)), self._result), changed

    def after(self, result: Any) -> tuple[Any, dict[str, Snapshot]]:
        self.queue_after(result)
        return self.outcome()

    def trampled(self) -> dict[str, int]:
        with unobserved():
            return {label: count for label, around in self._surroundings.items() if (count := around.trampled())}

    def _staged(self, values: Any, copies: dict[Any, Staged]) -> Any:
        tensors = tensors_in(values)
        views = {id(tensor): self._view_of(tensor) for tensor in tensors}
        new = {views[id(tensor)]: tensor for tensor in tensors if views[id(tensor)] not in copies}
        self.nbytes += sum(map(stored_bytes, new.values()))
        if self.nbytes > self._limit:
            raise TooLarge(self._limit)
        copies |= {view: Staged(tensor, view[0], waits=self._waits) for view, tensor in new.items()}
        return map_leaves(lambda value: copies[views[id(value)]] if id(value) in views else plain_value(value), values)

    def _view_of(self, tensor: Tensor) -> tuple[Any, ...]:
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else short_name(tensor.layout)
            raise Unrecordable(f"a record cannot carry its {kind} tensor")
        if tensor.dtype not in _CARRIED:
            raise Unrecordable(f"a record cannot carry its {short_name(tensor.dtype)} tensor")
        if is_freed(tensor):
            raise Unrecordable("the memory of one of its tensors has been freed")
        memory = id(tensor) if tensor._is_zerotensor() else torch._C._storage_id(tensor)  # type: ignore[attr-defined]
        storage = self._storages.setdefault(memory, len(self._storages))
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return storage, *layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def plain_value(value: Any) -> Any:
    if isinstance(value, torch.device):
        return DeviceName(value.type)
    if isinstance(value, torch._C.Generator):  # `transfer_to_npu` swaps torch.Generator for a proxy
        return None  # random operators are judged by distribution, not redrawn
    if not is_plain_value(value):
        raise Unrecordable(f"a record cannot carry its {type(value).__name__}")
    return value


def _snapshot(value: Any) -> Any:
    return value.snapshot if isinstance(value, Staged) else value


def is_freed(tensor: Tensor) -> bool:
    """Sharding and offloading shrink a storage under its tensors, which `zeros_like` and its like do not mind."""
    if not tensor.numel() or tensor._is_zerotensor():
        return False
    span = tensor.numel() if tensor.is_contiguous() else span_of(tensor.shape, tensor.stride())
    return tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * tensor.element_size()


def snapshot_of(tensor: Tensor) -> Snapshot:
    return Staged(tensor).snapshot


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """No mode of the user's sees our copies."""
    return _without_modes() if torch._C._len_torch_dispatch_stack() else torch._C.DisableTorchFunction()


@contextlib.contextmanager
def _without_modes() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
