"""Writes the page of each run that has ended, while the server goes on."""

import logging
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

log = logging.getLogger(__name__)

# A larger store gets a process, because a busy thread would slow every other through the interpreter's lock.
SMALL_STORE_BYTES = 2 << 20
_PATIENCE_SECONDS = 2.0


class Press:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "msprobe-pages")
        self._last: list[Future[None]] = []

    def order(self, store: Path, incomplete: str) -> None:
        self._last = [self._thread.submit(_write, store.absolute(), incomplete)]

    def close(self) -> None:
        """A client may be waiting for this. What takes longer is finished before the interpreter exits."""
        wait(self._last, _PATIENCE_SECONDS)
        self._thread.shutdown(wait=False)


def _write(store: Path, incomplete: str) -> None:
    try:
        if store.stat().st_size <= SMALL_STORE_BYTES:
            from msprobe_lite.report.page import write_page

            write_page(store, incomplete=incomplete)
            return
        command = [sys.executable, "-m", "msprobe_lite.report.page", str(store), incomplete]
        child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, start_new_session=True)
        if child.returncode:
            raise OSError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed")
    except Exception as error:
        if store.exists():  # users clear the output folder
            log.warning("cannot write the page of %s (%s); `msprobe-lite report` tries again", store, error)
