"""Judges a kept call again, and works out what a reproducer of it holds."""

from typing import Any, NamedTuple

from msprobe_lite.compare.expectations import Judged, expectations_of, worst_part
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.operators.slicing import Misfit
from msprobe_lite.operators.slicing.placing import at_full_size, on_its_own
from msprobe_lite.records.call import Call
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.reproduction import Reproduction
from msprobe_lite.records.result import Status, api_name
from msprobe_lite.report.script_data import data_of
from msprobe_lite.util.text import printable

_REBUILT = "Slices were recorded. They lie in their places amid seeded filler, and only their results are tested."
_SLICE_ALONE = "Only a slice was recorded, and filler cannot stand for the rest: a fault of large sizes may not show."


class Draft(NamedTuple):
    # As the script makes it.
    call: Call
    data: dict[str, Any]
    judged: Judged
    notes: tuple[str, ...] = ()


def draft_of(call: Call, policy: Policy) -> Draft:
    if call.share:
        raise _refusal(call, "a collective needs all of its ranks")
    if call.verdict:
        raise _refusal(call, "it was judged in the process that made it, which sent no tensors")
    judged = worst_part(call, policy)
    if not judged.faults:
        raise _refusal(call, _why_blameless(judged))
    expectations, notes = expectations_of(judged, policy), list[str]()
    reproduction = Reproduction(judged.call, {}, expectations)
    if call.pieces:
        try:
            reproduction, notes = at_full_size(judged.call, expectations), [_REBUILT]
        except Misfit:
            reproduction, notes = Reproduction(on_its_own(judged.call), {}, expectations), [_SLICE_ALONE]
    if not (data := data_of(reproduction))["expectations"]:
        raise _refusal(call, f"a script cannot test a single draw for this fault: {judged.result.message}")
    return Draft(reproduction.call, data, judged, tuple(notes))


def _why_blameless(judged: Judged) -> str:
    result = judged.result
    if result.status is Status.SKIP:
        return f"this machine cannot judge it ({result.message}); give the server's --config and --bench-module"
    if result.status is Status.PASS:
        return "judged by this machine's CPU, it is within the bound; if the server has a --config, give that too"
    return f"its kernel is not at fault: {result.message}"


def _refusal(call: Call, reason: str) -> MsprobeError:
    return MsprobeError(printable(f"{api_name(call.op)} cannot be reproduced: {reason}"))
