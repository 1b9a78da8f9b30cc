"""Defines `NpuBehavior`, the part of an operator's spec that says how an NPU differs from stock torch."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msprobe_lite.operators.schema import Arguments
from msprobe_lite.records.call import Call

# Each way to express a call in torch's conventions, with the name of that variant if there are several.
CallVariants = list[tuple[Call, str]]


class Deviation(NamedTuple):
    """A known way in which an NPU computes something other than what it was asked for."""

    # The call that the device really made.
    call: Call
    explanation: str
    # Whether it turns the error into a Warning. If not, it only names the cause.
    downgrades_error: bool = True


@dataclass(frozen=True, kw_only=True)
class NpuBehavior:
    """What is special about an operator on an NPU. The functions are in the other modules of this package."""

    saved_state: Callable[[Call], CallVariants] | None = None
    deviation: Callable[[Call], Deviation | None] | None = None
    # Each returns a description of one likely mistake of the caller, or an empty string.
    argument_checks: tuple[Callable[[Arguments], str], ...] = ()

    def normalize_saved_state(self, call: Call) -> CallVariants:
        """Return the call with its saved tensors in torch's form. The list is empty if they already are."""
        return self.saved_state(call) if self.saved_state and call.device.type == "npu" else []

    def known_deviation(self, call: Call) -> Deviation | None:
        """Return what the device may have computed instead. This is a guess, which counts only if the result fits."""
        return self.deviation(call) if self.deviation and call.device.type == "npu" else None

    def argument_warnings(self, *slices: Call) -> str:
        """Describe each likely mistake in the arguments of a call, or of its slices.

        A check that cannot read the arguments finds nothing.
        """
        found = []
        for call in slices:
            for check in self.argument_checks:
                with contextlib.suppress(Exception):
                    found.append(check(call.arguments))
        return "; ".join(filter(None, dict.fromkeys(found)))
