"""Recognises tensors from `torch_npu.empty_with_swapped_memory`, which are in the host's memory.

Only six operators are documented to accept them, so we launch nothing on one.
"""

from bisect import bisect_right
from typing import Any

import torch

from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.records.tree import tensors_in


class SwappedMemory:
    """Finds swapped tensors by their address: they carry no mark, but are in no segment of the NPU's allocator."""

    def __init__(self) -> None:
        # The start and end of each segment, in order.
        self._bounds: list[int] = []
        # The reserved bytes of each device when the segments were last read.
        self._reserved: dict[torch.device, int] = {}

    def holds_any(self, arguments: Any) -> bool:
        """Return whether any tensor among the nested arguments is in swapped memory."""
        return any(map(self._holds, tensors_in(arguments)))

    def _holds(self, tensor: torch.Tensor) -> bool:
        if tensor.device.type != "npu" or tensor.layout is not torch.strided or not tensor.numel():
            return False
        address = tensor.untyped_storage().data_ptr()
        if not address or self._is_in_a_segment(address):
            return False
        backend = device_module(tensor.device.type)
        if (reserved := backend.memory_reserved(tensor.device)) != self._reserved.get(tensor.device):
            segments = backend.memory_snapshot()
            self._bounds = sorted(each["address"] + size for each in segments for size in (0, each["total_size"]))
            self._reserved[tensor.device] = reserved
        return bool(reserved) and not self._is_in_a_segment(address)

    def _is_in_a_segment(self, address: int) -> bool:
        return bisect_right(self._bounds, address) % 2 == 1
