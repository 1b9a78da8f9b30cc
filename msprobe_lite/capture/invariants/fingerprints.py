"""Takes a small summary of a tensor on its device, and compares two of them once they have reached the host."""

import contextlib
import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.host_copy import HostCopy, is_freed
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.operators.slicing.gather import without_broadcast
from msprobe_lite.records.call import DTYPES

SAMPLES = 512
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_READABLE_DTYPES = frozenset(dtype for dtype in DTYPES.values() if not dtype.is_complex)
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
# The device's time is estimated, since measuring it would take two events for each small kernel.
_DEVICE_BYTES_PER_SECOND = 1e12


def local_values(tensor: Any) -> Tensor | None:
    """Return the dense tensor that holds the values here, or None if there is none. Call this inside `no_modes`."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    if not isinstance(tensor, Tensor) or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or is_lazy(tensor):
        return None
    if not (tensor.numel() and torch._C._has_storage(tensor)) or tensor._is_zerotensor() or is_freed(tensor):
        return None
    if tensor.is_conj() or tensor.is_neg() or torch._is_functional_tensor(tensor):
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach())
    return tensor if tensor.dtype in _READABLE_DTYPES else None


def can_read(tensor: Tensor) -> bool:
    """Return whether kernels of ours may read a result of `local_values` now."""
    if tensor.is_cpu:
        return True
    device = tensor.device
    return not (
        devices.is_capturing_graph(device) or devices.compiles_each_shape(device) or devices.has_private_format(tensor)
    )


def lattice(tensor: Tensor, limit: int) -> Tensor:
    """Return a view of at most `limit` elements, evenly spread along every axis. They depend only on the shape."""
    if tensor.numel() <= limit:
        return tensor
    sizes, steps = _lattice_of(tensor.shape, limit)
    return tensor.as_strided(sizes, [step * stride for step, stride in zip(steps, tensor.stride(), strict=True)])


@lru_cache(maxsize=1024)
def _lattice_of(shape: tuple[int, ...], limit: int) -> tuple[list[int], list[int]]:
    sizes, steps = list(shape), [1] * len(shape)
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        sizes[axis] = min(shape[axis], int(limit ** (1 / (len(shape) - done)) + 1e-6))
        step = shape[axis] // sizes[axis]
        # An odd step does not meet the same channel of every head.
        steps[axis], limit = step - (step > 2 and step % 2 == 0), limit // sizes[axis]
    return sizes, steps


class Difference(NamedTuple):
    """How the samples of two tensors differ."""

    # The norm of the difference, relative to the norm of the earlier tensor, and to its spread around its mean.
    error: float
    error_by_spread: float
    # The share of the elements that differ by over a tenth of the typical difference. Zeros in both do not count.
    share: float
    # The first elements agree and all others differ, as when a buffer's spare rows hold anything.
    is_tail: bool
    # They hold the same values in another order.
    is_reordered: bool

    def __str__(self) -> str:
        if not self.error:
            return "in a few elements"
        return f"by {100 * self.error:.3g}% of its norm" if self.error < 10 else "entirely"


class Fingerprint:
    """Samples of a tensor's bits, and a sum of them all. They are on the device until a `FingerprintReader` has run."""

    __slots__ = ("bits", "checksum", "device", "dtype", "parts", "shape", "stream", "summed_as")

    def __init__(self, tensor: Tensor, limit: int) -> None:
        self.shape, self.dtype, self.device = tuple(tensor.shape), tensor.dtype, tensor.device
        integers = tensor.detach().view(_INTEGERS[tensor.element_size()])
        self.parts = [lattice(integers, limit).clone(memory_format=torch.contiguous_format)]
        # Only sums that were taken in the same way can be compared.
        self.summed_as: Any = None
        if tensor.numel() > limit:
            words = _as_words(integers)
            self.parts.append(words.sum(dtype=words.dtype))
            self.summed_as = words.dtype, words.shape, words.stride()
        has_streams = devices.has_events(self.device)
        self.stream = device_module(self.device.type).current_stream(self.device) if has_streams else None
        self.bits = self.checksum = b""

    def equals(self, other: "Fingerprint") -> bool:
        """Return whether the tensors had the same bits, as far as that can be told."""
        if (self.shape, self.dtype, self.bits) != (other.shape, other.dtype, other.bits):
            return False
        return self.summed_as != other.summed_as or self.checksum == other.checksum

    def values(self) -> Tensor:
        """Return the samples as a vector in fp64."""
        return torch.frombuffer(bytearray(self.bits), dtype=torch.uint8).view(self.dtype).double()

    def difference(self, later: "Fingerprint") -> Difference:
        """Compare it with the fingerprint of a tensor of the same shape."""
        old, new = self.values(), later.values()
        is_same = (old == new) | (old.isnan() & new.isnan())
        gaps = (old - new).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
        finite = old.nan_to_num(0, 0, 0)
        gap, size, spread = (float(each.norm()) for each in (gaps, finite, finite - finite.mean()))
        is_marked = (gaps >= 0.1 * gaps[~is_same].median()) & ~is_same if gap else ~is_same
        marks = is_marked[(old != 0) | (new != 0)].tolist() or [False]
        agreeing = marks.index(True) if any(marks) else 0
        if self.summed_as is None:
            is_reordered = float((old.sort().values - new.sort().values).norm()) <= gap / 100
        else:
            is_reordered = (self.summed_as, self.checksum) == (later.summed_as, later.checksum)
        return Difference(
            gap / size if size else math.inf if gap else 0.0,
            gap / spread if spread else math.inf if gap else 0.0,
            sum(marks) / len(marks),
            agreeing >= max(len(marks) / 32, 4) and sum(marks) >= 0.8 * (len(marks) - agreeing),
            is_reordered and old.unique().numel() > 2,
        )


