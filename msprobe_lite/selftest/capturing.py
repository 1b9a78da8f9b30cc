"""Captures a block with the pipeline that `attach` uses, and checks its calls in this process."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.compare.checking import check
from msprobe_lite.errors import SkipCause
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result, Status, api_name
from msprobe_lite.records.tally import Tally
from msprobe_lite.selftest.messages import CaseResult, CaseStatus
from msprobe_lite.session.host_checks import HostChecks
from msprobe_lite.session.sources import default_sources

WHOLE = CaptureOptions(sample_all=True)
SAMPLED = CaptureOptions()


@dataclass(frozen=True)
class AlwaysSliced(CaptureOptions):
    """The default options, except that even a small call is sliced."""

    slice_bytes: int = 64


class Capture:
    """A sink that keeps each call as a server would receive it.

    Attributes:
        calls: The calls so far.
        tally: The counts, once the block has ended.
    """

    backlog = 0

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.tally = Tally()
        self._host_checks = HostChecks(Policy())

    @property
    def suspects(self) -> Mapping[int, str]:
        """Nothing, since no call is checked before the block ends."""
        return {}

    def has_room(self, nbytes: int) -> bool:
        """Return True."""
        return True

    def send(self, call: Call) -> None:
        """Keep the call."""
        call = self._host_checks.with_verdict(call)
        with no_modes():
            self.calls.append(decode_call(bytearray(b"".join(encode_call(call, len(self.calls))))))

    def results(self) -> list[Result]:
        """Check the calls on the CPU."""
        with no_modes():
            return [result for call in self.calls if (result := check(call)).skip_cause is not SkipCause.NO_VALUES]

    def verdict(self) -> CaseResult:
        """Check the calls, and return the worst that was found in them or in the capture itself."""
        results = self.results()
        found = [CaseResult(CaseStatus(each.status.label), message=self._describe(each)) for each in results]
        found += [CaseResult(CaseStatus.SKIP, message=problem) for problem in self.problems()]
        nothing = CaseResult(CaseStatus.SKIP, message="no call was captured")
        worst = min(found, key=lambda each: list(CaseStatus).index(each.status), default=nothing)
        shares = (output.bound_used or 0.0 for each in results for output in each.outputs)
        worst.bound_used = max(filter(math.isfinite, shares), default=0.0)  # JSON has no NaN or infinity
        return worst

    def problems(self) -> list[str]:
        """Return what kept the capture from being complete."""
        tally = self.tally
        counts = {"our capture raised an exception": tally.capture_faults, "a call was dropped": tally.dropped}
        unseen = (f"not seen: {work}" for work in tally.unseen)
        return [*tally.problems, *unseen, *(text for text, count in counts.items() if count)]

    def _describe(self, result: Result) -> str:
        if result.status is Status.PASS:
            return ""
        return f"{api_name(result.op)}: {result.message}" if len(self.calls) > 1 else result.message


@contextlib.contextmanager
def capturing(options: CaptureOptions, *models: nn.Module, all_sources: bool = False) -> Iterator[Capture]:
    """Capture the block's calls. With `all_sources`, its graphs and other hidden kernels are captured too."""
    capture, sources = Capture(), default_sources(Policy()) if all_sources else ()
    controller = CaptureController(models, options, capture, lambda: None, None, sources)
    controller.start()
    try:
        yield capture
    finally:
        controller.stop()
        controller.finish()
    capture.tally = controller.tally()
