"""Joins the capture layer to an outlet."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping

from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.summary import Tally
from msprobe_lite.session.identity import new_hello
from msprobe_lite.session.outlets import Outlet, open_outlet

log = logging.getLogger(__name__)


class OutletSink:
    """Connects when asked to, or else when it is first needed. From then on `close` is called at exit."""

    def __init__(self, options: AttachOptions, close: Callable[[], None]) -> None:
        self._options, self._close = options, close
        self._lock = threading.Lock()
        self._users: set[int] = set()
        self._may_connect = True
        self.outlet: Outlet | None = None

    @property
    def suspects(self) -> Mapping[int, str]:
        return self.outlet.suspects if self.outlet else {}

    def connect(self) -> None:
        self._may_connect = False
        self.outlet = open_outlet(self._options, new_hello(self._options.run, current_rank(), role=self._options.role))
        atexit.register(self._close)
        self._finalizer = _close_when_a_child_ends(self._close)

    def has_room(self, nbytes: int) -> bool:
        with self._in_use() as outlet:
            return outlet is not None and outlet.has_room(nbytes)

    def send(self, call: Call) -> None:
        with self._in_use() as outlet:
            if outlet:
                outlet.send(lambda sequence: encode_call(call, sequence), call.origin.rank, call.origin.step)

    def end_step(self, tally: Callable[[], Tally]) -> None:
        with self._in_use() as outlet:
            if outlet:
                outlet.end_step(tally)

    def defers_close(self) -> bool:
        """A signal handler that has interrupted us cannot use the outlet. The close at exit then does the rest."""
        return threading.get_ident() in self._users

    def release(self) -> Outlet | None:
        outlet, self.outlet, self._may_connect = self.outlet, None, False
        if outlet:
            atexit.unregister(self._close)
            self._finalizer.cancel()
        return outlet

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[Outlet | None]:
        self._users.add(threading.get_ident())
        try:
            with self._lock:
                if self._may_connect:
                    self._connect_or_warn()
            yield self.outlet
        finally:
            self._users.discard(threading.get_ident())

    def _connect_or_warn(self) -> None:
        try:
            self.connect()
        except MsprobeError as error:
            log.warning("%s; this process goes unchecked", error)


def _close_when_a_child_ends(close: Callable[[], None]) -> multiprocessing.util.Finalize:
    """A child of multiprocessing ends without running atexit, and a pool ends its idle workers with SIGTERM."""

    def close_and_end(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        close()
        os.kill(os.getpid(), number)

    def close_on_the_way_out() -> None:
        # The pool's signal follows its request to leave, and must not cut this close short.
        if signal.getsignal(signal.SIGTERM) is close_and_end:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        close()

    # Outside a pool, a handler could keep a stuck process alive.
    in_pool = "PoolWorker" in multiprocessing.current_process().name
    on_main_thread = threading.current_thread() is threading.main_thread()
    if in_pool and on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, close_and_end)
    return multiprocessing.util.Finalize(None, close_on_the_way_out, exitpriority=100)
