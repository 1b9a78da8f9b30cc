"""Inspects the Python stack of the calling thread."""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

# Those of the frame, of our variable, and of the call that counts them.
_OWN_REFERENCES = 3
# Stands for a frame without keeping it alive. A frame that has ended by an exception still holds the user's tensors.
FrameKey = tuple[int, CodeType]


def frames() -> Iterator[FrameType]:
    """Yield the frames of the stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a frame's local variables, without keeping their values alive for the rest of the frame."""
    stored = frame.f_locals
    variables, code = dict(stored), frame.f_code
    # Before Python 3.13, the frame keeps this dict. It is left as it is if the program has it too, from `locals()`.
    if type(stored) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(stored) <= _OWN_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            stored.pop(name, None)
    return variables


def frame_key(frame: FrameType) -> FrameKey:
    """Return a key that identifies a frame while it runs.

    A later frame can get the same key. So when a frame starts, any stored key that equals its own is out of date.
    """
    return id(frame), frame.f_code


def is_running(key: FrameKey) -> bool:
    """Return whether a frame with this key is on the stack."""
    address, code = key
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame) != address:
        frame = frame.f_back
    return frame is not None and frame.f_code is code
