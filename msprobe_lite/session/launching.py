"""`msprobe-lite run`: checks a program that is not edited. The launcher itself needs no torch."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from msprobe_lite.config.errors import require_writable
from msprobe_lite.config.options import AttachOptions, as_flag, attach_options, variable
from msprobe_lite.operators.patterns import any_match, operator_spellings
from msprobe_lite.records.gaps import Unseen
from msprobe_lite.records.result import api_name
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.report.terminal import print_summary
from msprobe_lite.session.announcing import say
from msprobe_lite.session.command import Ending, run_command
from msprobe_lite.session.identity import JOB_VARIABLE, new_hello
from msprobe_lite.session.outlets import LiveOutlet
from msprobe_lite.transport.recording import SUFFIX
from msprobe_lite.util.text import counted

log = logging.getLogger(__name__)

_BOOTSTRAP = Path(__file__).parent / "bootstrap"
_LISTED_PROCESSES = 3


def launch(command: Sequence[str], arguments: Mapping[str, str | None]) -> int:
    """Returns our exit status. The command's own is only reported, since its 1 would read as a wrong result."""
    options = attach_options(arguments, as_flag)
    say(options.notes)
    os.environ[JOB_VARIABLE] = uuid.uuid4().hex
    environment = _environment(arguments, options)
    if options.record:
        return _record(command, environment, options)
    outlet = LiveOutlet(options, new_hello(options.run, 0, launcher=True), announces=False)
    environment[variable("server")] = str(outlet.address)
    if not options.server:
        environment.pop(variable("tls"), None)
    try:
        ending = run_command(command, environment)
    except BaseException:
        outlet.finish(Tally())
        raise
    try:
        outlet.finish(_tally_of(ending, options))
    finally:  # after Ctrl-C too, the table shows the verdicts so far
        print_summary(outlet.summary, sys.stderr)
    return _unless_interrupted(ending, outlet.summary.exit_status)


def _record(command: Sequence[str], environment: dict[str, str], options: AttachOptions) -> int:
    folder = options.record
    assert folder is not None
    require_writable(folder, "--record")
    before = set(folder.glob(f"*{SUFFIX}"))
    ending = run_command(command, environment)
    if made := len(set(folder.glob(f"*{SUFFIX}")) - before):
        log.warning("made %s; judge with: msprobe-lite check %s", counted(made, "recording"), folder)
    else:
        log.warning("nothing was recorded: no Python process of the command computed with torch")
    gaps = Summary(checked=1, tally=_tally_of(ending, options)).open_gaps
    for gap in gaps:
        log.warning("%s", gap.description)
    return _unless_interrupted(ending, 0 if made and not gaps else 2)


def _tally_of(ending: Ending, options: AttachOptions) -> Tally:
    """Returns what only the launcher knows of the run."""
    how = f"status {ending.status}" if ending.status > 0 else f"signal {-ending.status}"
    problems = (f"the command ended with {how}",) if ending.status else ()
    if not ending.unchecked:
        return Tally(problems=problems)
    name = api_name(Unseen.PROCESS.op)
    is_excluded = any_match(operator_spellings(Unseen.PROCESS.op), options.exclude)
    notes = tuple(ending.unchecked[:_LISTED_PROCESSES])
    return Tally(problems=problems, unseen=(Unseen.PROCESS.value,), excluded_gaps=(name,) * is_excluded, notes=notes)


def _unless_interrupted(ending: Ending, status: int) -> int:
    """After Ctrl-C, ends as the command did. A shell stops its loop only if its child dies of the signal.

    If the command caught the signal and exited with 0, 1 or 2, the status is ours, since those name an outcome.
    """
    if ending.status == -signal.SIGINT:
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return ending.status if ending.was_interrupted and ending.status > 2 else status


def _environment(arguments: Mapping[str, str | None], options: AttachOptions) -> dict[str, str]:
    """Hands the options down whole, so that the processes need neither the config file nor our working directory."""
    environment = dict(os.environ)
    for key in arguments:
        environment.pop(variable(key), None)
        if key != "config" and (value := getattr(options, key)):
            environment[variable(key)] = ",".join(value) if isinstance(value, tuple) else str(value)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOTSTRAP), environment.get("PYTHONPATH")]))
    return environment
