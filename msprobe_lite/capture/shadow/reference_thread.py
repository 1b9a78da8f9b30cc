"""Runs a comparison in the training process on a thread of its own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from msprobe_lite.capture.context.modules import disable_capture_on_thread

T = TypeVar("T")

# Threads whose name starts with this are ours, and are not checked.
OWN_THREAD_PREFIX = "msprobe"


def run_on_reference_thread(check: Callable[[], T]) -> T:
    """Run `check` on a new thread, and wait for its result.

    That thread has none of the user's modes, autocast or saved-tensor hooks. No signal handler runs on it either, so
    the comparison cannot take a handler's exception for a failed replay.
    """
    with ThreadPoolExecutor(1, f"{OWN_THREAD_PREFIX}-reference", initializer=_isolate_thread) as executor:
        return executor.submit(check).result()


def _isolate_thread() -> None:
    disable_capture_on_thread()
    # All threads share autocast's cache of cast weights, which the end of an outermost block would clear.
    torch.set_autocast_cache_enabled(False)
    torch.autocast_increment_nesting()
