"""Frames and replies, with no sockets in them."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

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
    DENY = b"DENY_"


@dataclass(frozen=True)
class Start:
    label: Label
    length: int


@dataclass(frozen=True)
class End:
    label: Label
    intact: bool


@dataclass(frozen=True)
class Reply:
    word: Word
    label: Label


@dataclass(frozen=True)
class Note:
    """Bytes that the server sends unasked: news (`NOTE_`), or the reason why it hangs up (`DENY_`)."""

    word: Word
    payload: bytes


def _md5(data: Bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


def frame_header(label: Label, body: Sequence[Bytes]) -> bytes:
    digest = _md5()
    for part in body:
        digest.update(part)
    return HEADER.pack(sum(map(len, body)), *label, digest.hexdigest().encode())


def encode_reply(word: Word, label: Label) -> bytes:
    return REPLY.pack(word.value, *label)


def encode_note(word: Word, payload: bytes) -> bytes:
    return NOTE.pack(word.value, len(payload), _md5(payload).digest()) + payload


class FrameDecoder:
    """Turns a stream into `Start`, pieces of body, `End`. It keeps no body, so a large frame costs no memory."""

    def __init__(self) -> None:
        self._header = bytearray()
        self._label = Label(0)
        self._expected = b""
        self._digest = _md5()
        self._remaining: int | None = None

    @property
    def between_frames(self) -> bool:
        return self._remaining is None and not self._header

    def feed(self, data: Bytes) -> Iterator[Start | memoryview | End]:
        rest = memoryview(data)
        while rest:
            if self._remaining is None:
                missing = HEADER.size - len(self._header)
                self._header += rest[:missing]
                rest = rest[missing:]
                if len(self._header) < HEADER.size:
                    return
                start = self._start()
                self._remaining = start.length
                yield start
            piece, rest = rest[: self._remaining], rest[self._remaining :]
            self._remaining -= len(piece)
            if piece:
                self._digest.update(piece)
                yield piece
            if self._remaining == 0:
                self._remaining = None
                yield End(self._label, self._digest.hexdigest().encode() == self._expected)

    def _start(self) -> Start:
        length, sequence, rank, step, self._expected = HEADER.unpack(self._header)
        self._header.clear()
        if length > MAX_BODY_BYTES:
            raise Refused(f"a frame claims {length} bytes; the limit is {MAX_BODY_BYTES}")
        self._label, self._digest = Label(sequence, rank, step), _md5()
        return Start(self._label, length)


class ReplyDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: Bytes) -> Iterator[Reply | Note]:
        self._buffer += data
        while len(self._buffer) >= REPLY.size:
            try:
                word = Word(bytes(self._buffer[:5]))
            except ValueError:
                raise Damaged(f"the reply starts with {bytes(self._buffer[:5])!r}") from None
            if word in (Word.OK, Word.ERROR):
                label = Label(*REPLY.unpack_from(self._buffer)[1:])
                del self._buffer[: REPLY.size]
                yield Reply(word, label)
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
