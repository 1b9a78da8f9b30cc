"""Runs the user's command once for `diagnose`, and ends every process that it has started."""

import contextlib
import math
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from msprobe_lite.diagnose.events import REQUEST_VARIABLE, AnyEvent, Ended, Progress, Request, read_events
from msprobe_lite.errors import MsprobeError
from msprobe_lite.report.diff.values.run_values import RunValues

Kind = TypeVar("Kind")

_POLL_SECONDS = 0.1
# Once we have ended a process: how long it may take to close, and how long the others may go on after it has.
_CLOSING_SECONDS, _LINGERING_SECONDS = 120.0, 10.0
# How long a process has between SIGTERM and SIGKILL.
_TERMINATING_SECONDS = 5.0


@dataclass
class Run:
    """What one run of a command has left behind."""

    # Has all that the command has printed.
    log: Path
    seconds: float = 0.0
    # Why it has not reached its end, or empty.
    failure: str = ""
    # By process, in the order of their ids.
    events: list[list[AnyEvent]] = field(default_factory=list)
    values: RunValues = field(default_factory=RunValues)

    def all(self, kind: type[Kind]) -> list[Kind]:
        """Return the events of one kind."""
        return [event for events in self.events for event in events if isinstance(event, kind)]

    @property
    def steps(self) -> int:
        """How many steps it has made."""
        return max((each.steps for each in self.all(Progress)), default=0)


def run_once(
    command: Sequence[str],
    environment: dict[str, str],
    request: Request,
    log: Path,
    *,
    on_step: Callable[[int], None],
    max_seconds: float = math.inf,
) -> Run:
    """Run a command until it ends, or until its processes have made the steps that the request asks for.

    Raises:
        MsprobeError: The command cannot be started.
    """
    run, began, marker = Run(log), time.monotonic(), msgspec.json.encode(request).decode()
    # With a fixed hash, the order of a set is the same in every run.
    environment = {"PYTHONHASHSEED": "0", **environment, REQUEST_VARIABLE: marker}
    with log.open("wb") as output:
        try:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)  # type: ignore[call-overload]
        except OSError as error:
            raise MsprobeError(
                f"cannot run {command[0]}: {error.strerror}; write the command in full after --"
            ) from None
    deadline = began + max_seconds
    try:
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            events = read_events(Path(request.folder))
            run.events = [*events.values()]
            on_step(run.steps)
            for pid in (pid for pid, own in events.items() if any(isinstance(each, Ended) for each in own)):
                deadline = min(
                    deadline, time.monotonic() + (_CLOSING_SECONDS if _is_alive(pid) else _LINGERING_SECONDS)
                )
        status = process.poll()
    finally:
        _end_processes(process, marker)
    run.events, run.seconds = [*read_events(Path(request.folder)).values()], time.monotonic() - began
    if status != 0 and not run.all(Ended):
        ending = f"status {status}" if status and status > 0 else f"signal {-(status or 0)}"
        run.failure = f"it was stopped after {run.seconds:.0f} s" if status is None else f"it ended with {ending}"
    return run


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _end_processes(root: subprocess.Popen[bytes], marker: str) -> None:
    left = [*_processes_of_run(root.pid, marker)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in left:
            with contextlib.suppress(psutil.Error):
                end(process)
        deadline = time.monotonic() + _TERMINATING_SECONDS
        while (left := [each for each in left if _is_alive(each.pid)]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    root.wait()


def _processes_of_run(session: int, marker: str) -> Iterator[psutil.Process]:
    """Yield the processes in the command's session, and those that have left it but still have its environment."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session or process.environ().get(REQUEST_VARIABLE) == marker:
                yield process
