"""Keeps the numbered frames of one client in a linked list that needs no lock.

A signal handler may raise an exception at any point of the training thread. Adding a frame is therefore one atomic
step, and its number and all the counts follow from that step: a frame is either completely in the list or not at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msprobe_lite.transport.frames import HEADER, Bytes, FrameId, frame_header


@dataclass(eq=False, slots=True, repr=False)
class Frame:
    """One node of the list."""

    frame_id: FrameId
    # None once it is delivered.
    body: Sequence[Bytes] | None
    # In bytes, including the header.
    size: int = 0
    # The bytes and the calls of all the frames up to and including this one.
    total_size: int = 0
    total_calls: int = 0
    _header: bytes = b""
    # Holds at most one frame. `dict.setdefault` is the atomic step.
    _next: dict[None, "Frame"] = field(default_factory=dict)

    @property
    def next(self) -> "Frame | None":
        """The frame that was added after this one, if there is one yet."""
        return self._next.get(None)

    def buffers(self) -> list[Bytes]:
        """Return the header and the body, or nothing once delivered. The first call computes the checksum."""
        if (body := self.body) is None:
            return []
        self._header = self._header or frame_header(self.frame_id, body)
        return [self._header, *body]


class Outbox:
    """Collects frames from any thread. A subclass delivers them by following `Frame.next` from `start`."""

    def __init__(self, start: Frame) -> None:
        self._near_end = start

    @property
    def last(self) -> Frame:
        """The newest frame."""
        frame = self._near_end
        while (following := frame.next) is not None:
            frame = self._near_end = following
        return frame

    def send(self, frame_id: FrameId, body: Sequence[Bytes], is_call: bool = True) -> bool:
        """Add a frame, and return True. Return False if its sequence number is not the next one (any more)."""
        last, size = self.last, HEADER.size + sum(map(len, body))
        if frame_id.sequence != last.frame_id.sequence + 1:
            return False
        frame = Frame(frame_id, body, size, last.total_size + size, last.total_calls + is_call)
        return last._next.setdefault(None, frame) is frame
