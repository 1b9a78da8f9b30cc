"""Notes the numbers that a script reads from its tensors."""

import math
from typing import Any

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.diagnose.changes.base import Change, dense
from msprobe_lite.diagnose.events import Reading, Request
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.tree import tensors_in

_MAX_READINGS = 10_000


class Readings(Change):
    """Reports each value that the code outside the modules takes from a tensor, or copies from the device."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._count = 0

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Run the call, and report its result if the script reads it."""
        result = self.run_kernel(kernel, args, kwargs)
        if place.phase == "forward" and self._count < _MAX_READINGS and self.is_outside_modules:
            value = result if kernel.spec.has(OpFlag.READS_ON_HOST) else None
            on_host = [each for each in dense(tensors_in(result)) if each.is_cpu]
            is_from_device = devices.device_of(tensors_in(args), None).type != "cpu"
            if on_host and is_from_device and not (kernel.named_arguments(args, kwargs).get("non_blocking")):
                with no_modes():
                    value = torch.linalg.vector_norm(on_host[0].detach().to(torch.complex128)).item()
            if isinstance(value, int | float):
                self._count += 1
                self.send(Reading(self.origin(place), float(value) if math.isfinite(value) else None))
        return result
