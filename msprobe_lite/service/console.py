"""Shows a server's progress line, its log, and the table of each run that ends."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator

from msprobe_lite.records.result import Status
from msprobe_lite.report.terminal import print_summary
from msprobe_lite.service.events import Progress, RunEnded, ServerListener, Verdict
from msprobe_lite.util.progress import ProgressLine, is_wanted
from msprobe_lite.util.text import escape_controls, pluralize

log = logging.getLogger(__name__)

# If the output is not a terminal, progress is printed as an ordinary line. The interval doubles from the first of these
# to the second, and begins again when a run ends.
_MIN_LOG_SECONDS, _MAX_LOG_SECONDS = 5.0, 300.0


class ServerConsole(ServerListener, logging.Handler):
    """Prints a server's events. Inside a `with` block it also prints the log, clear of the progress line.

    `with_times` starts each line with the time, unless the output is a terminal or systemd's journal adds its own.
    """

    def __init__(self, *, with_times: bool = False) -> None:
        super().__init__()
        self._progress_line = ProgressLine(sys.stdout) if sys.stdout.isatty() else None
        self._with_times = with_times and not self._progress_line and "JOURNAL_STREAM" not in os.environ
        self._output_lock = threading.RLock()
        self._verdicts: Counter[Status] = Counter()
        self._last_line, self._next_line_at, self._log_seconds = "", 0.0, _MIN_LOG_SECONDS

    def __enter__(self) -> "ServerConsole":
        logger = logging.getLogger("msprobe_lite")
        self._replaced_handlers, logger.handlers = logger.handlers, [self]
        return self

    def __exit__(self, *exception: object) -> None:
        logging.getLogger("msprobe_lite").handlers = self._replaced_handlers
        self._clear_progress()

    @contextlib.contextmanager
    def printing(self) -> Iterator[None]:
        """Keep the progress line out of the way while the block prints. The next update draws it again."""
        with self._writing():
            self._clear_progress()
            yield

    def emit(self, record: logging.LogRecord) -> None:
        """Print a log record on standard error."""
        with self.printing():
            text = escape_controls(self.format(record))
            print(f"{self._timestamp()}msprobe_lite: {text}", file=sys.stderr, flush=True)

    def on_verdict(self, verdict: Verdict) -> None:
        """Count the verdict for the progress line."""
        self._verdicts[verdict.result.status] += 1
        if (result := verdict.result).status is not Status.PASS:
            where = f"rank {result.origin.rank}, step {result.origin.step}"
            log.debug("%s: %s, %s: %s", result.status.label, result.op, where, result.message)

    def on_progress(self, progress: Progress) -> None:
        """Redraw the progress line. Away from a terminal, print it now and then while it changes."""
        if not is_wanted():
            return
        verdicts = self._verdicts
        line = (
            f"calls: {verdicts.total() - verdicts[Status.SKIP]:,} checked ({verdicts[Status.ERROR]:,} wrong, "
            f"{verdicts[Status.WARNING]:,} with a Warning), {verdicts[Status.SKIP]:,} skipped, "
            f"{progress.queued_calls:,} waiting"
        )
        if progress.connected_clients:
            line += f"; {pluralize(progress.connected_clients, 'client')} connected"
        is_busy = verdicts and (progress.connected_clients or progress.queued_calls)
        with self._writing():
            if self._progress_line:
                self._progress_line.show(line)
            elif is_busy and line != self._last_line and time.monotonic() > self._next_line_at:
                self._last_line, self._next_line_at = line, time.monotonic() + self._log_seconds
                self._log_seconds = min(2 * self._log_seconds, _MAX_LOG_SECONDS)
                print(self._timestamp() + line, flush=True)

    def on_run_ended(self, run: RunEnded) -> None:
        """Print the run's table."""
        title = f"run {run.name}" if run.name else f"run on {run.hosts[0]}" + (" and others" if run.hosts[1:] else "")
        self._next_line_at, self._log_seconds = 0.0, _MIN_LOG_SECONDS
        with self.printing():
            print_summary(run.summary, sys.stdout, escape_controls(title))

    def _clear_progress(self) -> None:
        with self._writing():
            if self._progress_line:
                self._progress_line.clear()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        # A terminal or a pipe that has gone is no reason to stop checking.
        with self._output_lock, contextlib.suppress(OSError):
            yield

    def _timestamp(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%S%z ") if self._with_times else ""
