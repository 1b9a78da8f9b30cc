"""Copies the samples of a finished timeline to the host, and turns them into a `StepValues` record."""

from bisect import bisect_left

import torch
from msgspec.structs import replace

from msprobe_lite.capture import devices
from msprobe_lite.capture.devices import CPU
from msprobe_lite.capture.values.sampling import DeviceSample, SampleBatch
from msprobe_lite.capture.values.timeline import Timeline
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.module_values import Sample, StepValues, pack_numbers


class PendingValues:
    """The values of one step while they are copied to the host. Creating it queues the copies."""

    def __init__(self, timeline: Timeline) -> None:
        self._tensors = sorted(timeline.tensors.items(), key=lambda item: item[1].position)
        self._batch = SampleBatch(term for _, tensor in self._tensors for term in tensor.terms)
        # Some positions of the timeline are unused, so the error sources are numbered again.
        positions = [tensor.position for _, tensor in self._tensors]
        sources = [replace(each, position=bisect_left(positions, each.position)) for each in timeline.error_sources]
        self._values = StepValues(
            rank=timeline.rank,
            step=timeline.step,
            device=devices.describe(next(iter(self._batch.devices - {CPU}), CPU)),
            trained=timeline.trained,
            calls=timeline.calls,
            samples=[],
            error_sources=sources,
            left_out=timeline.left_out,
            tied_weights=timeline.tied_weights,
        )

    def read(self) -> tuple[StepValues, bytes]:
        """Return the record and its sampled numbers. Any thread may call this, once the device has made the copies.

        Equal numbers are stored once, since one module's output is often the next one's input.
        """
        starts: dict[bytes, int] = {}
        samples, end = [], 0
        for (call, role, label), tensor in self._tensors:
            first, numbers = tensor.terms[0], self._packed_sum(tensor.terms)
            if numbers and numbers not in starts:
                starts[numbers], end = end, end + len(numbers) // 4
            total = None if first.total is None else int(self._batch.read(first.total))
            dtype = torch_name(first.dtype)
            samples.append(Sample(call, role, label, dtype, first.shape, starts.get(numbers), total, first.sharding))
        return replace(self._values, samples=samples), b"".join(starts)

    def _packed_sum(self, terms: list[DeviceSample]) -> bytes:
        """Return the packed sum of the terms, or no bytes if one was not sampled or their shapes differ."""
        elements = [self._batch.read(term.elements).float() for term in terms if term.elements is not None]
        if len(elements) < len(terms) or len({(term.shape, term.sharding) for term in terms}) > 1:
            return b""
        return pack_numbers((elements[0] if len(elements) == 1 else torch.stack(elements).sum(0)).tolist())
