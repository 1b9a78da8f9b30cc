"""`msprobe-lite run` puts this folder on PYTHONPATH, so that every Python process attaches once it has torch.

It runs in interpreters that are not ours, so it imports nothing of ours until then.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

# Set by `msprobe-lite run`, for all the processes that it spawns.
LOG_VARIABLE = "MSPROBE_PROCESS_LOG"


class AfterTorch:
    """A finder that finds nothing itself, and wraps the loader that the others find for torch."""

    searching = False

    def __init__(self, then: Any) -> None:
        self.then = then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_attach(module: Any) -> None:
                execute(module)
                if module.__name__ == "torch":
                    self.then()

            spec.loader.exec_module = execute_and_attach
        return spec


def _attach() -> None:
    try:
        from msprobe_lite.session.attaching import attach_launched

        attach_launched()
    except Exception as error:
        print(f"msprobe_lite: process {os.getpid()} ({sys.executable}) goes unchecked: {error}", file=sys.stderr)
        log_process("unchecked", f"({sys.executable}) is not checked: {error}")


def log_process(event: str, description: str = "", path: str | None = None) -> None:
    """Adds a line to a `ProcessLog`, by default the launcher's. Does nothing if that is gone, or on another host."""
    line = " ".join([event, str(os.getpid()), *description.split()])
    path = path or os.environ.get(LOG_VARIABLE, "")
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(f"{line}\n".encode(errors="backslashreplace"))


def _run_the_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "MSPROBE_LAUNCHED_JOB" in os.environ:
        sys.meta_path.insert(0, AfterTorch(_attach))
        log_process("started")
        os.register_at_fork(after_in_child=lambda: log_process("started"))
    _run_the_shadowed_sitecustomize()
