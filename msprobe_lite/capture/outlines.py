"""Describes the tensors of a call that is not sent whole. Its layout is judged from that, and a reproducer built."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.snapshots import Copier, plain_value, stored_bytes, unobserved
from msprobe_lite.capture.staging import Unrecordable
from msprobe_lite.operators.slicing import Cut
from msprobe_lite.records.call import DTYPES, Blank, Call, map_leaves, short_name, tensors_in

_MOST_TENSORS = 8
_MOST_BYTES = 1 << 20


class Outline:
    """Made before the call. Filler cannot stand for indices, nor for what a piece holds in another form."""

    def __init__(self, arguments: dict[str, Any], cuts: list[Cut], cap: int) -> None:
        wanted = [
            (name, value)
            for name, value in arguments.items()
            if isinstance(value, Tensor) and (_indexes(value) or any(cut.relation(name) == "other" for cut in cuts))
        ]
        copied, room = {}, min(_MOST_BYTES, cap // 8)
        for name, tensor in sorted(wanted, key=lambda pair: stored_bytes(pair[1]))[:_MOST_TENSORS]:
            if (room := room - stored_bytes(tensor)) >= 0:
                copied[name] = tensor
        self._copier = Copier(copied, waits=False)
        self._copier.let_go()
        self._blanks: dict[str, Any] = blanks_of(arguments)

    @property
    def nbytes(self) -> int:
        return self._copier.nbytes

    def finished(self) -> dict[str, Any]:
        return self._blanks | self._copier.arguments


def blanks_of(values: Any) -> Any:
    """Return the nested values with a `Blank` for each tensor. It reads nothing from the device."""
    storages: dict[int, int] = {}

    def blank(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return plain_value(value)
        if value.layout != torch.strided or value.is_nested or short_name(value.dtype) not in DTYPES:
            raise Unrecordable("a record cannot describe one of its tensors")
        # Below zero, since the copies have numbers of their own.
        storage = storages.setdefault(torch._C._storage_id(value), -1 - len(storages))  # type: ignore[attr-defined]
        return Blank(
            value.dtype, tuple(value.shape), value.stride(), int(value.storage_offset()), storage, value.device.type
        )

    return map_leaves(blank, values)


def with_layout(call: Call, arguments: dict[str, Any], result: Any) -> Call:
    """Add the shapes and dtypes to a call that has run and whose values are not sent, if a record can carry them."""
    with contextlib.suppress(Unrecordable), unobserved():
        # A subclass may run another operator than the one that was called.
        if all(type(each).__torch_dispatch__ is Tensor.__torch_dispatch__ for each in tensors_in([arguments, result])):
            return replace(call, outline=blanks_of(arguments), result=blanks_of(result))
    return call


def _indexes(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)
