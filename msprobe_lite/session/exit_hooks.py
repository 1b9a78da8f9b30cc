"""Closes a session when its process ends, without changing how the process ends."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable

_close_was_interrupted = False


class CloseAtExit:
    """Calls `close` when the process ends, also in a child of multiprocessing, which runs no exit handlers."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close
        self._finalizer: multiprocessing.util.Finalize | None = None
        self._backends: set[str] = set()
        _register_ctrl_c_handler()

    def register(self) -> None:
        """Install the exit handlers."""
        atexit.register(self._close_at_exit)
        self._finalizer = self._finalizer or _close_when_child_exits(self._close)

    def run_before_backend(self, device_type: str = "cpu") -> None:
        """Register again once an accelerator's library has loaded, so that we close before its exit handler runs.

        Exit handlers run in reverse order. torch_npu's frees pinned memory and shuts the device down, and our last
        copies need both.
        """
        spec = getattr(sys.modules.get("torch_npu"), "__spec__", None)
        has_loaded = spec is not None and not getattr(spec, "_initializing", False)
        for backend in (device_type, "torch_npu" if has_loaded else "cpu"):
            if backend != "cpu" and backend not in self._backends:
                atexit.register(self._close_at_exit)
                self._backends.add(backend)

    def cancel(self) -> None:
        """Remove the exit handlers, because the session has been closed."""
        atexit.unregister(self._close_at_exit)
        if self._finalizer:
            self._finalizer.cancel()

    def _close_at_exit(self) -> None:
        global _close_was_interrupted
        try:
            self._close()
        except KeyboardInterrupt:
            _close_was_interrupted = True


@functools.cache
def _register_ctrl_c_handler() -> None:
    """Register `_restore_ctrl_c_flag` before we import anything that has an exit handler, so that it runs last."""
    atexit.register(_restore_ctrl_c_flag)


def _restore_ctrl_c_flag() -> None:
    """Make Python end by SIGINT after Ctrl-C, as it would without us.

    It does so only if the last source text that it ran raised `KeyboardInterrupt`, and otherwise exits with 1. An exit
    handler that imports a module with a namedtuple or a dataclass runs source text, and so clears that flag.
    """
    traceback = getattr(sys, "last_traceback", None)
    was_uncaught = traceback is not None and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if _close_was_interrupted or (was_uncaught and sys.last_type is KeyboardInterrupt):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _close_when_child_exits(close: Callable[[], None]) -> multiprocessing.util.Finalize:
    """Have `close` called when a child of multiprocessing exits, or when its pool ends it with SIGTERM."""

    def close_on_sigterm(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        close()
        os.kill(os.getpid(), number)

    def close_on_exit() -> None:
        # A pool sends SIGTERM right after asking a worker to exit, and that must not interrupt this close.
        if signal.getsignal(signal.SIGTERM) is close_on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        close()

    # Outside a pool, a handler could keep a stuck process alive.
    in_pool = "PoolWorker" in multiprocessing.current_process().name
    on_main_thread = threading.current_thread() is threading.main_thread()
    if in_pool and on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, close_on_sigterm)
    return multiprocessing.util.Finalize(None, close_on_exit, exitpriority=100)
