"""Defines what the pipeline hands to the code that copies and sends a sampled call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.sampling.sampler import Sampler
from msprobe_lite.capture.signature_info import SignatureInfo
from msprobe_lite.capture.stats import CaptureStats
from msprobe_lite.errors import NotCapturable, SkipCause
from msprobe_lite.operators.slicing.plan import NotSliceable
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Result, Status

_MAX_REASON_LENGTH = 300
_CHECKED_INSIDE = "its kernel is Python code, and the calls inside it have rows of their own"

# Takes the result of the call, copies the outputs, and sends the record.
OnResult = Callable[[Any], None]


@dataclass(eq=False)
class SampledCall:
    """A call that has passed the filters and the sampler, with the means to send it and to account for its cost.

    It holds none of the call's tensors, so it may be kept until the backward pass or the end of the step.
    """

    # The record so far: its name, origin, device and signature.
    header: Call
    kernel: Kernel
    info: SignatureInfo
    # The number of earlier calls of this signature in the step.
    site: int
    _waits_for_device: bool
    _sampler: Sampler
    _stats: CaptureStats
    # Set this if the record shows any NaN that the call made. The NaN monitor then leaves the report to the check.
    shows_any_nan: bool = False
    # Set this if the calls inside it are checked. It then passes, unless the server has a reference for it.
    is_checked_inside: bool = False

    def synchronize(self) -> None:
        """Wait for the device, if this call must not be copied while kernels are running.

        The pipeline calls this outside its own error handling, because an error from here is the user's.
        """
        if self._waits_for_device:
            devices.synchronize_stream(self.info.device)

    def send(self, call: Call) -> None:
        """Send a record of the call. Any thread may call this."""
        if self.is_checked_inside:
            verdict = Result(call.op, call.origin, Status.PASS, _CHECKED_INSIDE)
            call = replace(self.header if call.skip_reason else call, verdict=verdict)
        self._stats.send(call)

    def skipped(self, error: Exception, call: Call | None = None) -> Call:
        """Return `call`, by default the header, as a SKIP whose reason is the error.

        An error that is not `NotCapturable` or `NotSliceable` also counts as an internal error.
        """
        call = call or self.header
        if isinstance(error, NotCapturable | NotSliceable):
            return with_skip_verdict(call, str(error), SkipCause.OTHER)
        self.internal_error(error)
        reason = f"its tensors could not be copied: {error!r}"[:_MAX_REASON_LENGTH]
        return with_skip_verdict(call, reason, SkipCause.INTERNAL_ERROR)

    def internal_error(self, error: Exception) -> None:
        """Count an exception in our own code, or raise it again if it is the user's."""
        self._stats.internal_error(self.header.op, error)

    def charge(self, seconds: float = 0.0, nbytes: int = 0) -> None:
        """Mark the call site as checked, and charge its cost to the step's budget. Call this once."""
        self._sampler.charge(self.info.stats, self.site, seconds, nbytes)

    def charge_later(self, seconds: float) -> None:
        """Charge time that is spent on the call after `charge`."""
        self._sampler.add_seconds(seconds)


class Capture(Protocol):
    """A way to copy and send a sampled call. `KernelCapture` is the default, and a source may bring its own."""

    def __call__(self, sampled: SampledCall, args: Args, kwargs: Kwargs, /) -> OnResult | None:
        """Copy the inputs, and return the function to call with the result, or None to leave the call out after all.

        If this raises, the pipeline sends a SKIP with the error as its reason.
        """


def with_skip_verdict(call: Call, reason: str, cause: SkipCause) -> Call:
    """Return the call as a SKIP."""
    return replace(call, skip_reason=reason, verdict=Result.skipped(call.op, call.origin, reason, cause))
