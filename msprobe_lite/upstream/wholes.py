"""Judges an API of many operators as a whole, by the rule for a user's watched function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import structs
from torch import Tensor

from msprobe_lite.compare.checking import check_port
from msprobe_lite.compare.replay import output_label
from msprobe_lite.records.call import Snapshot
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result
from msprobe_lite.upstream.calls import ApiCall
from msprobe_lite.upstream.tracing import Trace, called

# Is given a tensor for each recorded one, which it may overwrite, and returns what the call should have.
Recompute = Callable[[dict[Snapshot, Tensor]], list[Any]]
# Rules go by an operator's name, and this one's is that every element must be equal.
_ONLY_MOVES_DATA = "aten.clone.default"


def judge_whole(trace: Trace, policy: Policy) -> Result:
    def recompute(tensors: dict[Snapshot, Tensor]) -> list[Any]:
        return called(trace.function, trace.api, tensors.__getitem__)

    return judge_against(trace.api, recompute, trace.api.results, policy, exact=trace.is_exact)


def judge_against(api: ApiCall, recompute: Recompute, got: list[Any], policy: Policy, *, exact: bool = False) -> Result:
    names = {each: f"input {position}" for position, each in enumerate(api.tensors)}
    names |= {each: f"the gradient of output {place}" for place, each in enumerate(api.gradients or ()) if each}

    def original(tensors: dict[str, Tensor], _forward: Any) -> list[Any]:
        return recompute({each: tensors[name].contiguous().clone() for each, name in names.items()})

    # A mode would excuse any function, and not only those that it applies to.
    modes = {
        mode: switch for mode, switch in api.call.device.modes.items() if "conv" not in mode or "conv" in api.call.op
    }
    call = replace(
        api.call,
        op=_ONLY_MOVES_DATA if exact else api.call.op,
        device=structs.replace(api.call.device, modes=modes),
        arguments={name: each for each, name in names.items()},
        result=got,
    )
    return check_port(call, original, None, policy, [output_label(position) for position in range(len(got))])
