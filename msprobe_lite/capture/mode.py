"""The dispatch mode, and the rules for when it may join or leave torch's mode stack."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _push_mode

from msprobe_lite.capture.compiler import never_compiled
from msprobe_lite.capture.old_dynamo import GUARDS_FAIL_UNDER_MODES, suspend_under_dynamo

Handler = Callable[[Any, tuple[type, ...], tuple[Any, ...], dict[str, Any]], Any]

_Key = torch._C.DispatchKey
_torchs_pop_mode = _python_dispatch._pop_mode


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_wrapper_subclass(kind: type) -> bool:
    """DTensor and its like. If a mode declines their call, it is shown their local calls."""
    # Torch 2.1's AsyncCollectiveTensor has only the second.
    return hasattr(kind, "__tensor_flatten__") or hasattr(kind, "trigger_wait")


def _pop_own_mode(*key: Any) -> Any:
    """Replaces torch's `_pop_mode`, so that a user's `with` block ends their mode and not ours above it."""
    caller, stack = sys._getframe(1), _get_current_dispatch_mode_stack()
    ending = caller.f_locals["self"] if caller.f_code is TorchDispatchMode.__exit__.__code__ else None
    if any(each is not None for each in key) or stack[-2:-1] != [ending] or not isinstance(ours := stack[-1], Mode):
        return _torchs_pop_mode(*key)
    _torchs_pop_mode()
    _torchs_pop_mode()
    ours._beneath = stack[:-2]
    _push_mode(ours)
    return ending


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if GUARDS_FAIL_UNDER_MODES:
            suspend_under_dynamo(Mode)
        self._handler = handler
        self.thread: int | None = threading.get_ident()
        self._beneath = _get_current_dispatch_mode_stack()
        self._joined_in_inference = False
        self.on_stack = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise a function first called under the mode would never be compiled.
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        # Torch 2.5 to 2.8 do not know `ignore_compile_internals`, and ask this instead.
        return GUARDS_FAIL_UNDER_MODES

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Torch's wrapper would cost every call, and would import the compiler.
        return False

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._handler(func, types, args, kwargs or {})

    def join(self, *, even_in_inference: bool = False) -> None:
        """Does nothing where joining is unsafe; try again at the next boundary."""
        if not self._at_top_level():
            return
        if self.on_stack and self._is_topmost() and not torch._C._dispatch_tls_is_dispatch_key_included(_Key.Python):
            # The inference_mode block that we joined in has ended, and has switched dispatch modes off.
            self._pop()
            self._push()
        elif not self.on_stack and (even_in_inference or not torch.is_inference_mode_enabled()):
            stack = _get_current_dispatch_mode_stack()
            # A mode that began since then lies above us, unless it simulates the device.
            if all(mode in self._beneath or getattr(mode, "is_device", False) for mode in stack):
                self._beneath = stack
                self._push()

    def leave(self, *, same_block_as_join: bool = False) -> None:
        """Does nothing where leaving is unsafe. The end of an inference_mode block switches dispatch modes back on."""
        safe = not torch.is_inference_mode_enabled() or (same_block_as_join and self._joined_in_inference)
        if self.on_stack and safe and self._at_top_level() and self._is_topmost():
            self._pop()

    def _at_top_level(self) -> bool:
        return (
            threading.get_ident() == self.thread
            and not in_backward()
            and not torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.PythonTLSSnapshot)  # inside some handler
            and torch._C._functorch.peek_interpreter_stack() is None
        )

    def _is_topmost(self) -> bool:
        stack = _get_current_dispatch_mode_stack()
        return bool(stack) and stack[-1] is self

    def _push(self) -> None:
        if self._beneath:
            _python_dispatch._pop_mode = _pop_own_mode  # type: ignore[assignment]
        self._joined_in_inference = torch.is_inference_mode_enabled()
        self._change(lambda: _push_mode(self))

    def _pop(self) -> None:
        self._change(_torchs_pop_mode)

    def _change(self, action: Callable[[], object]) -> None:
        """Pushes or pops in one step. `__enter__` and `__exit__` also save flags that all threads share."""
        try:
            action()
            self.on_stack = self._is_topmost()
        except BaseException:  # a signal handler has raised, before or after the stack changed
            self.on_stack = self._is_topmost()
            raise
