"""Implements the receiving side of upstream's TCP protocol, without any I/O."""

import struct
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable

from msprobe_lite.transport.errors import StreamRefused
from msprobe_lite.transport.frames import (
    HEADER,
    REPLY,
    Bytes,
    FrameDecoder,
    FrameId,
    FrameStart,
    ReplyCode,
    encode_reply,
)
from msprobe_lite.transport.server.stream import FrameStream, ReceiverFactory, RemoteHost
from msprobe_lite.upstream.names import NAME_BYTES, find_call_name
from msprobe_lite.upstream.protocol.adapter import UpstreamAdapter
from msprobe_lite.upstream.protocol.safe_pickle import ZIP_MAGIC

JOB = "mindstudio-probe"
CRC_HEADER = struct.Struct(">QQQQ8s")
STOP = b"STOP_"
_BODY_STARTS = (ZIP_MAGIC, STOP[: len(ZIP_MAGIC)])
# With this many bytes of a connection, its protocol is known.
DETECTION_BYTES = HEADER.size + len(ZIP_MAGIC)
KILL = REPLY.pack(b"KILL_", 100_000_000, 0, 0)
# A client's stop is delayed for this long after another rank's last call, or after a corrupt frame of its own.
STOP_DELAY_SECONDS = 10.0
# A client has at most 20 frames without an answer.
_REMEMBERED_FRAMES = 64


class _Crc32:
    """Computes a CRC32 through the interface of `hashlib`."""

    def __init__(self) -> None:
        self._value = 0

    def update(self, data: Bytes, /) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


class UpstreamStreams:
    """Recognizes upstream's clients by the start of their first body, and opens a stream for each."""

    def __init__(self, new_receiver: ReceiverFactory, clock: Callable[[], float] = time.monotonic) -> None:
        self._new_receiver, self.clock = new_receiver, clock
        # The streams whose clients have not yet sent their stop message.
        self.active_streams: weakref.WeakSet[UpstreamStream] = weakref.WeakSet()

    def open(self, opening: bytes, remote: RemoteHost, send: Callable[[bytes], None]) -> FrameStream | None:
        """Return a stream for the connection that began with `opening`, or None if no upstream client begins so.

        With fewer than `DETECTION_BYTES`, None only means that more bytes are needed.
        """
        # Release 8.1.2 has a CRC32 in its frame header, and 1.0.3 has an MD5, as we do.
        has_crc, has_md5 = (opening.startswith(_BODY_STARTS, header.size) for header in (CRC_HEADER, HEADER))
        if not (has_crc or has_md5):
            return None
        decoder = FrameDecoder(CRC_HEADER, _Crc32) if has_crc else FrameDecoder()
        stream = UpstreamStream(self, self._new_receiver, send, decoder, remote.host)
        stream.allows_anonymous = not has_crc  # 1.0.3 cannot send a certificate
        return stream


class UpstreamStream(FrameStream):
    """Decodes the frames of one upstream client, and answers them.

    The client reads every 29 bytes as a reply, so no other message is sent to it.
    """

    needs_keepalive = True
    can_split = False

    def __init__(
        self,
        streams: UpstreamStreams,
        new_receiver: ReceiverFactory,
        send: Callable[[bytes], None],
        decoder: FrameDecoder,
        host: str,
    ) -> None:
        super().__init__(lambda _: new_receiver(lambda _note: None), send, decoder)
        self._streams, self._host = streams, host
        self._adapter: UpstreamAdapter | None = None
        # The start of the body, until it is long enough to hold the call's name. Then None.
        self._head: bytearray | None = None
        self._length, self._is_call = 0, False
        self._recent: deque[FrameId] = deque(maxlen=_REMEMBERED_FRAMES)
        self._accepted_frames = self._numbered_frames = 0
        self.last_active_at = self._corrupt_at = streams.clock()
        streams.active_streams.add(self)

    def deny_message(self, reason: str) -> bytes:
        """Return the reply that stops the client. Without it, 1.0.3 waits forever."""
        return KILL  # without it, 1.0.3 waits for ever

    def wait_message(self, trouble: str) -> bytes:
        """Return nothing, because upstream's protocol has no such message."""
        return b""

    def close(self) -> None:
        """Close the stream, and stop counting it as active."""
        self._streams.active_streams.discard(self)
        super().close()

    def _decode(self, data: Bytes, replies: list[bytes]) -> None:
        for event in self._decoder.feed(data):
            frame = self._decoder.frame_id
            adapter = self._adapter = self._adapter or UpstreamAdapter(self.receiver, JOB, frame.rank, self._host)
            if isinstance(event, FrameStart):
                self._head, self._length, self._is_call = bytearray(), event.length, False
            elif isinstance(event, memoryview):
                self._write(adapter, frame, event)
            elif event.intact:
                replies.append(self._accept(adapter, frame))
                if self.is_finished:
                    return
            else:
                self.corrupt_frames += 1
                self._corrupt_at = self._streams.clock()
                self.receiver.discard()
                replies.append(encode_reply(ReplyCode.ERROR, frame))

    def _write(self, adapter: UpstreamAdapter, frame: FrameId, chunk: memoryview) -> None:
        if self._head is not None:
            self._head += chunk
            if len(self._head) < min(self._length, NAME_BYTES):
                return
            chunk, self._head = memoryview(self._head), None
            self._is_call = chunk != STOP and frame not in self._recent
            if self._is_call:
                adapter.begin_call(find_call_name(chunk), frame.rank, frame.step, self._length)
        if self._is_call:
            adapter.write(chunk)
            self.last_active_at = self._streams.clock()

    def _accept(self, adapter: UpstreamAdapter, frame: FrameId) -> bytes:
        if not self._length:
            raise StreamRefused("a frame has no body")
        if frame in self._recent:
            return encode_reply(ReplyCode.OK, frame)
        self._recent.append(frame)
        self._accepted_frames, self._numbered_frames = (
            self._accepted_frames + 1,
            max(self._numbered_frames, frame.sequence + 1),
        )
        if self._is_call:
            adapter.end_call()
            return encode_reply(ReplyCode.OK, frame)
        self._streams.active_streams.discard(self)
        if self._must_delay_stop():
            # The client repeats its stop every 2 s. Repeats answered with `OVER_` would fill its send window.
            return encode_reply(ReplyCode.OK, frame)
        # A client whose queue stays full numbers a call, and then drops it.
        adapter.finish(dropped=max(0, self._numbered_frames - self._accepted_frames))
        self.is_finished = True
        return REPLY.pack(b"OVER_", *frame) + KILL

    def _must_delay_stop(self) -> bool:
        """Return whether the answer to the client's stop message must wait.

        Release 1.0.3 exits with an exception, and the launcher then kills the ranks that still have calls to send.
        """
        activity = [other.last_active_at for other in self._streams.active_streams]
        activity += [self._corrupt_at] if self.corrupt_frames and self._accepted_frames < self._numbered_frames else []
        return any(self._streams.clock() - moment < STOP_DELAY_SECONDS for moment in activity)
