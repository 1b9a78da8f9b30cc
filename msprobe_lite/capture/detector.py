"""Notices arithmetic on a thread or in a process that is not watched. It checks nothing."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from msprobe_lite.capture.compiler import is_compiling, never_compiled
from msprobe_lite.capture.forwarding import forward
from msprobe_lite.capture.mode import Mode, is_wrapper_subclass
from msprobe_lite.capture.profiles import device_of
from msprobe_lite.operators import kinds
from msprobe_lite.operators.names import family
from msprobe_lite.operators.schemas import Overload, why_nothing_to_check
from msprobe_lite.records.call import tensors_in

# Is given an operator and its device. Returns whether the detector has seen enough.
OnWork = Callable[[str, torch.device], bool]


class Detector(Mode):
    """A dispatch mode for the calling thread. When it has seen enough, it leaves at the next module's forward."""

    def __init__(self, on_work: OnWork) -> None:
        super().__init__(self._see)
        self._on_work: OnWork | None = on_work
        self._hook: Any = None

    def stop(self) -> None:
        self._on_work = None
        self.leave()
        if self._hook is not None and not self.on_stack:
            self._hook.remove()

    def _see(self, op: Any, types: tuple[type, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented
        if (on_work := self._on_work) and _is_arithmetic(op):
            device = device_of(tensors_in([args, kwargs]), kwargs.get("device"))
            if device.type != "meta" and on_work(str(op), device):
                self._on_work, self._hook = None, register_module_forward_pre_hook(self._before_module)
        return forward(op, args, kwargs)

    def _before_module(self, _module: Any, _args: Any) -> None:
        if not is_compiling():
            self._stop_on_own_thread()

    @never_compiled
    def _stop_on_own_thread(self) -> None:
        if threading.get_ident() == self.thread:
            self.stop()


@cache
def _is_arithmetic(op: Overload) -> bool:
    """A thread that only makes, gathers and moves batches hides nothing of the model."""
    name = family(str(op))
    moves = name in kinds.EXACT and (name in kinds.CASTS or torch.Tag.pointwise not in op.tags or name == "clone")
    reads_tensors = any("Tensor" in str(argument.type) for argument in op._schema.arguments)
    draws = name in kinds.DRAWN_OUTPUT or name == "random"
    return reads_tensors and not (moves or draws or why_nothing_to_check(op))
