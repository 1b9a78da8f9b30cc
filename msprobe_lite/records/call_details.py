"""Describes a call's arguments in a few short texts, which are stored with its verdict for the page to show."""

from itertools import islice
from typing import Any

from msgspec import structs

from msprobe_lite.records.call import Call, DeviceName, TensorLayout, TensorSnapshot, torch_name
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.programs import PROGRAM
from msprobe_lite.records.result import Result, Status

_MAX_ARGUMENTS = 32
_MAX_ITEMS = 8
_MAX_TEXT_LENGTH = 200


def with_call_details(result: Result, call: Call) -> Result:
    """Return the verdict with the call's `arguments`, and with its `device` if it is an error or a Warning."""
    arguments = {
        name: _describe(value)[:_MAX_TEXT_LENGTH] for name, value in islice(_arguments(call).items(), _MAX_ARGUMENTS)
    }
    has_device = result.status > Status.PASS and call.device.versions
    return structs.replace(result, arguments=arguments, device=call.device if has_device else None)


def _arguments(call: Call) -> dict[str, Any]:
    """Return the arguments that the user's code passed. Some calls have ours in their place."""
    if call.collective:
        return {"members": list(call.collective.members), "reduction": call.collective.reduction or None}
    if CallKind.of(call.op) is CallKind.INVARIANT:
        return {}
    if PROGRAM in call.arguments:
        names, values = call.arguments.get("names"), call.arguments.get("arguments")
        if isinstance(names, list) and isinstance(values, list):
            return dict(zip(map(str, names), values, strict=False))
        return {name: value for name, value in call.arguments.items() if name != PROGRAM}
    return call.full_arguments or call.arguments


def _describe(value: Any, depth: int = 0) -> str:
    if isinstance(value, TensorSnapshot | TensorLayout):
        strides = "" if _is_contiguous(value) else f", strides {list(value.strides)}"
        return f"{torch_name(value.dtype)} {list(value.shape)}{strides}"
    if isinstance(value, list | tuple | dict):
        items = [] if depth > 1 else list(islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS))
        rest = [f"... {len(value) - len(items)} more"] if len(value) > len(items) else []
        return f"[{', '.join([*(_describe(item, depth + 1) for item in items), *rest])}]"
    if isinstance(value, DeviceName):
        return value.type
    return repr(value[:_MAX_TEXT_LENGTH]) if isinstance(value, str) else torch_name(value)


def _is_contiguous(tensor: TensorSnapshot | TensorLayout) -> bool:
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.strides), strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
