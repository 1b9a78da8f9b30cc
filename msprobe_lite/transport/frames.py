"""Frames and replies, with no sockets in them."""

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from msprobe_lite.transport.errors import Damaged, Refused

HEADER = struct.Struct(">QQQQ32s")
REPLY = struct.Struct(">5sQQQ")
NOTE = struct.Struct(">5sQ16s")
MAX_BODY_BYTES = 4 << 30
MAX_NOTE_BYTES = 16 << 20

Bytes = bytes | bytearray | memoryview


class Label(NamedTuple):
    """Names a frame; its reply repeats it."""

    sequence: int
    rank: int = 0
    step: int = 0


class Word(bytes, Enum):
    OK = b"OK___"
    ERROR = b"ERROR"
    NOTE = b"NOTE_"
    WAIT = b"WAIT_"
    DENY = b"DENY_"


_WORDS = {word.value: word for word in Word}
_ANSWERS = (Word.OK, Word.ERROR)


class Start(NamedTuple):
    length: int
    checksum: bytes


class End(NamedTuple):
    label: Label
    intact: bool


class Reply(NamedTuple):
    word: Word
    label: Label


class Note(NamedTuple):
    """Bytes that the server sends unasked: news (`NOTE_`), or why it has paused (`WAIT_`) or hangs up (`DENY_`)."""

    word: Word
    payload: bytes


class Digest(Protocol):
    def update(self, data: Bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


def _md5(data: Bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


def checksum_of(body: Sequence[Bytes]) -> bytes:
    digest = _md5()
    for part in body:
        digest.update(part)
    return digest.hexdigest().encode()


def frame_header(label: Label, body: Sequence[Bytes]) -> bytes:
    return HEADER.pack(sum(map(len, body)), *label, checksum_of(body))


def encode_reply(word: Word, label: Label) -> bytes:
    return REPLY.pack(word, *label)


def encode_note(word: Word, payload: bytes) -> bytes:
    return NOTE.pack(word.value, len(payload), _md5(payload).digest()) + payload


class FrameDecoder:
    """Turns a stream into `Start`, pieces of body, `End`. It keeps no body, so a large frame costs no memory."""

    def __init__(self, layout: struct.Struct = HEADER, new_digest: Callable[[], Digest] = _md5) -> None:
        self._layout, self._new_digest = layout, new_digest
        self._header = bytearray()
        self.label = Label(0)
        self._expected = b""
        self._digest = new_digest()
        self._remaining: int | None = None

    @property
    def missing(self) -> int:
        """How many bytes the frame that has begun is known to lack."""
        return self._layout.size - len(self._header) if self._header else self._remaining or 0

    def feed(self, data: Bytes) -> Iterator[Start | memoryview | End]:
        view, position = memoryview(data), 0
        header_bytes = self._layout.size
        while position < len(view):
            if self._remaining is None:
                header = view[position : position + header_bytes - len(self._header)]
                position += len(header)
                if len(header) < header_bytes:
                    self._header += header
                    if len(self._header) < header_bytes:
                        return
                    header, self._header = memoryview(self._header), bytearray()
                self._remaining = self._start(header)
                yield Start(self._remaining, self._expected)
            if piece := view[position : position + self._remaining]:
                position += len(piece)
                self._remaining -= len(piece)
                self._digest.update(piece)
                yield piece
            if self._remaining == 0:
                self._remaining = None
                yield End(self.label, self._digest.hexdigest().encode() == self._expected)

    def _start(self, header: memoryview) -> int:
        length, sequence, rank, step, self._expected = self._layout.unpack(header)
        if length > MAX_BODY_BYTES:
            raise Refused(f"a frame claims {length} bytes; the limit is {MAX_BODY_BYTES}")
        self.label, self._digest = Label(sequence, rank, step), self._new_digest()
        return int(length)


class ReplyDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: Bytes) -> Iterator[Reply | Note]:
        self._buffer += data
        while len(self._buffer) >= REPLY.size:
            start, sequence, rank, step = REPLY.unpack_from(self._buffer)
            if (word := _WORDS.get(start)) is None:
                raise Damaged(f"the reply starts with {start!r}")
            if word in _ANSWERS:
                del self._buffer[: REPLY.size]
                yield Reply(word, Label(sequence, rank, step))
                continue
            _, length, digest = NOTE.unpack_from(self._buffer)
            if length > MAX_NOTE_BYTES:
                raise Damaged(f"a note claims {length} bytes")
            if len(self._buffer) < NOTE.size + length:
                return
            payload = bytes(self._buffer[NOTE.size : NOTE.size + length])
            del self._buffer[: NOTE.size + length]
            if _md5(payload).digest() != digest:
                raise Damaged("a note fails its MD5")
            yield Note(word, payload)
