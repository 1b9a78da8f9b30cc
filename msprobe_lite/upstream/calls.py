"""A call of one of upstream's APIs, read from the `Call` in which it came through the spool."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from msprobe_lite.compare.replay import CannotJudge
from msprobe_lite.operators.names import bare_name, namespace
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.call import Call, Snapshot, leaves
from msprobe_lite.records.call_codec import memory_of
from msprobe_lite.records.origin import Device
from msprobe_lite.records.result import SkipCause
from msprobe_lite.upstream.apis import NO_CAST
from msprobe_lite.upstream.names import op_of
from msprobe_lite.upstream.pickles import ApiData, read_pickle
from msprobe_lite.upstream.relay import PICKLE
from msprobe_lite.upstream.values import DEVICE_TYPE, Thaw, mapped

# Upstream tells nothing of the device, so it is taken for an NPU as it comes, with any torch that we support.
ASSUMED_DEVICE = Device(
    DEVICE_TYPE,
    versions="torch 2.1 or later",
    modes={
        "reduced convolutions": "HF32, which an NPU uses for convolutions unless torch.npu.conv.allow_hf32 is off",
        "tanh gelu": "the NPU's gelu, which is always the tanh form unless TORCH_NPU_USE_COMPATIBLE_IMPL=1",
    },
)
# A dump's calls have these arguments. A value that a `Call` cannot carry is a dict with one of the keys below.
ARGS, KWARGS, GRADIENTS, IS_LATE, OF_ARGUMENTS = "args", "kwargs", "gradients", "is_late", "of_arguments"
SLICE, ELLIPSIS, LOST = "slice", "ellipsis", "lost"
_PLACEMENT = ("device", "pin_memory", "non_blocking", "requires_grad")


@dataclass(frozen=True)
class ApiCall:
    # Gives the name, the origin and the device.
    call: Call
    args: list[Any]
    kwargs: dict[str, Any]
    # Flat. In backward they are the gradients that it produced.
    results: list[Any]
    # Online, the arguments are copied after the call.
    is_late: bool = False
    # In backward, the gradients of the forward's outputs.
    gradients: list[Snapshot | None] | None = None
    # Whether those that it produced are known to be its arguments', and not some autograd node's.
    of_arguments: bool = False

    @property
    def tensors(self) -> list[Snapshot]:
        found: list[Any] = []
        mapped(found.append, (self.args, self.kwargs))
        return list(dict.fromkeys(value for value in found if isinstance(value, Snapshot)))

    @property
    def result_dtype(self) -> torch.dtype | None:
        """That of the forward's first tensor."""
        return next((each.dtype for each in self.gradients or self.results if isinstance(each, Snapshot)), None)


def readings_of(call: Call) -> list[ApiCall]:
    """There are several where a dump has lost a difference that matters. Raises `FormatError` or `CannotJudge`."""
    if call.unrecorded:
        raise CannotJudge(call.unrecorded)
    api = _sent(call) if PICKLE in call.arguments else _dumped(call)
    api = replace(api, kwargs={name: value for name, value in api.kwargs.items() if name not in _PLACEMENT})
    if (namespace(call.op), bare_name(call.op)) == ("tensor", "to"):
        return [_as_cast(api)]
    if bare_name(call.op) != "__getitem__" or PICKLE in call.arguments or not isinstance(api.args[1], list):
        return [api]
    tensor, index = api.args
    return [replace(api, args=[tensor, tuple(index)]), *([api] if all(type(n) is int for n in index) else [])]


def _sent(call: Call) -> ApiCall:
    if not (parcel := call.arguments[PICKLE]).nbytes:
        raise FormatError("it is empty, or larger than a body may be")
    data = read_pickle(memory_of(parcel))
    if not isinstance(data, ApiData) or not isinstance(data.name, str) or op_of(data.name) != call.op:
        raise FormatError("it is not one of mindstudio-probe's calls")
    args, kwargs, result = map(Thaw(parcel.nbytes), (data.args, data.kwargs or {}, data.result))
    if not isinstance(args, tuple | list) or not isinstance(kwargs, dict):
        raise FormatError("its arguments are not a tuple and a dict")
    if data.release == "1.0.3" and not kwargs and _are_gradients(args) and _are_gradients(result):
        raise CannotJudge(
            "it looks like the gradients that 1.0.3 sends under their forward call's name, without its inputs"
        )
    return ApiCall(replace(call, device=ASSUMED_DEVICE, arguments={}), list(args), kwargs, _flat(result), is_late=True)


def _are_gradients(values: Any) -> bool:
    return isinstance(values, tuple) and all(value is None or isinstance(value, Snapshot) for value in values)


def _flat(result: Any) -> list[Any]:
    return [value for _, value in leaves(result)]


def _dumped(call: Call) -> ApiCall:
    given = call.arguments
    bare = replace(call, arguments={}, result=None, verdict=None)
    api = ApiCall(bare, [], {}, _flat(call.result), gradients=given.get(GRADIENTS))

    def revived(value: Any) -> Any:
        if isinstance(value, list):
            return [revived(item) for item in value]
        if not isinstance(value, dict):
            return value
        if SLICE in value:
            return slice(*value[SLICE])
        # What a dump loses is nearly always a dtype that was given by position.
        return ... if ELLIPSIS in value else api.result_dtype

    kwargs = {name: revived(value) for name, value in given[KWARGS].items()}
    flags = {"is_late": bool(given.get(IS_LATE)), "of_arguments": bool(given.get(OF_ARGUMENTS))}
    return ApiCall(api.call, revived(given[ARGS]), kwargs, api.results, gradients=api.gradients, **flags)


def _as_cast(api: ApiCall) -> ApiCall:
    source, *others = *api.args, *api.kwargs.values()
    named = (value.dtype if isinstance(value, Snapshot) else value for value in others)
    dtype = next((value for value in named if isinstance(value, torch.dtype)), source.dtype)
    if dtype == source.dtype:
        raise CannotJudge(NO_CAST, SkipCause.NO_VALUES)
    return replace(api, args=[source, dtype], kwargs={})
