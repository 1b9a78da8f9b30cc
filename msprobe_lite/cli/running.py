"""What the two programs have in common."""

import io
import sys

import typer

from msprobe_lite._version import __version__
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.session.announcing import speak_on_stderr
from msprobe_lite.transport.errors import LinkError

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


def run_app(app: typer.Typer, name: str) -> None:
    speak_on_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a module's name may not fit this terminal's encoding
    try:
        app(prog_name=name)
    except (MsprobeError, LinkError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        sys.exit(COULD_NOT_DO_THE_JOB)
    except Exception:
        # Python's own status for this is 1, which here means that a wrong result was found.
        sys.excepthook(*sys.exc_info())
        sys.exit(COULD_NOT_DO_THE_JOB)
