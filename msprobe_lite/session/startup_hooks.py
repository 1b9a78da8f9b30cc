"""Helps a process that has just started: it waits for the import of torch, and writes to the parent's process log.

`bootstrap/sitecustomize.py` loads this file by its path, in any interpreter. So it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from typing import Any

# `msprobe-lite run` sets this to the path of its `ProcessLog`, for all the processes that it starts.
LOG_VARIABLE = "MSPROBE_PROCESS_LOG"


class TorchImportHook:
    """An entry for `sys.meta_path` that calls `callback` right after torch has been imported."""

    _is_searching = False

    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def install(self) -> None:
        """Wait for the import of torch. If that has already happened, call the callback now."""
        if "torch" in sys.modules:
            self._callback()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Return the spec that the other finders have for torch, with its loader wrapped. Ignore other modules."""
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: Any) -> None:
                execute(module)
                if module.__name__ == "torch":
                    self._callback()

            spec.loader.exec_module = execute_and_call_back
        return spec


def log_process(event: str, description: str = "", path: str | None = None) -> None:
    """Add a line to a `ProcessLog`, by default the launcher's. Do nothing if that is deleted, or on another host."""
    line = " ".join([event, str(os.getpid()), *description.split()])
    path = path or os.environ.get(LOG_VARIABLE, "")
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(f"{line}\n".encode(errors="backslashreplace"))
