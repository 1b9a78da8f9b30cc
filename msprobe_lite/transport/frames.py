"""Encodes and decodes what travels on a connection, without doing any I/O.

A client sends frames: a `HEADER`, then a body. The server acknowledges each frame with a `REPLY`, and may send a
`SERVER_MESSAGE` at any time. docs/contributing.md describes the bytes.
"""

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from msprobe_lite.transport.errors import StreamCorrupted, StreamRefused

# The body's length, the `FrameId`, and the hex digits of the body's MD5.
HEADER = struct.Struct(">QQQQ32s")
# The `ReplyCode` and the `FrameId`.
REPLY = struct.Struct(">5sQQQ")
# The `ReplyCode`, the payload's length and its MD5. It has the same size as `REPLY`.
SERVER_MESSAGE = struct.Struct(">5sQ16s")
MAX_BODY_BYTES = 4 << 30
MAX_SERVER_MESSAGE_BYTES = 16 << 20

Bytes = bytes | bytearray | memoryview


class FrameId(NamedTuple):
    """The numbers that identify a frame. Its reply repeats them."""

    sequence: int
    rank: int = 0
    step: int = 0


class ReplyCode(bytes, Enum):
    """The first five bytes of everything that the server sends."""

    # The frame is stored.
    OK = b"OK___"
    # The frame failed its checksum, and must be sent again.
    ERROR = b"ERROR"
    # The payload is for the layer above the transport.
    MESSAGE = b"NOTE_"
    # The server has paused this client. The payload, if there is one, says why.
    WAIT = b"WAIT_"
    # The server is about to close the connection. The payload says why.
    DENY = b"DENY_"


_CODES = {code.value: code for code in ReplyCode}
_REPLY_CODES = (ReplyCode.OK, ReplyCode.ERROR)


class FrameStart(NamedTuple):
    """The header of a frame has arrived."""

    length: int
    checksum: bytes


class FrameEnd(NamedTuple):
    """The whole body has arrived. It is `intact` if it matches its checksum."""

    frame_id: FrameId
    intact: bool


class Reply(NamedTuple):
    """The server's `OK` or `ERROR` for one frame."""

    code: ReplyCode
    frame_id: FrameId


class ServerMessage(NamedTuple):
    """A `MESSAGE`, `WAIT` or `DENY`, which belongs to no frame."""

    code: ReplyCode
    payload: bytes


class Checksum(Protocol):
    """A running checksum, with the interface of `hashlib`."""

    def update(self, data: Bytes, /) -> None:
        """Add more bytes."""

    def hexdigest(self) -> str:
        """Return the checksum of all the bytes so far, as a header holds it."""


def _md5(data: Bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


def checksum_of(body: Sequence[Bytes]) -> bytes:
    """Return the hex digits of the MD5 of a body that is given as several buffers."""
    digest = _md5()
    for buffer in body:
        digest.update(buffer)
    return digest.hexdigest().encode()


def frame_header(frame_id: FrameId, body: Sequence[Bytes]) -> bytes:
    """Return the bytes that go before a body."""
    return HEADER.pack(sum(map(len, body)), *frame_id, checksum_of(body))


def encode_reply(code: ReplyCode, frame_id: FrameId) -> bytes:
    """Return the bytes of a `Reply`."""
    return REPLY.pack(code, *frame_id)


def encode_server_message(code: ReplyCode, payload: bytes) -> bytes:
    """Return the bytes of a `ServerMessage`."""
    return SERVER_MESSAGE.pack(code.value, len(payload), _md5(payload).digest()) + payload


class FrameDecoder:
    """Splits a client's stream into frames. It keeps no body, so a large frame costs no memory.

    The arguments allow for another header layout and checksum, as newer mindstudio-probe clients have.
    """

    def __init__(self, layout: struct.Struct = HEADER, new_checksum: Callable[[], Checksum] = _md5) -> None:
        self._layout, self._new_checksum = layout, new_checksum
        self._partial_header = bytearray()
        # Of the frame that is being read.
        self.frame_id = FrameId(0)
        self._expected = b""
        self._checksum = new_checksum()
        # The bytes of the body that are still to come. None between bodies.
        self._remaining: int | None = None

    @property
    def missing_bytes(self) -> int:
        """The number of bytes that the current frame is known to lack. It is 0 between frames."""
        return self._layout.size - len(self._partial_header) if self._partial_header else self._remaining or 0

    def feed(self, data: Bytes) -> Iterator[FrameStart | memoryview | FrameEnd]:
        """Take the next bytes. Yield, for each frame, a `FrameStart`, the chunks of its body and a `FrameEnd`.

        Raises:
            StreamRefused: A header claims a body above the size limit.
        """
        view, position = memoryview(data), 0
        header_bytes = self._layout.size
        while position < len(view):
            if self._remaining is None:
                header = view[position : position + header_bytes - len(self._partial_header)]
                position += len(header)
                if len(header) < header_bytes:
                    self._partial_header += header
                    if len(self._partial_header) < header_bytes:
                        return
                    header, self._partial_header = memoryview(self._partial_header), bytearray()
                self._remaining = self._read_header(header)
                yield FrameStart(self._remaining, self._expected)
            if chunk := view[position : position + self._remaining]:
                position += len(chunk)
                self._remaining -= len(chunk)
                self._checksum.update(chunk)
                yield chunk
            if self._remaining == 0:
                self._remaining = None
                yield FrameEnd(self.frame_id, self._checksum.hexdigest().encode() == self._expected)

    def _read_header(self, header: memoryview) -> int:
        """Start a new frame, and return the length of its body."""
        length, sequence, rank, step, self._expected = self._layout.unpack(header)
        if length > MAX_BODY_BYTES:
            raise StreamRefused(f"a frame claims {length} bytes; the limit is {MAX_BODY_BYTES}")
        self.frame_id, self._checksum = FrameId(sequence, rank, step), self._new_checksum()
        return int(length)


class ReplyDecoder:
    """Splits the server's stream into replies and messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: Bytes) -> Iterator[Reply | ServerMessage]:
        """Take the next bytes, and yield everything that is now complete.

        Raises:
            StreamCorrupted: The bytes are not what a server sends.
        """
        self._buffer += data
        while len(self._buffer) >= REPLY.size:
            start, sequence, rank, step = REPLY.unpack_from(self._buffer)
            if (code := _CODES.get(start)) is None:
                raise StreamCorrupted(f"the reply starts with {start!r}")
            if code in _REPLY_CODES:
                del self._buffer[: REPLY.size]
                yield Reply(code, FrameId(sequence, rank, step))
                continue
            _, length, digest = SERVER_MESSAGE.unpack_from(self._buffer)
            if length > MAX_SERVER_MESSAGE_BYTES:
                raise StreamCorrupted(f"a message from the server claims {length} bytes")
            end = SERVER_MESSAGE.size + length
            if len(self._buffer) < end:
                return
            payload = bytes(self._buffer[SERVER_MESSAGE.size : end])
            del self._buffer[:end]
            if _md5(payload).digest() != digest:
                raise StreamCorrupted("a message from the server fails its MD5")
            yield ServerMessage(code, payload)
