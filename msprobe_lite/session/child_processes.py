"""Detects computation in the child processes of an attached process. They are not checked, so it is a gap.

A forked child inherits the `ChildMonitor`. A spawned child gets it pickled, inside its `Process` object, and may never
import torch. So this module imports torch only in a child that has done so.
"""

import contextlib
import multiprocessing
import os
from typing import TYPE_CHECKING, Any

from msprobe_lite.capture.context.frames import frames
from msprobe_lite.records.result import api_name
from msprobe_lite.session.process_log import ProcessLog
from msprobe_lite.session.startup_hooks import LOG_VARIABLE, TorchImportHook, log_process

if TYPE_CHECKING:
    import torch

    from msprobe_lite.capture.sources.work_detector import WorkDetector

_CONFIG_KEY = "msprobe_lite"


def is_starting_dataloader() -> bool:
    """Return whether a DataLoader is starting its workers on this thread. Their work is not a gap."""
    return any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame in frames())


class ChildMonitor:
    """Has each child write to a `ProcessLog` when it first computes, and reads that log in the parent.

    The log is created when the first child starts, so most programs have none.
    """

    def __init__(self, log_path: str | None = None) -> None:
        self._log_path = log_path
        # Only the parent has the log, and only a child has a detector.
        self._log: ProcessLog | None = None
        self._detector: WorkDetector | None = None
        self._child_has_attached = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Under `msprobe-lite run`, a spawned child attaches by itself.
        if is_starting_dataloader() or LOG_VARIABLE in os.environ or not self.create_log():
            return tuple, ()
        return _start_in_spawned_child, (self._log_path,)

    def create_log(self) -> bool:
        """In the parent, make sure of a log before a child starts. Return whether there is one."""
        if self._log_path is None:
            with contextlib.suppress(OSError):
                self._log = ProcessLog()
                self._log_path = self._log.path
        return self._log_path is not None

    def finish(self) -> list[str]:
        """In the parent, stop monitoring, and return a description of each child that computed without attaching."""
        if _process_config().get(_CONFIG_KEY) is self:
            del _process_config()[_CONFIG_KEY]
        return self._log.finish() if self._log else []

    def detect_work(self) -> None:
        """In a child, start looking for its first arithmetic call."""
        from msprobe_lite.capture.sources.work_detector import WorkDetector

        self._log = None
        if self._detector is not None:  # a forked child has its parent's
            self._detector.stop()
        if not self._child_has_attached:
            self._detector = WorkDetector(self._on_work)
            self._detector.try_push()

    def mark_attached(self) -> None:
        """In a child, tell the parent that this process is checked after all."""
        self._child_has_attached = True
        log_process("attached", path=self._log_path)
        if self._detector is not None:
            self._detector.stop()

    def _on_work(self, op: str, device: "torch.device") -> bool:
        """Log an arithmetic call if it is a gap, and return whether it is."""
        from msprobe_lite.capture.devices import accelerator_may_be_present
        from msprobe_lite.capture.torch_compat.state import in_backward

        # On a machine with an accelerator, forward work on the host only prepares data or builds the model.
        is_gap = device.type != "cpu" or in_backward() or not accelerator_may_be_present()
        if is_gap:
            log_process("unchecked", f"is not checked, and it ran {api_name(op)}", self._log_path)
        return is_gap


def monitor_children() -> ChildMonitor:
    """Start monitoring the children of a process that attaches. If it is a child itself, it is no longer a gap."""
    if inherited := current_child_monitor():
        inherited.mark_attached()
    monitor = _process_config()[_CONFIG_KEY] = ChildMonitor()
    return monitor


def current_child_monitor() -> ChildMonitor | None:
    """Return this process's own monitor, or else the one that it got from its parent."""
    monitor = _process_config().get(_CONFIG_KEY)
    return monitor if isinstance(monitor, ChildMonitor) else None


def _process_config() -> dict[str, Any]:
    """Return the dictionary that multiprocessing copies into every `Process` that this process creates."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def _start_in_spawned_child(log_path: str) -> ChildMonitor:
    monitor = ChildMonitor(log_path)
    TorchImportHook(monitor.detect_work).install()
    return monitor
