"""Notices arithmetic on a thread or in a process whose calls are not checked."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.nn.modules.module import register_module_forward_pre_hook

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.sources.capture_mode import CaptureMode, is_wrapper_subclass
from msprobe_lite.capture.torch_compat.compiler import is_compiling, never_compiled
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Overload
from msprobe_lite.records.tree import tensors_in

# Takes an operator's name and its device. Returns whether the detector has seen enough.
OnWork = Callable[[str, torch.device], bool]


class WorkDetector(CaptureMode):
    """Reports the arithmetic of the calling thread to `on_work`, and checks nothing.

    A mode cannot leave the stack from inside its own handler. So once it has seen enough, it leaves at the start of the
    next module's forward pass.
    """

    def __init__(self, on_work: OnWork) -> None:
        super().__init__(self._dispatch)
        self._on_work: OnWork | None = on_work
        self._hook: Any = None

    def stop(self) -> None:
        """Report nothing more, and leave the stack if that is safe here."""
        self._on_work = None
        self.try_pop()
        if self._hook is not None and not self.on_stack:
            self._hook.remove()

    def _dispatch(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented
        if (on_work := self._on_work) and _is_arithmetic(op):
            device = devices.device_of(tensors_in([args, kwargs]), kwargs.get("device"))
            if device.type != "meta" and on_work(str(op), device):
                self._on_work, self._hook = None, register_module_forward_pre_hook(self._before_module)
        return redispatch(op, args, kwargs)

    def _before_module(self, _module: Any, _args: Any) -> None:
        if not is_compiling():
            self._stop_on_own_thread()

    @never_compiled
    def _stop_on_own_thread(self) -> None:
        if threading.get_ident() == self.thread:
            self.stop()


@cache
def _is_arithmetic(op: Overload) -> bool:
    """Return False for the operators with which a thread makes, gathers and moves batches."""
    spec = lookup(op)
    reads_tensors = any("Tensor" in str(argument.type) for argument in op._schema.arguments)
    return reads_tensors and spec.computes and not spec.prepares_data
