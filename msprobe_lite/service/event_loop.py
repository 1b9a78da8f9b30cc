"""Runs the one thread that uses the spool, the runs and their reports, so that none of them needs a lock."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, ParamSpec, TypeVar

log = logging.getLogger(__name__)

Params = ParamSpec("Params")
Value = TypeVar("Value")

TICK_SECONDS = 0.25


class LoopHooks(NamedTuple):
    """The regular work of the loop, in the order in which it is done after each task or timeout."""

    after_task: Callable[[], None]
    # Runs at most every `TICK_SECONDS`. It returns False if it need not run again until there has been a new task.
    tick: Callable[[], bool]
    # Runs if it was not time for a tick and no further task is waiting.
    when_idle: Callable[[], None]
    before_wait: Callable[[], None]


class EventLoop:
    """Runs tasks from other threads one after another. An exception in a task is logged, and the loop goes on.

    Example:
        loop = EventLoop()
        loop.start(hooks)
        loop.submit(lambda: stream.feed(data))
        nbytes = loop.call(lambda: spool.nbytes)
        loop.stop()
    """

    def __init__(self) -> None:
        # None stops the loop.
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def start(self, hooks: LoopHooks) -> None:
        """Start the thread."""
        self._thread = threading.Thread(target=self._run, args=(hooks,), name="msprobe-event-loop", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Finish the tasks that were submitted so far, and wait for the thread to end."""
        self._tasks.put(None)
        self._thread.join()

    def submit(self, task: Callable[[], None]) -> None:
        """Queue a task, from any thread, without waiting for it."""
        self._tasks.put(task)

    def wake(self) -> None:
        """Make the loop run its hooks soon."""
        self.submit(lambda: None)

    def call(self, function: Callable[[], Value]) -> Value:
        """Run a function on the loop and return its result, or raise its exception. Call it from another thread."""
        future: Future[Value] = Future()

        def task() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self.submit(task)
        return future.result()

    def _run(self, hooks: LoopHooks) -> None:
        next_tick, needs_tick = 0.0, False
        while True:
            try:
                task = self._tasks.get(timeout=max(0, next_tick - time.monotonic()) if needs_tick else None)
            except queue.Empty:
                pass
            else:
                if task is None:
                    return
                run_logged(task)
            run_logged(hooks.after_task)
            needs_tick = True
            if time.monotonic() >= next_tick:
                needs_tick = run_logged(hooks.tick) is not False  # a tick that has failed is tried again
                next_tick = time.monotonic() + TICK_SECONDS
            elif self._tasks.empty():
                run_logged(hooks.when_idle)
            run_logged(hooks.before_wait)


def run_logged(function: Callable[Params, Value], *args: Params.args, **kwargs: Params.kwargs) -> Value | None:
    """Call a function. If it raises, log that and return None, so that a fault in one run does not stop the others."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        log.error("cannot keep the reports up to date: %s", error, exc_info=not isinstance(error, OSError))
        return None
