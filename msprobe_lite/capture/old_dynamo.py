"""Keeps `torch.compile` working under our dispatch mode on torch 2.9 and older.

There, a compiled function's guards fail under any dispatch mode. The function would be compiled again at every watched
call until it reached the recompile limit, and would then run eagerly. So our mode leaves the stack while Dynamo
intercepts Python frames. It returns wherever Dynamo is switched off, which includes the run of each compiled graph.
Such a graph may hold higher-order operators, which torch 2.8 and older refuse to run under an unknown mode.
"""

import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _pop_mode_temporarily, _push_mode

GUARDS_FAIL_UNDER_MODES = torch.__version__ < "2.10"


class _Suspended(threading.local):
    def __init__(self) -> None:
        # For each region in which Dynamo is on, the mode that left the stack at its start, or None.
        self.modes: list[Any] = []


@cache
def suspend_under_dynamo(mode_class: type) -> None:
    """Wraps the function that switches Dynamo on and off, for the rest of the process. Does not import Dynamo."""
    native: Any = torch._C._dynamo.eval_frame
    set_callback, suspended = native.set_eval_frame, _Suspended()

    def set_eval_frame(callback: Any) -> Any:
        prior = set_callback(None)  # so that Dynamo does not compile the calls below
        if prior is None and callback is not None:
            leaves = isinstance(_get_current_dispatch_mode(), mode_class) and not torch._dynamo.config.disable
            suspended.modes.append(_pop_mode() if leaves else None)
        elif prior is not None and callback is None and suspended.modes and (mode := suspended.modes.pop()):
            _push_mode(mode)
        if callback is not None:
            set_callback(callback)
        return prior

    _skip_frames_of(set_eval_frame)
    # Dynamo copies the function from the native module when it is imported.
    for module in (native, sys.modules.get("torch._dynamo.eval_frame")):
        if hasattr(module, "set_eval_frame"):
            vars(module)["set_eval_frame"] = set_eval_frame
    if torch.__version__ < "2.9":
        _accept_higher_order_operators(mode_class)


def _accept_higher_order_operators(mode_class: type[Any]) -> None:
    """Hands `torch.cond`, `flex_attention` and their like to the mode, as a newer torch does."""
    operators: Any = torch._ops.HigherOrderOperator
    torchs_dispatch = operators.dispatch

    def dispatch(operator: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        if key == torch._C.DispatchKey.Python and isinstance(_get_current_dispatch_mode(), mode_class):
            with _pop_mode_temporarily() as mode:
                return mode.__torch_dispatch__(operator, (), args, kwargs)
        return torchs_dispatch(operator, key, *args, **kwargs)

    _skip_frames_of(dispatch)
    operators.dispatch = dispatch


def _skip_frames_of(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from compiling the function itself. What the function calls is treated as before."""
    native: Any = torch._C._dynamo.eval_frame
    if hasattr(native, "skip_code"):
        native.skip_code(function.__code__)
    else:
        skip = native._FrameExecStrategy(native._FrameAction.SKIP, native._FrameAction.DEFAULT)
        native.set_code_exec_strategy(function.__code__, skip)
