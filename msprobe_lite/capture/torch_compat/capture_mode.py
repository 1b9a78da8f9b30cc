"""Defines our dispatch mode, and the rules for when it may be pushed on or popped from torch's mode stack."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _push_mode

from msprobe_lite.capture.torch_compat.compiler import is_compiling, never_compiled
from msprobe_lite.capture.torch_compat.old_dynamo import GUARDS_FAIL_UNDER_MODES, suspend_under_dynamo
from msprobe_lite.capture.torch_compat.state import are_modes_enabled, in_backward, in_func_transform, in_mode_handler
from msprobe_lite.capture.torch_compat.versions import MODES_WORK_IN_INFERENCE

# Takes the operator, the types of its tensor subclasses, and its arguments. Runs it and returns its result.
Handler = Callable[[Any, tuple[type, ...], tuple[Any, ...], dict[str, Any]], Any]

_original_pop_mode = _python_dispatch._pop_mode


def is_wrapper_subclass(tensor_type: type) -> bool:
    """Return whether a tensor type wraps local tensors, as DTensor does.

    If a mode returns NotImplemented for a call on such a tensor, it then sees the calls on the local tensors.
    """
    # Torch 2.1's AsyncCollectiveTensor has only the second attribute.
    return hasattr(tensor_type, "__tensor_flatten__") or hasattr(tensor_type, "trigger_wait")


def is_neutral(mode: TorchDispatchMode) -> bool:
    """Return whether a mode simulates the device, or only looks on. It then does not matter what lies above it."""
    return getattr(mode, "is_device", False) or getattr(mode, "is_observer", False)


def _pop_user_mode(*key: Any) -> Any:
    """Stand in for torch's `_pop_mode`, so that a user's `with` block ends their mode and not ours above it."""
    caller, stack = sys._getframe(1), _get_current_dispatch_mode_stack()
    ending = caller.f_locals["self"] if caller.f_code is TorchDispatchMode.__exit__.__code__ else None
    has_key = any(each is not None for each in key)
    if has_key or stack[-2:-1] != [ending] or not isinstance(ours := stack[-1], CaptureMode):
        return _original_pop_mode(*key)
    _original_pop_mode()
    _original_pop_mode()
    ours._modes_below = stack[:-2]
    _push_mode(ours)
    return ending


def pop_for_node(_gradients: Any) -> None:
    """Pop our mode as the hook of an autograd node, if it is the topmost. The engine restores it afterwards."""
    stack = _get_current_dispatch_mode_stack()
    if stack and isinstance(stack[-1], CaptureMode):
        _original_pop_mode()


class CaptureMode(TorchDispatchMode):
    """Passes the operator calls of one thread to a handler.

    It is pushed and popped at boundaries, not by a `with` block, and only where that cannot disturb the user's modes.
    """

    supports_higher_order_operators = True
    is_observer = False
    # It must get an operator with a Python kernel whole, so no mode above it enters one.
    takes_wrappers = False

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if GUARDS_FAIL_UNDER_MODES:
            suspend_under_dynamo(CaptureMode)
        self.handler = handler
        # The only thread on whose stack it may be pushed.
        self.thread: int | None = threading.get_ident()
        self._modes_below = _get_current_dispatch_mode_stack()
        self._pushed_in_inference = False
        self.on_stack = False
        self._module_hook: Any = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let `torch.compile` work under this mode. A function first called under it would otherwise run eagerly."""
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        """Answer for torch 2.5 to 2.8, which ask this in place of `ignore_compile_internals`."""
        return GUARDS_FAIL_UNDER_MODES

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Torch's wrapper would slow down every call, and would import the compiler.
        return False

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.handler(func, types, args, kwargs or {})

    def try_push(self, *, even_in_inference: bool = MODES_WORK_IN_INFERENCE) -> None:
        """Push the mode, or do nothing where that is unsafe. The caller tries again at the next boundary.

        Args:
            even_in_inference: Push it inside `inference_mode` too, where some calls fail under a mode in an old torch.
                It is always pushed again in a block in which it has been before.
        """
        if not self._at_top_level():
            return
        if self.on_stack and self._is_topmost() and not are_modes_enabled():
            # An inference_mode block has ended without `lift_around`, and has switched dispatch modes off.
            self._pop()
            self._push()
        elif not self.on_stack and (
            even_in_inference or self._pushed_in_inference or not torch.is_inference_mode_enabled()
        ):
            stack = _get_current_dispatch_mode_stack()
            if self._may_lie_above(stack):
                self._modes_below = stack
                self._push()

    def try_pop(self) -> None:
        """Pop the mode, or do nothing where that is unsafe.

        It is unsafe in an `inference_mode` block that began without `lift_around`, whose end switches modes back on.
        """
        if self._can_pop():
            self._pop()

    def push_above_all(self) -> None:
        """Push the mode whatever is on the stack, also in a backward pass. The caller pops it with `pop_if_topmost`."""
        if MODES_WORK_IN_INFERENCE or not torch.is_inference_mode_enabled():
            self._modes_below = _get_current_dispatch_mode_stack()
            self._push()

    def pop_if_topmost(self) -> None:
        """Undo `push_above_all`, unless another mode lies above this one."""
        if self._is_topmost():
            self._pop()

    def remove_soon(self) -> None:
        """Pop the mode when its thread next starts a module. A mode cannot leave the stack from inside its handler."""
        if self._module_hook is None:
            self._module_hook = register_module_forward_pre_hook(self._before_module)

    @never_compiled
    def remove(self) -> None:
        """Pop the mode if that is safe here, and then remove the hook of `remove_soon`."""
        self.try_pop()
        if self._module_hook is not None and not self.on_stack:
            self._module_hook.remove()
            self._module_hook = None

    def lift_around(self, switch: Callable[[], Any]) -> Any:
        """Return `switch()`, which starts or ends an `inference_mode` block, with the mode off the stack meanwhile.

        Such a block restores at its end whether modes were on at its start. So it must not find ours there, or the mode
        could be neither pushed nor popped inside it.
        """
        if not self._can_pop():
            if not self.on_stack:
                self._pushed_in_inference = False
            return switch()
        self._pop()
        try:
            return switch()
        finally:
            self._push()

    def push_for_node(self) -> None:
        """Push the mode from a hook of an autograd node. The engine restores the stack when the node has run."""
        if (self.is_observer or self._may_lie_above(_get_current_dispatch_mode_stack())) and not in_mode_handler():
            _push_mode(self)

    def _before_module(self, _module: Any, _args: Any) -> None:
        if not is_compiling():
            self.remove()

    def _may_lie_above(self, stack: list[TorchDispatchMode]) -> bool:
        """Return False if a mode has begun since the last push. Ours goes below such a mode, unless that is neutral."""
        return all(mode in self._modes_below or is_neutral(mode) for mode in stack)

    def _can_pop(self) -> bool:
        is_safe = self._pushed_in_inference or not torch.is_inference_mode_enabled()
        return self.on_stack and is_safe and self._at_top_level() and self._is_topmost()

    def _at_top_level(self) -> bool:
        return threading.get_ident() == self.thread and not (in_backward() or in_mode_handler() or in_func_transform())

    def _is_topmost(self) -> bool:
        stack = _get_current_dispatch_mode_stack()
        return bool(stack) and stack[-1] is self

    def _push(self) -> None:
        if self._modes_below:
            _python_dispatch._pop_mode = _pop_user_mode  # type: ignore[assignment]
        self._pushed_in_inference = torch.is_inference_mode_enabled()
        self._change_stack(lambda: _push_mode(self))

    def _pop(self) -> None:
        self._change_stack(_original_pop_mode)

    def _change_stack(self, action: Callable[[], object]) -> None:
        """Push or pop in a single step. `__enter__` and `__exit__` would also save flags that all threads share."""
        try:
            action()
            self.on_stack = self._is_topmost()
        except BaseException:  # a signal handler has raised, before or after the stack changed
            self.on_stack = self._is_topmost()
            raise
