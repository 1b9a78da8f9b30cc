"""Defines the `npu::` operators, and runs a kernel written for host tensors on the device's."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.library import Library

from msprobe_lite.testing.calls import Overload, by_name
from msprobe_lite.testing.npu import backend
from msprobe_lite.testing.npu.memory import is_on_device, tiling_of, to_device, to_host, write_back
from msprobe_lite.testing.npu.task_queue import QUEUE

Kernel = Callable[..., Any]
Function = TypeVar("Function", bound=Kernel)

# A registration ends with its library.
_LIBRARIES = {"aten": Library("aten", "IMPL"), "npu": Library("npu", "FRAGMENT")}
_Key = torch._C.DispatchKey
_HOST_AUTOCAST = torch._C.DispatchKeySet(_Key.AutocastCPU)
# Arguments that a device reads on the host.
_MAY_BE_ON_HOST = {"indices", "seed", "offset", "actual_seq_qlen", "actual_seq_kvlen"}
# Saturation belongs to the arithmetic units, so an infinity that is only moved stays.
_MOVES = ("empty", "fill", "masked", "index", "_index", "gather", "scatter", "cat", "where", "flip", "roll", "tri")
_SELECTS = ("sort", "topk", "max", "min", "amax", "amin", "npu_scatter")


class OnHost(NamedTuple):
    """A result that stays there."""

    tensor: Tensor


def overload(name: str) -> Overload:
    """Of `aten::add.Tensor`, or of `npu_swiglu`."""
    namespace, _, rest = name.rpartition("::")
    base, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "npu"), base), variant or "default")


def define_operators() -> None:
    for line in Path(__file__).with_name("schemas.txt").read_text().splitlines():
        if not line.startswith("#"):
            _LIBRARIES["npu"].define(line)


def implement(op: Overload, function: Kernel, key: str = "PrivateUse1") -> None:
    _LIBRARIES[op.namespace].impl(op, function, key)


def kernel(*names: str) -> Callable[[Function], Function]:
    """The function is given the arguments that it names, with their defaults, and with tensors on the host."""

    def register(function: Function) -> Function:
        for op in map(overload, names):
            implement(op, on_host(op, _taking_names(op, function)))
        return function

    return register


def device_kernel(name: str, keys: tuple[str, ...] = ("PrivateUse1",)) -> Callable[[Function], Function]:
    """Like `kernel`, but the tensors stay on the device."""

    def register(function: Function) -> Function:
        for key in keys:
            implement(overload(name), _taking_names(overload(name), function), key)
        return function

    return register


def _taking_names(op: Overload, function: Kernel) -> Kernel:
    """A parameter `call` is a dataclass, whose fields are arguments too. Any other must be at its default."""
    parameters = inspect.signature(function).parameters
    bundle = parameters["call"].annotation if "call" in parameters else None
    bundled = [field.name for field in dataclasses.fields(bundle)] if bundle else []
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    taken = {*parameters, *bundled}
    left_out = [argument for argument in op._schema.arguments if argument.name not in taken and not takes_all]

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = by_name(op, args, kwargs)
        for argument in left_out:
            if isinstance(given := arguments.pop(argument.name), Tensor) or given != argument.default_value:
                raise NotImplementedError(f"the simulated {op} does not take `{argument.name}`")
        if bundle:
            arguments["call"] = bundle(*map(arguments.pop, bundled))
        return function(**arguments)

    return call


@contextlib.contextmanager
def inside_kernel() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_HOST_AUTOCAST), torch.no_grad():
        yield


def on_host(op: Overload, function: Kernel) -> Kernel:
    schema = op._schema
    computes = not schema.name.partition("::")[2].startswith(_MOVES + _SELECTS)

    def launch(*args: Any, **kwargs: Any) -> Any:
        lent: dict[int, tuple[Tensor, Tensor]] = {}

        def lowered(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [lowered(name, item) for item in value]
            if is_on_device(value):
                if id(value) not in lent:
                    values = to_host(value) if runs else to_host(value).clone()
                    lent[id(value)] = (value, values.requires_grad_(op.namespace == "npu" and value.requires_grad))
                return lent[id(value)][1]
            if isinstance(value, Tensor) and value.dim() and name not in _MAY_BE_ON_HOST:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} has `{name}` on cpu")
            return torch.device("cpu") if isinstance(value, torch.device) else value

        def raised(value: Any) -> Any:
            if isinstance(value, OnHost):
                return value.tensor
            if isinstance(value, list | tuple):
                return type(value)([raised(item) for item in value])
            if not isinstance(value, Tensor):
                return value
            if computes and value.is_floating_point() and backend.saturates():
                value.nan_to_num_()
            tensor = next((tensor for tensor, values in lent.values() if values is value), None)
            if tensor is not None:
                return tensor
            return to_device(value if runs else torch.zeros_like(value))

        with inside_kernel():
            # A launch that is dropped writes nothing. It still runs here, on copies, to give its results their shapes.
            runs = QUEUE.launches(op, args, any(is_on_device(value) and tiling_of(value) for value in args))
            args = tuple(lowered(argument.name, value) for argument, value in zip(schema.arguments, args, strict=False))
            result = raised(function(*args, **{name: lowered(name, value) for name, value in kwargs.items()}))
            for tensor, values in lent.values() if runs else ():
                write_back(tensor, values)
        return result

    return launch
