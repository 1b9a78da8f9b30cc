"""How we speak to the user of a program that is not ours."""

import logging
import sys
from collections.abc import Iterable
from types import TracebackType

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.summary import Summary
from msprobe_lite.util.text import counted, printable


class _UnlessConfigured(logging.Handler):
    """Says who is speaking, in a program that has not set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            lines = map(printable, self.format(record).split("\n"))  # a traceback keeps its lines
            print("msprobe_lite: " + "\n".join(lines), file=sys.stderr, flush=True)


_HANDLER = _UnlessConfigured()


def speak_on_stderr() -> None:
    logging.getLogger("msprobe_lite").addHandler(_HANDLER)


def say(notes: Iterable[str]) -> None:
    for note in notes:
        logging.getLogger(__name__).warning("%s", note)


def spare_the_traceback() -> None:
    """If nobody catches the `MsprobeError` about to be raised, its one line is all that there is to say."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, MsprobeError):
            print(f"msprobe_lite: {printable(str(error))}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    if getattr(previous, "__module__", "") != __name__:
        sys.excepthook = hook


def announce_end(summary: Summary, title: str, recorded: bool) -> None:
    from msprobe_lite.report.terminal import print_summary  # rich can wait until the end

    if not recorded:
        print_summary(summary, sys.stderr, title)
        return
    folder = printable(summary.files[0].rpartition("/")[0])
    dropped = f" ({summary.dropped:,} dropped)" if summary.dropped else ""
    calls = counted(summary.tally.sent, "call")
    print(f"{title}: recorded {calls}{dropped}; judge them with: msprobe-lite check {folder}", file=sys.stderr)
