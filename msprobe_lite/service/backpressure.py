"""Decides which clients must wait, and when an unwritable output folder makes the server give up."""

import errno
import logging
import time
from collections.abc import Callable
from pathlib import Path

from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.service.events import Backpressure, ServerEvents
from msprobe_lite.service.workers.scheduler import Scheduler

log = logging.getLogger(__name__)

# Free disk space does not end these errors.
_UNUSABLE_FOLDER = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST}
GIVE_UP_SECONDS = 10.0


class BackpressureMonitor:
    """Watches the spool and the disk, and sends the `pause` and `failure` events.

    Args:
        out: The output folder, for messages.
        spool: Tells whether it is full, and whether its disk can be written.
        scheduler: Tells which runs have most of the waiting work.
        events: Is told of each change.
        waits_for_room: Whether a full disk is waited out. Any other error ends the server after `GIVE_UP_SECONDS`.
        clock: Returns the time in seconds.
    """

    def __init__(
        self,
        out: Path,
        spool: Spool,
        scheduler: Scheduler,
        events: ServerEvents,
        *,
        waits_for_room: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._out, self._spool, self._scheduler, self._events = out, spool, scheduler, events
        self._waits_for_room, self._clock = waits_for_room, clock
        self._state = Backpressure()
        self._unusable_since: float | None = None
        # Why the server has given up, if it has.
        self.failure = ""

    def update(self, report_error: OSError | None) -> None:
        """Work out who must wait now, given the error from writing the reports, and announce any change."""
        error = report_error or self._spool.disk_error
        self._give_up_if_lasting(error)
        disk_problem = ""
        if error:
            until = "it can be written" if error.errno in _UNUSABLE_FOLDER else "there is room"
            disk_problem = f"{self._describe(error)}; no calls are taken until {until}"
        # With nothing queued, only a frame that has yet to arrive can empty the spool.
        everyone = error is not None or (self._spool.is_overfull and self._scheduler.queued > 0)
        runs = self._scheduler.runs_over_share() if self._spool.is_full else frozenset()
        state = Backpressure(everyone, runs, disk_problem)
        if bool(disk_problem) != bool(self._state.disk_problem):
            log.warning("%s", disk_problem or f"{self._out} can be written again; calls are taken")
        if state != self._state:
            self._state = state
            self._events.pause(state)

    def _give_up_if_lasting(self, error: OSError | None) -> None:
        if error is None or (self._waits_for_room and error.errno not in _UNUSABLE_FOLDER):
            self._unusable_since = None
        elif self._unusable_since is None:
            self._unusable_since = self._clock()
        elif self._clock() - self._unusable_since > GIVE_UP_SECONDS and not self.failure:
            self.failure = f"{self._describe(error)}; give --out a folder that can be written, and start again"
            self._events.failure(self.failure)

    def _describe(self, error: OSError) -> str:
        cause = "it is not a folder" if error.errno in (errno.EEXIST, errno.ENOTDIR) else error.strerror or str(error)
        return f"cannot write to {self._out}: {cause.lower()}"
