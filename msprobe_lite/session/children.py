"""Notices arithmetic in the child processes of an attached process, which are not watched.

A forked child inherits `Children`. One that multiprocessing spawns gets it with its `Process` object.
"""

import contextlib
import multiprocessing
import os
import sys
from typing import Any

from msprobe_lite.session import process_log
from msprobe_lite.session.bootstrap.sitecustomize import LOG_VARIABLE, AfterTorch, log_process

_CONFIG_KEY = "msprobe_lite"


def is_starting_a_loader() -> bool:
    """Returns whether a DataLoader is starting its workers on this thread."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    return frame is not None


class Children:
    """The log is made when the first child starts, so most programs have none."""

    def __init__(self, path: str | None = None) -> None:
        self._path = path
        self._log: process_log.ProcessLog | None = None
        self._detector: Any = None
        self._is_attached = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Under `msprobe-lite run`, a spawned child attaches by itself.
        if is_starting_a_loader() or LOG_VARIABLE in os.environ or not self.prepare():
            return tuple, ()
        return _in_spawned_child, (self._path,)

    def prepare(self) -> bool:
        """Called in the parent before a child starts. Returns whether the child has a log to write to."""
        if self._path is None:
            with contextlib.suppress(OSError):
                self._log = process_log.ProcessLog()
                self._path = self._log.path
        return self._path is not None

    def detect_work(self) -> None:
        """Called in a child, which does not own the log."""
        from msprobe_lite.capture.detector import Detector

        self._log = None
        if self._detector is not None:  # a forked child has its parent's
            self._detector.stop()
        if not self._is_attached:
            self._detector = Detector(self._note_work)
            self._detector.join()

    def _note_work(self, op: str, device: Any) -> bool:
        from msprobe_lite.capture import devices, mode
        from msprobe_lite.records.result import api_name

        # Beside an accelerator, forward work on the host prepares data or builds the model.
        counts = device.type != "cpu" or mode.in_backward() or not devices.accelerator_may_be_present()
        if counts:
            log_process("unchecked", f"is not watched, and it ran {api_name(op)}", self._path)
        return counts

    def finish(self) -> list[str]:
        """Returns a line on each child that computed without attaching."""
        if _config().get(_CONFIG_KEY) is self:
            del _config()[_CONFIG_KEY]
        return self._log.finish() if self._log else []


def follow_children() -> Children:
    """Called by a process that attaches. If it is itself such a child, it stops being a gap of its parent."""
    if inherited := current_children():
        inherited._is_attached = True
        log_process("attached", path=inherited._path)
        if inherited._detector is not None:
            inherited._detector.stop()
    children = _config()[_CONFIG_KEY] = Children()
    return children


def current_children() -> Children | None:
    found = _config().get(_CONFIG_KEY)
    return found if isinstance(found, Children) else None


def _config() -> dict[str, Any]:
    """multiprocessing copies this dictionary into every `Process` that this process makes."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def _in_spawned_child(path: str) -> Children:
    children = Children(path)
    if "torch" in sys.modules:
        children.detect_work()
    else:
        sys.meta_path.insert(0, AfterTorch(children.detect_work))
    return children
