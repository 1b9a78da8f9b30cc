"""A recording is the client's stream of frames, in a file."""

import os
from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.transport.frames import Bytes, Label
from msprobe_lite.transport.outbox import Frame, Outbox

SUFFIX = ".msprobe"


class Recording(Outbox):
    """Each frame has a fixed place in the file, so a write that was interrupted or failed can simply be repeated."""

    def __init__(self, path: Path, hello: bytes) -> None:
        self.path = path
        # Unbuffered, so that a killed process loses no whole frame and a forked one has nothing to flush.
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o640)
        self._written = Frame(Label(-1), None)
        super().__init__(self._written)
        super().send(Label(0), [hello], is_call=False)
        self.flush()

    def send(self, label: Label, body: Sequence[Bytes], is_call: bool = True) -> bool:
        """Raises `OSError`, and takes nothing, while an earlier frame still cannot be written."""
        self.flush()
        is_taken = super().send(label, body, is_call)
        try:
            self.flush()
        except OSError as error:
            if error.errno is None:  # from a signal handler, such as a TimeoutError
                raise
        return is_taken

    def flush(self) -> None:
        while (frame := self._written.next) is not None:
            position = frame.total_size - frame.size
            for part in frame.parts():
                rest = memoryview(part)
                while rest:
                    count = os.pwrite(self._descriptor, rest, position)
                    rest, position = rest[count:], position + count
            frame.body, self._written = None, frame

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)
