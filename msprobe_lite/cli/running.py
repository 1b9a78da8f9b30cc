"""What the two programs have in common."""

import atexit
import contextlib
import io
import signal
import sys

import typer

from msprobe_lite._version import __version__
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.session.announcing import speak_on_stderr
from msprobe_lite.transport.errors import LinkError
from msprobe_lite.util.text import printable

COULD_NOT_DO_THE_JOB = 2


def new_app(**settings: object) -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings)  # type: ignore[arg-type]


def show_version(asked: bool) -> None:
    if asked:
        print(f"msprobe_lite {__version__}")
        raise typer.Exit


def show_progress(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def _end_by_sigint_after_ctrl_c() -> None:
    """A command may catch Ctrl-C to report what it has. A shell loop stops only if the process then ends by SIGINT."""
    interruptions = []

    def interrupt(number: int, _frame: object) -> None:
        interruptions.append(number)
        raise KeyboardInterrupt

    def end() -> None:
        if interruptions:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
        atexit.register(end)


def run_app(app: typer.Typer, name: str) -> None:
    speak_on_stderr()
    _end_by_sigint_after_ctrl_c()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a module's name may not fit this terminal's encoding
    try:
        app(prog_name=name)
    except (MsprobeError, LinkError) as error:
        print(f"{name}: {printable(str(error))}", file=sys.stderr)
        sys.exit(COULD_NOT_DO_THE_JOB)
    except SystemExit as ending:
        # typer exits 1 after a broken pipe or an aborted prompt.
        if ending.code == 1 and isinstance(ending.__context__, BrokenPipeError | typer.Abort):
            sys.exit(COULD_NOT_DO_THE_JOB)
        raise
    except Exception:
        # Python's own status for this is 1, which here means that a wrong result was found.
        sys.excepthook(*sys.exc_info())
        sys.exit(COULD_NOT_DO_THE_JOB)
