"""`msprobe-lite run`: checks a program that is not edited. The launcher itself needs no torch."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from msprobe_lite.config.errors import MsprobeError, require_writable
from msprobe_lite.config.options import AttachOptions, as_flag, attach_options, variable
from msprobe_lite.records.summary import Tally
from msprobe_lite.report.terminal import print_summary
from msprobe_lite.session.announcing import say
from msprobe_lite.session.identity import JOB_VARIABLE, new_hello
from msprobe_lite.session.outlets import LiveOutlet
from msprobe_lite.transport.recording import SUFFIX
from msprobe_lite.util.text import counted

log = logging.getLogger(__name__)

_BOOTSTRAP = Path(__file__).parent / "bootstrap"


def launch(command: Sequence[str], arguments: Mapping[str, str | None]) -> int:
    """Returns our exit status. The command's own is only printed, since its 1 would read as a wrong result."""
    options = attach_options(arguments, as_flag)
    say(options.notes)
    os.environ[JOB_VARIABLE] = uuid.uuid4().hex
    environment = _environment(arguments, options)
    if options.record:
        return _record(command, environment, options.record)
    outlet = LiveOutlet(options, new_hello(options.run, 0, launcher=True), announces=False)
    environment[variable("server")] = str(outlet.address)
    if not options.server:
        environment.pop(variable("tls"), None)
    try:
        succeeded = _run(command, environment)
    finally:
        summary = outlet.finish(Tally())
    print_summary(summary, sys.stderr)
    return summary.exit_status or (0 if succeeded else 2)


def _record(command: Sequence[str], environment: dict[str, str], folder: Path) -> int:
    require_writable(folder, "--record")
    before = set(folder.glob(f"*{SUFFIX}"))
    succeeded = _run(command, environment)
    if made := len(set(folder.glob(f"*{SUFFIX}")) - before):
        log.warning("made %s; judge with: msprobe-lite check %s", counted(made, "recording"), folder)
    else:
        log.warning("nothing was recorded: no Python process of the command computed with torch")
    return 0 if succeeded and made else 2


def _environment(arguments: Mapping[str, str | None], options: AttachOptions) -> dict[str, str]:
    """Hands the options down whole, so that the processes need neither the config file nor our working directory."""
    environment = dict(os.environ)
    for key in arguments:
        environment.pop(variable(key), None)
        if key != "config" and (value := getattr(options, key)):
            environment[variable(key)] = ",".join(value) if isinstance(value, tuple) else str(value)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOTSTRAP), environment.get("PYTHONPATH")]))
    return environment


def _run(command: Sequence[str], environment: dict[str, str]) -> bool:
    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise MsprobeError(f"cannot run {command[0]}: {error.strerror}; write the command in full after --") from None

    def pass_on(number: int, _frame: object) -> None:
        # A terminal sends its Ctrl-C to the command itself.
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    status = process.wait()
    for number, handler in previous.items():
        signal.signal(number, handler)
    if status:
        log.warning("the command ended with %s", f"status {status}" if status > 0 else f"signal {-status}")
    return status == 0


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
