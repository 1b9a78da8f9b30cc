"""One attachment, from `attach` to its last verdict."""

import atexit
import contextlib
import logging
import multiprocessing.util
import operator
import os
import threading
from collections.abc import Mapping, Sequence

import msgspec
from torch import nn

from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.sampling import Selection
from msprobe_lite.capture.watcher import Watcher
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.session.announcing import announce_end
from msprobe_lite.session.identity import new_hello
from msprobe_lite.session.outlets import Outlet, open_outlet

log = logging.getLogger(__name__)


class _Sink:
    """Connects when asked to, or else when the first call comes."""

    def __init__(self, session: "Session", options: AttachOptions) -> None:
        self._session, self._options = session, options
        self._lock = threading.Lock()
        self._failed = False
        self.outlet: Outlet | None = None

    @property
    def suspects(self) -> Mapping[int, str]:
        return self.outlet.suspects if self.outlet else {}

    def connect(self) -> None:
        self.outlet = open_outlet(self._options, new_hello(self._options.run, current_rank()))
        atexit.register(self._session.close)
        # A child of multiprocessing ends without running atexit.
        self.finalizer = multiprocessing.util.Finalize(None, self._session.close, exitpriority=100)

    def has_room(self, nbytes: int) -> bool:
        with self._lock:
            if self.outlet is None and not self._failed:
                try:
                    self.connect()
                except MsprobeError as error:
                    self._failed = True
                    log.warning("%s; this process goes unchecked", error)
        return self.outlet is not None and self.outlet.has_room(nbytes)

    def send(self, call: Call) -> None:
        assert self.outlet is not None
        self.outlet.send(lambda sequence: encode_call(call, sequence), call.origin.rank, call.origin.step)


class Session:
    """What `attach` returns. It closes at the end of its `with` block, or else when the process exits."""

    def __init__(self, models: Sequence[nn.Module], options: AttachOptions, *, launched: bool = False) -> None:
        """A process that `msprobe-lite run` launched connects only if it computes, and leaves the table to it."""
        self._options, self._launched = options, launched
        self._final: Summary | None = None
        self._closing = False
        self._pid = os.getpid()
        self._sink = _Sink(self, options)
        selection = Selection(options.sample == "all", options.steps, options.ranks, options.include, options.exclude)
        self._watcher = Watcher(models, selection, self._sink, self._report_progress)
        if not launched:
            self._sink.connect()
        self._watcher.start()

    @property
    def summary(self) -> Summary:
        """The verdicts so far; after `close`, all of them."""
        if self._final is not None:
            return self._final
        so_far = self._sink.outlet.summary if self._sink.outlet else Summary()
        return msgspec.structs.replace(so_far, tally=self._watcher.tally())

    def step(self, n: int | None = None) -> None:
        """Ends the current step, and turns step detection off. `n` numbers the step that begins."""
        if n is not None and not 0 <= operator.index(n) < 2**63:
            raise ValueError(f"a step number is a whole number from 0, not {n}")
        self._watcher.mark_step(None if n is None else operator.index(n))

    def close(self) -> None:
        """Stops watching, and waits for the verdicts. When it returns, the CSVs are complete."""
        if self._closing or os.getpid() != self._pid:
            return
        self._closing = True
        self._watcher.stop()
        outlet, tally = self._sink.outlet, self._watcher.tally()
        if outlet is None:
            self._final = Summary(tally=tally)
            return
        atexit.unregister(self.close)
        self._sink.finalizer.cancel()
        self._final = outlet.finish(tally)
        rank = outlet.hello.rank
        if not self._launched and (tally.sent or self._options.ranks is None or rank in self._options.ranks):
            title = f"msprobe_lite, rank {rank}" if rank or "RANK" in os.environ else "msprobe_lite"
            with contextlib.suppress(OSError, ValueError):  # stderr may be closed by now
                announce_end(self._final, title, recorded=self._options.record is not None)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_exception: object) -> None:
        self._watcher.stop(same_block_as_start=True)
        self.close()

    def _abandon(self) -> None:
        """In a forked child, which must neither capture nor speak on its parent's connection."""
        self._watcher.stop()
        if not self._closing and self._sink.outlet:
            self._sink.outlet.abandon()
        self._closing, self._final = True, Summary(tally=Tally())

    def _report_progress(self) -> None:
        if self._sink.outlet:
            self._sink.outlet.end_step(self._watcher.tally)
