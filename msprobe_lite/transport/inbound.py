"""The receiving end of one connection, with no socket in it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msprobe_lite.transport.errors import Refused
from msprobe_lite.transport.frames import Bytes, FrameDecoder, Start, Word, encode_note, encode_reply


class Receiver(Protocol):
    """Takes the bodies of one connection, piece by piece."""

    @property
    def group(self) -> object:
        """None until the peer has said who it is. Connections of one group are paused together."""

    def begin(self, length: int, checksum: bytes) -> None:
        """The checksum is the body's MD5, or empty if that is not known beforehand."""

    def write(self, piece: memoryview) -> None: ...

    def accept(self) -> None:
        """The body is whole and intact. Raise `Refused` to hang up."""

    def flush(self) -> None:
        """Stores what was written. The bodies that were accepted are answered `OK___` when this returns."""

    def discard(self) -> None: ...

    def close(self) -> None: ...


SendNote = Callable[[bytes], None]
ReceiverFactory = Callable[[SendNote], Receiver]


class Peer(NamedTuple):
    host: str
    # It came over TLS, without a certificate that we trust.
    is_anonymous: bool = False


class Inbound:
    # Whether its peer, over TLS, sends only when it has just been sent something.
    needs_nudges = False

    def __init__(
        self, new_receiver: ReceiverFactory, send: Callable[[bytes], None], decoder: FrameDecoder | None = None
    ) -> None:
        self._send = send
        self._decoder = decoder or FrameDecoder()
        self.receiver = new_receiver(lambda payload: send(encode_note(Word.NOTE, payload)))
        self.refusal = ""
        # The peer has sent all that it had, and waits for us to hang up.
        self.is_over = False
        self.damaged_frames = 0

    @property
    def missing(self) -> int:
        return self._decoder.missing

    def feed(self, data: Bytes) -> None:
        """Once `refusal` or `is_over` is set, the rest of the stream is ignored and the caller should hang up."""
        if self.refusal or self.is_over:
            return
        replies: list[bytes] = []
        refusal = ""
        try:
            try:
                self._decode(data, replies)
            except Refused as error:
                refusal = str(error)
            self.receiver.flush()
        except OSError as error:
            # Frames that could not be stored are not answered, so the client still has them and will send them again.
            replies, refusal = [], f"cannot store a frame: {error.strerror or error}"
        if replies:
            self._send(b"".join(replies))
        if refusal:
            self.refuse(refusal)

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self._send(self.farewell(reason))

    def interrupt(self, reason: str) -> None:
        """Refuses the stream if it stands in the middle of a frame."""
        if not self.refusal and self.missing:
            self.refuse(f"cannot store a frame: {reason}")

    def farewell(self, reason: str) -> bytes:
        """The last that the peer is sent before we hang up. There is no reason when the server merely stops."""
        return encode_note(Word.DENY, reason.encode(errors="replace")) if reason else b""

    def notice(self, trouble: str) -> bytes:
        """What the peer is sent, again and again, while it is paused."""
        return encode_note(Word.WAIT, trouble.encode(errors="replace"))

    def close(self) -> None:
        self.receiver.discard()
        self.receiver.close()

    def _decode(self, data: Bytes, replies: list[bytes]) -> None:
        receiver = self.receiver
        for event in self._decoder.feed(data):
            if isinstance(event, memoryview):
                receiver.write(event)
            elif isinstance(event, Start):
                receiver.begin(*event)
            elif event.intact:
                receiver.accept()
                replies.append(encode_reply(Word.OK, event.label))
            else:
                self.damaged_frames += 1
                receiver.discard()
                replies.append(encode_reply(Word.ERROR, event.label))


# Is given a stream's first bytes, and chooses who reads it. None asks for more of them.
InboundFactory = Callable[[bytes, Peer, Callable[[bytes], None]], Inbound | None]
