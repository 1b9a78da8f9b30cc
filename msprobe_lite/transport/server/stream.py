"""Receives the frames of one connection or recording and produces the replies, without doing any I/O."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, Protocol

from msprobe_lite.transport.errors import StreamRefused
from msprobe_lite.transport.frames import (
    Bytes,
    FrameDecoder,
    FrameEnd,
    FrameStart,
    ReplyCode,
    encode_reply,
    encode_server_message,
)


class BodyReceiver(Protocol):
    """Stores the bodies of one connection.

    For each body it gets `begin`, any number of `write`s, and then `accept` or `discard`. `begin` and `accept` may
    raise `StreamRefused` to end the connection.
    """

    @property
    def group(self) -> object:
        """The key by which connections are paused together. It is None until the client has sent its hello."""

    def begin(self, length: int, checksum: bytes) -> None:
        """Start a body. `checksum` is the hex digits of its MD5, or empty if that is not known in advance."""

    def write(self, chunk: memoryview) -> None:
        """Take the next bytes of the body."""

    def accept(self) -> None:
        """Keep the body, which is complete and matches its checksum."""

    def discard(self) -> None:
        """Drop the unfinished or corrupted body, if there is one."""

    def flush(self) -> None:
        """Store everything that was written. The accepted bodies are acknowledged when this returns."""

    def close(self) -> None:
        """Clean up after the connection has ended."""


SendBytes = Callable[[bytes], None]
# Makes a connection's receiver, given the function that sends a message to its client.
ReceiverFactory = Callable[[SendBytes], BodyReceiver]


class RemoteHost(NamedTuple):
    """The other end of a connection."""

    host: str
    # It came over TLS, without a certificate that we trust.
    is_anonymous: bool = False


class SplitBytes(NamedTuple):
    """Some bytes of a stream, split into frames and compared with their checksums."""

    events: list[FrameStart | memoryview | FrameEnd]
    # Why the bytes after those events are refused, if they are.
    refusal: str
    missing_bytes: int


class FrameStream:
    """Passes the bodies in a client's bytes to a receiver, and acknowledges each after the receiver has stored it.

    Args:
        new_receiver: Makes the receiver.
        send: Writes bytes to the client.
        decoder: For a subclass that reads another frame layout.

    Example:
        stream = FrameStream(new_receiver, connection.sendall)
        while not stream.refusal and (data := connection.recv(65536)):
            stream.feed(data)
        stream.close()
    """

    # Whether this kind of client, over TLS, sends only when it has just received something.
    needs_keepalive = False
    # Whether this kind of client may connect without a trusted certificate.
    allows_anonymous = False
    # Whether `split` and `feed_split` may be used in place of `feed`.
    can_split = True

    def __init__(self, new_receiver: ReceiverFactory, send: SendBytes, decoder: FrameDecoder | None = None) -> None:
        self._send = send
        self._decoder = decoder or FrameDecoder()
        self.receiver = new_receiver(lambda payload: send(encode_server_message(ReplyCode.MESSAGE, payload)))
        # Why the stream was refused, if it was.
        self.refusal = ""
        # Whether the client has sent everything, and waits for the server to close the connection.
        self.is_finished = False
        self.corrupt_frames = 0
        # The number of bytes that the current frame is known to lack. It is 0 between frames.
        self.missing_bytes = 0

    def feed(self, data: Bytes) -> None:
        """Take the next bytes, store them, and send the replies.

        Once `refusal` or `is_finished` is set, further bytes are ignored and the caller should close the connection.
        """
        self._store(partial(self._decode, data))
        self.missing_bytes = self._decoder.missing_bytes

    def split(self, data: Bytes) -> SplitBytes:
        """Do the first half of `feed`, which computes the checksums. Another thread may do it, ahead of the second."""
        events: list[FrameStart | memoryview | FrameEnd] = []
        try:
            events.extend(self._decoder.feed(data))
        except StreamRefused as error:
            return SplitBytes(events, str(error), 0)
        return SplitBytes(events, "", self._decoder.missing_bytes)

    def feed_split(self, split: SplitBytes) -> None:
        """Do the second half of `feed`, with what `split` has returned."""

        def decode(replies: list[bytes]) -> None:
            self._pass_on(split.events, replies)
            if split.refusal:
                raise StreamRefused(split.refusal)

        self._store(decode)
        self.missing_bytes = split.missing_bytes

    def refuse(self, reason: str) -> None:
        """Tell the client why it is refused, and ignore the rest of its bytes."""
        self.refusal = reason
        self._send(self.deny_message(reason))

    def refuse_partial_frame(self, reason: str) -> None:
        """Refuse the stream if it is in the middle of a frame."""
        if not self.refusal and self.missing_bytes:
            self.refuse(f"cannot store a frame: {reason}")

    def deny_message(self, reason: str) -> bytes:
        """Return the last bytes to send before closing the connection. `reason` is empty if the server just stops."""
        return encode_server_message(ReplyCode.DENY, reason.encode(errors="replace")) if reason else b""

    def wait_message(self, reason: str) -> bytes:
        """Return the bytes to send regularly while the client is paused."""
        return encode_server_message(ReplyCode.WAIT, reason.encode(errors="replace"))

    def close(self) -> None:
        """Drop any unfinished body, and close the receiver."""
        self.receiver.discard()
        self.receiver.close()

    def _store(self, decode: Callable[[list[bytes]], None]) -> None:
        if self.refusal or self.is_finished:
            return
        replies: list[bytes] = []
        refusal = ""
        try:
            try:
                decode(replies)
            except StreamRefused as error:
                refusal = str(error)
            self.receiver.flush()
        except OSError as error:
            # Frames that could not be stored are not acknowledged, so the client keeps them and sends them again.
            replies, refusal = [], f"cannot store a frame: {error.strerror or error}"
        if replies:
            self._send(b"".join(replies))
        if refusal:
            self.refuse(refusal)

    def _decode(self, data: Bytes, replies: list[bytes]) -> None:
        """Pass the bytes to the receiver, and append a reply for each complete frame."""
        self._pass_on(self._decoder.feed(data), replies)

    def _pass_on(self, events: Iterable[FrameStart | memoryview | FrameEnd], replies: list[bytes]) -> None:
        receiver = self.receiver
        for event in events:
            if isinstance(event, memoryview):
                receiver.write(event)
            elif isinstance(event, FrameStart):
                receiver.begin(*event)
            elif event.intact:
                receiver.accept()
                replies.append(encode_reply(ReplyCode.OK, event.frame_id))
            else:
                self.corrupt_frames += 1
                receiver.discard()
                replies.append(encode_reply(ReplyCode.ERROR, event.frame_id))


# Chooses the stream for a connection from its first bytes. It returns None if it needs more of them.
StreamFactory = Callable[[bytes, RemoteHost, SendBytes], FrameStream | None]
