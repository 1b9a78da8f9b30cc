"""Writes the reproducer of a wrong compiled graph or Triton launch, from the description that its record has.

A record may come from an untrusted client. So a script calls only what is known to be a tensor operation, and any other
text of the record becomes a comment, a literal, or the name of something to import.
"""

import inspect
import keyword
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch

from msprobe_lite.errors import FormatError, MsprobeError
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import DTYPES, Call, TensorLayout, TensorSnapshot
from msprobe_lite.records.programs import (
    PROGRAM,
    GraphNode,
    GraphProgram,
    TritonProgram,
    decode_program,
    relative_difference,
)
from msprobe_lite.repro import program_runtime as runtime
from msprobe_lite.repro.script import opening_comment
from msprobe_lite.util.text import escape_controls

_IMPORTS = """\
import argparse
import contextlib
import math
import operator
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
"""
# A function in one of these is written out if aten has an operator of its name.
_OPERATOR_MODULES = r"torch(\.functional|\.nn\.functional|\._C\._(nn|linalg|special|fft))?"
_OTHER_FUNCTIONS = re.compile(
    r"torch\.nn\.functional\.[a-z]\w*|math\.[a-z]\w*|torch\.(sym_[a-z]+|tensor|as_tensor|_C\._set_grad_enabled)"
    r"|torch\.amp\.autocast_mode\._(enter|exit)_autocast|torch\._C\._log_api_usage_once"
    r"|operator\.(i?(add|sub|mul|truediv|floordiv|mod|pow|matmul|xor|and|or)_?|neg|invert|[gs]etitem|[lg][te]|eq|ne)"
)
# A node must not hide what the graph's source names.
_RESERVED = ("torch", "math", "operator", "slice", "float")
_ATTRIBUTES = ("T", "mT", "real", "imag", "data", "shape", "values", "indices")


def has_program(call: Call) -> bool:
    """Return whether the call describes a compiled graph or a Triton launch."""
    return call.verdict is not None and isinstance(call.arguments.get(PROGRAM), str)


def write_program(path: Path, call: Call, header: list[str]) -> None:
    """Write the script to `path`, and its data to the `.pt` file of the same name.

    Raises:
        MsprobeError: The graph has a node that a script must not run, or the description is damaged.
    """
    try:
        program = decode_program(call.arguments[PROGRAM])
        source, data = _graph(call, program) if isinstance(program, GraphProgram) else _launch(call, program)
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
        raise FormatError(escape_controls(f"the record of {call.op} is damaged: {error}")) from None
    torch.save({"version": 1, "device": call.device.type, **data}, path.with_suffix(".pt"))
    if any(isinstance(each, dict) and "values" not in each for each in data["inputs"]):
        header = [*header, "Its inputs were too large to keep, so it gets seeded filler: the fault may not show."]
    comment = opening_comment(header, f"python {path.name} [DEVICE]")
    path.write_text(comment + _IMPORTS + source, "utf-8", "backslashreplace")


def _graph(call: Call, program: GraphProgram) -> tuple[str, dict[str, Any]]:
    names = [
        f"{_identifier(node.name)}_" if node.name in _RESERVED else _identifier(node.name) for node in program.nodes
    ]
    parameters = [name for name, node in zip(names, program.nodes, strict=True) if node.kind == "placeholder"]
    lines = [f"def graph({', '.join(parameters)}):"]
    for position, node in enumerate(program.nodes):
        if node.kind == "output":
            lines.append(f"    return {_expression(node.args[0], names)}")
        elif node.kind != "placeholder":
            mark = "  # the first wrong value is here" * (position in program.suspects)
            lines.append(f"    {names[position]} = {_call(node, names)}{mark}")
    module, _, function = program.backend.rpartition(":")
    backend = f"BACKEND = {function or None!r}" + "  # the backend that the run gave to torch.compile" * (not function)
    load = (
        f"    from {_dotted(module)} import {_identifier(function)} as backend\n"
        if module
        else "    backend = BACKEND\n"
    )
    test = f"def test(data, device):\n{load}    return test_graph(graph, backend, data, device)\n"
    blocks = ["\n".join(lines) + "\n", test, *_runtime(runtime.run_graph, runtime.test_graph)]
    fillers = iter(program.fillers)
    data = {
        "inputs": [_stored(each, call, next(fillers)) for each in call.arguments["inputs"]],
        "gradients": [_stored(each, call, next(fillers)) for each in call.arguments["gradients"]],
        "autocast": DTYPES.get(program.autocast),
        **{
            name: getattr(program, name)
            for name in ("differentiated", "written", "is_grad_enabled", "wrong", "difference")
        },
    }
    return f"\n{backend}\n" * (not module) + "\n\n" + "\n\n".join(blocks), data


