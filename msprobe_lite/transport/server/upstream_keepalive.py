"""Sends filler bytes that keep mindstudio-probe's TLS clients sending.

Such a client queues a frame for its reactor from another thread, without waking the reactor. So the frame leaves only
when the client receives something.
"""

from collections.abc import Callable
from typing import Any

from msprobe_lite.transport.frames import FrameId, ReplyCode, encode_reply

# The acknowledgement of a frame that no rank has sent. It is sent one byte at a time.
FILLER = encode_reply(ReplyCode.OK, FrameId(0, 2**64 - 1, 0))
# Between two real replies. A client fails after 100 replies that it did not expect. 64 last for over ten minutes.
MAX_FILLERS = 64
_MIN_SECONDS, _MAX_SECONDS, _GROWTH = 0.02, 0.4, 1.3


class UpstreamKeepalive:
    """Writes the next byte of `FILLER` at growing intervals, starting now."""

    def __init__(self, call_later: Callable[..., Any], write: Callable[[bytes], None]) -> None:
        self._call_later, self._write = call_later, write
        self._sent_bytes, self._interval = 0, _MAX_SECONDS
        self._timer = call_later(self._interval, self._send_byte)

    def stop(self) -> None:
        """Cancel the timer and complete the current filler, so that a real reply can follow."""
        if self._timer.active():
            self._timer.cancel()
        if position := self._sent_bytes % len(FILLER):
            self._write(FILLER[position:])
        self._sent_bytes = 0

    def restart(self) -> None:
        """Start again at the shortest interval. Call it before a real reply, after which the client may send more."""
        self.stop()
        self._interval = _MIN_SECONDS
        self._timer = self._call_later(self._interval, self._send_byte)

    def _send_byte(self) -> None:
        self._write(bytes([FILLER[self._sent_bytes % len(FILLER)]]))
        self._sent_bytes, self._interval = self._sent_bytes + 1, min(self._interval * _GROWTH, _MAX_SECONDS)
        if self._sent_bytes < MAX_FILLERS * len(FILLER):
            self._timer = self._call_later(self._interval, self._send_byte)
