"""Decides which non-finite losses and gradients are reported, and which are a loss scaler's routine."""

import logging
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.records.gaps import GRADIENT_CHECK
from msprobe_lite.records.origin import Origin, Phase

log = logging.getLogger(__name__)

# A loss scaler that keeps skipping at this scale is not curing anything.
_HOPELESS_SCALE, _HOPELESS_SKIPS = 1.0, 3
# A scaler that has found its scale skips a step or two in a row.
_UNUSUAL_SKIPS = 5

# What would show that a finding was routine: a scaler skips this update, an optimizer steps, or a scaler recovers.
Excuse = Literal["skip", "update", "recovery"]


class Moment(NamedTuple):
    step: int
    is_watched: bool


class Finding(NamedTuple):
    moment: Moment
    device: torch.device
    what: str
    phase: Phase = "backward"
    module: str = ""


class NonFiniteSteps:
    """Gives one Warning for each run of such steps. `on_trip` is called for the 1st, 2nd, 4th, 8th, ... of them."""

    def __init__(self, ledger: Ledger, on_trip: Callable[[], None]) -> None:
        self._ledger, self._on_trip = ledger, on_trip
        self._held: dict[Excuse, Finding] = {}
        self._reported = range(0)
        self._trips = self._skips = 0
        self._first_skip: Moment | None = None
        self._scaler_has_updated = False

    def report(self, finding: Finding) -> None:
        """For a finding that no loss scaler can cause. One that was held may be where it began."""
        self.release("skip")
        self.release("update")
        self._warn(finding)

    def hold(self, finding: Finding, excuse: Excuse) -> None:
        """Keeps the first such finding until it is excused or released."""
        if not self._continues(finding):
            self._held.setdefault(excuse, finding)

    def excuse(self, excuse: Excuse) -> None:
        self._held.pop(excuse, None)

    def release(self, excuse: Excuse | None = None) -> None:
        """Reports what waits for that excuse, or everything."""
        for key in [key for key in self._held if excuse in (None, key)]:
            self._warn(self._held[key])
            self.excuse(key)

    def scaler_updates(self, moment: Moment, device: torch.device, scale: float, skipped: bool) -> None:
        if not skipped:
            self._skips, self._first_skip, self._scaler_has_updated = 0, None, True
            self.excuse("recovery")
            self.release("skip")
            return
        self.excuse("skip")
        self.excuse("update")
        self._skips, self._first_skip = self._skips + 1, self._first_skip or moment
        if self._skips >= _HOPELESS_SKIPS and scale <= _HOPELESS_SCALE:
            self.excuse("recovery")
            what = f"its gradients are not finite even at a loss scale of {scale:g}"
            self._warn(Finding(self._first_skip, device, what))
        elif self._skips >= _UNUSUAL_SKIPS and self._scaler_has_updated:
            what = "its gradients are not finite, and the loss scaler has skipped every update since"
            self.hold(Finding(self._first_skip, device, what), "recovery")

    def _continues(self, finding: Finding) -> bool:
        """Returns whether the finding belongs to the run of steps that was reported last, and extends that run."""
        step, steps = finding.moment.step, self._reported
        if continues := bool(steps) and steps.start <= step <= steps.stop:
            self._reported = range(steps.start, max(steps.stop, step + 1))
        return continues

    def _warn(self, finding: Finding) -> None:
        if self._continues(finding):
            return
        (step, is_watched), device, what, phase, module = finding
        advice = f'to see the call where that begins, run again with steps="{step}"'
        if is_watched:
            advice = "this step was watched, so if no call is named, look at the batch, the weights and the step before"
        message = f"step {step}: {what}; {advice}"
        self._ledger.warn(
            GRADIENT_CHECK, Origin(current_rank(), step, phase, module), devices.describe(device), "", message
        )
        self._reported, self._trips = range(step, step + 1), self._trips + 1
        if self._trips.bit_count() == 1:
            log.warning("%s", message)
            self._on_trip()
