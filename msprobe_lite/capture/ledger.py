"""Counts every call of a watched step, and hands those that were taken to the sink."""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from msprobe_lite.capture import devices
from msprobe_lite.records.call import Call
from msprobe_lite.records.origin import Device, Origin
from msprobe_lite.records.result import OutputResult, Result, Status

log = logging.getLogger(__name__)


class Sink(Protocol):
    @property
    def suspects(self) -> Mapping[int, str]:
        """The signatures of calls that were wrong, each with the label of a wrong output."""

    def has_room(self, nbytes: int) -> bool:
        """Waits only under `sample="all"`."""

    def send(self, call: Call) -> None:
        """From any thread."""


class Ledger:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        # These take no lock, being touched for every call: adding to an entry does not let another thread in.
        self.counts: defaultdict[str, int] = defaultdict(int)
        self.passed_over: defaultdict[str, int] = defaultdict(int)
        self.too_large: defaultdict[str, int] = defaultdict(int)
        # Sentences for the report. A problem makes the run incomplete, and a note does not.
        self.notes: set[str] = set()
        self.problems: set[str] = set()
        self._first_fault = threading.Lock()

    def fault(self, where: str, error: Exception) -> None:
        """Counts a fault of ours. An error from the user's signal handler or kernels is raised again."""
        if devices.must_reach_user(error):
            raise error
        self.counts["faults"] += 1
        if self._first_fault.acquire(blocking=False):
            message = "a fault in msprobe_lite (%s); training goes on, and further ones are only counted"
            log.warning(message, where, exc_info=error)

    def hold_back(self) -> None:
        self.counts["held back"] += 1
        if self.counts["held back"] == 1:
            log.warning("the server is slow or gone; less is sampled until it has caught up")

    def send(self, call: Call) -> None:
        try:
            self.sink.send(call)
        except Exception as error:
            self.fault(call.op, error)
            self.counts["dropped"] += 1
        else:
            self.counts["sent"] += 1

    def warn(self, op: str, origin: Origin, device: Device, label: str, message: str) -> None:
        """Of what a screen has found, where there are no inputs to judge."""
        outputs = (OutputResult(label, Status.WARNING, "finite", message),)
        self.send(Call(op, origin, device, verdict=Result(op, origin, Status.WARNING, message, outputs)))
