"""Checks a stored call again, and works out the call, the inputs and the tests of its reproducer."""

from typing import Any, NamedTuple

from msprobe_lite.bench_functions.attention import KEPT_WEIGHTS, TOKEN_POSITIONS
from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators.slicing.late.rule import PARTIAL_RESULTS
from msprobe_lite.operators.slicing.plan import NotSliceable
from msprobe_lite.records.call import Call
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result, Status, api_name
from msprobe_lite.repro.expectations import CheckedCall, expectations_of, worst_slice
from msprobe_lite.repro.reproduction import Reproduction
from msprobe_lite.repro.script_data import build_script_data
from msprobe_lite.repro.unslice import slice_as_call, unslice
from msprobe_lite.util.text import escape_controls

_UNSLICED_NOTE = "Only slices were recorded. The rest of each input is seeded filler, and only the slices are tested."
_SLICE_ONLY_NOTE = "Only a slice was recorded, and it is run alone: a fault that needs the full sizes may not show."
_HAS_DROPOUT = (
    "its expected values hold for one dropout mask, and a script may get another; "
    "set its dropout to 0 and reproduce that call, or try the operator with `msprobe-lite sweep`"
)
_ONLY_SOME_TOKENS = "only some of its tokens were recorded, and the full call cannot be rebuilt; run a shorter sequence"


class Reproducer(NamedTuple):
    """All that is needed to write a script."""

    # The call as the script makes it.
    call: Call
    data: dict[str, Any]
    # The recorded call or its worst slice, with its result.
    checked: CheckedCall
    # For the script's opening comment.
    notes: tuple[str, ...] = ()


def build_reproducer(call: Call, policy: Policy) -> Reproducer:
    """Check the call on this machine's CPU, and return a reproducer of what is wrong with it.

    A sliced call is rebuilt at its full size if that is possible, since a fault may depend on the sizes.

    Raises:
        MsprobeError: The call is not wrong here, or a script cannot show its fault.
    """
    if call.collective:
        raise _cannot_reproduce(call, "a collective needs all of its ranks")
    if call.verdict:
        raise _cannot_reproduce(call, "it was checked in the process that made it, which sent no tensors")
    checked = worst_slice(call, policy)
    if not checked.faults:
        raise _cannot_reproduce(call, _why_not_wrong(checked.result))
    if PARTIAL_RESULTS in checked.call.arguments:
        reason = 'only the results for the blocks of its input were recorded; record it whole with sample="all"'
        raise _cannot_reproduce(call, reason)
    if KEPT_WEIGHTS in checked.call.arguments and not checked.has_wrong_layout:
        raise _cannot_reproduce(call, _HAS_DROPOUT)
    expectations, notes = expectations_of(checked, policy), list[str]()
    reproduction = Reproduction(checked.call, {}, expectations)
    if call.slices:
        try:
            reproduction, notes = unslice(checked.call, expectations), [_UNSLICED_NOTE]
        except NotSliceable:
            if TOKEN_POSITIONS in checked.call.arguments:
                raise _cannot_reproduce(call, _ONLY_SOME_TOKENS) from None
            reproduction, notes = Reproduction(slice_as_call(checked.call), {}, expectations), [_SLICE_ONLY_NOTE]
    data = build_script_data(reproduction)
    if not data["expectations"]:
        raise _cannot_reproduce(call, f"a script cannot test a single draw for this fault: {checked.result.message}")
    return Reproducer(reproduction.call, data, checked, tuple(notes))


def _why_not_wrong(result: Result) -> str:
    if result.status is Status.SKIP:
        return f"this machine cannot check it ({result.message}); give the server's --config and --bench-module"
    if result.status is Status.PASS:
        return "checked on this machine's CPU, it is within the bound; if the server has a --config, give that too"
    return f"its kernel is not at fault: {result.message}"


def _cannot_reproduce(call: Call, reason: str) -> MsprobeError:
    return MsprobeError(escape_controls(f"{api_name(call.op)} cannot be reproduced: {reason}"))
