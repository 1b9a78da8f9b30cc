"""Detects writes to the memory between and around the elements of a view that a call writes."""

import torch
from torch import Tensor

from msprobe_lite.capture.ranks import is_distributed
from msprobe_lite.capture.snapshot.host_copy import HostCopy
from msprobe_lite.capture.torch_compat.state import storage_id
from msprobe_lite.records.call import storage_span

# In elements. A kernel that overruns does so by a vector or a tile.
_MARGIN = 256
_MAX_SPAN_BYTES = 64 << 20


class OutOfBoundsGuard:
    """Copies the memory around a written view before and after the call, and counts the elements that changed.

    Args:
        tensor: The view. Create the guard before the call writes it.
        written: Every tensor that the call may write, since two views may interleave.
        max_bytes: A longer range of memory is not guarded.
        blocking: If False, the copies are only queued.
    """

    def __init__(self, tensor: Tensor, written: list[Tensor], max_bytes: int, blocking: bool) -> None:
        self._copies: list[HostCopy] = []
        self._tensor: Tensor | None = None
        if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            return
        # Other tensors lie beyond the view's ends, and in a distributed job a collective may be filling them now.
        margin = _MARGIN if tensor._base is not None and not is_distributed() else 0
        offset, capacity = int(tensor.storage_offset()), tensor.untyped_storage().nbytes() // tensor.element_size()
        self._start = max(offset - margin, 0)
        self._length = min(offset + storage_span(tensor.shape, tensor.stride()) + margin, capacity) - self._start
        if self._length <= tensor.numel() or self._length * tensor.element_size() > min(max_bytes, _MAX_SPAN_BYTES):
            return
        views = [other for other in written if storage_id(other) == storage_id(tensor)]
        if all(view.dtype == tensor.dtype for view in views):
            self._written_views = [(int(view.storage_offset()), view.shape, view.stride()) for view in views]
            self._tensor, self._shape, self._blocking = tensor, tensor.shape, blocking
            self._copy_range(tensor)

    def copy_again(self) -> None:
        """Copy the same memory after the call, unless the call has resized the view."""
        tensor, self._tensor = self._tensor, None
        if tensor is not None and tensor.shape == self._shape:
            self._copy_range(tensor)

    def count_writes(self) -> int:
        """Return how many elements have changed that belong to no written tensor."""
        if len(self._copies) < 2:
            return 0
        before, after = (copy.snapshot.values.view(torch.uint8).view(self._length, -1) for copy in self._copies)
        changed = (before != after).any(1).nonzero().flatten() + self._start
        for offset, shape, strides in self._written_views:
            positions = torch.tensor(offset, device="cpu")
            for size, stride in zip(shape, strides, strict=True):
                positions = positions.unsqueeze(-1) + torch.arange(size, device="cpu") * stride
            changed = changed[~torch.isin(changed, positions)]
        return len(changed)

    def _copy_range(self, tensor: Tensor) -> None:
        memory = tensor.detach().as_strided((self._length,), (1,), self._start)
        self._copies.append(HostCopy(memory, blocking=self._blocking))
