"""Lets child processes tell their parent whether they are checked, through a temporary file. It needs no torch.

Each line is `started PID`, `attached PID`, `serves PID` or `unchecked PID DESCRIPTION`. `log_process` writes them.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from msprobe_lite.session.startup_hooks import log_process

# `report_unchecked` calls each of these with its reason.
unchecked_listeners: list[Callable[[str], None]] = []


class ProcessLog:
    """The parent's side of the file, which creates, reads and deletes it."""

    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="msprobe-processes-")
        os.close(descriptor)

    def started(self) -> set[int]:
        """Return the ids of the processes that have loaded our `sitecustomize`."""
        return {int(pid) for event, pid, _ in self._entries() if event == "started"}

    def has_server(self) -> bool:
        """Return whether one of the processes is the worker of an inference server."""
        return any(event == "serves" for event, _, _ in self._entries())

    def finish(self) -> list[str]:
        """Delete the file, and return a description of each process that was not checked."""
        entries = self._entries()
        Path(self.path).unlink(missing_ok=True)
        attached = {pid for event, pid, _ in entries if event == "attached"}
        unchecked = [(pid, text.rstrip()) for event, pid, text in entries if event == "unchecked"]
        return [f"process {pid} {text}" for pid, text in unchecked if pid not in attached]

    def _entries(self) -> list[list[str]]:
        """Return the event, the process id and the description of each complete line."""
        with contextlib.suppress(FileNotFoundError):
            return [f"{line} ".split(" ", 2) for line in Path(self.path).read_text("utf-8").split("\n")[:-1]]
        return []


def report_unchecked(reason: str) -> None:
    """Tell `msprobe-lite run` or the Ray hook, if either attached this process, that it cannot be checked."""
    log_process("unchecked", f"is not checked: {reason}")
    for listener in unchecked_listeners:
        listener(reason)
