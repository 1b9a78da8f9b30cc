"""Recognizes an exception that a user's signal handler raised while our code was running."""

import contextlib
import signal
from collections.abc import Iterator
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FrameType


def is_from_signal_handler(error: BaseException) -> bool:
    """Return whether the exception came from a signal handler. It must then reach the user's code unchanged."""
    handlers = _handler_codes()
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(frame.f_code in handlers or _received_frame(frame, caller) for caller, frame in pairwise(frames))


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """Ignore these exceptions like `contextlib.suppress`, unless a signal handler raised them."""
    try:
        yield
    except kinds as error:
        if is_from_signal_handler(error):
            raise


def _received_frame(frame: FrameType, caller: FrameType) -> bool:
    """Return whether `frame` was passed its caller's frame, as Python does for a signal handler.

    This also finds a handler that has since uninstalled itself.
    """
    for value in frame.f_locals.values():
        if value is caller or (type(value) is tuple and any(item is caller for item in value)):
            return True
    return False


def _handler_codes() -> set[CodeType]:
    codes = set()
    for number in range(1, signal.NSIG):
        handler = signal.getsignal(number)
        function = getattr(handler, "func", handler)  # a functools.partial
        for candidate in (function, type(function).__call__):
            if isinstance(code := getattr(candidate, "__code__", None), CodeType):
                codes.add(code)
    return codes
