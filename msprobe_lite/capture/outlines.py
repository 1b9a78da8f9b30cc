"""Notes what a reproducer needs of a call that is sent in pieces."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.snapshots import Copier, plain_value, stored_bytes
from msprobe_lite.operators.slicing import Cut
from msprobe_lite.records.call import Blank, map_leaves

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
        storages: dict[int, int] = {}

        def blank(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return plain_value(value)
            # Below zero, since the copies have numbers of their own.
            storage = storages.setdefault(torch._C._storage_id(value), -1 - len(storages))  # type: ignore[attr-defined]
            offset = int(value.storage_offset())
            return Blank(value.dtype, tuple(value.shape), value.stride(), offset, storage, value.device.type)

        self._blanks: dict[str, Any] = map_leaves(blank, arguments)

    @property
    def nbytes(self) -> int:
        return self._copier.nbytes

    def finished(self) -> dict[str, Any]:
        return self._blanks | self._copier.arguments


def _indexes(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)
