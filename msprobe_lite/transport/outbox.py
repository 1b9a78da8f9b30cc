"""The numbered frames of one client, in a linked list that needs no lock.

A signal handler may raise an exception at any point of the training thread. Adding a frame is therefore one atomic
step, from which its number and all the counts follow: the frame is either wholly in the list or not at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msprobe_lite.transport.frames import HEADER, Bytes, Label, frame_header


@dataclass(eq=False, slots=True, repr=False)
class Frame:
    label: Label
    # None once it is delivered.
    body: Sequence[Bytes] | None
    # With its header.
    size: int = 0
    # The bytes and the calls of all the frames so far, with this one.
    total_size: int = 0
    total_calls: int = 0
    _header: bytes = b""
    # Holds at most one frame. `dict.setdefault` is the atomic step.
    _next: dict[None, "Frame"] = field(default_factory=dict)

    @property
    def next(self) -> "Frame | None":
        return self._next.get(None)

    def parts(self) -> list[Bytes]:
        if (body := self.body) is None:
            return []
        self._header = self._header or frame_header(self.label, body)
        return [self._header, *body]


class Outbox:
    """A subclass delivers the frames by following `Frame.next` from `start`."""

    def __init__(self, start: Frame) -> None:
        self._near_end = start

    @property
    def last(self) -> Frame:
        frame = self._near_end
        while (following := frame.next) is not None:
            frame = self._near_end = following
        return frame

    def send(self, label: Label, body: Sequence[Bytes], is_call: bool = True) -> bool:
        """Adds a frame from any thread. Returns False if another frame has taken that sequence number."""
        last, size = self.last, HEADER.size + sum(map(len, body))
        if label.sequence != last.label.sequence + 1:
            return False
        frame = Frame(label, body, size, last.total_size + size, last.total_calls + is_call)
        return last._next.setdefault(None, frame) is frame
