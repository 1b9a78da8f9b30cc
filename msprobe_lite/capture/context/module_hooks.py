"""Adds and removes the hooks that tell us when a module starts and ends."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from msprobe_lite.capture.torch_compat.compiler import has_compiled_code, is_compiling, never_compiled, skip_own_frame

OnStart = Callable[[nn.Module, Any, FrameType], None]
OnEnd = Callable[[nn.Module, Any, FrameType], None]


class ModuleHooks:
    """Gets the calls of two global hooks, except while a model runs whose inner modules do not matter.

    Any global hook makes every module call several microseconds slower, which is a tenth of the time of decoding.
    But compiled code is compiled again when the global hooks change, so beside it they stay, even after a session.

    Args:
        on_start: Gets the module, its positional arguments, and the frame that calls its hooks.
        on_end: Gets the module, its output, and that frame.
    """

    def __init__(self, on_start: OnStart, on_end: OnEnd) -> None:
        self.on_start, self.on_end = on_start, on_end
        self._model_handles: list[Any] = []

    def add(self) -> None:
        """Get the calls of the global hooks from now on."""
        _remove(self._model_handles)
        _listen(self)

    def remove(self) -> None:
        """Get no more calls, and remove the hooks that nothing needs."""
        _remove(self._model_handles)
        _listeners[:] = [each for each in _listeners if each is not self]
        if not (_listeners or has_compiled_code()):
            _remove(_global_handles)

    def pause_during(self, model: nn.Module) -> None:
        """Remove the global hooks until the running forward pass of `model` ends, if that is safe."""
        if self not in _listeners or has_compiled_code():
            return
        # A scripted module takes no hook, and a hook would turn off the fast path of this layer.
        if not isinstance(model, torch.jit.ScriptModule | nn.TransformerEncoderLayer) and model._modules:
            self.remove()
            self._model_handles.append(model.register_forward_hook(_EndOfPause(self._end_pause), always_call=True))

    @never_compiled
    def _end_pause(self, model: nn.Module, output: Any, frame: FrameType) -> None:
        if self in _listeners:
            return
        # After an exception, torch iterates over the model's hooks without a copy. Ours is then removed later.
        if output is not None:
            _remove(self._model_handles)
        _listen(self)
        self.on_end(model, output, frame)


_listeners: list[ModuleHooks] = []
_global_handles: list[Any] = []


def _listen(listener: ModuleHooks) -> None:
    if listener not in _listeners:
        _listeners.append(listener)
    if not _global_handles:
        _global_handles.append(register_module_forward_pre_hook(_before_module))
        _global_handles.append(register_module_forward_hook(_after_module, always_call=True))


# These are plain functions, because torch 2.1 breaks a compiled graph at a hook that is a bound method.
def _before_module(module: nn.Module, args: Any) -> None:
    if not is_compiling():
        for listener in (*_listeners,):  # a listener may remove itself
            listener.on_start(module, args, sys._getframe(1))


def _after_module(module: nn.Module, _args: Any, output: Any) -> None:
    if not is_compiling():
        for listener in (*_listeners,):
            listener.on_end(module, output, sys._getframe(1))


# Where a module is called outside a graph, as after `model.compile()`, Dynamo would compile each hook to nothing.
skip_own_frame(_before_module)
skip_own_frame(_after_module)


class _EndOfPause:
    """The hook that a model has during one forward pass. Only an exception can leave it there for longer."""

    def __init__(self, callback: OnEnd) -> None:
        self._callback = callback

    def __call__(self, model: nn.Module, _args: Any, output: Any) -> None:
        if not is_compiling():
            self._callback(model, output, sys._getframe(1))

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved or copied model gets a built-in that takes any arguments and returns None.
        return getattr, (0, "__init__")


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
