"""The receiving end of a connection from one of upstream's clients, with no socket in it."""

import struct
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable

from msprobe_lite.transport.errors import Refused
from msprobe_lite.transport.frames import (
    HEADER,
    MAX_BODY_BYTES,
    REPLY,
    Bytes,
    FrameDecoder,
    Label,
    Start,
    Word,
    encode_reply,
)
from msprobe_lite.transport.inbound import Inbound, Peer, ReceiverFactory
from msprobe_lite.upstream.names import NAME_BYTES, name_in
from msprobe_lite.upstream.pickles import ZIP_MAGIC
from msprobe_lite.upstream.relay import Relay

JOB = "mindstudio-probe"
CRC_HEADER = struct.Struct(">QQQQ8s")
STOP = b"STOP_"
_BODY_STARTS = (ZIP_MAGIC, STOP[: len(ZIP_MAGIC)])
KILL = REPLY.pack(b"KILL_", 100_000_000, 0, 0)
# For so long after another rank's last call, or a damaged frame of its own, a client that has stopped is kept waiting.
LINGER_SECONDS = 10.0
# A client has at most 20 frames without an answer.
_REMEMBERED_FRAMES = 64


class _Crc32:
    def __init__(self) -> None:
        self._value = 0

    def update(self, data: Bytes, /) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


class Reception:
    """Tells upstream's clients from ours, by the start of their first body."""

    def __init__(self, new_receiver: ReceiverFactory, clock: Callable[[], float] = time.monotonic) -> None:
        self._new_receiver, self.clock = new_receiver, clock
        self.sending: weakref.WeakSet[UpstreamInbound] = weakref.WeakSet()

    def __call__(self, opening: bytes, peer: Peer, send: Callable[[bytes], None]) -> Inbound | None:
        """None while the bytes so far could be anyone's."""
        is_newer, is_older = (opening.startswith(_BODY_STARTS, header.size) for header in (CRC_HEADER, HEADER))
        if is_newer or is_older:
            decoder = FrameDecoder(CRC_HEADER, _Crc32) if is_newer else FrameDecoder()
            inbound: Inbound = UpstreamInbound(self, self._new_receiver, send, decoder, peer.host)
        elif len(opening) < HEADER.size + len(ZIP_MAGIC) and int.from_bytes(opening[:8], "big") <= MAX_BODY_BYTES:
            return None
        else:
            inbound = Inbound(self._new_receiver, send)
        if peer.is_anonymous and (is_newer or not is_older):
            inbound.refuse("its certificate is not from ca.crt, which only mindstudio-probe 1.0.3 is let off")
        return inbound


class UpstreamInbound(Inbound):
    """Its client takes every 29 bytes for an answer, so it is sent no notes."""

    needs_nudges = True

    def __init__(
        self,
        reception: Reception,
        new_receiver: ReceiverFactory,
        send: Callable[[bytes], None],
        decoder: FrameDecoder,
        host: str,
    ) -> None:
        super().__init__(lambda _: new_receiver(lambda _note: None), send, decoder)
        self._reception, self._host = reception, host
        self._relay: Relay | None = None
        # The start of the body, until it has told the call's name. Then None.
        self._head: bytearray | None = None
        self._length, self._is_call = 0, False
        self._recent: deque[Label] = deque(maxlen=_REMEMBERED_FRAMES)
        self._taken = self._numbered = 0
        self.busy_at = self._damaged_at = reception.clock()
        reception.sending.add(self)

    def farewell(self, reason: str) -> bytes:
        return KILL  # without it, 1.0.3 waits for ever

    def notice(self, trouble: str) -> bytes:
        return b""

    def close(self) -> None:
        self._reception.sending.discard(self)
        super().close()

    def _decode(self, data: Bytes, replies: list[bytes]) -> None:
        for event in self._decoder.feed(data):
            label = self._decoder.label
            relay = self._relay = self._relay or Relay(self.receiver, JOB, label.rank, self._host)
            if isinstance(event, Start):
                self._head, self._length, self._is_call = bytearray(), event.length, False
            elif isinstance(event, memoryview):
                self._write(relay, label, event)
            elif event.intact:
                replies.append(self._accept(relay, label))
                if self.is_over:
                    return
            else:
                self.damaged_frames += 1
                self._damaged_at = self._reception.clock()
                self.receiver.discard()
                replies.append(encode_reply(Word.ERROR, label))

    def _write(self, relay: Relay, label: Label, piece: memoryview) -> None:
        if self._head is not None:
            self._head += piece
            if len(self._head) < min(self._length, NAME_BYTES):
                return
            piece, self._head = memoryview(self._head), None
            self._is_call = piece != STOP and label not in self._recent
            if self._is_call:
                relay.begin_call(name_in(piece), label.rank, label.step, self._length)
        if self._is_call:
            relay.write(piece)
            self.busy_at = self._reception.clock()

    def _accept(self, relay: Relay, label: Label) -> bytes:
        if not self._length:
            raise Refused("a frame has no body")
        if label in self._recent:
            return encode_reply(Word.OK, label)
        self._recent.append(label)
        self._taken, self._numbered = self._taken + 1, max(self._numbered, label.sequence + 1)
        if self._is_call:
            relay.end_call()
            return encode_reply(Word.OK, label)
        self._reception.sending.discard(self)
        if self._must_linger():
            # It repeats its stop every 2 s. After `OVER_` each would keep a place in its window, until that is full.
            return encode_reply(Word.OK, label)
        # A client whose queue stays full numbers a call, and then gives it up.
        relay.finish(dropped=max(0, self._numbered - self._taken))
        self.is_over = True
        return REPLY.pack(b"OVER_", *label) + KILL

    def _must_linger(self) -> bool:
        """1.0.3 ends with an exception, on which a launcher kills the ranks that still have calls to send."""
        awaited = [other.busy_at for other in self._reception.sending]
        awaited += [self._damaged_at] if self.damaged_frames and self._taken < self._numbered else []
        return any(self._reception.clock() - moment < LINGER_SECONDS for moment in awaited)
