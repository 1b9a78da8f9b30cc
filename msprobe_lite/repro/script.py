"""Writes a reproducer's script and its data file.

A record may come from an untrusted client, so none of its text becomes code: it goes into comments and literals only.
"""

import inspect
import keyword
import math
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from msprobe_lite.errors import FormatError
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import DTYPES, Call, DeviceName, TensorSnapshot, torch_name
from msprobe_lite.repro import script_runtime as runtime
from msprobe_lite.repro.reproduction import TensorArgument, tensor_arguments
from msprobe_lite.util.text import escape_controls

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_MAX_TENSORS_SHOWN = 8
_MAX_VALUES_SHOWN = 8
# A longer list of tensors is written as a comprehension.
_MAX_TENSORS_LISTED = 3
_COMMENT_WIDTH = 118
_INDENT = "    "
# `is_reproducer` recognises a reproducer by this line, so it must stay as earlier releases wrote it.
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
    path: Path, call: Call, data: dict[str, Any], header: list[str], library: str | None = None
) -> None:
    """Write the script to `path`, and its data to the `.pt` file of the same name.

    Args:
        path: The script's file.
        call: The call to make.
        data: What `build_script_data` has returned for the call.
        header: The lines of the comment that the script opens with.
        library: The `MODULE:NAME` of a context in which the call is made.
    """
    comment = opening_comment(header, f"python {path.name} [DEVICE] [--runs N]")
    source = "\n\n".join([_preamble(call, comment), _call_function(call, library), _runtime_source(call, data)])
    torch.save(data, path.with_suffix(".pt"))
    path.write_text(source, "utf-8", "backslashreplace")


def opening_comment(header: list[str], usage: str) -> str:
    """Return the comment that a reproducer opens with."""
    lines = (line for text in (*header, "", usage, _EXIT_STATUS) for line in _wrap_comment(text))
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def is_reproducer(path: Path) -> bool:
    """Return whether a file is the script of a reproducer."""
    return path.is_file() and _EXIT_STATUS.encode() in path.read_bytes()


def describe_tensors(call: Call) -> list[str]:
    """Return a line for each of the call's first tensors, with its dtype and layout, and its values if they are few."""
    tensors = list(tensor_arguments(call.arguments).items())
    lines = [f"{label}: {_describe_tensor(tensor, call)}" for label, tensor in tensors[:_MAX_TENSORS_SHOWN]]
    if len(tensors) > len(lines):
        lines.append(f"and {len(tensors) - len(lines):,} more")
    return lines


def _preamble(call: Call, comment: str) -> str:
    """Return the opening comment, the imports, and the settings that must be made before the call."""
    environment = "".join(f'os.environ.setdefault("{name}", "1")\n' for name in _npu_variables(call))
    blocks = [comment + _IMPORTS.format(os="import os\n" if environment else ""), environment + "import torch\n"]
    if (default := DTYPES.get(call.device.default_dtype, torch.float32)) != torch.float32:
        blocks.append(f"torch.set_default_dtype({default})\n")
    return "\n".join(blocks)


def _runtime_source(call: Call, data: dict[str, Any]) -> str:
    """Return the source of the functions in `script_runtime` that this script needs, and its entry point."""
    checks = {getattr(runtime, f"check_{name}") for _, _, name, _ in data["expectations"]}
    if checks & {runtime.check_kept, runtime.check_not_again}:
        checks.add(runtime.check_bounds)  # both call it
    functions: list[Callable[..., Any]] = [runtime.host_storages, runtime.set_reduced_precision, runtime.run_once]
    target = "call"
    if call.origin.phase == "backward":
        functions.append(runtime.in_backward)
        target = f"{runtime.in_backward.__name__}(call)"
    functions += [*sorted(checks, key=lambda check: check.__name__), runtime.find_failures, runtime.main]
    entry_point = f'if __name__ == "__main__":\n    sys.exit(main({target}, __file__))\n'
    return re.sub(r"  # (type: ignore|noqa).*", "", "\n\n".join([*map(inspect.getsource, functions), entry_point]))


