"""The dispatch mode, and the rules for when it may join or leave torch's mode stack."""

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

Handler = Callable[[Any, tuple[type, ...], tuple[Any, ...], dict[str, Any]], Any]

_Key = torch._C.DispatchKey
is_compiling = getattr(torch.compiler, "is_compiling", None) or importlib.import_module("torch._dynamo").is_compiling


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _hide_from_compiler(mode: Any) -> None:
    """Torch does that with two wrappers, which cost every call. A newer one can mark the code itself."""
    types, bare = importlib.import_module("torch._dynamo.types"), inspect.unwrap(mode.__torch_dispatch__)
    with_callees = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    torch._C._dynamo.eval_frame.set_code_exec_strategy(bare.__code__, with_callees)
    mode.__torch_dispatch__ = bare


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Torch imports this at a mode's first call, which fails if that call comes from the user's import of it.
        with contextlib.suppress(Exception):
            importlib.import_module("torch._dynamo")
            _hide_from_compiler(Mode)
        self._handler = handler
        self.thread: int | None = threading.get_ident()
        self._beneath = _get_current_dispatch_mode_stack()
        self._joined_in_inference = False
        self.on_stack = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise a function first called under the mode would never be compiled.
        return True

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
            if stack == self._beneath[: len(stack)]:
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
        TorchDispatchMode.__enter__(self)
        self.on_stack, self._joined_in_inference = True, torch.is_inference_mode_enabled()

    def _pop(self) -> None:
        TorchDispatchMode.__exit__(self, None, None, None)
        self.on_stack = False
