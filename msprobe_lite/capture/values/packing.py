"""Makes a record of a timeline."""

from bisect import bisect_left

import msgspec
import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.profiles import CPU
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.values.probes import Probe, Shipment
from msprobe_lite.capture.values.timeline import Timeline
from msprobe_lite.records.call import short_name
from msprobe_lite.records.values import Sample, Values, pack_numbers


class Parcel:
    """Queues the copies. `opened` may be called once the device has made them, on any thread."""

    def __init__(self, timeline: Timeline) -> None:
        self._taken = sorted(timeline.taken.items(), key=lambda item: item[1].position)
        self._shipment = Shipment(probe for _, taken in self._taken for probe in taken.probes)
        self.devices = self._shipment.devices
        clock = [taken.position for _, taken in self._taken]
        remarks = [msgspec.structs.replace(r, position=bisect_left(clock, r.position)) for r in timeline.remarks]
        device = devices.describe(next(iter(self.devices - {CPU}), CPU))
        self._values = Values(
            current_rank(),
            timeline.step,
            device,
            timeline.trained,
            timeline.visits,
            [],
            remarks,
            timeline.left_out,
            timeline.ties,
        )

    def opened(self) -> tuple[Values, bytes]:
        """One module's output is the next one's input, and the same numbers are stored once."""
        starts: dict[bytes, int] = {}
        samples, end = [], 0
        for (visit, role, label), taken in self._taken:
            first, numbers = taken.probes[0], self._numbers(taken.probes)
            if numbers and numbers not in starts:
                starts[numbers], end = end, end + len(numbers) // 4
            total = None if first.total is None else int(self._shipment.read(first.total))
            dtype = short_name(first.dtype)
            samples.append(Sample(visit, role, label, dtype, first.shape, starts.get(numbers), total, first.sharding))
        return msgspec.structs.replace(self._values, samples=samples), b"".join(starts)

    def _numbers(self, probes: list[Probe]) -> bytes:
        parts = [self._shipment.read(probe.elements).float() for probe in probes if probe.elements is not None]
        if len(parts) < len(probes) or len({(probe.shape, probe.sharding) for probe in probes}) > 1:
            return b""
        return pack_numbers((parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)).tolist())
