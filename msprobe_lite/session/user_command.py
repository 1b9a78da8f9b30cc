"""Runs the user's command for `msprobe-lite run`: forwards signals, and finds its unchecked processes."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from msprobe_lite.errors import MsprobeError
from msprobe_lite.session.process_log import ProcessLog
from msprobe_lite.session.startup_hooks import LOG_VARIABLE

_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# A server has no other way to end than by one of these signals. A shell reports them from 128 on.
_STATUSES_OF_STOPPED_SERVER = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGTERM)
_POLL_SECONDS = 0.25
# Listing the processes is costly. It is done in each of the first polls, and after that in one poll of every period.
_EARLY_POLLS, _LATER_PERIOD = 240, 20


class CommandResult(NamedTuple):
    """How the user's command ended."""

    # As `Popen.returncode`, but 0 for a server that was told to stop.
    status: int
    was_interrupted: bool
    # A description of each process that used torch without being checked.
    unchecked: list[str]


def require_program(command: Sequence[str]) -> None:
    """Raise `MsprobeError` if the command cannot be started, before any time is spent on starting a server."""
    program = command[0]
    if shutil.which(program):
        return
    if program.endswith(".py") and " " not in program:
        advice = f"write it as: -- {shlex.join(['python', *command])}"
    elif " " in program:
        advice = "write the command after -- without quotes around it"
    else:
        advice = "write the command in full after --"
    problem = "it is not an executable file" if os.path.exists(program) else "there is no such program"
    raise MsprobeError(f"cannot run {program}: {problem}; {advice}")


def run_command(command: Sequence[str], environment: dict[str, str]) -> CommandResult:
    """Run the command, and wait for it to end. Raise `MsprobeError` if it cannot be started."""
    log, received = ProcessLog(), set[int]()
    try:
        process = subprocess.Popen(command, env=environment | {LOG_VARIABLE: log.path}, close_fds=False)
    except OSError as error:
        log.finish()
        raise MsprobeError(f"cannot run {command[0]}: {error.strerror}; write the command in full after --") from None

    def forward_signal(number: int, _frame: object) -> None:
        received.add(number)
        # A terminal sends its Ctrl-C to the command itself.
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    previous_handlers = {number: signal.signal(number, forward_signal) for number in _FORWARDED_SIGNALS}
    ended, without_hook = threading.Event(), dict[int, str]()
    finder = threading.Thread(target=_find_torch_without_hook, args=(process.pid, log, ended, without_hook))
    finder.start()
    status = process.wait()
    ended.set()
    finder.join()
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)
    started = log.started()
    if log.has_server() and status in _STATUSES_OF_STOPPED_SERVER:
        status = 0
    unchecked = [*log.finish(), *(line for pid, line in without_hook.items() if pid not in started)]
    return CommandResult(status, signal.SIGINT in received, unchecked)


def _find_torch_without_hook(pid: int, log: ProcessLog, ended: threading.Event, found: dict[int, str]) -> None:
    """Until `ended` is set, add to `found` each descendant that has loaded torch but not our `sitecustomize`.

    Python ignores our `PYTHONPATH` under -I, -E or -S, and a script may replace that variable.
    """
    times_seen, polls = Counter[int](), 0
    while not ended.wait(_POLL_SECONDS):
        if (polls := polls + 1) > _EARLY_POLLS and polls % _LATER_PERIOD:
            continue
        known, processes = log.started() | found.keys(), []
        with contextlib.suppress(psutil.Error):
            processes = [root := psutil.Process(pid), *root.children(recursive=True)]
        for process in (each for each in processes if each.pid not in known):
            with contextlib.suppress(psutil.Error, OSError), open(f"/proc/{process.pid}/maps", "rb") as maps:
                times_seen[process.pid] += b"libtorch" in maps.read()
                # It must be seen twice, because a child has its parent's libraries until it calls exec.
                # Triton's interpreter, in a process of ours, may load torch too.
                if times_seen[process.pid] == 2 and not any(map(_is_our_module, process.cmdline())):
                    command = " ".join(process.cmdline())[:200]
                    found[process.pid] = f"process {process.pid} ({command}) loaded torch, but ignored our PYTHONPATH"


def _is_our_module(argument: str) -> bool:
    return argument.startswith("msprobe_lite.capture.")


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
