"""The receiving end of one connection, with no socket in it."""

from collections.abc import Callable
from typing import Protocol

from msprobe_lite.transport.errors import Refused
from msprobe_lite.transport.frames import Bytes, FrameDecoder, Start, Word, encode_note, encode_reply


class Receiver(Protocol):
    """Takes the bodies of one connection, piece by piece."""

    @property
    def group(self) -> object:
        """None until the peer has said who it is. Connections of one group are paused together."""

    def begin(self, length: int, checksum: bytes) -> None: ...

    def write(self, piece: memoryview) -> None: ...

    def accept(self) -> None:
        """The body is whole and intact. Raise `Refused` to hang up."""

    def flush(self) -> None:
        """Stores what was written. The bodies that were accepted are answered `OK___` when this returns."""

    def discard(self) -> None: ...

    def close(self) -> None: ...


SendNote = Callable[[bytes], None]
ReceiverFactory = Callable[[SendNote], Receiver]


class Inbound:
    def __init__(self, new_receiver: ReceiverFactory, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._decoder = FrameDecoder()
        self.receiver = new_receiver(lambda payload: send(encode_note(Word.NOTE, payload)))
        self.refusal = ""
        self.damaged_frames = 0

    @property
    def missing(self) -> int:
        return self._decoder.missing

    def feed(self, data: Bytes) -> None:
        """Once `refusal` is set, the rest of the stream is ignored and the caller should hang up."""
        if self.refusal:
            return
        replies: list[bytes] = []
        try:
            self._decode(data, replies)
            self.receiver.flush()
        except OSError as error:
            # Frames that could not be stored are not answered, so the client still has them and will send them again.
            replies, self.refusal = [], f"cannot store a frame: {error.strerror or error}"
        if self.refusal:
            replies.append(encode_note(Word.DENY, self.refusal.encode()))
        if replies:
            self._send(b"".join(replies))

    def interrupt(self, reason: str) -> None:
        """Refuses the stream if it stands in the middle of a frame."""
        if not self.refusal and self.missing:
            self.refusal = f"cannot store a frame: {reason}"
            self._send(encode_note(Word.DENY, self.refusal.encode(errors="replace")))

    def close(self) -> None:
        self.receiver.discard()
        self.receiver.close()

    def _decode(self, data: Bytes, replies: list[bytes]) -> None:
        receiver = self.receiver
        try:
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
        except Refused as error:
            self.refusal = str(error)
