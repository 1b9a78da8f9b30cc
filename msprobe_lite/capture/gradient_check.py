"""The check that every step gets: whether its gradients are finite. It never waits for the device."""

import logging
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.births import SCREENED, largest_magnitudes
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.modules import Modules
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.snapshots import unobserved
from msprobe_lite.capture.staging import Staged
from msprobe_lite.records.origin import Origin

log = logging.getLogger(__name__)

NAME = "step.gradients.default"
# A loss scaler that is still skipping at this scale is not curing anything.
_HOPELESS_SCALE = 1.0
# Each tensor costs the host more than a vector this long costs the device, so such vectors are joined first.
_SHORT_VECTOR = 1 << 14
_REMEMBERED_GROUPINGS = 4096


class _Group(NamedTuple):
    """The positions of the gradients that share a device and a dtype."""

    device: torch.device
    large: list[int]
    small: list[int]


def _grouped(grads: list[Any]) -> list[_Group]:
    groups: dict[tuple[torch.device, torch.dtype], _Group] = {}
    for position, grad in enumerate(grads):
        is_dense = type(grad) is Tensor and grad.layout is torch.strided and not grad.is_meta
        if is_dense and grad.dtype in SCREENED and grad.numel():
            group = groups.setdefault((grad.device, grad.dtype), _Group(grad.device, [], []))
            (group.small if grad.dim() == 1 and len(grad) <= _SHORT_VECTOR else group.large).append(position)
    return list(groups.values())


class GradientCheck:
    """`on_trip` is called for the 1st, 2nd, 4th, 8th, ... run of steps whose gradients are not finite."""

    def __init__(self, ledger: Ledger, courier: Courier, modules: Modules, on_trip: Callable[[], None]) -> None:
        self._ledger, self._courier, self._modules, self._on_trip = ledger, courier, modules, on_trip
        self._queued: list[tuple[Tensor, list[Tensor]]] = []
        self._groups: dict[tuple[Any, ...], list[_Group]] = {}
        self._scale: weakref.ref[Tensor] | None = None
        self._last_spoilt: int | None = None
        self._scale_is_hopeless = self._has_sparse = False
        self._trips = self._step = 0

    def add(self, step: int, parameters: list[Tensor]) -> None:
        if step != self._step:
            self.flush()
            self._step = step
        with unobserved(), torch.no_grad():
            grads: list[Any] = [parameter.grad for parameter in parameters]
            key = (id(parameters[0]) if parameters else 0, *map(type, grads))
            if key not in self._groups and len(self._groups) >= _REMEMBERED_GROUPINGS:
                self._groups.clear()
            if set(key[1:]) - {Tensor, type(None)}:
                grads = [getattr(grad, "_local_tensor", grad) for grad in grads]  # a DTensor's shard
            if self._has_sparse or key not in self._groups:
                self._has_sparse |= any(grad is not None and grad.is_sparse for grad in grads)
                grads = [grad._values() if grad is not None and grad.is_sparse else grad for grad in grads]
            # Taken out while it is in use, so that one which no longer fits is made anew.
            known = self._groups.pop(key, None)
            groups = _grouped(grads) if known is None or self._has_sparse else known
            for device, large, small in groups:
                if not devices.is_capturing_graph(device):
                    tensors = [grads[position] for position in large]
                    tensors += [torch.cat([grads[position] for position in small])] if small else []
                    self._queued.append((largest_magnitudes(tensors), [parameters[position] for position in large]))
            self._groups[key] = groups

    def flush(self) -> None:
        places = {magnitudes.device for magnitudes, _ in self._queued}
        if not places or any(map(devices.is_capturing_graph, places)):
            return
        step, queued, self._queued = self._step, self._queued, []
        with unobserved():
            copies = [(Staged(magnitudes, waits=False), owners) for magnitudes, owners in queued]
        self._courier.when_copied(places, lambda: self._read(step, copies, next(iter(places))))

    def _read(self, step: int, copies: list[tuple[Staged, list[Tensor]]], device: torch.device) -> None:
        with unobserved():
            read = [(copy.numbers(), owners) for copy, owners in copies]
        if all(all(map(math.isfinite, values)) for values, _ in read):
            return
        last, self._last_spoilt = self._last_spoilt, step
        if last is None or not 0 <= step - last <= 1:
            pairs = (pair for values, owners in read for pair in zip(values, owners, strict=False))
            spoilt = [owner for largest, owner in pairs if not math.isfinite(largest)]
            # Backward runs from the last parameter to the first, so the last that is spoilt is nearest the source.
            module = self._modules.owner_of(spoilt[-1]) if spoilt else ""
            self._report(step, device, module, "its gradients are not finite")

    def follow_loss_scale(self, scale: Tensor) -> None:
        self._scale = weakref.ref(scale)

    def check_loss_scale(self, step: int) -> None:
        """For a step that goes on: a scaler that skips does not call the optimizer, so its scale is all that shows."""
        scale = self._scale() if self._scale else None
        if scale is not None and not devices.is_capturing_graph(device := scale.device):
            with unobserved():
                copy = Staged(scale.view(()), waits=False)
            self._courier.when_copied([device], lambda: self._read_scale(step, copy, device))

    def _read_scale(self, step: int, copy: Staged, device: torch.device) -> None:
        with unobserved():
            scale = copy.numbers()
        was_hopeless, self._scale_is_hopeless = self._scale_is_hopeless, scale < _HOPELESS_SCALE
        if self._scale_is_hopeless and not was_hopeless:
            self._report(step, device, "", f"its gradients are not finite even at a loss scale of {2 * scale:g}")

    def _report(self, step: int, device: torch.device, module: str, what: str) -> None:
        message = f'step {step}: {what}; to see the call where that begins, run again with steps="{step}"'
        self._trips += 1
        self._ledger.warn(NAME, Origin(current_rank(), step, "backward", module), devices.describe(device), "", message)
        if self._trips.bit_count() == 1:
            log.warning("%s", message)
            self._on_trip()
