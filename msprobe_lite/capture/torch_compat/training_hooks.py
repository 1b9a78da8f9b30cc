"""Adds the global hooks that torch does not offer: around a backward pass, on a loss scaler, and others.

Each one patches a function of torch's, and passes its arguments, results and exceptions through.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import Variable

from msprobe_lite.capture.torch_compat.compiler import never_compiled
from msprobe_lite.capture.torch_compat.patching import Patch

# `backward` and `grad` both go through the first from torch 2.3 on. Either takes the roots as its first argument.
_RUN_BACKWARD = next(name for name in ("_engine_run_backward", "backward") if name in vars(torch.autograd))
_GRAD_SCALER = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


class _Engine(torch._C._ImperativeEngine):
    """Autograd's engine, with a method that can be patched. All instances share the one engine in C++."""


class _BackwardHooks:
    """Follows the backward passes that torch starts, and those for which the engine is called directly."""

    def __init__(self, on_start: Callable[[Any], None], on_end: Callable[[Any, Any], None]) -> None:
        self._on_start, self._on_end = on_start, on_end
        self._thread = threading.local()
        self._own_engine, self._torch_engine = _Engine(), Variable._execution_engine
        self._patches = (
            Patch(torch.autograd, _RUN_BACKWARD, self._around_torch),
            Patch(self._own_engine, "run_backward", self._around_engine),
        )
        # Any other class is someone else's hook, which must stay.
        if type(self._torch_engine) is torch._C._ImperativeEngine:
            Variable._execution_engine = self._own_engine

    def remove(self) -> None:
        """Put torch's own function and engine back."""
        for patch in self._patches:
            patch.remove()
        if Variable._execution_engine is self._own_engine:
            Variable._execution_engine = self._torch_engine

    @never_compiled
    def _around_torch(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        roots = args[0] if args else ()
        self._on_start(roots)
        try:
            self._thread.has_reported = True
            result = original(*args, **kwargs)
        finally:
            self._thread.has_reported = False
        self._on_end(roots, result)
        return result

    @never_compiled
    def _around_engine(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if vars(self._thread).pop("has_reported", False):
            return original(*args, **kwargs)
        self._on_start(args[0] if args else kwargs.get("tensors", ()))
        result = original(*args, **kwargs)
        # Megatron calls the engine itself because it has replaced the roots' data with uninitialised memory.
        self._on_end((), result)
        return result


def around_backward(on_start: Callable[[Any], None], on_end: Callable[[Any, Any], None]) -> _BackwardHooks:
    """Call `on_start` with the roots of each backward pass, and `on_end` after it.

    `on_end` gets the roots whose values may be read, and what `autograd.grad` returns.
    """
    return _BackwardHooks(on_start, on_end)


def around_inference_mode(handler: Callable[[Callable[[], Any]], Any]) -> list[Patch]:
    """Have `handler` make the call that starts or ends an `inference_mode` block, which it gets as its argument."""

    @never_compiled
    def around(original: Callable[..., Any], /, *args: Any) -> Any:
        return handler(partial(original, *args))

    return [Patch(torch.inference_mode, name, around) for name in ("__enter__", "__exit__")]


def on_loss_scaler(listener: Callable[[Any, bool], None]) -> Patch:
    """Call `listener` when a loss scaler acts, with the scaler and with whether it is about to update its scale."""
    # The scalers of torch, FSDP and torch_npu inherit this method, and call it from `unscale_`, `step` and `update`.
    method = "_check_scale_growth_tracker"
    return _after(_GRAD_SCALER, method, lambda args, _: listener(args[0], args[1:] == ("update",)))


def _after(owner: object, name: str, listener: Callable[[tuple[Any, ...], Any], None]) -> Patch:
    """Call `listener` with the positional arguments and the result of each call of `owner.name`."""

    @never_compiled
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        listener(args, result)
        return result

    return Patch(owner, name, around)
