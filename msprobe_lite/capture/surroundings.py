"""Watches the memory between and around the elements of a view that a call writes."""

import torch
from torch import Tensor

from msprobe_lite.capture.ranks import has_peers
from msprobe_lite.capture.staging import Staged
from msprobe_lite.records.call import span_of

# A kernel that overruns does so by a vector or a tile.
_MARGIN = 256
_MAX_SPAN_BYTES = 64 << 20


class Surroundings:
    """Made before the call. `written` is every tensor that the call may write, since two may interleave."""

    def __init__(self, tensor: Tensor, written: list[Tensor], reach: int, waits: bool) -> None:
        self._reads: list[Staged] = []
        self._tensor: Tensor | None = None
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
        if length <= tensor.numel() or length * tensor.element_size() > min(reach, _MAX_SPAN_BYTES):
            return
        sharing = [other for other in written if torch._C._storage_id(other) == torch._C._storage_id(tensor)]  # type: ignore[attr-defined]
        if all(other.dtype == tensor.dtype for other in sharing):
            self._sharing = [(int(other.storage_offset()), other.shape, other.stride()) for other in sharing]
            self._tensor, self._shape, self._waits = tensor, tensor.shape, waits
            self._read(tensor)

    def queue_after(self) -> None:
        tensor, self._tensor = self._tensor, None
        if tensor is not None and tensor.shape == self._shape:
            self._read(tensor)

    def trampled(self) -> int:
        """How many elements that belong to no written tensor have changed."""
        if len(self._reads) < 2:
            return 0
        before, after = (
            read.snapshot.values.view(torch.uint8).view(self._end - self._start, -1) for read in self._reads
        )
        changed = (before != after).any(1).nonzero().flatten() + self._start
        for offset, shape, strides in self._sharing:
            positions = torch.tensor(offset, device="cpu")
            for size, stride in zip(shape, strides, strict=True):
                positions = positions.unsqueeze(-1) + torch.arange(size, device="cpu") * stride
            changed = changed[~torch.isin(changed, positions)]
        return len(changed)

    def _read(self, tensor: Tensor) -> None:
        span = tensor.detach().as_strided((self._end - self._start,), (1,), self._start)
        self._reads.append(Staged(span, waits=self._waits))
