"""Gives the interpreter the launch's tensors. A load asks the training process, and a store stays here."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from triton.runtime import interpreter

from msprobe_lite.capture.sources.triton.interpreter.arithmetic import Handle
from msprobe_lite.capture.sources.triton.messages import DTYPES, Done, Read, Stores, TensorInfo

# Each tensor has a range of addresses to itself, with its storage in the middle.
_SPACE_BITS = 44
_MIDDLE = 1 << (_SPACE_BITS - 1)
_ATOMICS = {
    **dict.fromkeys(("ADD", "FADD"), np.add),
    **dict.fromkeys(("MAX", "UMAX"), np.maximum),
    **dict.fromkeys(("MIN", "UMIN"), np.minimum),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}


def address_of(position: int, tensor: TensorInfo) -> int:
    """Return the pointer that the kernel gets for a tensor."""
    return ((position + 1) << _SPACE_BITS) + _MIDDLE + tensor.start


class Memory:
    """The memory of one run.

    Args:
        tensors: The launch's tensors.
        read: Returns their values from before the launch.
    """

    def __init__(self, tensors: list[TensorInfo], read: Callable[[Read], bytes]) -> None:
        self._tensors, self._read = tensors, read
        # By storage and dtype, in order: the tensor, the sorted offsets, and the values of each store.
        self._stores: dict[tuple[int, str], list[tuple[int, Any, Any]]] = {}
        self._atomic_tensors: set[int] = set()
        self._out_of_bounds = ""
        self._depends_on_order = self._loads_integers = False
        self.program: tuple[int, ...] = ()

    def install(self, builder: Any) -> None:
        """Have the interpreter's loads, stores and atomics use this memory."""
        builder.create_masked_load = lambda pointers, mask, other, *_, **__: self._load(pointers, mask, other)
        builder.create_masked_store = lambda pointers, values, mask, *_, **__: self._store(pointers, values.data, mask)
        builder.create_atomic_rmw = lambda operation, pointers, values, mask, *_: self._update(
            operation.name, pointers, values, mask
        )
        builder.create_atomic_cas = lambda pointers, old, values, *_: self._swap(pointers, old, values)

    def result(self, programs_run: int) -> Done:
        """Return what the run has stored."""
        stores = []
        for (_, dtype), chunks in self._stores.items():
            owners = np.concatenate([np.full(len(offsets), tensor) for tensor, offsets, _ in chunks])
            offsets, values = (np.concatenate([chunk[part] for chunk in chunks]) for part in (1, 2))
            last = _last_occurrences(offsets)
            for tensor in np.unique(owners[last]).tolist():
                own = last[owners[last] == tensor]
                is_atomic = tensor in self._atomic_tensors
                stores.append(Stores(tensor, dtype, offsets[own].tobytes(), values[own].tobytes(), is_atomic))
        flags = (bool(self._atomic_tensors), self._depends_on_order, self._loads_integers)
        return Done(programs_run, stores, self._out_of_bounds, "", *flags)

    def _load(self, pointers: Any, mask: Any, other: Any) -> Any:
        element = pointers.get_element_ty()
        dtype, values = str(element), np.zeros(pointers.data.shape, interpreter._get_np_dtype(element))
        if other is not None:
            values[...] = other.data
        self._loads_integers |= DTYPES[dtype][1] is None
        for tensor, where, offsets in self._accesses(pointers, mask, "loads"):
            storage = self._tensors[tensor].storage
            loaded = np.frombuffer(self._read(Read(storage, dtype, offsets.tobytes())), _wire_dtype(dtype)).copy()
            for _, stored_offsets, stored in self._stores.get((storage, dtype), ()):
                if stored_offsets[0] <= offsets.max() and offsets.min() <= stored_offsets[-1]:
                    found = np.minimum(np.searchsorted(stored_offsets, offsets), len(stored) - 1)
                    loaded = np.where(stored_offsets[found] == offsets, stored[found], loaded)
            values[where] = loaded
        return Handle(values, element)

    def _store(self, pointers: Any, values: Any, mask: Any, *, is_atomic: bool = False) -> None:
        dtype, values = str(pointers.get_element_ty()), np.broadcast_to(values, pointers.data.shape)
        for tensor, where, offsets in self._accesses(pointers, mask, "stores"):
            last, stored = _last_occurrences(offsets), values[where].astype(_wire_dtype(dtype))
            # If several lanes store other values to one address, any of them may win.
            kept = stored[last][np.searchsorted(offsets[last], offsets)]
            self._depends_on_order |= len(last) < len(offsets) and not np.array_equal(kept, stored, equal_nan=True)
            self._stores.setdefault((self._tensors[tensor].storage, dtype), []).append(
                (tensor, offsets[last], stored[last])
            )
            self._atomic_tensors |= {tensor} if is_atomic else set()

    def _update(self, operation: str, pointers: Any, operands: Any, mask: Any) -> Any:
        loads_integers, old = self._loads_integers, self._load(pointers, mask, None)
        new = np.array(np.broadcast_to(operands.data, old.data.shape))
        if (combine := _ATOMICS.get(operation)) is not None:
            where = np.broadcast_to(mask.data.astype(bool), new.shape)
            _, first, groups = np.unique(pointers.data[where], return_index=True, return_inverse=True)
            totals = old.data[where][first]
            combine.at(totals, groups, new[where])
            new[where] = totals[groups]
        self._loads_integers = loads_integers
        self._depends_on_order |= operation in ("ADD", "XCHG")
        self._store(pointers, Handle(new, old.dtype).data, mask, is_atomic=True)
        return old

    def _swap(self, pointers: Any, expected: Any, values: Any) -> Any:
        old, self._depends_on_order = self._load(pointers, None, None), True
        self._store(pointers, np.where(old.data == expected.data, values.data, old.data), None, is_atomic=True)
        return old

    def _accesses(self, pointers: Any, mask: Any, verb: str) -> Iterator[tuple[int, Any, Any]]:
        """Yield each tensor that is accessed, the lanes that lie inside it, and their offsets in its storage."""
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data.astype(np.int64)
        is_on = np.broadcast_to(True if mask is None else mask.data.astype(bool), addresses.shape)
        positions, bytes_in = (addresses >> _SPACE_BITS) - 1, (addresses & (2 * _MIDDLE - 1)) - _MIDDLE
        for position in np.unique(positions[is_on]).tolist():
            if not 0 <= position < len(self._tensors):
                raise NotImplementedError("it uses an address that comes from none of its arguments")
            tensor, lanes = self._tensors[position], is_on & (positions == position)
            inside = np.zeros_like(lanes)
            for each in self._tensors:
                if each.storage == tensor.storage:
                    inside |= (each.start <= bytes_in) & (bytes_in + size <= each.end)
            if (outside := lanes & ~inside).any() and not self._out_of_bounds:
                first, length = (bytes_in[outside][0] - tensor.start) // size, (tensor.end - tensor.start) // size
                self._out_of_bounds = (
                    f"program {list(self.program)} {verb} {outside.sum():,} elements outside `{tensor.name}`, "
                    f"the first at offset {first:,}; that tensor spans {length:,} elements"
                )
            if (lanes := lanes & inside).any():
                yield position, lanes, bytes_in[lanes] // size


def _wire_dtype(dtype: str) -> Any:
    return np.int64 if DTYPES[dtype][1] is None else np.float64


def _last_occurrences(offsets: Any) -> Any:
    """Return the position of the last occurrence of each offset, in the order of the offsets."""
    return len(offsets) - 1 - np.unique(offsets[::-1], return_index=True)[1]
