"""Describes a launch as data, so that the interpreter's process need not import the user's program."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from msprobe_lite.capture.sources.triton.messages import DTYPES, Function, Launch, TensorInfo, Value
from msprobe_lite.capture.torch_compat.state import storage_id
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.call import storage_span, torch_name

_TRITON_NAMES = {in_torch: in_triton for in_triton, (in_torch, _) in DTYPES.items()}
# The interpreter's process imports these itself.
_IMPORTED_PACKAGES = ("triton", "math")


def bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a kernel's arguments by name, with its defaults and without options such as `num_warps`."""
    signature = _signature(function)
    bound = signature.bind(*args, **{name: value for name, value in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    return dict(bound.arguments)


def grid_of(grid: Any, arguments: dict[str, Any]) -> tuple[int, int, int]:
    """Return the three lengths of a launch's grid, which may be given as a function of the arguments."""
    x, y, z = [*map(int, grid(arguments) if callable(grid) else grid), 1, 1][:3]
    return x, y, z


class LaunchDescription:
    """Makes the `Launch` message for a kernel and its arguments.

    Raises:
        NotCapturable: An argument or the kernel's source cannot be described.
    """

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], grid: tuple[int, int, int]) -> None:
        self._functions: dict[Any, Function] = {}
        self._infos: list[TensorInfo] = []
        # In the order of the message's `tensors`.
        self.tensors: list[Tensor] = []
        self._add_function(function, is_constexpr=False)
        annotations = {name: str(each.annotation) for name, each in _signature(function).parameters.items()}
        values = {}
        for name, argument in arguments.items():
            if (value := self._describe(argument, name)) is None:
                raise NotCapturable(f"its argument `{name}` is a {type(argument).__name__}")
            is_constant = "constexpr" in annotations[name] and value.kind != "constexpr"
            values[name] = Value("constexpr", items=[value]) if is_constant else value
        self.message = Launch([*self._functions.values()], values, self._infos, grid)

    def _add_function(self, function: Any, is_constexpr: bool) -> int:
        if function not in self._functions:
            source, names = _source_of(function)
            self._functions[function] = described = Function(function.__name__, source, is_constexpr, {})
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            for name in names:
                is_known = name in cells or name in function.__globals__
                found = cells[name].cell_contents if name in cells else function.__globals__.get(name)
                if is_known and (value := self._describe(found, "")) is not None:
                    described.names[name] = value
        return list(self._functions).index(function)

    def _describe(self, value: Any, name: str) -> Value | None:
        language = sys.modules["triton.language"]
        if value is None or isinstance(value, bool | int | float | str):
            return Value("plain", value)
        if isinstance(value, Tensor):
            return self._add_tensor(value, name) if name else None
        if isinstance(value, language.dtype):
            return Value("dtype", str(value))
        if isinstance(value, language.constexpr | tuple | list):
            is_constant = isinstance(value, language.constexpr)
            parts = [value.value] if is_constant else value  # type: ignore[union-attr,unused-ignore]
            items = [self._describe(each, name and f"{name}[{n}]") for n, each in enumerate(parts)]
            return Value("constexpr" if is_constant else "tuple", items=[*filter(None, items)]) if all(items) else None
        if isinstance(value, ModuleType):
            return Value("import", [value.__name__, ""]) if _is_imported(value.__name__) else None
        inner = value
        while not isinstance(inner, FunctionType) and hasattr(inner, "fn"):  # `jit`, `autotune` and their kind
            inner = inner.fn
        if _is_imported(module := getattr(inner, "__module__", None) or "") and hasattr(inner, "__name__"):
            return Value("import", [module, inner.__name__])
        if isinstance(inner, FunctionType) and inner is not value:
            return Value("function", self._add_function(inner, "Constexpr" in type(value).__name__))
        return None

    def _add_tensor(self, tensor: Tensor, name: str) -> Value | None:
        if (dtype := _TRITON_NAMES.get(torch_name(tensor.dtype))) is None:
            return None
        storages = [*map(storage_id, self.tensors), storage_id(tensor)]
        start, size = int(tensor.storage_offset()), tensor.element_size()
        end = start + (storage_span(tensor.shape, tensor.stride()) if tensor.numel() else 0)
        self._infos.append(TensorInfo(name, dtype, storages.index(storage_id(tensor)), start * size, end * size))
        self.tensors.append(tensor)
        return Value("tensor", len(self.tensors) - 1)


def _is_imported(module: str) -> bool:
    return module.partition(".")[0] in _IMPORTED_PACKAGES


@lru_cache(maxsize=1024)
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


@lru_cache(maxsize=1024)
def _source_of(function: Callable[..., Any]) -> tuple[str, list[str]]:
    """Return a function's source without its decorators, and the names in it."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        raise NotCapturable(f"the source of {function.__name__} cannot be read") from None
    definition.decorator_list = []
    return ast.unparse(definition), sorted({node.id for node in ast.walk(definition) if isinstance(node, ast.Name)})
