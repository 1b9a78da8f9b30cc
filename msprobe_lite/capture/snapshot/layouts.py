"""Describes the tensors of a call that is not sent whole, for the layout check and for reproducers."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.snapshot.host_copy import resolve_copies, stored_bytes
from msprobe_lite.capture.snapshot.whole import STORABLE_DTYPES, Copier, to_storable
from msprobe_lite.capture.torch_compat.state import storage_id
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.slicer import Slicer
from msprobe_lite.records.call import TensorLayout
from msprobe_lite.records.tree import map_leaves

_MAX_COPIED_TENSORS = 8
_MAX_COPIED_BYTES = 1 << 20
_INDEX_DTYPES = (torch.int32, torch.int64)


class ArgumentLayouts:
    """The full arguments of a sliced call: a layout for each tensor, and the values of a few small ones.

    A reproducer invents the values outside the slice. It cannot invent indices, or a tensor that the slice holds in
    another form, so those are copied. Create this before the call.
    """

    def __init__(self, arguments: Arguments, slicers: list[Slicer], max_bytes: int) -> None:
        replaced = frozenset().union(*[slicer.replaced for slicer in slicers])
        needed = [
            (name, value)
            for name, value in arguments.items()
            if isinstance(value, Tensor) and (value.dtype in _INDEX_DTYPES or name in replaced)
        ]
        copied, bytes_left = {}, min(_MAX_COPIED_BYTES, max_bytes // 8)
        for name, tensor in sorted(needed, key=lambda pair: stored_bytes(pair[1]))[:_MAX_COPIED_TENSORS]:
            if (bytes_left := bytes_left - stored_bytes(tensor)) >= 0:
                copied[name] = tensor
        copier = Copier(max_bytes, blocking=False)
        self._copies = copier.copy_all(copied, {}) if copied else {}
        # The size of the tensors that are copied.
        self.nbytes = copier.nbytes
        self._layouts: dict[str, Any] = layouts_of(arguments)

    def to_arguments(self) -> dict[str, Any]:
        """Return the arguments by name. The device must have made the copies."""
        copied: dict[str, Any] = resolve_copies(self._copies)
        return self._layouts | copied


def layouts_of(values: Any) -> Any:
    """Return the nested values with a `TensorLayout` for each tensor. It reads nothing from the device."""
    storage_numbers: dict[int, int] = {}

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return to_storable(value)
        if value.layout != torch.strided or value.is_nested or value.dtype not in STORABLE_DTYPES:
            raise NotCapturable("the layout of one of its tensors cannot be captured")
        # Negative, so that they differ from the storage numbers of copied tensors.
        storage = storage_numbers.setdefault(storage_id(value), -1 - len(storage_numbers))
        return TensorLayout(
            value.dtype, tuple(value.shape), value.stride(), int(value.storage_offset()), storage, value.device.type
        )

    return map_leaves(describe, values)
