"""Copies all arguments and results of one call to the host."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.snapshot.host_copy import HostCopy, is_freed, resolve_copies, stored_bytes
from msprobe_lite.capture.snapshot.out_of_bounds import OutOfBoundsGuard
from msprobe_lite.capture.torch_compat.state import no_modes, storage_id
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.records.call import DTYPES, Call, DeviceName, TensorLayout, TensorSnapshot, torch_name
from msprobe_lite.records.codec.call import is_plain_value
from msprobe_lite.records.tree import leaves, map_leaves, tensors_in

MAX_CALL_BYTES = 2 << 30
STORABLE_DTYPES = frozenset(DTYPES.values())
_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})


class CallTooLarge(NotCapturable):
    """The tensors of a call exceed a limit, given in bytes."""

    def __init__(self, max_bytes: int) -> None:
        decimal = f"{max_bytes / 1e9:.3g} GB" if max_bytes >= 999e6 else f"{max_bytes / 1e6:.3g} MB"
        size = f"{max_bytes / 2**30:g} GiB" if max_bytes % 2**30 == 0 else decimal
        super().__init__(f"its tensors exceed the limit of {size} for one call")


class WholeSnapshot:
    """Copies every tensor of a call. Tensors that are the same view of the same memory share one copy.

    Args:
        arguments: The arguments by name. They are copied now, so create this before the call.
        written: The names of the arguments that the call may write. The memory beside them is checked too.
        max_bytes: More than this raises `CallTooLarge`. The default is `MAX_CALL_BYTES`.
        blocking: If False, the copies are only queued, and must not be read until the device has made them.
    """

    def __init__(
        self,
        arguments: Arguments,
        written: Iterable[str] = (),
        *,
        max_bytes: int | None = None,
        blocking: bool = True,
    ) -> None:
        self._live_arguments, self._blocking = arguments, blocking
        self._max_bytes = MAX_CALL_BYTES if max_bytes is None else max_bytes
        self._copier, self._written = Copier(self._max_bytes, blocking), set(written)
        with no_modes():
            self._before = self._copier.copy_all(arguments, {})
            targets = {label: value for label, value in self._written_in(arguments) if isinstance(value, Tensor)}
            self._guards = {
                label: OutOfBoundsGuard(view, [*targets.values()], self._max_bytes // 16, blocking)
                for label, view in targets.items()
            }

    @property
    def nbytes(self) -> int:
        """The bytes that have been copied so far. An argument that the call may write counts twice."""
        return self._copier.nbytes

    def copy_outputs(self, result: Any) -> None:
        """Copy the result, and copy every argument again, since a schema may not declare all writes."""
        copies: dict[Any, HostCopy] = {}
        live, copier = self._live_arguments, self._copier
        self.release()
        with no_modes():
            # An argument that has not changed is sent once, so only the written ones count twice.
            input_bytes, copier.nbytes = copier.nbytes, 0
            self._after = copier.copy_all(live, copies)
            written = {value for _, value in self._written_in(self._after)}
            copier.nbytes = input_bytes + sum(value.nbytes for value in written if isinstance(value, HostCopy))
            self._result = copier.copy_all(result, copies)
            for guard in self._guards.values():
                guard.copy_again()

    def release(self) -> None:
        """Drop the references to the call's tensors. Use it in place of `copy_outputs` to keep only the arguments."""
        self._live_arguments = {}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments as they were before the call, with a snapshot for each tensor."""
        with no_modes():
            arguments: Arguments = resolve_copies(self._before)
        return arguments

    def to_call(self, call: Call) -> Call:
        """Return the call with the copied tensors."""
        with no_modes():
            result, mutated = resolve_outputs(self._before, self._after, self._result)
            overruns = {label: count for label, guard in self._guards.items() if (count := guard.count_writes())}
        return replace(call, arguments=self.arguments, result=result, mutated=mutated, out_of_bounds_writes=overruns)

    def _written_in(self, arguments: Arguments) -> Iterable[tuple[str, Any]]:
        return leaves({name: arguments.get(name) for name in self._written}) if self._written else ()


class Copier:
    """Copies the tensors of one call or one slice, and numbers their storages.

    Attributes:
        nbytes: The size of the copies. `CallTooLarge` is raised before it would exceed `max_bytes`.
    """

    def __init__(self, max_bytes: int, blocking: bool) -> None:
        self._max_bytes, self._blocking = max_bytes, blocking
        self._storage_numbers: dict[Any, int] = {}
        self.nbytes = 0

    def copy_all(self, values: Any, copies: dict[Any, HostCopy]) -> Any:
        """Return the nested values with a copy for each tensor. `copies` has the views that are copied already."""
        if not (tensors := tensors_in(values)):
            return map_leaves(_stored_or_copied, values)
        keys = {id(tensor): self._view_key(tensor) for tensor in tensors}
        new = {keys[id(tensor)]: tensor for tensor in tensors if keys[id(tensor)] not in copies}
        self.count(sum(map(stored_bytes, new.values())))
        copies |= {key: HostCopy(tensor, key[0], blocking=self._blocking) for key, tensor in new.items()}
        return map_leaves(lambda each: copies[keys[id(each)]] if id(each) in keys else _stored_or_copied(each), values)

    def count(self, nbytes: int) -> None:
        """Count the bytes of a copy that is about to be made."""
        self.nbytes += nbytes
        if self.nbytes > self._max_bytes:
            raise CallTooLarge(self._max_bytes)

    def new_storage(self) -> int:
        """Return a storage number that no other copy has."""
        return self._storage_numbers.setdefault(object(), len(self._storage_numbers))

    def _view_key(self, tensor: Tensor) -> tuple[Any, ...]:
        """Return a key that is equal for equal views and starts with the storage's number, or refuse the tensor."""
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else torch_name(tensor.layout)
            raise NotCapturable(f"its {kind} tensor cannot be captured")
        if tensor.dtype not in STORABLE_DTYPES:
            raise NotCapturable(f"its {torch_name(tensor.dtype)} tensor cannot be captured")
        if is_freed(tensor):
            raise NotCapturable("the memory of one of its tensors has been freed")
        memory = id(tensor) if tensor._is_zerotensor() else storage_id(tensor)
        storage = self._storage_numbers.setdefault(memory, len(self._storage_numbers))
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return storage, *layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def resolve_outputs(before: Arguments, after: Arguments, result: Any) -> tuple[Any, dict[str, TensorSnapshot]]:
    """Return the result with its snapshots, and by label each argument that has changed. Call this in `no_modes`.

    A result that is an unchanged argument shares that argument's snapshot.
    """
    mutated, unchanged = {}, {}
    for (label, old), (_, new) in zip(leaves(before), leaves(after), strict=True):
        if isinstance(new, HostCopy):
            if new is old or new in unchanged or new.has_same_bits(old):
                unchanged[new] = old
            else:
                mutated[label] = new.snapshot
    return map_leaves(
        lambda each: unchanged.get(each, each).snapshot if isinstance(each, HostCopy) else each, result
    ), mutated


def _stored_or_copied(value: Any) -> Any:
    return value if isinstance(value, (HostCopy, TensorLayout)) else to_storable(value)


def to_storable(value: Any) -> Any:
    """Return an argument that is not a tensor in the form that a `Call` stores, or raise `NotCapturable`."""
    if type(value) in _PLAIN_TYPES or (type(value) is torch.dtype and value in STORABLE_DTYPES):
        return value
    if isinstance(value, torch.device):
        return DeviceName(value.type)
    if isinstance(value, torch._C.Generator):  # `transfer_to_npu` replaces torch.Generator with a proxy
        return None  # a random operator is checked by its distribution, so the generator is not needed
    if not is_plain_value(value):
        raise NotCapturable(f"its {type(value).__name__} cannot be captured")
    return value
