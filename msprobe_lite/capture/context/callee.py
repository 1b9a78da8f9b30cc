"""Finds which compiled function a Python frame is calling. Such a function has no frame of its own."""

import ast
import itertools
import linecache
import os
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

import torch

from msprobe_lite.capture.context.frames import frames
from msprobe_lite.capture.context.location import is_user_file
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.util import interrupts

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# These only pass a call on: to an operator, to our handler, or to whatever the user has given as `forward`.
_PASS_ON = tuple(
    os.path.join("torch", *path.split("/"))
    for path in ("_ops.py", "_compile.py", "_dynamo/eval_frame.py", "nn/modules/module.py")
)


@lru_cache(maxsize=4096)
def callee_at(code: CodeType, instruction: int) -> str:
    """Return the dotted name that an instruction calls. It is empty without the source, and before Python 3.11.

    A method of some expression is returned as `.name`.
    """
    with interrupts.suppress(AttributeError, IndexError, StopIteration, SyntaxError, TypeError):
        positions: Any = code.co_positions()  # type: ignore[attr-defined,unused-ignore]
        first, last, start, end = next(itertools.islice(positions, instruction // 2, None))
        lines = [line.encode() for line in linecache.getlines(code.co_filename)[first - 1 : last]]
        lines[-1] = lines[-1][:end]
        call: Any = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
        name = ast.unparse(call.func)
        return name if all(part.isidentifier() for part in name.split(".")) else f".{call.func.attr}"
    return ""


def allocates(callee: str) -> bool:
    """Return whether a callee is `torch.empty` or one of its kind."""
    return lookup(f"aten.{callee.rpartition('.')[2]}.default").has(OpFlag.ALLOCATES)


def is_inside_torch_function() -> bool:
    """Return whether the running operator was called by one of torch's own functions, and not by the user's code."""
    outside = (each for each in frames() if not each.f_code.co_filename.startswith(_OUR_FOLDER))
    frame = next((each for each in outside if not each.f_code.co_filename.endswith(_PASS_ON)), None)
    if frame is None or not is_user_file(frame.f_code.co_filename):
        return True
    callee = callee_at(frame.f_code, frame.f_lasti)
    if not callee or allocates(callee):
        return False
    root, name = frame.f_globals.get(callee.partition(".")[0]), callee.rpartition(".")[2]
    if root is None:
        return "." in callee and hasattr(torch.Tensor, name)
    package = root.__name__ if isinstance(root, ModuleType) else getattr(root, "__module__", None) or ""
    return package.partition(".")[0] in ("torch", "torch_npu")
