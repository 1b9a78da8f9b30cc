"""Defines the device's own operators, and adapts kernels that are written for CPU tensors to the device."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.library import Library

from msprobe_lite.testing.npu import backend
from msprobe_lite.testing.npu.graphs import capturable
from msprobe_lite.testing.npu.memory import is_on_device, tiling_of, to_device, to_host, write_back
from msprobe_lite.testing.npu.task_queue import QUEUE
from msprobe_lite.testing.npu.wrong_kernels import replaceable
from msprobe_lite.testing.schema import Overload, bind_arguments

Kernel = Callable[..., Any]
Function = TypeVar("Function", bound=Kernel)

# A registration lasts only as long as its Library object.
_LIBRARIES = {"aten": Library("aten", "IMPL")} | {
    name: Library(name, "FRAGMENT") for name in ("npu", "_C_ascend", "vllm")
}
_Key = torch._C.DispatchKey
_HIDDEN_KEYS = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.Python)
# Arguments that a device reads on the host.
_MAY_BE_ON_HOST = {"indices", "seed", "offset", "actual_seq_qlen", "actual_seq_kvlen"}
# Only the arithmetic units saturate, so an operator that moves or selects values keeps an infinity.
_DATA_MOVEMENT = (
    "empty",
    "fill",
    "masked",
    "index",
    "_index",
    "gather",
    "scatter",
    "cat",
    "where",
    "flip",
    "roll",
    "tri",
)
_SELECTION = ("sort", "topk", "max", "min", "amax", "amin", "npu_scatter", "npu_gather", "npu_top_k")


class OnHost(NamedTuple):
    """A kernel's result that stays on the CPU."""

    tensor: Tensor


def find_overload(name: str) -> Overload:
    """Return the overload with a name like `aten::add.Tensor`, or `npu_swiglu` for the namespace `npu`."""
    namespace, _, rest = name.rpartition("::")
    base, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "npu"), base), variant or "default")


def define_operators() -> None:
    """Define the operators that `schemas.txt` lists."""
    for line in Path(__file__).with_name("schemas.txt").read_text().splitlines():
        if not line.startswith("#"):
            define(line)


def define(schema: str) -> Overload:
    """Define an operator, in the namespace `npu` unless its schema names another, and return it."""
    namespace, _, rest = schema.rpartition("::")
    _LIBRARIES[namespace or "npu"].define(rest)
    return find_overload(schema.partition("(")[0])


def implement(op: Overload, function: Kernel, key: str = "PrivateUse1") -> None:
    """Register `function` as the operator's kernel for a dispatch key."""
    _LIBRARIES[op.namespace].impl(op, function, key)


def kernel(*names: str) -> Callable[[Function], Function]:
    """Register the decorated function as the device's kernel for these operators.

    The function gets the arguments that it names, with their defaults, and with CPU tensors in place of the device's.
    """

    def register(function: Function) -> Function:
        for op in map(find_overload, names):
            implement(op, on_host(op, _with_named_arguments(op, function)))
        return function

    return register


def device_kernel(name: str, keys: tuple[str, ...] = ("PrivateUse1",)) -> Callable[[Function], Function]:
    """Register the decorated function like `kernel`, but leave the tensors on the device."""

    def register(function: Function) -> Function:
        for key in keys:
            implement(find_overload(name), _with_named_arguments(find_overload(name), function), key)
        return function

    return register


def _with_named_arguments(op: Overload, function: Kernel) -> Kernel:
    """Return a kernel that passes the operator's arguments to `function` by name.

    A parameter named `call` is a dataclass, whose fields are arguments too. Any other argument must have its default.
    """
    parameters = inspect.signature(function).parameters
    bundle = parameters["call"].annotation if "call" in parameters else None
    bundled = [field.name for field in dataclasses.fields(bundle)] if bundle else []
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    taken = {*parameters, *bundled}
    left_out = [argument for argument in op._schema.arguments if argument.name not in taken and not takes_all]

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = bind_arguments(op, args, kwargs)
        for argument in left_out:
            if isinstance(given := arguments.pop(argument.name), Tensor) or given != argument.default_value:
                raise NotImplementedError(f"the simulated {op} does not take `{argument.name}`")
        if bundle:
            arguments["call"] = bundle(*map(arguments.pop, bundled))
        return function(**arguments)

    return call


@contextlib.contextmanager
def inside_kernel() -> Iterator[None]:
    """Turn off autograd, CPU autocast and all modes, which a real kernel does not see."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_HIDDEN_KEYS), torch.no_grad():
        yield


def on_host(op: Overload, function: Kernel) -> Kernel:
    """Return a device kernel that runs `function` on CPU views of its tensors, through the task queue."""
    schema = op._schema
    computes = not schema.name.partition("::")[2].startswith(_DATA_MOVEMENT + _SELECTION)

    def launch(*args: Any, **kwargs: Any) -> Any:
        host_copies: dict[int, tuple[Tensor, Tensor]] = {}

        def argument_on_host(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [argument_on_host(name, item) for item in value]
            if is_on_device(value):
                if id(value) not in host_copies:
                    values = to_host(value) if runs else to_host(value).clone()
                    host_copies[id(value)] = (
                        value,
                        values.requires_grad_(op.namespace == "npu" and value.requires_grad),
                    )
                return host_copies[id(value)][1]
            if isinstance(value, Tensor) and value.dim() and name not in _MAY_BE_ON_HOST:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} has `{name}` on cpu")
            return torch.device("cpu") if isinstance(value, torch.device) else value

        def result_on_device(value: Any) -> Any:
            if isinstance(value, OnHost):
                return value.tensor
            if isinstance(value, list | tuple):
                return type(value)([result_on_device(item) for item in value])
            if not isinstance(value, Tensor):
                return value
            if computes and value.is_floating_point() and backend.saturates():
                value.nan_to_num_()
            tensor = next((tensor for tensor, values in host_copies.values() if values is value), None)
            if tensor is not None:
                return tensor
            return to_device(value if runs else torch.zeros_like(value))

        with inside_kernel():
            # A launch that is dropped writes nothing. It still runs here, on copies, to give its results their shapes.
            runs = QUEUE.launches(op, args, any(is_on_device(value) and tiling_of(value) for value in args))
            args = tuple(
                argument_on_host(argument.name, value) for argument, value in zip(schema.arguments, args, strict=False)
            )
            result = result_on_device(
                function(*args, **{name: argument_on_host(name, value) for name, value in kwargs.items()})
            )
            for tensor, values in host_copies.values():
                # An `out` tensor gets its size on the host, so also if its kernel only joins a graph.
                if runs or (QUEUE.thread.drops_launches and values.shape != tensor.shape):
                    write_back(tensor, values if runs else torch.zeros_like(values))
        host_copies.clear()  # the recursive functions above form a cycle, which would keep the tensors alive
        return result

    # An allocation is not a launch.
    return launch if schema.name.startswith(("aten::empty", "aten::resize")) else capturable(replaceable(op, launch))
