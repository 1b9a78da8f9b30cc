"""Implements `msprobe-lite run`, which checks a program without editing it. The launcher itself needs no torch.

It passes the options down in the environment, and `bootstrap/sitecustomize.py` attaches in every Python process. The
launcher is a client too: it keeps the run open until the command has ended, and prints the whole run's table.
"""

import logging
import os
import shlex
import signal
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.client.identity import JOB_VARIABLE, new_hello
from msprobe_lite.client.server_connection import ServerConnection
from msprobe_lite.config.options import AttachOptions, env_var_name
from msprobe_lite.config.schema import option_fields
from msprobe_lite.errors import require_writable
from msprobe_lite.operators.patterns import any_match, operator_spellings
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.records.result import api_name
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.terminal import print_summary
from msprobe_lite.session.user_command import CommandResult, require_program, run_command
from msprobe_lite.transport.recording import SUFFIX
from msprobe_lite.util import progress
from msprobe_lite.util.text import pluralize

log = logging.getLogger(__name__)

_BOOTSTRAP = Path(__file__).parent / "bootstrap"
_MAX_LISTED_PROCESSES = 3
# If one of these is set, the server loads only the plug-ins that it names.
_PLUGIN_LISTS = ("VLLM_PLUGINS", "SGLANG_PLUGINS")


def launch(command: Sequence[str], options: AttachOptions) -> int:
    """Run and check a command, and return the exit status of the check.

    The command's own status is only reported, as a gap, because its 1 would be read as a wrong result.
    """
    require_program(command)
    os.environ[JOB_VARIABLE] = uuid.uuid4().hex
    environment = launch_environment(options)
    if options.record:
        return _record(command, environment, options.record, options)
    connection = ServerConnection(options, new_hello(options.run, 0, launcher=True))
    environment[env_var_name("server")] = str(connection.address)
    if not options.server:
        environment.pop(env_var_name("tls"), None)
    try:
        result = run_command(command, environment)
    except BaseException:
        connection.finish(Tally())
        raise
    try:
        with progress.activity("waiting for the last verdicts"):
            connection.finish(_launcher_tally(result, options))
    finally:  # after Ctrl-C too, the table shows the verdicts so far
        print_summary(connection.summary, sys.stderr)
    return _exit_status(result, connection.summary.exit_status)


def _record(command: Sequence[str], environment: dict[str, str], folder: Path, options: AttachOptions) -> int:
    """Run a command whose processes write recordings. Return 0 if it made some and left no gap."""
    require_writable(folder, "--record")
    before = set(folder.glob(f"*{SUFFIX}"))
    result = run_command(command, environment)
    if recordings := len(set(folder.glob(f"*{SUFFIX}")) - before):
        log.warning(
            "made %s; check with: msprobe-lite check %s", pluralize(recordings, "recording"), shlex.quote(str(folder))
        )
    else:
        log.warning("nothing was recorded: no Python process of the command computed with torch")
    # With `checked=1`, it is not a gap that nothing has been checked yet.
    gaps = Summary(checked=1, tally=_launcher_tally(result, options)).open_gaps
    for gap in gaps:
        log.warning("%s", gap.description)
    return _exit_status(result, 0 if recordings and not gaps else 2)


def _launcher_tally(result: CommandResult, options: AttachOptions) -> Tally:
    """Return what only the launcher knows: whether the command failed, and which processes were not checked."""
    ending = f"status {result.status}" if result.status > 0 else f"signal {-result.status}"
    problems = (f"the command ended with {ending}",) if result.status else ()
    if not result.unchecked:
        return Tally(problems=problems)
    work = UnseenWork.PROCESS
    is_accepted = any_match(operator_spellings(work.op), options.exclude)
    return Tally(
        problems=problems,
        unseen=(work.value,),
        excluded_gaps=(api_name(work.op),) if is_accepted else (),
        notes=tuple(result.unchecked[:_MAX_LISTED_PROCESSES]),
    )


def _exit_status(result: CommandResult, check_status: int) -> int:
    """Return the status of the check, unless Ctrl-C ended the command. We then end as the command did.

    A shell stops its loop only if its child dies of the signal. If the command caught the signal and exited with 0, 1
    or 2, the check's status is still used, since those numbers name an outcome.
    """
    if result.status == -signal.SIGINT:
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return result.status if result.was_interrupted and result.status > 2 else check_status


def launch_environment(options: AttachOptions) -> dict[str, str]:
    """Return an environment with all the options, so that a process needs neither our config file nor our folder."""
    environment = dict(os.environ)
    for name in option_fields(AttachOptions):
        environment.pop(env_var_name(name), None)
        if name != "config" and (value := getattr(options, name)):
            environment[env_var_name(name)] = ",".join(value) if isinstance(value, tuple) else str(value)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOTSTRAP), environment.get("PYTHONPATH")]))
    for name in _PLUGIN_LISTS:
        if name in environment and (environment[name] or name == "VLLM_PLUGINS"):  # to sglang, an empty list is none
            environment[name] = ",".join(filter(None, [environment[name], "msprobe_lite"]))
    return environment
