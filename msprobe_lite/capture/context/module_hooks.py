"""Adds and removes the hooks that tell us when a module starts and ends."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from msprobe_lite.capture.torch_compat.compiler import has_compiled_code, is_compiling, never_compiled

OnStart = Callable[[nn.Module, Any, FrameType], None]
OnEnd = Callable[[nn.Module, Any, FrameType], None]


class ModuleHooks:
    """Keeps two global hooks in place, except while a model runs whose inner modules do not matter.

    Any global hook makes every module call several microseconds slower, which is a tenth of the time of decoding.

    Args:
        on_start: Gets the module, its positional arguments, and the frame that calls its hooks.
        on_end: Gets the module, its output, and that frame.
    """

    def __init__(self, on_start: OnStart, on_end: OnEnd) -> None:
        self._on_start, self._on_end = on_start, on_end
        self._global_handles: list[Any] = []
        self._model_handles: list[Any] = []

    def add(self) -> None:
        """Put the global hooks in place, unless they are there."""
        _remove(self._model_handles)
        if not self._global_handles:
            self._add_global_hooks()

    def remove(self) -> None:
        """Remove all our hooks."""
        _remove(self._global_handles)
        _remove(self._model_handles)

    def pause_during(self, model: nn.Module) -> None:
        """Remove the global hooks until the running forward pass of `model` ends, if that is safe."""
        if not self._global_handles or has_compiled_code():  # compiled code would be compiled again
            return
        # A scripted module takes no hook, and a hook would turn off the fast path of this layer.
        if not isinstance(model, torch.jit.ScriptModule | nn.TransformerEncoderLayer) and model._modules:
            self.remove()
            self._model_handles.append(model.register_forward_hook(_EndOfPause(self._end_pause), always_call=True))

    def _add_global_hooks(self) -> None:
        on_start, on_end = self._on_start, self._on_end

        # These are plain functions, because torch 2.1 breaks a compiled graph at a hook that is a bound method.
        def before_module(module: nn.Module, args: Any) -> None:
            if not is_compiling():
                on_start(module, args, sys._getframe(1))

        def after_module(module: nn.Module, _args: Any, output: Any) -> None:
            if not is_compiling():
                on_end(module, output, sys._getframe(1))

        self._global_handles.append(register_module_forward_pre_hook(before_module))
        self._global_handles.append(register_module_forward_hook(after_module, always_call=True))

    @never_compiled
    def _end_pause(self, model: nn.Module, output: Any, frame: FrameType) -> None:
        if self._global_handles:
            return
        # After an exception, torch iterates over the model's hooks without a copy. Ours is then removed later.
        if output is not None:
            _remove(self._model_handles)
        self._add_global_hooks()
        self._on_end(model, output, frame)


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
