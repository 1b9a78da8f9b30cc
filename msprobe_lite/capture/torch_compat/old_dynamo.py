"""Keeps `torch.compile` working under our dispatch mode on torch 2.9 and older.

There, a compiled function's guards fail under any dispatch mode. In a checked step the function would be compiled again
at every call until it reached the recompile limit, and would then run eagerly. So our mode leaves the stack while
Dynamo intercepts Python frames. It returns wherever Dynamo is switched off, which includes the run of each compiled
graph. Such a graph may hold higher-order operators, which torch 2.8 and older refuse to run under an unknown mode.
"""

import sys
import threading
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _pop_mode_temporarily, _push_mode

from msprobe_lite.capture.torch_compat.compiler import skip_own_frame

GUARDS_FAIL_UNDER_MODES = torch.__version__ < "2.10"


class _SuspendedModes(threading.local):
    def __init__(self) -> None:
        # For each region in which Dynamo is on, the mode that left the stack at its start, or None.
        self.modes: list[Any] = []


@cache
def suspend_under_dynamo(mode_class: type) -> None:
    """Wrap the function that switches Dynamo on and off, for the rest of the process, without importing Dynamo."""
    native: Any = torch._C._dynamo.eval_frame
    set_callback, suspended = native.set_eval_frame, _SuspendedModes()

    def set_eval_frame(callback: Any) -> Any:
        prior = set_callback(None)  # so that Dynamo does not compile the calls below
        if prior is None and callback is not None:
            is_ours = isinstance(_get_current_dispatch_mode(), mode_class) and not torch._dynamo.config.disable
            suspended.modes.append(_pop_mode() if is_ours else None)
        elif prior is not None and callback is None and suspended.modes and (mode := suspended.modes.pop()):
            _push_mode(mode)
        if callback is not None:
            set_callback(callback)
        return prior

    skip_own_frame(set_eval_frame)
    # Dynamo copies the function from the native module when it is imported.
    for module in (native, sys.modules.get("torch._dynamo.eval_frame")):
        if hasattr(module, "set_eval_frame"):
            vars(module)["set_eval_frame"] = set_eval_frame
    if torch.__version__ < "2.9":
        _accept_higher_order_operators(mode_class)


def _accept_higher_order_operators(mode_class: type[Any]) -> None:
    """Pass `torch.cond`, `flex_attention` and their like to the mode, as a newer torch does."""
    operators: Any = torch._ops.HigherOrderOperator
    original_dispatch = operators.dispatch

    def dispatch(operator: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        if key == torch._C.DispatchKey.Python and isinstance(_get_current_dispatch_mode(), mode_class):
            with _pop_mode_temporarily() as mode:
                return mode.__torch_dispatch__(operator, (), args, kwargs)
        return original_dispatch(operator, key, *args, **kwargs)

    skip_own_frame(dispatch)
    operators.dispatch = dispatch
