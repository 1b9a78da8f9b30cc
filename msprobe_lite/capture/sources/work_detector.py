"""Notices arithmetic in a process whose calls are not checked."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.torch_compat.capture_mode import CaptureMode, is_wrapper_subclass
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Overload
from msprobe_lite.records.tree import tensors_in

# Takes an operator's name and its device. Returns whether the detector has seen enough.
OnWork = Callable[[str, torch.device], bool]


class WorkDetector(CaptureMode):
    """Reports the arithmetic of the calling thread to `on_work`, and checks nothing.

    Once it has seen enough, it leaves the stack at the start of the next module's forward pass.
    """

    def __init__(self, on_work: OnWork) -> None:
        super().__init__(self._dispatch)
        self._on_work: OnWork | None = on_work

    def stop(self) -> None:
        """Report nothing more, and leave the stack if that is safe here."""
        self._on_work = None
        self.remove()

    def _dispatch(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented
        if (on_work := self._on_work) and is_arithmetic(op):
            device = devices.device_of(tensors_in([args, kwargs]), kwargs.get("device"))
            if device.type != "meta" and on_work(str(op), device):
                self._on_work = None
                self.remove_soon()
        return redispatch(op, args, kwargs)


@cache
def is_arithmetic(op: Overload) -> bool:
    """Return False for the operators with which a thread makes, gathers and moves batches."""
    spec = lookup(op)
    reads_tensors = any("Tensor" in str(argument.type) for argument in op._schema.arguments)
    return reads_tensors and spec.computes and not spec.prepares_data
