"""Extracts the arguments and results of an upstream API call from the `Call` that carried it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from msprobe_lite.errors import CannotCheck, FormatError, SkipCause
from msprobe_lite.operators.names import bare_name, namespace
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.codec.call import snapshot_bytes
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.tree import leaves
from msprobe_lite.upstream.api.resolve import NO_CAST
from msprobe_lite.upstream.api.tensors import DEVICE_TYPE, TensorBuilder, map_arguments
from msprobe_lite.upstream.names import to_op_name
from msprobe_lite.upstream.protocol.adapter import PICKLE
from msprobe_lite.upstream.protocol.safe_pickle import ApiData, read_pickle

# Upstream does not describe the device, so we assume an NPU with default settings and any supported torch.
ASSUMED_DEVICE = DeviceInfo(
    DEVICE_TYPE,
    versions="torch 2.1 or later",
    modes={
        "reduced convolutions": "HF32, which an NPU uses for convolutions unless torch.npu.conv.allow_hf32 is off",
        "tanh gelu": "the NPU's gelu, which is always the tanh form unless TORCH_NPU_USE_COMPATIBLE_IMPL=1",
    },
)
# A dump's calls have these arguments. A value that a `Call` cannot carry is a dict with one of the keys below.
ARGS, KWARGS, GRADIENTS = "args", "kwargs", "gradients"
COPIED_AFTER_CALL, ARGUMENT_GRADIENTS = "is_late", "of_arguments"
SLICE, ELLIPSIS, LOST = "slice", "ellipsis", "lost"
_PLACEMENT = ("device", "pin_memory", "non_blocking", "requires_grad")


@dataclass(frozen=True)
class ApiCall:
    """A call of a Python function, with positional and keyword arguments."""

    # It supplies the name, the origin and the device.
    call: Call
    args: list[Any]
    kwargs: dict[str, Any]
    # A flat list. In backward it holds the gradients that the call produced.
    results: list[Any]
    # Upstream's online mode copies the arguments after the call.
    copied_after_call: bool = False
    # In backward, the gradients of the forward's outputs.
    gradients: list[TensorSnapshot | None] | None = None
    # Whether `results` are known to be the gradients of the arguments, and not those of one autograd node.
    has_argument_gradients: bool = False

    @property
    def tensors(self) -> list[TensorSnapshot]:
        """The distinct tensors among the arguments, in order."""
        found: list[Any] = []
        map_arguments(found.append, (self.args, self.kwargs))
        return list(dict.fromkeys(value for value in found if isinstance(value, TensorSnapshot)))

    @property
    def result_dtype(self) -> torch.dtype | None:
        """The dtype of the forward call's first output tensor."""
        return next((each.dtype for each in self.gradients or self.results if isinstance(each, TensorSnapshot)), None)


def parse_api_call(call: Call) -> list[ApiCall]:
    """Return the API call that `call` carries, in each variant that the record allows.

    There are several variants if a dump has lost a difference that matters. Raises `FormatError` or `CannotCheck`.
    """
    if call.skip_reason:
        raise CannotCheck(call.skip_reason)
    api = _from_pickle(call) if PICKLE in call.arguments else _from_dump(call)
    api = replace(api, kwargs={name: value for name, value in api.kwargs.items() if name not in _PLACEMENT})
    if (namespace(call.op), bare_name(call.op)) == ("tensor", "to"):
        return [_as_cast(api)]
    if bare_name(call.op) != "__getitem__" or PICKLE in call.arguments or not isinstance(api.args[1], list):
        return [api]
    tensor, index = api.args
    return [replace(api, args=[tensor, tuple(index)]), *([api] if all(type(n) is int for n in index) else [])]


def _from_pickle(call: Call) -> ApiCall:
    if not (pickled := call.arguments[PICKLE]).nbytes:
        raise FormatError("it is empty, or larger than a body may be")
    data = read_pickle(snapshot_bytes(pickled))
    if not isinstance(data, ApiData) or not isinstance(data.name, str) or to_op_name(data.name) != call.op:
        raise FormatError("it is not one of mindstudio-probe's calls")
    args, kwargs, result = map(TensorBuilder(pickled.nbytes), (data.args, data.kwargs or {}, data.result))
    if not isinstance(args, tuple | list) or not isinstance(kwargs, dict):
        raise FormatError("its arguments are not a tuple and a dict")
    if data.release == "1.0.3" and not kwargs and _are_gradients(args) and _are_gradients(result):
        raise CannotCheck(
            "it looks like the gradients that 1.0.3 sends under their forward call's name, without its inputs"
        )
    return ApiCall(
        replace(call, device=ASSUMED_DEVICE, arguments={}), list(args), kwargs, _flatten(result), copied_after_call=True
    )


def _are_gradients(values: Any) -> bool:
    return isinstance(values, tuple) and all(value is None or isinstance(value, TensorSnapshot) for value in values)


def _flatten(result: Any) -> list[Any]:
    return [value for _, value in leaves(result)]


def _from_dump(call: Call) -> ApiCall:
    given = call.arguments
    bare = replace(call, arguments={}, result=None, verdict=None)
    api = ApiCall(bare, [], {}, _flatten(call.result), gradients=given.get(GRADIENTS))

    def restore(value: Any) -> Any:
        if isinstance(value, list):
            return [restore(item) for item in value]
        if not isinstance(value, dict):
            return value
        if SLICE in value:
            return slice(*value[SLICE])
        # A value that a dump has lost is nearly always a dtype that was given by position.
        return ... if ELLIPSIS in value else api.result_dtype

    kwargs = {name: restore(value) for name, value in given[KWARGS].items()}
    return replace(
        api,
        args=restore(given[ARGS]),
        kwargs=kwargs,
        copied_after_call=bool(given.get(COPIED_AFTER_CALL)),
        has_argument_gradients=bool(given.get(ARGUMENT_GRADIENTS)),
    )


def _as_cast(api: ApiCall) -> ApiCall:
    """Reduce a call of `Tensor.to` to its change of dtype."""
    source, *others = *api.args, *api.kwargs.values()
    named = (value.dtype if isinstance(value, TensorSnapshot) else value for value in others)
    dtype = next((value for value in named if isinstance(value, torch.dtype)), source.dtype)
    if dtype == source.dtype:
        raise CannotCheck(NO_CAST, SkipCause.NO_VALUES)
    return replace(api, args=[source, dtype], kwargs={})
