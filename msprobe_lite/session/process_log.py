"""A temporary file in which child processes tell their parent whether they are checked. It needs no torch.

Each line is `started PID`, `attached PID` or `unchecked PID DESCRIPTION`. `log_process` writes them.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from msprobe_lite.session.bootstrap.sitecustomize import log_process

# Each is told the reason when this process turns out to be unchecked.
listeners: list[Callable[[str], None]] = []


class ProcessLog:
    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="msprobe-processes-")
        os.close(descriptor)

    def started(self) -> set[int]:
        """Returns the processes that have loaded the launcher's hook."""
        return {int(line[1]) for line in self._lines() if line[0] == "started"}

    def finish(self) -> list[str]:
        """Deletes the file, and returns a line on each process that is unchecked."""
        lines = self._lines()
        Path(self.path).unlink(missing_ok=True)
        attached = {line[1] for line in lines if line[0] == "attached"}
        return [f"process {line[1]} {line[2]}" for line in lines if line[0] == "unchecked" and line[1] not in attached]

    def _lines(self) -> list[list[str]]:
        with contextlib.suppress(FileNotFoundError):
            return [line.split(" ", 2) for line in Path(self.path).read_text("utf-8").split("\n")[:-1]]
        return []


def note_unchecked(reason: str) -> None:
    """Tells `msprobe-lite run`, if it started this process, that the process cannot be checked."""
    log_process("unchecked", f"is not checked: {reason}")
    for listener in listeners:
        listener(reason)
