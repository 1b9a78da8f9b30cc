"""Builds a kernel from its source, and makes Python's own constructs in it mean what they mean to Triton's compiler."""

import ast
import builtins
import functools
import importlib
import linecache
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from msprobe_lite.capture.sources.triton.interpreter.arithmetic import Handle, libdevice_functions
from msprobe_lite.capture.sources.triton.interpreter.memory import Memory, address_of
from msprobe_lite.capture.sources.triton.messages import Function, Launch, Value

_INTEGER_TYPES = ((tl.int32, np.int32), (tl.int64, np.int64), (tl.uint64, np.uint64))


class Kernel:
    """A kernel with the arguments of one launch."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._functions: dict[int, Any] = {}
        self._body = self._function(0).rewrite()

    def run(self, program: int, memory: Memory) -> None:
        """Run the program at this position of the grid, whose first axis changes fastest."""
        builder, (width, height, _) = interpreter.interpreter_builder, self._launch.grid
        memory.program = (program % width, program // width % height, program // (width * height))
        memory.install(builder)
        builder.set_grid_dim(*self._launch.grid)
        builder.set_grid_idx(*memory.program)
        self._body(**{name: self._argument(value) for name, value in self._launch.arguments.items()})

    def _function(self, position: int) -> Any:
        if position not in self._functions:
            described = self._launch.functions[position]
            names = {"__name__": "kernel", "triton_language": tl, **({} if described.is_constexpr else _BUILTINS)}
            # Until it is defined, this stands in for it in the functions that name it.
            self._functions[position] = lambda *args, **kwargs: self._functions[position](*args, **kwargs)
            names |= {name: self._value(value) for name, value in described.names.items()}
            self._functions[position] = _define(described, names)
        return self._functions[position]

    def _value(self, value: Value) -> Any:
        match value.kind:
            case "dtype":
                return tl.dtype(value.data)
            case "import":
                module = importlib.import_module(value.data[0])
                return getattr(module, value.data[1]) if value.data[1] else module
            case "function":
                return self._function(value.data)
            case "constexpr":
                return tl.constexpr(self._value(value.items[0]))
            case "tuple":
                return tuple(map(self._value, value.items))
        return value.data

    def _argument(self, value: Value) -> Any:
        if value.kind == "tensor":
            tensor = self._launch.tensors[value.data]
            return _scalar(address_of(value.data, tensor), tl.pointer_type(tl.dtype(tensor.dtype)), np.uint64)
        if value.kind == "tuple":
            return tuple(map(self._argument, value.items))
        return self._value(value.items[0]) if value.kind == "constexpr" else _as_tensor(self._value(value))


def _define(function: Function, names: dict[str, Any]) -> Any:
    tree = ast.parse(function.source)
    source = function.source if function.is_constexpr else ast.unparse(_LogicOfTensors().visit(tree))
    # The interpreter reads a function's source again.
    filename = f"/triton-kernel/{hash(source)}/{function.name}.py"
    linecache.cache[filename] = (len(source), None, f"{source}\n".splitlines(keepends=True), filename)
    scope: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), names, scope)
    plain = scope[function.name]
    if function.is_constexpr:
        return lambda *args, **kwargs: plain(*map(_plain, args), **{name: _plain(v) for name, v in kwargs.items()})
    return interpreter.InterpretedFunction(plain)


class _LogicOfTensors(ast.NodeTransformer):
    """Rewrites `and`, `or` and `not`, which the compiler applies to each element, and Python to a whole tensor."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = ", ".join(f"lambda: {ast.unparse(self.visit(each))}" for each in node.values)
        return ast.parse(f"triton_logic({isinstance(node.op, ast.And)}, {operands})", mode="eval").body

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        is_not = isinstance(node.op, ast.Not)
        return ast.parse(f"triton_not({ast.unparse(node.operand)})", mode="eval").body if is_not else node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node


def _logic(is_and: bool, *operands: Callable[[], Any]) -> Any:
    tensors, value = [], None
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value if value.dtype == tl.int1 else value != 0)
        elif bool(value) != is_and:
            return value
    return functools.reduce(lambda a, b: a & b if is_and else a | b, tensors) if tensors else value


def _extreme(of_tensors: Callable[..., Any], of_numbers: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*values: Any) -> Any:
        has_tensors = any(isinstance(each, tl.tensor) for each in values)
        return functools.reduce(of_tensors, values) if has_tensors else of_numbers(*map(_plain, values))

    return choose


def _range(*bounds: Any, step: Any = None, **_hints: Any) -> Iterator[Any]:
    """Stand in for `range`. In a compiled loop the counter is a tensor, which overflows and divides as one."""
    bounds = (*bounds, *([] if step is None else [step]))[:3]
    bounds = (0, bounds[0], step) if len(bounds) == 2 and step is not None else bounds
    is_wide = any(isinstance(each, tl.tensor) and each.dtype.primitive_bitwidth == 64 for each in bounds)
    for counter in builtins.range(*(int(_plain(each).__index__()) for each in bounds)):
        yield _scalar(counter, tl.int64, np.int64) if is_wide else _as_tensor(counter)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, bool):
        return _scalar(value, tl.int1, np.bool_)
    if isinstance(value, int):
        return _scalar(
            value, *next(pair for pair in _INTEGER_TYPES if np.iinfo(pair[1]).min <= value <= np.iinfo(pair[1]).max)
        )
    return _scalar(np.float32(value), tl.float32, np.float64) if isinstance(value, float) else value


def _scalar(value: Any, dtype: Any, numpy_dtype: Any) -> Any:
    return tl.tensor(Handle(np.array([value], numpy_dtype), dtype), dtype)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _patch_language() -> None:
    """Switch the language to the interpreter once. Triton would do that for every call, which is slow."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"language": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _function: SimpleNamespace(restore=lambda: None)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    tl.range = _range
    tl.device_print = tl.static_print = lambda *_args, **_kwargs: None
    importlib.import_module("triton.language.extra.libdevice")
    for name, module in [*sys.modules.items()]:
        if name.startswith("triton.") and name.endswith(".libdevice"):
            vars(module).update(libdevice_functions())


_BUILTINS = {
    "triton_logic": _logic,
    "triton_not": lambda value: value == 0 if isinstance(value, tl.tensor) else not value,
    "range": _range,
    "min": _extreme(lambda a, b: tl.minimum(a, b), min),
    "max": _extreme(lambda a, b: tl.maximum(a, b), max),
}
_patch_language()
