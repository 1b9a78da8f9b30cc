"""The Python stack of this thread."""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType

# Stands for a frame without keeping it alive. A frame that has ended by an exception still holds the user's tensors.
FrameKey = tuple[int, CodeType]


def frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def key_of(frame: FrameType) -> FrameKey:
    """A later frame can get the same key. So when a frame starts, any stored key that equals its own has ended."""
    return id(frame), frame.f_code


def is_running(key: FrameKey) -> bool:
    address, code = key
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame) != address:
        frame = frame.f_back
    return frame is not None and frame.f_code is code
