"""Tells our own clients from mindstudio-probe's by the first bytes of a connection."""

import time
from collections.abc import Callable

from msprobe_lite.transport.frames import MAX_BODY_BYTES
from msprobe_lite.transport.server.stream import FrameStream, ReceiverFactory, RemoteHost, SendBytes
from msprobe_lite.upstream.protocol.stream import DETECTION_BYTES, UpstreamStreams


class ProtocolDetector:
    """Chooses the stream that reads each connection. Our own clients get a plain `FrameStream`."""

    def __init__(self, new_receiver: ReceiverFactory, clock: Callable[[], float] = time.monotonic) -> None:
        self._new_receiver, self._upstream = new_receiver, UpstreamStreams(new_receiver, clock)

    def open_stream(self, first_bytes: bytes, remote: RemoteHost, send: SendBytes) -> FrameStream | None:
        """Return the stream for a connection, or None if more bytes are needed. This is a `StreamFactory`."""
        stream = self._upstream.open(first_bytes, remote, send)
        if stream is None:
            # Every protocol starts with a length. If that is impossible, the `FrameStream` refuses it at once.
            if len(first_bytes) < DETECTION_BYTES and int.from_bytes(first_bytes[:8], "big") <= MAX_BODY_BYTES:
                return None
            stream = FrameStream(self._new_receiver, send)
        if remote.is_anonymous and not stream.allows_anonymous:
            stream.refuse("its certificate is not from ca.crt, and only mindstudio-probe 1.0.3 is admitted without one")
        return stream
