"""Writes, finds and reads recordings. A recording is a file that holds one client's stream of frames."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msprobe_lite.transport.errors import StreamRefused, TransportError
from msprobe_lite.transport.frames import HEADER, Bytes, FrameDecoder, FrameEnd, FrameId
from msprobe_lite.transport.outbox import Frame, Outbox
from msprobe_lite.util.interrupts import is_from_signal_handler

SUFFIX = ".msprobe"
# The first bytes of the first body. They tell a recording from any other file.
_SIGNATURE = b"MSPL"
_CHUNK_BYTES = 4 << 20
_PATH_ADVICE = "give the folder that record= named"


class Recording(Outbox):
    """Writes frames to a new file.

    Each frame has a fixed position in the file, so a write that was interrupted or failed can simply be repeated.
    """

    def __init__(self, path: Path, hello: bytes) -> None:
        self.path = path
        # Unbuffered, so that a killed process loses no complete frame and a forked one has nothing to flush.
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o640)
        self._last_written = Frame(FrameId(-1), None)
        super().__init__(self._last_written)
        super().send(FrameId(0), [hello], is_call=False)
        self.flush()

    def send(self, frame_id: FrameId, body: Sequence[Bytes], is_call: bool = True) -> bool:
        """Add a frame and try to write it. If that fails, the next `send` or `flush` tries again.

        Raises:
            OSError: An earlier frame still cannot be written. This frame is not added.
        """
        self.flush()
        is_added = super().send(frame_id, body, is_call)
        try:
            self.flush()
        except OSError as error:
            if is_from_signal_handler(error):  # such as a TimeoutError
                raise
        return is_added

    def flush(self) -> None:
        """Write every frame that is not in the file yet."""
        while (frame := self._last_written.next) is not None:
            position = frame.total_size - frame.size
            for buffer in frame.buffers():
                rest = memoryview(buffer)
                while rest:
                    count = os.pwrite(self._descriptor, rest, position)
                    rest, position = rest[count:], position + count
            frame.body, self._last_written = None, frame

    def close(self) -> None:
        """Close the file without flushing."""
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)


def find_recordings(path: Path, *, allow_empty: bool = False) -> list[Path]:
    """Return the recordings below a folder, sorted by name, or the file itself.

    Raises:
        TransportError: A file is unreadable or is not a recording, or there is none and `allow_empty` is false.
    """
    try:
        files = sorted(path.rglob(f"[!.]*{SUFFIX}")) if path.is_dir() else [path]
        for file in files:
            with file.open("rb") as stream:
                if stream.read(HEADER.size + len(_SIGNATURE))[HEADER.size :] != _SIGNATURE:
                    raise TransportError(f"{file} is not a recording; {_PATH_ADVICE}")
    except OSError as error:
        raise TransportError(f"cannot read {error.filename}: {error.strerror}; {_PATH_ADVICE}") from None
    if not (files or allow_empty):
        raise TransportError(f"{path} holds no *{SUFFIX} file; {_PATH_ADVICE}")
    return files


def read_chunks(recording: Path) -> Iterator[bytes]:
    """Yield the bytes of a recording a few megabytes at a time, as a connection would deliver them."""
    with recording.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def read_bodies(recording: Path) -> Iterator[bytearray]:
    """Yield the body of each complete frame of a recording, starting with the hello.

    Raises:
        TransportError: A frame is corrupted.
    """
    decoder, body = FrameDecoder(), bytearray()
    try:
        for chunk in read_chunks(recording):
            for event in decoder.feed(chunk):
                if isinstance(event, memoryview):
                    body += event
                elif isinstance(event, FrameEnd):
                    if not event.intact:
                        raise StreamRefused("a record fails its MD5")
                    yield body
                    body = bytearray()
    except StreamRefused as error:
        raise TransportError(f"cannot read {recording}: {error}; copy it again") from None
