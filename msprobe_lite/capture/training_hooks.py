"""Two global hooks that torch does not offer: after a backward pass, and when a loss scaler acts.

Each wraps one function of torch's while it has a listener, and passes arguments, results and exceptions through.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from msprobe_lite.capture.compiler import never_compiled

Listener = Callable[[tuple[Any, ...], Any], None]


class _Hook:
    """Calls its listeners with the positional arguments and the result of each call of `owner.name`."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._listeners: dict[int, Listener] = {}
        self._original: Any = None
        self._wrapper: Any = None

    def add(self, listener: Listener) -> "Handle":
        if self._wrapper is None:
            self._original = getattr(self._owner, self._name)
            self._wrapper = self._wrapped(self._original)
            setattr(self._owner, self._name, self._wrapper)
        self._listeners[id(listener)] = listener
        return Handle(lambda: self._remove(listener))

    def _remove(self, listener: Listener) -> None:
        self._listeners.pop(id(listener), None)
        # If someone has wrapped it after us, our wrapper has to stay.
        if not self._listeners and getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._original)
            self._wrapper = None

    def _wrapped(self, original: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            for listener in [*self._listeners.values()]:
                listener(args, result)
            return result

        return never_compiled(wrapper)


class Handle:
    def __init__(self, remove: Callable[[], None]) -> None:
        self.remove = remove


# `backward` and `grad` both go through the first from torch 2.3 on. Either takes the roots as its first argument.
_BACKWARD = _Hook(
    torch.autograd, next(name for name in ("_engine_run_backward", "backward") if name in vars(torch.autograd))
)
# The scalers of torch, FSDP and torch_npu inherit this method, and call it from `unscale_`, `step` and `update`.
_SCALER = _Hook(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "_check_scale_growth_tracker")


def after_backward(listener: Callable[[Any, Any], None]) -> Handle:
    """`listener` is given the tensors that the pass started from, and the gradients that `autograd.grad` returns."""
    return _BACKWARD.add(lambda args, result: listener(args[0] if args else (), result))


def on_loss_scaler(listener: Callable[[Any, bool], None]) -> Handle:
    """`listener` is given the scaler, and whether it is about to update its scale."""
    return _SCALER.add(lambda args, _: listener(args[0], args[1:] == ("update",)))
