"""A recording is the client's stream of frames, in a file."""

import os
from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.transport.frames import Bytes, Label, frame_header

SUFFIX = ".msprobe"


class Recording:
    def __init__(self, path: Path, hello: bytes) -> None:
        self.path = path
        # Unbuffered, so that a killed process loses no whole frame and a forked one has nothing to flush.
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o640)
        self._size = 0
        self.send(Label(0), [hello])

    def send(self, label: Label, body: Sequence[Bytes]) -> None:
        """Writes the whole frame or none of it."""
        parts = [frame_header(label, body), *body]
        try:
            for part in parts:
                rest = memoryview(part)
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
        except BaseException:
            os.ftruncate(self._descriptor, self._size)
            raise
        self._size += sum(map(len, parts))

    def close(self) -> None:
        os.close(self._descriptor)
