"""Shows what a slow command is doing: as one changing line on a terminal, and as a few ordinary lines in a log.

Example:
    with progress.activity("loading torch"):
        for case in cases:
            progress.update(f"case {case.label}")
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from msprobe_lite.util.text import escape_controls

# Work that ends sooner than this shows nothing on a terminal.
TERMINAL_DELAY_SECONDS = 1.0
# In a log, the first line comes after this long. The interval then doubles, up to the limit.
LOG_DELAY_SECONDS = 10.0
_MAX_LOG_INTERVAL_SECONDS = 300.0
_REDRAW_SECONDS = 0.25


class ProgressLine:
    """Rewrites one line of a terminal in place."""

    def __init__(self, terminal: TextIO) -> None:
        # `attach` imports this module, and should not wait for rich to load.
        from rich.console import Console
        from rich.live import Live

        self._live = Live(
            console=Console(file=terminal, force_terminal=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def show(self, text: str) -> None:
        """Replace the line with `text`, shortened to the terminal's width."""
        from rich.text import Text

        if not self._live.is_started:
            self._live.start()
            self._live.console.show_cursor()  # rich hides it, and a process that is killed could not bring it back
        self._live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    def clear(self) -> None:
        """Erase the line, so that other text can be printed. The next `show` draws it again."""
        self._live.stop()


class _Reporter(threading.Thread):
    """Prints `text` from a thread of its own, so that the time also advances during one long call or import."""

    def __init__(self, text: str) -> None:
        super().__init__(name="msprobe-progress", daemon=True)
        self.text, self._stream, self._began = text, sys.stderr, time.monotonic()
        self.line = ProgressLine(sys.stderr) if is_on_terminal() else None
        self.output_lock, self.has_ended = threading.RLock(), threading.Event()

    def run(self) -> None:
        interval = TERMINAL_DELAY_SECONDS if self.line else LOG_DELAY_SECONDS
        while not self.has_ended.wait(interval):
            seconds = time.monotonic() - self._began
            text = f"after {seconds:.0f} s: {escape_controls(self.text)}"
            # A stream that has been closed is no reason to stop the work.
            with self.output_lock, contextlib.suppress(OSError, ValueError):
                if self.has_ended.is_set():
                    break
                if self.line:
                    self.line.show(text)
                else:
                    print(text, file=self._stream, flush=True)
            interval = _REDRAW_SECONDS if self.line else min(seconds, _MAX_LOG_INTERVAL_SECONDS)


_reporter: _Reporter | None = None


def _forget_reporter() -> None:
    global _reporter
    _reporter = None


# A forked child does not have the thread, and must not wait for its lock.
os.register_at_fork(after_in_child=_forget_reporter)


def is_wanted() -> bool:
    """Return whether to show progress, which `--quiet` and a log level above `info` turn off."""
    return logging.getLogger("msprobe_lite").level <= logging.INFO


def is_on_terminal() -> bool:
    """Return whether standard error is a terminal. A program may have closed or replaced it."""
    with contextlib.suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False


@contextlib.contextmanager
def activity(text: str) -> Iterator[None]:
    """Show `text` and the elapsed time on standard error while the block runs. An inner block only changes the text."""
    global _reporter
    if (outer := _reporter) or not is_wanted():
        previous = outer.text if outer else ""
        update(text)
        yield
        update(previous)
        return
    reporter = _Reporter(text)
    reporter.start()
    try:
        _reporter = reporter
        yield
    finally:
        reporter.has_ended.set()
        with hidden():
            _forget_reporter()


def update(text: str) -> None:
    """Replace the text of the current activity. Outside an activity it does nothing, so any code may call it."""
    if reporter := _reporter:
        reporter.text = text


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Keep the progress line off the terminal while the block prints."""
    reporter = _reporter
    with reporter.output_lock if reporter else contextlib.nullcontext():
        if reporter and reporter.line:
            with contextlib.suppress(OSError, ValueError):
                reporter.line.clear()
        yield
