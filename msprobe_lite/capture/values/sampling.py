"""Gathers a few elements of a tensor with one kernel, and copies those of a whole step to the host in a few copies."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot.host_copy import HostCopy, is_freed
from msprobe_lite.records.call import storage_span
from msprobe_lite.records.module_values import sample_positions

_INTEGER_DTYPES = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
_SAMPLED_DTYPES = _INTEGER_DTYPES | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Integers are also summed, so that a single different token shows. A device may upcast them first, hence the limit.
_MAX_SUMMED_ELEMENTS = 1 << 18
_PLAIN_DISPATCH = Tensor.__torch_dispatch__

_DeviceDtype = tuple[torch.device, torch.dtype]


class DeviceSample(NamedTuple):
    """The sample of one tensor while it is still on the device."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    sharding: str
    # None if the tensor cannot be sampled.
    elements: Tensor | None = None
    # For integers, the sum of the whole tensor.
    total: Tensor | None = None


class _Offsets(NamedTuple):
    """Where the sampled elements of one layout are in memory."""

    span: int
    on_device: Tensor
    # Kept alive for the copy to the device, which is only queued.
    on_host: Tensor


class ElementSampler:
    """Samples the tensors of one step. The caller must disable dispatch modes and autograd."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[Any, ...], _Offsets] = {}

    def sample(self, tensor: Tensor) -> DeviceSample:
        """Gather the elements at `sample_positions`, without waiting. Of a DTensor, sample the local shard."""
        sharding = ""
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH and hasattr(tensor, "_local_tensor"):
            dtensor: Any = tensor
            sharding = f"{list(dtensor.placements)} over {list(dtensor.device_mesh.shape)}"
            tensor = dtensor._local_tensor
        if tensor.is_nested:
            return DeviceSample(tensor.dtype, (), sharding)
        dtype, shape, device = tensor.dtype, tuple(tensor.shape), tensor.device
        if not has_plain_values(tensor) or devices.is_capturing_graph(device):
            return DeviceSample(dtype, shape, sharding)
        if dtype.is_complex:
            tensor = torch.view_as_real(tensor)
            dtype, shape = tensor.dtype, tuple(tensor.shape)
        # Cached by stream too: another stream could read the offsets before they have arrived.
        key = (shape, tensor.stride(), device, devices.stream_id(device))
        span, offsets, _ = self._offsets.get(key) or self._offsets.setdefault(key, _offsets_of(tensor))
        if is_freed(tensor) or dtype not in _SAMPLED_DTYPES:
            return DeviceSample(dtype, shape, sharding)
        # Through a flat view, since a device may copy all of a strided tensor before it gathers.
        elements = tensor.as_strided((span,), (1,)).index_select(0, offsets)
        total = tensor.sum().view(1) if dtype in _INTEGER_DTYPES and tensor.numel() <= _MAX_SUMMED_ELEMENTS else None
        return DeviceSample(dtype, shape, sharding, elements, total)


def has_plain_values(tensor: Tensor) -> bool:
    """Return whether the memory can be read directly. A subclass may have no data, or wait for a collective."""
    is_plain = type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH and tensor.layout is torch.strided
    is_lazy = tensor.is_meta or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return is_plain and not is_lazy and tensor.numel() > 0


def _offsets_of(tensor: Tensor) -> _Offsets:
    offsets = torch.tensor(sample_positions(tensor.numel()), dtype=torch.int64, device="cpu")
    if not tensor.is_contiguous():
        rest, offsets = offsets, torch.zeros_like(offsets)
        for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
            offsets, rest = offsets + rest % size * stride, rest // size
    if devices.has_events(tensor.device):
        offsets = offsets.pin_memory()  # a copy from pageable memory waits for an NPU's stream
    return _Offsets(storage_span(tensor.shape, tensor.stride()), offsets.to(tensor.device, non_blocking=True), offsets)


class SampleBatch:
    """Queues one copy to the host for each device and dtype. The caller must disable dispatch modes."""

    def __init__(self, samples: Iterable[DeviceSample]) -> None:
        groups: dict[_DeviceDtype, list[Tensor]] = {}
        lengths: dict[_DeviceDtype, int] = {}
        # By the id of a sample's tensor: which copy holds it, from where, and up to where.
        self._ranges: dict[int, tuple[_DeviceDtype, int, int]] = {}
        for tensor in (each for sample in samples for each in (sample.elements, sample.total) if each is not None):
            if id(tensor) not in self._ranges:
                groups.setdefault(key := (tensor.device, tensor.dtype), []).append(tensor)
                start = lengths.get(key, 0)
                lengths[key] = start + tensor.numel()
                self._ranges[id(tensor)] = (key, start, lengths[key])
        self.devices = {device for device, _ in groups}
        self._copies = {key: HostCopy(torch.cat(tensors), blocking=False) for key, tensors in groups.items()}

    def read(self, tensor: Tensor) -> Tensor:
        """Return the host copy of a sample's `elements` or `total`. The device must have made the copies."""
        key, start, end = self._ranges[id(tensor)]
        return self._copies[key].snapshot.values[start:end]
