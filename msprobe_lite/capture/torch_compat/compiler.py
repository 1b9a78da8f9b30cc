"""Keeps `torch.compile` out of our code, and tells whether the program uses it.

Nothing here imports `torch._dynamo`. That import also loads Triton, which reads its environment variables only once.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # type: ignore[attr-defined,unused-ignore]
_eval_frame: Any = torch._C._dynamo.eval_frame


def never_compiled(function: Function) -> Function:
    """Keep the compiler out of a function that runs between two compiled graphs, and out of all that it calls."""
    with contextlib.suppress(AttributeError):
        skip = _eval_frame._FrameAction.SKIP
        _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
        return function
    # An older torch needs a wrapper, which imports the compiler at its first call.
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined,unused-ignore]

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        is_loaded = hasattr(sys.modules.get("torch._dynamo"), "disable")
        return (disabled if is_loaded else function)(*args, **kwargs)

    skip_own_frame(wrapper)
    return cast(Function, wrapper)


def skip_own_frame(function: Callable[..., Any]) -> None:
    """Keep the compiler out of a function's own frame. What the function calls is treated as before."""
    if hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(function.__code__)
    else:
        actions = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)


def graphs_compiled() -> int:
    """Return how many graphs this process has compiled. A reset of the compiler does not lower the number."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def has_compiled_code() -> bool:
    """Return whether this process holds compiled code that can still run."""
    codes = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
    return bool(codes and codes.seen_ids and graphs_compiled())
