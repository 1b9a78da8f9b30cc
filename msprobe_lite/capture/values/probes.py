"""Takes a few elements of a tensor with one kernel, and brings those of a whole step to the host in a few copies."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.screening import SCREENED
from msprobe_lite.capture.staging import Staged
from msprobe_lite.records.call import span_of
from msprobe_lite.records.values import positions

_WHOLE = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
_SAMPLED = SCREENED | _WHOLE
# One other token must not go unnoticed, so integers are summed too. A device may widen them first.
_MOST_SUMMED = 1 << 18
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


class Probe(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    sharding: str
    # Both on the device. None if the tensor cannot be sampled.
    elements: Tensor | None = None
    total: Tensor | None = None


class _Offsets(NamedTuple):
    span: int
    on_device: Tensor
    # A copy that is only queued still needs it.
    on_host: Tensor


class Prober:
    """For one step. Its caller hides it from dispatch modes and from autograd."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[Any, ...], _Offsets] = {}

    def probe(self, tensor: Tensor) -> Probe:
        sharding = ""
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH and hasattr(tensor, "_local_tensor"):
            whole: Any = tensor
            sharding, tensor = f"{list(whole.placements)} over {list(whole.device_mesh.shape)}", whole._local_tensor
        if tensor.is_nested:
            return Probe(tensor.dtype, (), sharding)
        dtype, shape, device = tensor.dtype, tuple(tensor.shape), tensor.device
        if not _holds_values(tensor) or devices.is_capturing_graph(device):
            return Probe(dtype, shape, sharding)
        if dtype.is_complex:
            tensor = torch.view_as_real(tensor)
            dtype, shape = tensor.dtype, tuple(tensor.shape)
        # By stream too: another one could read the offsets before they have arrived.
        key = (shape, tensor.stride(), device, devices.stream_id(device))
        span, offsets, _ = self._offsets.get(key) or self._offsets.setdefault(key, _offsets_of(tensor))
        is_freed = tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * tensor.element_size()
        if is_freed or dtype not in _SAMPLED:
            return Probe(dtype, shape, sharding)
        # Through a flat view, since a device may copy the whole of a strided tensor before it gathers.
        elements = tensor.as_strided((span,), (1,)).index_select(0, offsets)
        total = tensor.sum().view(1) if dtype in _WHOLE and tensor.numel() <= _MOST_SUMMED else None
        return Probe(dtype, shape, sharding, elements, total)


def _holds_values(tensor: Tensor) -> bool:
    """A subclass may hold none, or wait for a collective when it is touched."""
    is_plain = type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH and tensor.layout is torch.strided
    is_lazy = tensor.is_meta or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return is_plain and not is_lazy and tensor.numel() > 0


def _offsets_of(tensor: Tensor) -> _Offsets:
    offsets = torch.tensor(positions(tensor.numel()), dtype=torch.int64, device="cpu")
    if not tensor.is_contiguous():
        rest, offsets = offsets, torch.zeros_like(offsets)
        for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
            offsets, rest = offsets + rest % size * stride, rest // size
    if devices.has_events(tensor.device):
        offsets = offsets.pin_memory()  # a copy from pageable memory waits for an NPU's stream
    return _Offsets(span_of(tensor.shape, tensor.stride()), offsets.to(tensor.device, non_blocking=True), offsets)


class Shipment:
    """Made like a probe. It can be read once the device has got that far."""

    def __init__(self, probes: Iterable[Probe]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        # By the identity of a probe's tensor: its copy, and its stretch of that.
        self._places: dict[int, tuple[tuple[torch.device, torch.dtype], int, int]] = {}
        ends: dict[tuple[torch.device, torch.dtype], int] = {}
        for part in (part for probe in probes for part in (probe.elements, probe.total) if part is not None):
            if id(part) not in self._places:
                groups.setdefault(key := (part.device, part.dtype), []).append(part)
                start = ends.get(key, 0)
                ends[key] = start + part.numel()
                self._places[id(part)] = (key, start, ends[key])
        self.devices = {device for device, _ in groups}
        self._copies = {key: Staged(torch.cat(parts), waits=False) for key, parts in groups.items()}

    def read(self, part: Tensor) -> Tensor:
        key, start, end = self._places[id(part)]
        return self._copies[key].snapshot.values[start:end]
