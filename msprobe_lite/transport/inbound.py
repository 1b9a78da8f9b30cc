"""The receiving end of one connection, with no socket in it."""

from collections.abc import Callable
from typing import Protocol

from msprobe_lite.transport.errors import Refused
from msprobe_lite.transport.frames import Bytes, End, FrameDecoder, Start, Word, encode_note, encode_reply


class Receiver(Protocol):
    """Takes the bodies of one connection, piece by piece."""

    def begin(self) -> None: ...

    def write(self, piece: memoryview) -> None: ...

    def accept(self) -> None:
        """The body is whole and intact. `OK___` is answered when this returns; raise `Refused` to hang up."""

    def discard(self) -> None: ...

    def close(self) -> None: ...


SendNote = Callable[[bytes], None]
ReceiverFactory = Callable[[SendNote], Receiver]


class Inbound:
    def __init__(self, new_receiver: ReceiverFactory, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._decoder = FrameDecoder()
        self._receiver = new_receiver(lambda payload: send(encode_note(Word.NOTE, payload)))
        self.refusal = ""
        self.damaged_frames = 0

    def feed(self, data: Bytes) -> None:
        """Once `refusal` is set, the rest of the stream is ignored and the caller should hang up."""
        if self.refusal:
            return
        try:
            for event in self._decoder.feed(data):
                if isinstance(event, Start):
                    self._receiver.begin()
                elif isinstance(event, End):
                    self._finish(event)
                else:
                    self._receiver.write(event)
        except (Refused, OSError) as error:
            # A frame that could not be stored was not answered, so the client still has it and will send it again.
            self.refusal = str(error) if isinstance(error, Refused) else f"cannot store a frame: {error}"
            self._send(encode_note(Word.DENY, self.refusal.encode()))

    def close(self) -> None:
        self._receiver.discard()
        self._receiver.close()

    def _finish(self, end: End) -> None:
        if end.intact:
            self._receiver.accept()
        else:
            self.damaged_frames += 1
            self._receiver.discard()
        self._send(encode_reply(Word.OK if end.intact else Word.ERROR, end.label))