class FingerprintReader:
    """Takes fingerprints, and brings many of them to the host in one copy, without waiting for the device."""

    def __init__(self, copy_queue: CopyQueue) -> None:
        self._copy_queue = copy_queue
        # The estimated time of the sums on accelerators. Whoever pays for it resets this.
        self.device_seconds = 0.0

    def take(self, tensor: Any, limit: int = SAMPLES) -> Fingerprint | None:
        """Return a tensor's fingerprint, or None if its values cannot be read. Call this inside `no_modes`."""
        if (values := local_values(tensor)) is None or not can_read(values):
            return None
        if not values.is_cpu:
            self.device_seconds += values.numel() * values.element_size() / _DEVICE_BYTES_PER_SECOND
        return Fingerprint(values, limit)

    def read(self, fingerprints: Iterable[Fingerprint | None], on_read: Callable[[], None]) -> None:
        """Call `on_read` once all these can be compared. Call this inside `no_modes`."""
        groups: defaultdict[Any, dict[Fingerprint, list[Tensor]]] = defaultdict(dict)
        for each in fingerprints:
            if each is not None and each.parts:
                groups[each.device, each.stream and each.stream.stream_id][each], each.parts = each.parts, []
        for (device, stream_id), group in groups.items():
            # Each is copied on the stream that made it, which the current one may never wait for.
            is_current = stream_id == devices.stream_id(device)
            with (
                contextlib.nullcontext() if is_current else device_module(device.type).stream(next(iter(group)).stream)
            ):
                self._start_copy(device, group)

        def callback() -> None:
            with no_modes():
                on_read()

        self._copy_queue.on_complete((), callback)

    def _start_copy(self, device: torch.device, group: dict[Fingerprint, list[Tensor]]) -> None:
        flat = [part.view(-1).view(torch.uint8) for parts in group.values() for part in parts]
        copy, lengths = HostCopy(joined(flat), blocking=False), [len(part) for part in flat]
        fields = [(each, name) for each, parts in group.items() for name in ("bits", "checksum")[: len(parts)]]

        def unpack() -> None:
            for (fingerprint, name), data in zip(fields, split_bytes(copy, lengths), strict=True):
                setattr(fingerprint, name, data)

        self._copy_queue.on_complete([device], unpack)


def joined(vectors: list[Tensor]) -> Tensor:
    """Concatenate vectors of one dtype. Autocast would refuse some."""
    with torch._C._DisableAutocast():
        return torch.cat(vectors)


def split_bytes(copy: HostCopy, lengths: Iterable[int]) -> list[bytes]:
    """Return the bytes of a complete copy, cut into pieces of these lengths."""
    with no_modes():
        data = ctypes.string_at(copy.snapshot.values.data_ptr(), copy.nbytes)
    pieces, start = [], 0
    for length in lengths:
        pieces.append(data[start : start + length])
        start += length
    return pieces


def _as_words(integers: Tensor) -> Tensor:
    """Return a view in 32 bits if there is one. Every device sums those quickly, and the sum wraps around."""
    size = integers.element_size()
    if integers.is_contiguous() and not (integers.numel() * size % 4 or integers.storage_offset() * size % 4):
        return integers.view(-1).view(torch.int32)
    return without_broadcast(integers)
