"""Writes a reproducer: a script that needs only torch, and its data. What a record says stays text in it."""

import inspect
import keyword
import math
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from msprobe_lite.records.body import FormatError
from msprobe_lite.records.call import DTYPES, Blank, Call, DeviceName, Snapshot, leaves, short_name
from msprobe_lite.report import script_parts as parts
from msprobe_lite.util.text import printable

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SHOWN_VALUES = 8
_INDENT = "    "
_EXIT_STATUS = "It exits with 1 if the device is wrong, 0 if it is right, and 2 if the call could not be made."
_IMPORTS = """\
import argparse
import itertools
{os}import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
"""


def write_reproducer(
    path: Path, call: Call, data: dict[str, Any], about: list[str], library: str | None = None
) -> None:
    """`about` is the lines that the script opens with. The call is made within `library`, a `MODULE:NAME`."""
    text = _script(call, data, [*about, "", f"python {path.name} [DEVICE] [--runs N]"], library)
    torch.save(data, path.with_suffix(".pt"))
    path.write_text(text, "utf-8", "backslashreplace")


def is_replaceable(path: Path) -> bool:
    """A reproducer takes the place of another, but not of the user's own script or weights."""
    if path.exists():
        return _EXIT_STATUS.encode() in path.read_bytes()
    return not path.with_suffix(".pt").exists()


def described_tensors(call: Call) -> list[str]:
    tensors = [pair for pair in leaves(call.arguments) if isinstance(pair[1], Snapshot | Blank)]
    lines = [f"{label}: {_described(tensor, call)}" for label, tensor in tensors[:_SHOWN_VALUES]]
    return lines + [f"and {len(tensors) - len(lines):,} more"] * (len(tensors) > len(lines))


def _script(call: Call, data: dict[str, Any], about: list[str], library: str | None) -> str:
    tests = {name for _, _, name, _ in data["expectations"]}
    tests |= {"bounds"} if tests & {"kept", "not_again"} else set()
    is_backward = call.origin.phase == "backward"
    functions: list[Callable[..., Any]] = [parts.host_memories, parts.set_switches, parts.run_once]
    functions += [*[parts.in_backward] * is_backward, *(getattr(parts, name) for name in sorted(tests))]
    functions += [parts.complaints, parts.main]
    sources = list(map(inspect.getsource, functions))
    environment = "".join(f'os.environ.setdefault("{name}", "1")\n' for name in _environment(call))
    about = [*about, _EXIT_STATUS]
    comments = "".join(f"# {line}".rstrip() + "\n" for each in about for line in _wrapped(each))
    top = [comments + _IMPORTS.format(os="import os\n" * bool(environment)), environment + "import torch\n"]
    if (default := DTYPES.get(call.device.default_dtype, torch.float32)) != torch.float32:
        top.append(f"torch.set_default_dtype({default})\n")
    end = (
        f'if __name__ == "__main__":\n    sys.exit(main({"in_backward(call)" if is_backward else "call"}, __file__))\n'
    )
    rest = re.sub(r"  # (type: ignore|noqa).*", "", "\n\n".join([*sources, end]))
    return "\n\n".join(["\n".join(top), _call_function(call, library), rest])


def _wrapped(line: str) -> list[str]:
    # Python would take "coding:" in an opening comment for the file's encoding.
    return textwrap.wrap(re.sub(r"coding(?=[:=])", "coding ", printable(line)), 118) or [""]


def _environment(call: Call) -> list[str]:
    """torch_npu reads these when it is loaded."""
    modes, is_npu = call.device.modes, call.device.type == "npu"
    switches = {"INF_NAN_MODE_FORCE_DISABLE": "saturation" in modes}
    switches["TORCH_NPU_USE_COMPATIBLE_IMPL"] = "tanh gelu" not in modes and "950" not in call.device.chip
    return [name for name, is_on in switches.items() if is_npu and is_on]


def _call_function(call: Call, library: str | None) -> str:
    path, names = call.op.split("."), list(call.arguments)
    if not all(map(_NAME.fullmatch, (*path, *names))):
        raise FormatError(f"{call.op!r} and its arguments have names that no operator has")
    target = "torch.ops"
    for name in path:
        target = f'getattr({target}, "{name}")' if keyword.iskeyword(name) else f"{target}.{name}"
    # These cannot be keywords, and then neither can those before them.
    positional = max((n + 1 for n, name in enumerate(names) if name == "self" or keyword.iskeyword(name)), default=0)
    lines = [f"return {target}("]
    for position, (name, value) in enumerate(call.arguments.items()):
        remark = f"  # {_described(value, call)}" if isinstance(value, Snapshot | Blank) else ""
        lines.append(f"    {'' if position < positional else f'{name}='}{_literal(value, name, call)},{remark}")
    body = "\n".join([*lines, ")\n"])
    if library:
        # Imported in here, a missing library gives the status 2, and not that of a wrong device.
        module, _, context = library.partition(":")
        body = f"import {module}\n\nwith {module}.{context}():\n{textwrap.indent(body, _INDENT)}"
    elif path[0] not in ("aten", "npu"):
        body = f"# First import the library that registers the operators of `{path[0]}`.\n{body}"
    return f"def call(tensors, device):\n{textwrap.indent(body, _INDENT)}"


def _literal(value: Any, label: str, call: Call) -> str:
    if isinstance(value, Snapshot | Blank):
        bits = ".conj()" * value.conj + "._neg_view()" * value.neg if isinstance(value, Snapshot) else ""
        return f"tensors[{label!r}]{bits}"
    if isinstance(value, list | tuple):
        if len(value) > 3 and all(isinstance(item, Snapshot | Blank) for item in value):
            return f"[tensors[f'{label}[{{n}}]'] for n in range({len(value)})]"
        return f"[{', '.join(_literal(item, f'{label}[{n}]', call) for n, item in enumerate(value))}]"
    if isinstance(value, DeviceName):
        return "device" if value.type == call.device.type else "torch.device('cpu')"
    if isinstance(value, complex):
        return f"complex({_literal(value.real, label, call)}, {_literal(value.imag, label, call)})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _described(tensor: Snapshot | Blank, call: Call) -> str:
    words = [f"{short_name(tensor.dtype)} {list(tensor.shape)}"]
    if not torch.empty_strided(tensor.shape, tensor.strides, device="meta").is_contiguous():
        words.append(f"strides {list(tensor.strides)}")
    words += [f"offset {tensor.offset}"] * bool(tensor.offset) + ["on the host"] * (tensor.device != call.device.type)
    is_shown = isinstance(tensor, Snapshot) and 0 < math.prod(tensor.shape) <= _SHOWN_VALUES
    return ", ".join(words) + (f": {tensor.tensor().tolist()}" if is_shown else "")  # type: ignore[union-attr]
