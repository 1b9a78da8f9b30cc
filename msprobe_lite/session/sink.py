"""Joins the capture layer to an outlet."""

import logging
import sys
import threading
from collections.abc import Callable, Mapping
from traceback import walk_stack

from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.summary import Tally
from msprobe_lite.records.values import Values
from msprobe_lite.session.exiting import CloseAtExit
from msprobe_lite.session.identity import new_hello
from msprobe_lite.session.outlets import Outlet, open_outlet
from msprobe_lite.session.process_log import note_unchecked
from msprobe_lite.util import interrupts
from msprobe_lite.util.affinity import remember_allowed_cpus

log = logging.getLogger(__name__)


class OutletSink:
    """Connects when asked to, or else when it is first needed. From then on `close` is called at exit."""

    def __init__(self, options: AttachOptions, close: Callable[[], None]) -> None:
        remember_allowed_cpus()
        self._options, self._at_exit = options, CloseAtExit(close)
        self._connecting = threading.RLock()
        self._may_connect = True
        self._hello: Hello | None = None
        self._released: Outlet | None = None
        self.outlet: Outlet | None = None

    @property
    def suspects(self) -> Mapping[int, str]:
        return outlet.suspects if (outlet := self.outlet) else {}

    @property
    def sent(self) -> int:
        """The exact number of calls that `send` has taken, including any that it then left with an exception."""
        return outlet.sent if (outlet := self.outlet or self._released) else 0

    def connect(self) -> None:
        # After an interruption the same client tries again, so the server does not wait for the first.
        self._hello = self._hello or new_hello(self._options.run, current_rank(), role=self._options.role)
        try:
            outlet = open_outlet(self._options, self._hello)
        except MsprobeError as error:
            cause: BaseException | None = error
            while cause and not interrupts.is_users(cause):  # a handler's TimeoutError passes for a file's OSError
                cause = cause.__context__
            if cause:
                raise cause from None
            raise
        if self._may_connect:
            self._at_exit.register()
            self.outlet = outlet
        else:  # another thread has closed the session meanwhile
            outlet.finish(Tally(), 0)

    def has_room(self, nbytes: int) -> bool:
        return (outlet := self._connected()) is not None and outlet.has_room(nbytes)

    def send(self, call: Call) -> None:
        if outlet := self._connected(call.device.type):
            outlet.send(lambda sequence: encode_call(call, sequence), call.origin.rank, call.origin.step)

    def send_values(self, values: Values, numbers: bytes) -> None:
        if outlet := self._connected():
            outlet.send_values(values, numbers)

    def end_step(self, tally: Callable[[], Tally]) -> None:
        if outlet := self._connected():
            outlet.end_step(tally)

    def limit_waits(self, timeout: float | None) -> None:
        """Call this first in `close`. The timeout also holds for a close that is deferred to the exit."""
        if timeout is not None and (outlet := self.outlet):
            outlet.limit_waits(timeout)

    def defers_close(self) -> bool:
        """Whether a signal handler has interrupted a method of this sink. The close at exit then does the rest."""
        return any(frame.f_code in _SENDING for frame, _ in walk_stack(sys._getframe()))

    def release(self) -> Outlet | None:
        self._may_connect, self._released = False, self.outlet or self._released
        outlet, self.outlet = self.outlet, None
        self._at_exit.cancel()
        return outlet

    def _connected(self, device_type: str = "cpu") -> Outlet | None:
        if self._may_connect and self.outlet is None:
            with self._connecting:
                if self._may_connect and self.outlet is None:
                    self._connect_or_warn()
        if outlet := self.outlet:
            self._at_exit.stay_ahead(device_type)
        return outlet

    def _connect_or_warn(self) -> None:
        try:
            self.connect()
        except MsprobeError as error:
            self._may_connect = False
            log.warning("%s; this process goes unchecked", error)
            note_unchecked(str(error))


_SENDING = {
    each.__code__ for each in (OutletSink.has_room, OutletSink.send, OutletSink.send_values, OutletSink.end_step)
}
