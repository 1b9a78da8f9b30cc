"""Prints our messages inside the user's program, without disturbing its own logging."""

import logging
import os
import shlex
import sys
from collections.abc import Iterable
from types import TracebackType

from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.summary import Summary
from msprobe_lite.util import progress
from msprobe_lite.util.text import escape_controls, pluralize, to_halfwidth

log = logging.getLogger(__name__)

LOG_LEVEL_VARIABLE = "MSPROBE_LOG_LEVEL"
# `info` adds progress to the warnings, and is the default.
_LOG_LEVELS = ("debug", "info", "warning", "error")


class _FallbackHandler(logging.Handler):
    """Prints our log records on stderr with our name before them, unless the program has configured logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            lines = map(escape_controls, self.format(record).split("\n"))  # a traceback keeps its lines
            with progress.hidden():
                print("msprobe_lite: " + "\n".join(lines), file=sys.stderr, flush=True)


_HANDLER = _FallbackHandler()


def configure_logging() -> None:
    """Make our warnings visible in a program that has not configured logging, and apply `MSPROBE_LOG_LEVEL`."""
    logger = logging.getLogger("msprobe_lite")
    logger.addHandler(_HANDLER)
    level = to_halfwidth(os.environ.get(LOG_LEVEL_VARIABLE, "")).strip().lower()
    if level in _LOG_LEVELS:
        logger.setLevel(level.upper())
    elif level:
        log.warning("%s=%s is ignored; it must be one of %s", LOG_LEVEL_VARIABLE, level, ", ".join(_LOG_LEVELS))


def log_notes(notes: Iterable[str]) -> None:
    """Log each note about the user's options as a warning."""
    for note in notes:
        log.warning("%s", note)


def hide_traceback() -> None:
    """Make an uncaught `MsprobeError` print only its one-line message."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, MsprobeError):
            print(f"msprobe_lite: {escape_controls(str(error))}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    if getattr(previous, "__module__", "") != __name__:
        sys.excepthook = hook


def print_final_summary(summary: Summary, title: str, recorded: bool) -> None:
    """Print a closed session's table on stderr. If its calls were only recorded, print how to check them."""
    if recorded:
        folder = escape_controls(shlex.quote(summary.files[0].rpartition("/")[0]))
        dropped = f" ({summary.dropped:,} dropped)" if summary.dropped else ""
        calls = pluralize(summary.tally.sent, "call")
        print(f"{title}: recorded {calls}{dropped}; check them with: msprobe-lite check {folder}", file=sys.stderr)
    else:
        from msprobe_lite.report.terminal import print_summary  # so that `attach` does not wait for rich to load

        print_summary(summary, sys.stderr, title)
