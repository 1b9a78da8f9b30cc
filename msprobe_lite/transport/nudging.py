"""Keeps mindstudio-probe's TLS clients awake.

They queue a frame for their reactor from another thread, without waking it, so it leaves only when we send something.
"""

from collections.abc import Callable
from typing import Any

from msprobe_lite.transport.frames import Label, Word, encode_reply

# It answers a frame that no rank has sent, and goes out a byte at a time.
FILLER = encode_reply(Word.OK, Label(0, 2**64 - 1, 0))
# Between two real answers. A client breaks when it has 100 that it did not wait for. These last for over ten minutes.
MOST_FILLERS = 64
_SHORTEST_SECONDS, _LONGEST_SECONDS, _GROWTH = 0.02, 0.4, 1.3


class Nudger:
    def __init__(self, call_later: Callable[..., Any], write: Callable[[bytes], None]) -> None:
        self._call_later, self._write = call_later, write
        self._sent, self._seconds = 0, _LONGEST_SECONDS
        self._timer = call_later(self._seconds, self._nudge)

    def stop(self) -> None:
        if self._timer.active():
            self._timer.cancel()
        if begun := self._sent % len(FILLER):
            self._write(FILLER[begun:])
        self._sent = 0

    def start_over(self) -> None:
        """Before a real answer, on which the next frame may soon follow."""
        self.stop()
        self._seconds = _SHORTEST_SECONDS
        self._timer = self._call_later(self._seconds, self._nudge)

    def _nudge(self) -> None:
        self._write(bytes([FILLER[self._sent % len(FILLER)]]))
        self._sent, self._seconds = self._sent + 1, min(self._seconds * _GROWTH, _LONGEST_SECONDS)
        if self._sent < MOST_FILLERS * len(FILLER):
            self._timer = self._call_later(self._seconds, self._nudge)
