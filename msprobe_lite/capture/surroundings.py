"""Watches the memory between and around the elements of a view that a call writes."""

import torch
from torch import Tensor

from msprobe_lite.capture.ranks import has_peers
from msprobe_lite.records.call import span_of

# A kernel that overruns does so by a vector or a tile.
_MARGIN = 256
_MAX_SPAN_BYTES = 64 << 20


class Surroundings:
    """Made before the call. `written` is every tensor that the call may write, since two may interleave."""

    def __init__(self, tensor: Tensor, written: list[Tensor]) -> None:
        self._tensor, self._shape, self._before = tensor, tensor.shape, None
        if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            return
        # Beyond its ends lie other tensors, which a collective may be filling just now.
        margin = _MARGIN if tensor._base is not None and not has_peers() else 0
        offset, room = int(tensor.storage_offset()), tensor.untyped_storage().nbytes() // tensor.element_size()
        self._start, self._end = (
            max(offset - margin, 0),
            min(offset + span_of(tensor.shape, tensor.stride()) + margin, room),
        )
        length = self._end - self._start
        if length <= tensor.numel() or length * tensor.element_size() > _MAX_SPAN_BYTES:
            return
        sharing = [other for other in written if torch._C._storage_id(other) == torch._C._storage_id(tensor)]  # type: ignore[attr-defined]
        if all(other.dtype == tensor.dtype for other in sharing):
            self._sharing, self._before = sharing, self._read()

    def trampled(self) -> int:
        """How many elements that belong to no written tensor have changed."""
        if self._before is None or self._tensor.shape != self._shape:
            return 0
        changed = (self._read() != self._before).any(1).nonzero().flatten() + self._start
        for tensor in self._sharing:
            positions = torch.tensor(tensor.storage_offset(), device="cpu")
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
                positions = positions.unsqueeze(-1) + torch.arange(size, device="cpu") * stride
            changed = changed[~torch.isin(changed, positions)]
        return len(changed)

    def _read(self) -> Tensor:
        length = self._end - self._start
        values = self._tensor.detach().as_strided((length,), (1,), self._start).to("cpu", copy=True)
        return values.view(torch.uint8).view(length, -1)
