"""Feeds streams of frames from files to a `ServerCore`, along the same path as the bytes of a connection."""

import logging
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.codec.envelope import Bytes
from msprobe_lite.service.core import ServerCore
from msprobe_lite.service.events import Backpressure, ServerListener
from msprobe_lite.transport.server.stream import FrameStream
from msprobe_lite.util.text import escape_controls

log = logging.getLogger(__name__)


class InputStream(NamedTuple):
    """One client's frames, and the name of their file for messages."""

    name: str
    chunks: Iterator[Bytes]


class _Gate(ServerListener):
    """Holds the reader back while the core has paused anyone. It stays open once the core has given up."""

    def __init__(self) -> None:
        self.is_open, self._has_failed = threading.Event(), False
        self.is_open.set()

    def on_pause(self, backpressure: Backpressure) -> None:
        if (backpressure.everyone or backpressure.runs) and not self._has_failed:
            self.is_open.clear()
        else:
            self.is_open.set()

    def on_failure(self, reason: str) -> None:
        self._has_failed = True
        self.is_open.set()


def check_streams(core: ServerCore, streams: Iterable[InputStream]) -> None:
    """Feed the streams one after another, wait for every verdict, and end the runs.

    A stream that cannot be read to its end makes its run incomplete, or every run if its own is not known.

    Raises:
        MsprobeError: The verdicts cannot be stored.
    """
    gate = _Gate()
    core.events.subscribe(gate)
    outcomes = [(stream.name, *_feed(core, stream, gate)) for stream in streams]

    def record_problems() -> None:
        for name, own_run, problem in outcomes:
            for run in core.registry.open_runs:
                if own_run in (None, run):
                    # An empty problem withdraws the one that an earlier check of that file stored in a named run.
                    run.report.set_problem(escape_controls(f"file: {name}"), problem)

    core.loop.call(record_problems)
    core.finish("did not close its session, or its recording is cut short")
    if core.has_unstored_verdicts:
        raise MsprobeError(core.failure or "the verdicts cannot be stored; make room, or give another --out")


def _feed(core: ServerCore, source: InputStream, gate: _Gate) -> tuple[object, str]:
    """Feed one stream. Return its run, or None if that is not known, and what is wrong with the stream."""
    stream = FrameStream(core.new_receiver, lambda reply: None)
    while not (stream.refusal or core.failure):
        gate.is_open.wait()
        if (chunk := next(source.chunks, None)) is None:
            break
        core.loop.call(partial(stream.feed, chunk))
    core.loop.call(stream.close)
    if core.failure:
        raise MsprobeError(core.failure)
    problem = ""
    if stream.corrupt_frames:
        problem = f"{source.name} is damaged: {stream.corrupt_frames} of its records fail their MD5; copy it again"
    elif stream.refusal:
        problem = f"cannot read {source.name} to its end: {stream.refusal}"
    if problem:
        log.warning("%s", problem)
    return stream.receiver.group, problem
