"""Closes a session when its process ends, and leaves the way in which the process ends unchanged."""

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
    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close
        self._finalizer: multiprocessing.util.Finalize | None = None
        self._backends: set[str] = set()
        _keep_ctrl_c_status()

    def register(self) -> None:
        atexit.register(self._close_at_exit)
        self._finalizer = self._finalizer or _close_when_a_child_ends(self._close)

    def stay_ahead(self, device_type: str = "cpu") -> None:
        """Registers again when an accelerator's library has loaded, because exit handlers run in reverse order.

        torch_npu's handler frees pinned memory and shuts the device down, so our last copies must come before it.
        """
        spec = getattr(sys.modules.get("torch_npu"), "__spec__", None)
        has_loaded = spec is not None and not getattr(spec, "_initializing", False)
        for backend in (device_type, "torch_npu" if has_loaded else "cpu"):
            if backend != "cpu" and backend not in self._backends:
                atexit.register(self._close_at_exit)
                self._backends.add(backend)

    def cancel(self) -> None:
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
def _keep_ctrl_c_status() -> None:
    """Called before we import anything that has an exit handler, so that this one runs after those."""
    atexit.register(_restore_ctrl_c_flag)


def _restore_ctrl_c_flag() -> None:
    """Python ends by SIGINT if the last source text that it ran raised `KeyboardInterrupt`, and otherwise exits 1.

    An exit handler that imports a module with a namedtuple or a dataclass runs source text, and so clears that flag.
    """
    traceback = getattr(sys, "last_traceback", None)
    was_uncaught = traceback is not None and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if _close_was_interrupted or (was_uncaught and sys.last_type is KeyboardInterrupt):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _close_when_a_child_ends(close: Callable[[], None]) -> multiprocessing.util.Finalize:
    """A child of multiprocessing ends without running atexit, and a pool ends its idle workers with SIGTERM."""

    def close_and_end(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        close()
        os.kill(os.getpid(), number)

    def close_on_the_way_out() -> None:
        # The pool's signal follows its request to leave, and must not cut this close short.
        if signal.getsignal(signal.SIGTERM) is close_and_end:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        close()

    # Outside a pool, a handler could keep a stuck process alive.
    in_pool = "PoolWorker" in multiprocessing.current_process().name
    on_main_thread = threading.current_thread() is threading.main_thread()
    if in_pool and on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, close_and_end)
    return multiprocessing.util.Finalize(None, close_on_the_way_out, exitpriority=100)
