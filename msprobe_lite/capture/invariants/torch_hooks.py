"""Adds the hooks that torch does not offer: around an `autograd.Function`, saved-tensor hooks and `load_state_dict`.

Each one passes arguments, results and exceptions through.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.autograd.graph import saved_tensors_hooks

from msprobe_lite.capture.torch_compat.compiler import is_compiling, skip_own_frame
from msprobe_lite.capture.torch_compat.patching import Patch

Hook = Callable[[Any], Any]


class FunctionHook:
    """Tells of each `autograd.Function` that is applied, until `remove`.

    `Function.apply` calls the `apply` of its base class, which this sets. So it also sees a method bound earlier.

    Args:
        on_start: Gets the class and the arguments. If it returns None, `on_end` is not called.
        on_end: Gets what `on_start` has returned, the class, and the outputs. They are None after an exception.
    """

    def __init__(self, on_start: Callable[[Any, Any], Any], on_end: Callable[[Any, Any, Any], None]) -> None:
        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            token, outputs = None if is_compiling() else on_start(cls, args), None
            try:
                outputs = super(_SingleLevelFunction, cls).apply(*args, **kwargs)  # type: ignore[misc]
                return outputs
            finally:
                if token is not None:
                    on_end(token, cls, outputs)

        skip_own_frame(apply)
        self._method = classmethod(apply)
        _SingleLevelFunction.apply = self._method  # type: ignore[attr-defined]

    def remove(self) -> None:
        """Restore torch's own `apply`."""
        if vars(_SingleLevelFunction).get("apply") is self._method:
            del _SingleLevelFunction.apply  # type: ignore[attr-defined]


def on_save_for_backward(listener: Callable[[Any], None]) -> Patch:
    """Call `listener` with the tensors of each `ctx.save_for_backward`."""

    def around(original: Callable[..., Any], ctx: Any, /, *tensors: Any) -> Any:
        if not is_compiling():
            listener(tensors)
        return original(ctx, *tensors)

    skip_own_frame(around)
    return Patch(FunctionCtx, "save_for_backward", around)


def around_saved_tensor_hooks(
    on_enter: Callable[[Any], tuple[Hook, Hook] | None], on_exit: Callable[[Any], None]
) -> list[Patch]:
    """Let `on_enter` give other hooks for a `saved_tensors_hooks` block. Both callbacks get its context manager."""

    def enter(original: Callable[..., Any], manager: Any) -> Any:
        # A compiler inlines hooks that are graphs, and recognises them by their type.
        if is_compiling() or isinstance(manager.pack_hook, nn.Module) or (hooks := on_enter(manager)) is None:
            return original(manager)
        return original(SimpleNamespace(pack_hook=hooks[0], unpack_hook=hooks[1]))

    def leave(original: Callable[..., Any], manager: Any, *args: Any) -> Any:
        if not is_compiling():
            on_exit(manager)
        return original(manager, *args)

    for function in (enter, leave):
        skip_own_frame(function)
    return [Patch(saved_tensors_hooks, "__enter__", enter), Patch(saved_tensors_hooks, "__exit__", leave)]


def after_load(listener: Callable[[nn.Module, Any], None]) -> Patch:
    """Call `listener` with the module and the dict of each `load_state_dict` that has succeeded."""

    def around(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        listener(module, args[0] if args else kwargs["state_dict"])
        return result

    return Patch(torch.nn.Module, "load_state_dict", around)
