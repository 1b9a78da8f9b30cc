"""Writes the page of each run that has ended, without holding up the server."""

import logging
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from msprobe_lite.report.html import page

log = logging.getLogger(__name__)

_CLOSE_WAIT_SECONDS = 2.0
_IMPORT_ROOT = Path(__file__).parents[3]


class HtmlRenderer:
    """Writes pages one at a time, on a thread of its own.

    A store of more than `max_in_process_bytes` is rendered by a child process, because a busy thread would slow the
    server's other threads through the GIL.
    """

    def __init__(self, max_in_process_bytes: int = 2 << 20) -> None:
        self._max_in_process_bytes = max_in_process_bytes
        self._executor = ThreadPoolExecutor(1, "msprobe-pages")
        self._latest: Future[None] | None = None

    def submit(self, store: Path, incomplete: str) -> None:
        """Queue the page of a store. `incomplete` says why the run's end was not seen, if it was not."""
        self._latest = self._executor.submit(self._write, store.absolute(), incomplete)

    def close(self) -> None:
        """Wait only briefly, since a client may be waiting for us. The rest is finished before Python exits."""
        if self._latest:
            wait([self._latest], _CLOSE_WAIT_SECONDS)
        self._executor.shutdown(wait=False)

    def _write(self, store: Path, incomplete: str) -> None:
        try:
            if store.stat().st_size <= self._max_in_process_bytes:
                page.write_page(store, incomplete=incomplete)
            else:
                _write_in_child_process(store, incomplete)
        except Exception as error:
            if store.exists():  # the user may have cleared the output folder
                log.warning("cannot write the page of %s (%s); `msprobe-lite report` tries again", store, error)


def _write_in_child_process(store: Path, incomplete: str) -> None:
    command = [sys.executable, "-m", "msprobe_lite.report.html.page", str(store), incomplete]
    child = subprocess.run(command, cwd=_IMPORT_ROOT, capture_output=True, start_new_session=True)
    if child.returncode:
        raise OSError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed")
