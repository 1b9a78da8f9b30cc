"""Runs the check of one process, from `attach` to its last verdict."""

import os
import time
from collections.abc import Sequence

from msgspec.structs import replace
from torch import nn

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.sources.replacement import ReplacementSource
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.session.child_processes import monitor_children
from msprobe_lite.session.messages import print_final_summary
from msprobe_lite.session.sink import SessionSink
from msprobe_lite.session.sources import default_sources, process_sources
from msprobe_lite.util import interrupts


class Attachment:
    """Connects a capture controller to a sink, starts them, and closes them in the right order.

    Users see it only through a `Session`.

    Args:
        models: Supply module names and step boundaries.
        options: The resolved options of `attach`.
        launched: Whether `msprobe-lite run` or the Ray hook attached. The process then connects only once it computes,
            and prints no table of its own.
        suspended: It checks nothing until the controller's `resume`, and leaves connecting to the caller.
    """

    def __init__(
        self, models: Sequence[nn.Module], options: AttachOptions, *, launched: bool = False, suspended: bool = False
    ) -> None:
        self.options, self.launched = options, launched
        self.is_closing = False
        # Whether the last step was a server's batch.
        self._serves = self._is_ending_batch = False
        # The debugger ends a batch's step later, in its own `step`.
        self._is_debugged = suspended
        self._final_summary: Summary | None = None
        self._pid = os.getpid()
        self.sink = SessionSink(options, self.close)
        selection = (options.steps, options.ranks, options.include, options.exclude)
        capture_options = CaptureOptions(options.sample == "all", *selection, options.overhead, options.step_bytes)
        self._replacement = ReplacementSource(options.replace) if options.replace else None
        self._sources = [*default_sources(options.policy), *filter(None, [self._replacement]), *process_sources]
        self.controller = CaptureController(
            models, capture_options, self.sink, self._on_step, self.sink.send_values, self._sources
        )
        if not (launched or suspended):
            self.sink.connect()
        self._children = None if launched or suspended else monitor_children()
        self.controller.start(on_main_thread=launched)
        if suspended:
            self.controller.suspend()

    @property
    def summary(self) -> Summary:
        """The server's latest summary, with this process's current counts."""
        if self._final_summary is not None:
            return self._final_summary
        self.controller.poll()
        destination = self.sink.destination
        return replace(destination.summary if destination else Summary(), tally=self._tally())

    def step(self, number: int | None = None) -> None:
        """End the current step, and begin the one with that number, or else the next one."""
        self.controller.mark_step(number)

    def end_batch(self) -> None:
        """End a server's batch. If it was checked in full, deliver it, since the worker may be killed at any time."""
        if self.controller.batch is not None:
            self._is_ending_batch = self._serves = True
            self.controller.end_batch()
            self._is_ending_batch = False
            if self.controller.has_unsent_full_step:
                self.rest()

    def rest(self, *, has_news: bool = False) -> None:
        """Send all that has been captured, with counts that are final if the process is killed before it goes on.

        With `has_news`, the counts are sent even if no call has been since the last time.
        """
        if self.is_closing:
            return
        is_full_step = self.controller.has_unsent_full_step
        if is_full_step or self.controller.has_unsent_calls:
            self.controller.finish()
        if destination := self.sink.destination:
            if has_news:
                destination.send_message(self._tally())
            destination.flush_idle(self._tally, may_be_killed_now=is_full_step or has_news)

    def close(self, timeout: float | None = None) -> None:
        """Stop capturing, send the calls that are still being copied, wait for the verdicts, and print the table."""
        if self.is_closing or os.getpid() != self._pid:
            return
        self.sink.limit_waits(timeout)
        self.controller.stop()
        if self.sink.is_interrupted():  # the close at exit does the rest
            return
        self.is_closing = True
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            for description in self._children.finish() if self._children else ():
                self.controller.report_unchecked_process(description)
            self.controller.finish(timeout)
        finally:  # a failure of the device must reach the user, but the verdicts so far are still collected
            self._collect_verdicts(deadline)

    def detach_after_fork(self) -> None:
        """Stop in a forked child, which must neither capture for its parent nor write to its parent's connection."""
        self.controller.stop()
        if destination := self.sink.release():
            destination.detach_after_fork()
        self.is_closing, self._final_summary = True, Summary()

    def _on_step(self) -> None:
        """Send the counts at the end of a step, and pass on a request from `msprobe-lite ask`."""
        self._serves &= self._is_ending_batch or self._is_debugged
        if self.sink.destination or self._is_selected(current_rank()):
            self.sink.end_step(self._tally)
        if (destination := self.sink.destination) and destination.step_requested:
            destination.step_requested = False
            self.controller.request_step()
        for source in self._sources:
            source.after_step()

    def _collect_verdicts(self, deadline: float | None) -> None:
        destination, tally = self.sink.release(), self._tally()
        if destination is None:
            self._final_summary = Summary(tally=tally)
            return
        try:
            destination.finish(tally, None if deadline is None else deadline - time.monotonic())
        finally:  # after Ctrl-C too, the table shows the verdicts so far
            self._final_summary = destination.summary
            self._print_summary(destination.summary, destination.hello.rank)

    def _print_summary(self, summary: Summary, rank: int) -> None:
        if self.launched or not (summary.tally.sent or self._is_selected(rank)):
            return
        title = f"msprobe_lite, rank {rank}" if rank or "RANK" in os.environ else "msprobe_lite"
        with interrupts.suppress(OSError, ValueError):  # stderr may be closed by now
            print_final_summary(summary, title, recorded=self.options.record is not None)

    def _is_selected(self, rank: int) -> bool:
        return self.options.ranks is None or rank in self.options.ranks

    def _tally(self) -> Tally:
        # The sink's count is exact even if a signal handler has interrupted a send.
        replaced = self._replacement.patterns() if self._replacement else {}
        return replace(self.controller.tally(), sent=self.sink.sent, serves=self._serves, replaced=replaced)
