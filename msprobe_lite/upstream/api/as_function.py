"""Checks an API that calls several operators as a whole, like a function under `watch`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import structs
from torch import Tensor

from msprobe_lite.compare.checking import check_function
from msprobe_lite.compare.replay.operator import output_label
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result
from msprobe_lite.upstream.api.call import ApiCall
from msprobe_lite.upstream.api.trace import ApiTrace, call_api

# It gets a tensor for each snapshot, which it may overwrite, and returns the correct results.
Recompute = Callable[[dict[TensorSnapshot, Tensor]], list[Any]]


def check_as_function(trace: ApiTrace, policy: Policy) -> Result:
    """Return the verdict on the API's results, with the same function on the CPU as the reference."""

    def recompute(tensors: dict[TensorSnapshot, Tensor]) -> list[Any]:
        return call_api(trace.function, trace.api, tensors.__getitem__)

    return check_against(trace.api, recompute, trace.api.results, policy, exact=trace.is_exact)


def check_against(api: ApiCall, recompute: Recompute, got: list[Any], policy: Policy, *, exact: bool = False) -> Result:
    """Return the verdict on the values `got`, with `recompute` as the reference."""
    names = {each: f"input {position}" for position, each in enumerate(api.tensors)}
    names |= {each: f"the gradient of output {index}" for index, each in enumerate(api.gradients or ()) if each}

    def reference(tensors: dict[str, Tensor], _forward: Any) -> list[Any]:
        return recompute({each: tensors[name].contiguous().clone() for each, name in names.items()})

    # The convolution mode would otherwise explain the errors of any function.
    modes = {
        mode: switch for mode, switch in api.call.device.modes.items() if "conv" not in mode or "conv" in api.call.op
    }
    call = replace(
        api.call,
        device=structs.replace(api.call.device, modes=modes),
        arguments={name: each for each, name in names.items()},
        result=got,
    )
    labels = [output_label(position) for position in range(len(got))]
    return check_function(call, reference, None, policy, labels, exact=exact)
