"""One attachment, from `attach` to its last verdict."""

import operator
import os
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from torch import nn

from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.watcher import Watcher
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.session.announcing import announce_end
from msprobe_lite.session.children import follow_children
from msprobe_lite.session.port_binding import Port
from msprobe_lite.session.port_calls import PortCall
from msprobe_lite.session.sink import OutletSink
from msprobe_lite.util import interrupts


class Session:
    """What `attach` returns. It closes at the end of its `with` block, or else when the process exits."""

    def __init__(self, models: Sequence[nn.Module], options: AttachOptions, *, launched: bool = False) -> None:
        """A process that `msprobe-lite run` launched connects only if it computes, and leaves the table to it."""
        self._options, self._launched = options, launched
        self._final: Summary | None = None
        self._closing = False
        self._pid = os.getpid()
        self._sink = OutletSink(options, self.close)
        chosen = (options.steps, options.ranks, options.include, options.exclude)
        selection = Selection(options.sample == "all", *chosen, options.overhead, options.step_bytes)
        self._watcher = Watcher(models, selection, self._sink, self._report_progress, self._sink.send_values)
        if not launched:
            self._sink.connect()
        self._children = None if launched else follow_children()
        self._watcher.start(on_main_thread=launched)

    @property
    def summary(self) -> Summary:
        """The verdicts so far; after `close`, all of them."""
        if self._final is not None:
            return self._final
        self._watcher.poll()
        so_far = self._sink.outlet.summary if self._sink.outlet else Summary()
        return msgspec.structs.replace(so_far, tally=self._tally())

    def step(self, n: int | None = None) -> None:
        """Ends the current step, and turns step detection off. `n` numbers the step that begins."""
        if n is not None and not 0 <= operator.index(n) < 2**63:
            raise ValueError(f"a step number is a whole number from 0, not {n}")
        self._watcher.mark_step(None if n is None else operator.index(n))

    def close(self, timeout: float | None = None) -> None:
        """Stops watching, and waits for the verdicts. When it returns, the CSVs are complete.

        Without a `timeout`, in seconds, it waits for as long as verdicts keep coming. `summary.unanswered` counts the
        calls that got none.
        """
        if self._closing or os.getpid() != self._pid:
            return
        self._sink.limit_waits(timeout)
        self._watcher.stop()
        if self._sink.defers_close():
            return
        self._closing = True
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            for description in self._children.finish() if self._children else ():
                self._watcher.report_process(description)
            self._watcher.finish(timeout)
        finally:  # a failure of the device is the user's to see, and the verdicts so far are still collected
            self._collect_verdicts(deadline)

    def _collect_verdicts(self, deadline: float | None) -> None:
        outlet, tally = self._sink.release(), self._tally()
        if outlet is None:
            self._final = Summary(tally=tally)
            return
        try:
            outlet.finish(tally, None if deadline is None else deadline - time.monotonic())
        finally:  # after Ctrl-C too, the table shows the verdicts so far
            self._final = outlet.summary
            self._announce(outlet.summary, outlet.hello.rank)

    def _announce(self, summary: Summary, rank: int) -> None:
        if self._launched or not (summary.tally.sent or self._options.ranks is None or rank in self._options.ranks):
            return
        title = f"msprobe_lite, rank {rank}" if rank or "RANK" in os.environ else "msprobe_lite"
        with interrupts.suppress(OSError, ValueError):  # stderr may be closed by now
            announce_end(summary, title, recorded=self._options.record is not None)

    def _tally(self) -> Tally:
        # The sink's count is exact even if a signal handler has interrupted a send.
        return msgspec.structs.replace(self._watcher.tally(), sent=self._sink.sent)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_exception: object) -> None:
        self._watcher.stop(same_block_as_start=True)
        self.close()

    def _begin_port_call(self, port: Port, module: nn.Module | None, args: Any, kwargs: Any) -> PortCall | None:
        recorder = self._watcher.active_recorder()
        return PortCall.begin(recorder, self._options.policy, port, module, args, kwargs) if recorder else None

    def _abandon(self) -> None:
        """In a forked child, which must neither capture nor speak on its parent's connection."""
        self._watcher.stop()
        if outlet := self._sink.release():
            outlet.abandon()
        self._closing, self._final = True, Summary(tally=Tally())

    def _report_progress(self) -> None:
        if self._sink.outlet or self._options.ranks is None or current_rank() in self._options.ranks:
            self._sink.end_step(self._tally)
        if (outlet := self._sink.outlet) and outlet.is_asked:
            outlet.is_asked = False
            self._watcher.ask_for_a_step()
