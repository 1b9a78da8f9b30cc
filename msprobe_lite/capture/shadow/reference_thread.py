"""Runs a comparison in the training process on a thread of its own."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from msprobe_lite.capture.context.modules import disable_capture_on_thread

T = TypeVar("T")

# Threads whose name starts with this are ours, and are not checked.
OWN_THREAD_PREFIX = "msprobe"


def run_on_reference_thread(check: Callable[[], T]) -> T:
    """Run `check` on a new thread, and wait for its result.

    That thread has none of the user's modes, autocast or saved-tensor hooks. No signal handler runs on it either, so
    the comparison cannot take a handler's exception for a failed replay. It does have the caller's context variables.
    """
    futures: list[Future[T]] = [Future()]

    def run() -> None:
        try:
            _isolate_thread()
            futures[0].set_result(check())
        except BaseException as error:
            futures[0].set_exception(error)

    # An executor would refuse the work once the main thread has ended.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name=f"{OWN_THREAD_PREFIX}-reference")
    thread.start()
    try:
        futures[0].exception()
    finally:  # after an interrupt too, or the check would run beside the user's code
        thread.join()
    # It is taken out of the list, or an error would be part of a cycle that keeps the check's tensors.
    return futures.pop().result()


def _isolate_thread() -> None:
    disable_capture_on_thread()
    # All threads share autocast's cache of cast weights, which the end of an outermost block would clear.
    torch.set_autocast_cache_enabled(False)
    torch.autocast_increment_nesting()
