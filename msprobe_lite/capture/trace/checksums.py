"""Launches the sums that stand for a model's input or output in the trace."""

import hashlib
import math

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.trace.readback import stream_id

INTEGER_DTYPES = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
# A device may upcast a tensor before it sums it.
MAX_SUMMED_INTEGERS = 1 << 22
# Of a larger output, evenly spaced elements go into the signed sums.
_MAX_SIGNS = 1 << 18
_SIGNED_SUMS = 4
_MAX_CACHED_LENGTHS = 64


def wide_norm(tensor: Tensor) -> Tensor:
    """Return the 2-norm in at least fp32."""
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=_wide(tensor.dtype))
    return norm


def wide_sum(tensor: Tensor) -> Tensor:
    """Return the sum in at least fp32."""
    return tensor.sum(dtype=_wide(tensor.dtype))


class SignedSums:
    """Adds up the elements of a tensor with fixed random signs, which are a part of the stored format.

    Between two tensors, these sums differ by about the norm of the tensors' difference. So they also show a
    permutation, which keeps the norm. The caller must be inside `no_modes`.
    """

    def __init__(self) -> None:
        # By the device, the stream and the dtype: the signs on the host, which the copy needs, and on the device.
        self._signs: dict[tuple[torch.device, int | None, torch.dtype], tuple[Tensor, Tensor]] = {}
        self._views: dict[tuple[torch.device, int | None, torch.dtype, int], Tensor] = {}

    def launch(self, tensor: Tensor) -> list[Tensor]:
        """Return a vector of up to four sums, or nothing for a large tensor that would have to be copied first."""
        if (count := tensor.numel()) > _MAX_SIGNS:
            if not tensor.is_contiguous():
                return []
            stride = sampling_stride(count)
            count = count // stride // _SIGNED_SUMS * _SIGNED_SUMS
            tensor = tensor.view(-1)[: count * stride : stride]
        key = (tensor.device, stream_id(tensor.device), tensor.dtype, count)
        if (signs := self._views.get(key)) is None:
            if len(self._views) >= _MAX_CACHED_LENGTHS:
                self._views.clear()
            signs = self._views[key] = self._all_signs(*key[:3])[:count].view(math.gcd(count, _SIGNED_SUMS), -1)
        return [(tensor.reshape_as(signs) * signs).sum(1, dtype=_wide(tensor.dtype))]

    def _all_signs(self, device: torch.device, stream: int | None, dtype: torch.dtype) -> Tensor:
        if (device, stream, dtype) not in self._signs:
            random_bytes = torch.frombuffer(bytearray(hashlib.shake_128().digest(_MAX_SIGNS)), dtype=torch.int8)
            signs = (random_bytes % 2 * 2 - 1).to(dtype)
            signs = signs.pin_memory() if devices.has_events(device) else signs
            self._signs[device, stream, dtype] = signs, signs.to(device, non_blocking=True)
        return self._signs[device, stream, dtype][1]


def sampling_stride(count: int) -> int:
    """Return the distance between the elements in a tensor's signed sums. It is coprime to the length of any row."""
    if count <= _MAX_SIGNS:
        return 1
    stride = -(-count // _MAX_SIGNS)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32
