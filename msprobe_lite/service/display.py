"""What a server shows: a live progress line, and each run's table above it."""

import contextlib
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from msprobe_lite.records.result import Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.report.terminal import print_summary
from msprobe_lite.service.desk import Desk, Progress
from msprobe_lite.service.runs import Run
from msprobe_lite.util.text import counted, printable

# A log file gets a line now and then, in place of one that is rewritten.
_LOG_SECONDS = 5.0


class Display(logging.Handler):
    def __init__(self, desk: Desk, *, with_times: bool = False) -> None:
        super().__init__()
        self._live = sys.stdout.isatty()
        # systemd's journal adds its own.
        self._with_times = with_times and not self._live and "JOURNAL_STREAM" not in os.environ
        self._screen = threading.Lock()
        self._line, self._shown_at = "", 0.0
        self.summaries: list[Summary] = []
        desk.on_tick, desk.on_end = self._show_progress, self._show_end
        logging.getLogger("msprobe_lite").handlers = [self]

    @contextlib.contextmanager
    def _showing(self) -> Iterator[None]:
        # A terminal or a pipe that has gone is no reason to stop judging.
        with self._screen, contextlib.suppress(OSError):
            yield

    def emit(self, record: logging.LogRecord) -> None:
        with self._showing():
            self.clear()
            print(f"{self._time()}msprobe_lite: {printable(self.format(record))}", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", flush=True)

    def _time(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%S%z ") if self._with_times else ""

    def _show_progress(self, progress: Progress) -> None:
        verdicts = progress.verdicts
        line = (
            f"{counted(progress.clients, 'client')}: {verdicts.total() - verdicts[Status.SKIP]:,} checked, "
            f"{verdicts[Status.ERROR]:,} wrong, {verdicts[Status.WARNING]:,} doubtful, "
            f"{verdicts[Status.SKIP]:,} skipped, {progress.queued:,} queued"
        )
        busy = verdicts and (progress.clients or progress.queued)
        with self._showing():
            if self._live:
                print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", flush=True)
            elif busy and line != self._line and time.monotonic() - self._shown_at > _LOG_SECONDS:
                self._line, self._shown_at = line, time.monotonic()
                print(self._time() + line, flush=True)

    def _show_end(self, run: Run, summary: Summary) -> None:
        self.summaries = [*self.summaries[-999:], summary]
        hosts = sorted({client.hello.host for client in (*run.clients, *run.launchers)})
        title = f"run {run.name}" if run.name else f"run on {hosts[0]}" + (" and others" if hosts[1:] else "")
        with self._showing():
            self.clear()
            print_summary(summary, sys.stdout, printable(title))