def _launch(call: Call, program: TritonProgram) -> tuple[str, dict[str, Any]]:
    values, names = call.arguments["arguments"], [*map(_identifier, call.arguments["names"])]
    lines = [f"    kernel[{tuple(program.grid)!r}]("]
    for position, (name, value) in enumerate(zip(names, values, strict=True)):
        if isinstance(value, TensorSnapshot):
            text = f"tensors[{position}]"
        else:
            text = f"tl.dtype({value!r})" if name in program.dtypes else _expression(_literal(value), [])
        lines.append(f"        {name}={text},")
    lines += [f"        {_identifier(name)}={value!r}," for name, value in program.options.items()]
    module = "the_script_that_defines_it" if program.module == "__main__" else _dotted(program.module)
    launch = f"""def launch(tensors):
    import triton.language as tl
    from {module} import {_identifier(program.kernel)} as kernel

    while hasattr(kernel.fn, "fn"):  # the arguments include what autotune and heuristics have chosen
        kernel = kernel.fn
{chr(10).join(lines)}
    )
"""
    positions, expected, got = (each.tensor() for each in call.result)
    data = {
        "inputs": [_stored(each, call) for each in values],
        "wrong": names.index(program.wrong),
        "positions": positions.clone(),
        "expected": expected.clone(),
        "difference": relative_difference(got, expected),
    }
    test = "def test(data, device):\n    return test_launch(launch, data, device)\n"
    return "\n\n" + "\n\n".join([launch, test, *_runtime(runtime.test_launch)]), data


def _runtime(*functions: Callable[..., Any]) -> list[str]:
    functions = (runtime.on_device, *functions, runtime.difference, runtime.main)
    sources = map(inspect.getsource, functions)
    entry_point = 'if __name__ == "__main__":\n    sys.exit(main(test, __file__))\n'
    return [*(re.sub(r"  # (type: ignore|noqa).*", "", each) for each in sources), entry_point]


def _stored(value: Any, call: Call, filler: tuple[float, float] | None = None) -> Any:
    if not isinstance(value, TensorSnapshot | TensorLayout):
        return value
    layout = {"shape": list(value.shape), "strides": list(value.strides), "dtype": value.dtype}
    values = {"values": value.values.clone()} if isinstance(value, TensorSnapshot) else {"filler": filler or (0.0, 0.0)}
    return layout | values | {"on_host": value.device != call.device.type}


def _call(node: GraphNode, names: list[str]) -> str:
    args = [_expression(each, names) for each in node.args]
    kwargs = [f"{_identifier(name)}={_expression(each, names)}" for name, each in node.kwargs.items()]
    target = re.sub(r"^_operator\.", "operator.", node.target)
    if node.kind == "call_method" and hasattr(torch.Tensor, target) and _is_safe_name(target):
        return f"{args[0]}.{target}({', '.join(args[1:] + kwargs)})"
    if target in ("getattr", "builtins.getattr") and node.args[1] in _ATTRIBUTES:
        return f"{args[0]}.{node.args[1]}"
    if node.kind == "call_function" and _is_tensor_function(target):
        return f"{_dotted(target)}({', '.join(args + kwargs)})"
    raise MsprobeError(escape_controls(f"its graph calls {node.target}, which a reproducer does not write out"))


def _is_tensor_function(target: str) -> bool:
    module, _, name = target.rpartition(".")
    if operator := re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)(\.\w+)?", target):
        return not _is_unsafe(operator[1], operator[2])
    is_operator = re.fullmatch(_OPERATOR_MODULES, module) is not None and _is_safe_name(name)
    return (is_operator and hasattr(torch.ops.aten, name)) or _OTHER_FUNCTIONS.fullmatch(target) is not None


def _is_safe_name(name: str) -> bool:
    is_special = name.startswith("__") and name not in ("__getitem__", "__setitem__", "__and__", "__or__")
    return name.isidentifier() and not is_special and not _is_unsafe("aten", name)


def _is_unsafe(namespace: str, name: str) -> bool:
    """Return whether this is a known operator that acts on the machine, in all of its overloads."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if callable(packet) else []
    return bool(overloads) and all(lookup(each).has(OpFlag.UNSAFE_TO_REPLAY) for each in overloads)


def _literal(value: Any) -> Any:
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _expression(value: Any, names: list[str]) -> str:
    """Return the source of an argument that is described as in `GraphNode`."""
    if isinstance(value, list):
        return f"[{', '.join(_expression(each, names) for each in value)}]"
    if not isinstance(value, dict):
        return repr(value)
    ((kind, content),) = value.items()
    match kind:
        case "node":
            return names[content]
        case "tuple" | "slice":
            items = ", ".join(_expression(each, names) for each in content)
            return f"slice({items})" if kind == "slice" else f"({items}{',' * (len(content) == 1)})"
        case "dict":
            return "{" + ", ".join(f"{name!r}: {_expression(each, names)}" for name, each in content.items()) + "}"
        case "float":
            return f"float({str(float(content))!r})"
        case "device":
            return f"torch.device({str(content)!r})"
        case "torch" if isinstance(getattr(torch, content), torch.dtype | torch.memory_format | torch.layout):
            return f"torch.{_identifier(content)}"
        case "ellipsis":
            return "..."
    raise ValueError(f"an argument is of the unknown kind {kind!r}")


def _identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(f"{name!r} is not a name")
    return name


def _dotted(name: str) -> str:
    return ".".join(map(_identifier, name.split(".")))
