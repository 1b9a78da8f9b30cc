"""Keeps one dispatch mode for each thread, and puts it in place when a thread or a pool's task starts."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures.thread import _WorkItem
from typing import Any

from msprobe_lite.capture.shadow.reference_thread import OWN_THREAD_PREFIX
from msprobe_lite.capture.torch_compat.capture_mode import CaptureMode, Handler
from msprobe_lite.capture.torch_compat.patching import Patch


class ThreadMode(CaptureMode):
    """The dispatch mode of one thread."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler)
        # The thread has started no model and no optimizer, so no window reaches its calls. The mode then stays on.
        self.is_free = False
        # Whether it has run a model or an optimizer, or is the one that attached.
        self.has_trained = False
        self.has_computed = False


class ThreadModes:
    """Makes the modes of the threads.

    Args:
        handler: Takes the calls of a thread that has a part in the steps.
        free_handler: Takes those of a free thread.
        flags: Attributes to set on each mode, such as `is_observer`.
    """

    def __init__(self, handler: Handler, free_handler: Handler, **flags: bool) -> None:
        self._handler, self._free_handler, self._flags = handler, free_handler, flags
        self._local = threading.local()
        self._modes: weakref.WeakKeyDictionary[threading.Thread, ThreadMode] = weakref.WeakKeyDictionary()
        self._patches: list[Patch] = []

    @property
    def current(self) -> ThreadMode:
        """The mode of the calling thread."""
        return getattr(self._local, "mode", None) or self._mode_of(None)

    def start(self) -> None:
        """Have every thread and every task of a thread pool start free, with its mode on."""
        self._patches = [
            Patch(threading.Thread, "_bootstrap_inner", lambda run, thread: self._run(thread, run, thread)),
            Patch(_WorkItem, "run", lambda run, *args: self._run(threading.current_thread(), run, *args)),
        ]

    def stop(self) -> None:
        """Remove the patches."""
        while self._patches:
            self._patches.pop().remove()

    def bind(self) -> None:
        """Make the calling thread's mode follow the steps."""
        mode = self.current
        mode.is_free, mode.has_trained, mode.handler = False, True, self._handler

    def others(self) -> dict[threading.Thread, ThreadMode]:
        """Return the modes of the other threads that are alive."""
        own, threads = threading.current_thread(), threading.enumerate()
        return {each: mode for each in threads if each is not own and (mode := self._modes.get(each))}

    def _mode_of(self, thread: threading.Thread | None) -> ThreadMode:
        """Return the calling thread's mode. While a thread starts, `current_thread` does not know it yet."""
        mode: ThreadMode | None = getattr(self._local, "mode", None)
        if mode is None:
            mode = self._local.mode = self._modes[thread or threading.current_thread()] = ThreadMode(self._handler)
            vars(mode).update(self._flags)
        return mode

    def _run(self, thread: threading.Thread, run: Callable[..., Any], *args: Any) -> Any:
        if thread.name.startswith(OWN_THREAD_PREFIX):
            return run(*args)
        mode = self._mode_of(thread)
        mode.is_free, mode.handler = True, self._free_handler
        mode.try_push()
        try:
            return run(*args)
        finally:
            mode.is_free = False
            mode.remove()
