"""Counts every call of a checked step, and hands the captured ones to the sink."""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from typing import Protocol

from msprobe_lite.capture import devices
from msprobe_lite.records.call import Call
from msprobe_lite.records.metadata import DeviceInfo, Origin
from msprobe_lite.records.result import OutputResult, Result, Status

log = logging.getLogger(__name__)


class Sink(Protocol):
    """Takes captured calls to a server or a recording."""

    @property
    def suspects(self) -> Mapping[int, str]:
        """The signature keys of the calls that were wrong, each with the label of a wrong output."""

    @property
    def backlog(self) -> int:
        """How many calls have been sent, and have no verdict yet."""

    def has_room(self, nbytes: int) -> bool:
        """Return whether this many more bytes can be sent. Only under `sample="all"` does it wait for room."""

    def send(self, call: Call) -> None:
        """Send a call. Any thread may call this."""


class PassedOver(str, Enum):
    """The reason why a call needs no check. The values are stored in `Tally.passed_over`."""

    NO_ARITHMETIC = "no arithmetic"
    VIEW = "views"
    NO_DATA = "no data"
    GRAPH_CAPTURE = "graph capture"
    ON_HOST = "on the host"


class CaptureStats:
    """Counts what became of each call, and sends calls so that none is lost without being counted.

    The counters have no lock, because they change for every call. The GIL is not released during `+=` on an int.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.sent = self.not_sampled = 0
        # Calls that should have been sent, but were not.
        self.dropped = 0
        self.internal_errors = 0
        # Calls and steps that were left out because the server had no room.
        self.throttled = 0
        self.passed_over: defaultdict[PassedOver, int] = defaultdict(int)
        # By the operator's name in reports.
        self.too_large: defaultdict[str, int] = defaultdict(int)
        self.notes: set[str] = set()
        self.problems: set[str] = set()
        self._first_error = threading.Lock()

    def internal_error(self, where: str, error: Exception) -> None:
        """Count an exception in our own code, and log the first one.

        Raises:
            Exception: The same error, if it came from the user's signal handler or from a failed device.
        """
        if devices.must_reach_user(error):
            raise error
        self.internal_errors += 1
        if self._first_error.acquire(blocking=False):
            message = "a fault in msprobe_lite (%s); training goes on, and further ones are only counted"
            log.warning(message, where, exc_info=error)

    def note_throttled(self) -> None:
        """Count a call or a step that was left out because the server had no room, and log the first one."""
        self.throttled += 1
        if self.throttled == 1:
            log.warning("the server is slow or gone; less is sampled until it has caught up")

    def add_note(self, text: str) -> None:
        """Add a sentence to the report that does not change the run's outcome."""
        self.notes.add(text)

    def add_problem(self, text: str) -> None:
        """Add a sentence to the report that makes the run incomplete."""
        self.problems.add(text)

    def send(self, call: Call) -> None:
        """Send a call, and count it as sent or dropped. Any thread may call this."""
        try:
            self._sink.send(call)
        except Exception as error:
            self.internal_error(call.op, error)
            self.dropped += 1
        else:
            self.sent += 1

    def send_warning(
        self, op: str, origin: Origin, device: DeviceInfo, label: str, message: str, *, was_unsampled: bool = False
    ) -> None:
        """Send a Warning about a non-finite value, with no tensors.

        With `was_unsampled`, the call has been counted as not sampled, and now counts as sent instead.
        """
        outputs = (OutputResult(label, Status.WARNING, "finite", message),)
        self.send(Call(op, origin, device, verdict=Result(op, origin, Status.WARNING, message, outputs)))
        self.not_sampled -= was_unsampled
