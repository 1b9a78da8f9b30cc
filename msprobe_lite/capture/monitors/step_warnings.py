"""Decides which non-finite losses and gradients get a Warning, and which are routine under a loss scaler."""

import logging
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.stats import CaptureStats
from msprobe_lite.records.gaps import GRADIENT_CHECK_OP
from msprobe_lite.records.metadata import Origin, Phase

log = logging.getLogger(__name__)

# If a loss scaler has skipped this many steps in a row, and its scale is this low, a lower scale will not help.
_MAX_SKIPS_AT_MIN_SCALE, _MIN_SCALE = 3, 1.0
# A scaler that has found its scale skips only a step or two in a row.
_UNUSUAL_SKIPS = 5


class ClearedBy(Enum):
    """The later event that would show that a non-finite step was routine."""

    # The loss scaler skips the update.
    SCALER_SKIP = auto()
    # The training loop has dropped these gradients by itself, and goes on to an update.
    OPTIMIZER_STEP = auto()
    # The loss scaler stops skipping.
    SCALER_RECOVERY = auto()


class StepInfo(NamedTuple):
    """A step's number, and whether its calls are checked."""

    number: int
    is_checked: bool


class NonFiniteStep(NamedTuple):
    """A step in which the loss, the gradients or the model's output were not finite."""

    step: StepInfo
    device: torch.device
    description: str
    phase: Phase = "backward"
    module: str = ""


class StepWarnings:
    """Sends one Warning for each series of consecutive non-finite steps.

    The 1st, 2nd, 4th, 8th, ... Warning is also logged, and calls `on_warning`. Unless it `is_on`, none is sent.
    """

    def __init__(self, stats: CaptureStats, on_warning: Callable[[], None], is_on: bool = True) -> None:
        self._stats, self._on_warning, self._is_on = stats, on_warning, is_on
        self._held: dict[ClearedBy, NonFiniteStep] = {}
        self._reported_steps = range(0)
        self._sent = self._skips = 0
        self._first_skip: StepInfo | None = None
        self._scaler_has_stepped = False

    def report(self, found: NonFiniteStep) -> None:
        """Warn of a step that no loss scaler explains, after any held step, since the problem may have begun there."""
        self.send_held(ClearedBy.SCALER_SKIP)
        self.send_held(ClearedBy.OPTIMIZER_STEP)
        self._warn(found)

    def hold(self, found: NonFiniteStep, event: ClearedBy) -> None:
        """Keep a step until the event clears it or it is sent. Only the first step for each event is kept."""
        if not self._extends_reported(found):
            self._held.setdefault(event, found)

    def clear(self, event: ClearedBy) -> None:
        """Drop the step that is held for this event, which has now happened."""
        self._held.pop(event, None)

    def send_held(self, event: ClearedBy | None = None) -> None:
        """Warn of the step that is held for this event, which will not happen, or of all held steps."""
        for key in [key for key in self._held if event in (None, key)]:
            self._warn(self._held[key])
            self.clear(key)

    def on_scaler_update(self, step: StepInfo, device: torch.device, scale: float, *, skipped: bool) -> None:
        """Clear or send the held steps after a loss scaler's update, and warn if it keeps skipping."""
        if not skipped:
            self._skips, self._first_skip, self._scaler_has_stepped = 0, None, True
            self.clear(ClearedBy.SCALER_RECOVERY)
            self.send_held(ClearedBy.SCALER_SKIP)
            return
        self.clear(ClearedBy.SCALER_SKIP)
        self.clear(ClearedBy.OPTIMIZER_STEP)
        self._skips, self._first_skip = self._skips + 1, self._first_skip or step
        if self._skips >= _MAX_SKIPS_AT_MIN_SCALE and scale <= _MIN_SCALE:
            self.clear(ClearedBy.SCALER_RECOVERY)
            description = f"its gradients are not finite even at a loss scale of {scale:g}"
            self._warn(NonFiniteStep(self._first_skip, device, description))
        elif self._skips >= _UNUSUAL_SKIPS and self._scaler_has_stepped:
            description = "its gradients are not finite, and the loss scaler has skipped every update since"
            self.hold(NonFiniteStep(self._first_skip, device, description), ClearedBy.SCALER_RECOVERY)

    def _extends_reported(self, found: NonFiniteStep) -> bool:
        """Return whether the step belongs to the series that was reported last, and if so add it to that series."""
        number, steps = found.step.number, self._reported_steps
        if extends := bool(steps) and steps.start <= number <= steps.stop:
            self._reported_steps = range(steps.start, max(steps.stop, number + 1))
        return extends

    def _warn(self, found: NonFiniteStep) -> None:
        if not self._is_on or self._extends_reported(found):
            return
        number = found.step.number
        message = f"step {number}: {found.description}"
        origin = Origin(current_rank(), number, found.phase, found.module)
        self._stats.send_warning(GRADIENT_CHECK_OP, origin, devices.describe(found.device), "", message)
        self._reported_steps, self._sent = range(number, number + 1), self._sent + 1
        if self._sent.bit_count() == 1:
            log.warning("%s; %s", message, _advice(found.step))
            self._on_warning()


def _advice(step: StepInfo) -> str:
    if step.is_checked:
        return "this step was checked, so if no call is named, look at the batch, the weights and the step before"
    return f'to find the call where it begins, run again with steps="{step.number}"'
