"""Implements capture's `Sink` on top of a destination that is opened when it is first needed."""

import logging
import threading
from collections.abc import Callable, Mapping

from msprobe_lite.capture.context.frames import frames
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.client.destination import Destination
from msprobe_lite.client.factory import open_destination
from msprobe_lite.client.identity import new_hello
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.module_values import StepValues
from msprobe_lite.records.tally import Tally
from msprobe_lite.records.trace import TraceChunk
from msprobe_lite.session.exit_hooks import CloseAtExit
from msprobe_lite.session.host_checks import HostChecks
from msprobe_lite.session.process_log import report_unchecked
from msprobe_lite.util import interrupts
from msprobe_lite.util.affinity import remember_allowed_cpus

log = logging.getLogger(__name__)


class SessionSink:
    """Passes what capture sends on to `destination`, from any thread.

    It connects on `connect`, or else on first use. From then on, `close` is called when the process exits. If it cannot
    connect on first use, it warns once and discards everything.
    """

    def __init__(self, options: AttachOptions, close: Callable[[], None]) -> None:
        remember_allowed_cpus()
        self._options, self._at_exit = options, CloseAtExit(close)
        self._connect_lock = threading.RLock()
        self._host_checks = HostChecks(options.policy)
        self._may_connect = True
        self._hello: Hello | None = None
        self._released: Destination | None = None
        self.destination: Destination | None = None

    @property
    def suspects(self) -> Mapping[int, str]:
        """The signatures of calls that the server found wrong, each with the label of a wrong output."""
        return destination.suspects if (destination := self.destination) else {}

    @property
    def backlog(self) -> int:
        """How many calls have been sent, and have no verdict yet."""
        return destination.backlog if (destination := self.destination) else 0

    @property
    def sent(self) -> int:
        """The exact number of calls that were accepted for sending. It stays valid after `release`."""
        return destination.sent if (destination := self.destination or self._released) else 0

    def connect(self) -> None:
        """Open the destination now, and raise `MsprobeError` if that fails."""
        # After an interruption we retry as the same client, so that the server does not wait for the first attempt.
        self._hello = self._hello or new_hello(self._options.run, current_rank(), role=self._options.role)
        try:
            destination = open_destination(self._options, self._hello)
        except MsprobeError as error:
            if interruption := _signal_handlers_exception(error):
                raise interruption from None
            raise
        if self._may_connect:
            self._at_exit.register()
            self.destination = destination
        else:  # another thread has closed the session meanwhile
            destination.finish(Tally(), 0)

    def has_room(self, nbytes: int) -> bool:
        """Return whether a call of that size should be captured now. This waits only with `sample="all"`."""
        return (destination := self._connected()) is not None and destination.has_room(nbytes)

    def send(self, call: Call) -> None:
        """Queue a captured call."""
        if destination := self._connected(call.device.type):
            destination.send_call(self._host_checks.with_verdict(call))

    def send_values(self, values: StepValues | TraceChunk, numbers: bytes) -> None:
        """Queue the sampled values of one step, or a chunk of the trace."""
        if destination := self._connected():
            destination.send_values(values, numbers)

    def end_step(self, tally: Callable[[], Tally]) -> None:
        """Tell the destination that a step has ended. It calls `tally` only if it is time to send the counts."""
        if destination := self._connected():
            destination.end_step(tally)

    def limit_waits(self, timeout: float | None) -> None:
        """Apply the timeout of a `close` to all further waits, even if that close is deferred to the exit."""
        if timeout is not None and (destination := self.destination):
            destination.limit_waits(timeout)

    def is_interrupted(self) -> bool:
        """Return whether the caller is a signal handler that has interrupted a send. Closing must then wait."""
        return any(frame.f_code in _SENDING_METHODS for frame in frames())

    def release(self) -> Destination | None:
        """Stop sending, and return the destination, if any, for the caller to finish."""
        self._may_connect, self._released = False, self.destination or self._released
        destination, self.destination = self.destination, None
        self._at_exit.cancel()
        return destination

    def _connected(self, device_type: str = "cpu") -> Destination | None:
        """Return the destination, after connecting if this is the first use."""
        if self._may_connect and self.destination is None:
            with self._connect_lock:
                if self._may_connect and self.destination is None:
                    self._connect_or_warn()
        if destination := self.destination:
            self._at_exit.run_before_backend(device_type)
        return destination

    def _connect_or_warn(self) -> None:
        try:
            self.connect()
        except MsprobeError as error:
            self._may_connect = False
            log.warning("%s; this process is not checked", error)
            report_unchecked(str(error))


_SENDING_METHODS = {
    each.__code__ for each in (SessionSink.has_room, SessionSink.send, SessionSink.send_values, SessionSink.end_step)
}


def _signal_handlers_exception(error: BaseException) -> BaseException | None:
    """Return the exception from a user's signal handler that caused `error`, if one did.

    A handler's `TimeoutError` is an `OSError`, so code that opens files may have taken it for a bad folder.
    """
    cause: BaseException | None = error
    while cause and not interrupts.is_from_signal_handler(cause):
        cause = cause.__context__
    return cause