def _wrap_comment(text: str) -> list[str]:
    # Python would read "coding:" in an opening comment as the file's encoding.
    return textwrap.wrap(re.sub(r"coding(?=[:=])", "coding ", escape_controls(text)), _COMMENT_WIDTH) or [""]


def _npu_variables(call: Call) -> list[str]:
    """Return the variables that must be 1 before torch_npu is loaded, to give the recorded device modes."""
    if call.device.type != "npu":
        return []
    modes = call.device.modes
    is_needed = {
        "INF_NAN_MODE_FORCE_DISABLE": "saturation" in modes,
        "TORCH_NPU_USE_COMPATIBLE_IMPL": "tanh gelu" not in modes and "950" not in call.device.chip,
    }
    return [name for name in is_needed if is_needed[name]]


def _call_function(call: Call, library: str | None) -> str:
    """Return the source of the script's function `call`."""
    path, names = call.op.split("."), list(call.arguments)
    if not all(map(_IDENTIFIER.fullmatch, (*path, *names))):
        raise FormatError(f"{call.op!r} and its arguments have names that no operator has")
    target = "torch.ops"
    for name in path:
        target = f'getattr({target}, "{name}")' if keyword.iskeyword(name) else f"{target}.{name}"
    # `self` and Python's keywords cannot be passed by name, and then neither can the arguments before them.
    positional = max((n + 1 for n, name in enumerate(names) if name == "self" or keyword.iskeyword(name)), default=0)
    lines = [f"return {target}("]
    for position, (name, value) in enumerate(call.arguments.items()):
        prefix = "" if position < positional else f"{name}="
        comment = f"  # {_describe_tensor(value, call)}" if isinstance(value, TensorArgument) else ""
        lines.append(f"{_INDENT}{prefix}{_literal(value, name, call)},{comment}")
    body = "\n".join([*lines, ")\n"])
    if library:
        # The import is inside the function, so that a missing library exits with 2, and not with 1 as a wrong device.
        module, _, context = library.partition(":")
        body = f"import {module}\n\nwith {module}.{context}():\n{textwrap.indent(body, _INDENT)}"
    elif lookup(call.op).is_third_party:
        body = f"# First import the library that registers the operators of `{path[0]}`.\n{body}"
    return f"def call(tensors, device):\n{textwrap.indent(body, _INDENT)}"


def _literal(value: Any, label: str, call: Call) -> str:
    """Return the Python expression for one argument."""
    if isinstance(value, TensorArgument):
        bits = ".conj()" * value.conj + "._neg_view()" * value.neg if isinstance(value, TensorSnapshot) else ""
        return f"tensors[{label!r}]{bits}"
    if isinstance(value, list | tuple):
        if len(value) > _MAX_TENSORS_LISTED and all(isinstance(item, TensorArgument) for item in value):
            return f"[tensors[f'{label}[{{n}}]'] for n in range({len(value)})]"
        return f"[{', '.join(_literal(item, f'{label}[{n}]', call) for n, item in enumerate(value))}]"
    if isinstance(value, DeviceName):
        return "device" if value.type == call.device.type else "torch.device('cpu')"
    if isinstance(value, complex):
        return f"complex({_literal(value.real, label, call)}, {_literal(value.imag, label, call)})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _describe_tensor(tensor: TensorArgument, call: Call) -> str:
    text = f"{torch_name(tensor.dtype)} {list(tensor.shape)}"
    if not torch.empty_strided(tensor.shape, tensor.strides, device="meta").is_contiguous():
        text += f", strides {list(tensor.strides)}"
    if tensor.offset:
        text += f", offset {tensor.offset}"
    if tensor.device != call.device.type:
        text += ", on the host"
    if isinstance(tensor, TensorSnapshot) and 0 < math.prod(tensor.shape) <= _MAX_VALUES_SHOWN:
        text += f": {tensor.tensor().tolist()}"
    return text
