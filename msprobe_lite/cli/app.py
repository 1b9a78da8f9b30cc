"""Holds what `msprobe-lite` and `msprobe-server` share: start-up, common flags, Ctrl-C and the exit status."""

import atexit
import contextlib
import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from msprobe_lite._version import __version__
from msprobe_lite.cli.program import Program
from msprobe_lite.errors import MsprobeError
from msprobe_lite.session.messages import configure_logging
from msprobe_lite.util.text import escape_controls

log = logging.getLogger(__name__)

# The status of a command that could not do its job. 0 is a clean run, and 1 means that a wrong result was found.
EXIT_INCOMPLETE = 2


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"msprobe_lite {__version__}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
]


def new_app(*, no_args_is_help: bool = False) -> typer.Typer:
    """Return a typer app with plain help and plain tracebacks, whose commands take `-h`, `-v` and `-q`."""
    return Program(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        no_args_is_help=no_args_is_help,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


def run_app(app: typer.Typer, name: str) -> None:
    """Run a program. Every failure exits with `EXIT_INCOMPLETE`, and one that the user can fix is a single line."""
    configure_logging()
    _reraise_sigint_at_exit()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a module's name may not fit this terminal's encoding
    try:
        app(prog_name=name)
    except (MsprobeError, OSError) as error:
        log.debug("the command has failed here:", exc_info=True)
        print(f"{name}: {escape_controls(str(error))}", file=sys.stderr)
        sys.exit(EXIT_INCOMPLETE)
    except SystemExit as exit_request:
        # typer exits 1 after a broken pipe or an aborted prompt.
        if exit_request.code == 1 and isinstance(exit_request.__context__, BrokenPipeError | typer.Abort):
            sys.exit(EXIT_INCOMPLETE)
        raise
    except Exception:
        # Python's own status for this is 1, which here means that a wrong result was found.
        sys.excepthook(*sys.exc_info())
        sys.exit(EXIT_INCOMPLETE)


def disable_task_queue() -> None:
    """Make an NPU raise a kernel's error in the call itself. Call this before torch is imported.

    With the task queue on, one failed kernel makes the NPU drop every later launch of the process.
    """
    os.environ["TASK_QUEUE_ENABLE"] = "0"


def _reraise_sigint_at_exit() -> None:
    """Make the process end by SIGINT after a Ctrl-C, even if the command caught it to report what it had.

    A shell stops its loop only if the process ends by that signal.
    """
    interruptions = []

    def interrupt(number: int, _frame: object) -> None:
        interruptions.append(number)
        raise KeyboardInterrupt

    def reraise() -> None:
        if interruptions:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
        atexit.register(reraise)
