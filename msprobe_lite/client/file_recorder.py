"""Writes a client's calls to a recording, which `msprobe-lite check` checks later."""

import logging
import os
from datetime import datetime
from pathlib import Path

from msprobe_lite.client.destination import Destination
from msprobe_lite.errors import require_writable
from msprobe_lite.records.codec.control import Goodbye, Hello, encode_message
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.transport.recording import SUFFIX, Recording
from msprobe_lite.util import interrupts

log = logging.getLogger(__name__)


class FileRecorder(Destination):
    """A destination that writes one new file in `directory`, and gets no verdicts."""

    def __init__(self, directory: Path, hello: Hello) -> None:
        require_writable(directory, "record")
        name = f"calls_{datetime.now():%Y%m%d%H%M%S}_rank{hello.rank}_{hello.client[:8]}{SUFFIX}"
        self._recording = Recording(directory / name, encode_message(hello))
        super().__init__(hello, self._recording)

    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        """Write the goodbye, close the file, and return an incomplete summary that names it."""
        files = (os.fspath(self._recording.path),)
        self.summary = Summary(tally=tally, files=files, incomplete="recorded, not yet checked")
        try:
            self.send_message(Goodbye(tally))
            self._recording.flush()
        except OSError as error:
            if interrupts.is_from_signal_handler(error):  # such as a TimeoutError
                raise
            log.warning("the end of the recording could not be written: %s", error)
        finally:
            self._recording.close()
        return self.summary

    def detach_after_fork(self) -> None:
        """Close this process's descriptor of the parent's recording."""
        self._recording.close()
