"""Where a session's bodies go: over a link, or into a recording. Needs no torch."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from types import MappingProxyType

import msgspec

from msprobe_lite.config.errors import MsprobeError, require_writable
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.body import Bytes, FormatError
from msprobe_lite.records.messages import Goodbye, Hello, Message, News, decode_message, encode_message
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.records.values import Values, encode_values
from msprobe_lite.session.embedded import EmbeddedServer
from msprobe_lite.transport.client import Link
from msprobe_lite.transport.dialing import Address
from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.frames import Label
from msprobe_lite.transport.recording import SUFFIX, Recording
from msprobe_lite.transport.tls import client_context

log = logging.getLogger(__name__)

# With sample="all", how long training waits for a server that takes nothing, before calls are dropped.
PATIENCE_SECONDS = 600.0
# With sample="auto", nothing more is sampled while this many frames wait for their verdicts.
_MOST_UNJUDGED = 5000
# How long closing waits for a server that is gone, and for one that gives no further verdict.
GONE_SECONDS = 15.0
STALLED_SECONDS = 600.0
_TALLY_SECONDS = 2.0
# With sample="all", how long the end of a step waits for its verdicts.
_CATCH_UP_SECONDS = 2.0
# With sample="auto", how long a process that comes to rest waits for the server to have its last frames.
_REST_SECONDS = 0.25

Encode = Callable[[int], Sequence[Bytes]]


class Outlet:
    """Numbers the bodies of one client. Its subclasses deliver them."""

    summary = Summary()
    suspects: Mapping[int, str] = MappingProxyType({})
    # Whether an operator has asked for a checked step. Whoever acts on that resets it.
    is_asked = False

    def __init__(self, hello: Hello, deliver: Callable[[Label, Sequence[Bytes]], None]) -> None:
        self.hello, self._deliver = hello, deliver
        self._lock = threading.Lock()
        self._sequence, self._messages, self._tally_at = 0, 0, 0.0
        self._rested_at, self._values = -1, 0

    def has_room(self, nbytes: int) -> bool:
        return True

    def send(self, encode: Encode, rank: int, step: int) -> None:
        with self._lock:
            self._deliver(Label(self._sequence + 1, rank, step), encode(self._sequence + 1))
            self._sequence += 1

    def send_values(self, values: Values, numbers: bytes) -> None:
        self.send(lambda sequence: [encode_values(values, numbers, sequence)], values.rank, values.step)
        self._values += 1

    def tell(self, message: Message) -> None:
        self._messages += 1
        self.send(lambda sequence: [encode_message(message, sequence)], self.hello.rank, 0)

    def end_step(self, tally: Callable[[], Tally]) -> None:
        """Now and then sends the counts, so that those of a process that is killed are nearly right."""
        if time.monotonic() - self._tally_at > _TALLY_SECONDS:
            self._tally_at = time.monotonic()
            self.tell(tally())

    def rest(self, tally: Callable[[], Tally]) -> bool:
        """For an idle process that may be ended without warning. Returns whether the server had yet to be told."""
        if is_news := self._sequence != self._rested_at:
            self.tell(msgspec.structs.replace(tally(), at_rest=True))
            self._rested_at = self._sequence
        return is_news

    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        raise NotImplementedError

    def abandon(self) -> None:
        """For a forked child: lets go of what belongs to the parent."""


class RecordingOutlet(Outlet):
    def __init__(self, directory: Path, hello: Hello) -> None:
        require_writable(directory, "record")
        name = f"calls_{datetime.now():%Y%m%d%H%M%S}_rank{hello.rank}_{hello.client[:8]}{SUFFIX}"
        self._recording = Recording(directory / name, encode_message(hello))
        super().__init__(hello, self._recording.send)

    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        try:
            self.tell(Goodbye(tally))
        except OSError as error:
            log.warning("the recording lacks its last record: %s", error)
        self._recording.close()
        return Summary(tally=tally, files=(os.fspath(self._recording.path),), incomplete="recorded, not yet checked")

    def abandon(self) -> None:
        self._recording.close()


class LiveOutlet(Outlet):
    def __init__(self, options: AttachOptions, hello: Hello, announces: bool) -> None:
        self._announces = announces
        self._final, self._progress_at = threading.Event(), time.monotonic()
        self._offered_ctrl_c, self._asked = False, 0
        self._embedded = None if options.server else EmbeddedServer(options)
        self._keeps_in_step, self._told, self._news = options.sample == "all", 0, threading.Condition()
        try:
            self.address = self._embedded.address if self._embedded else Address.parse(str(options.server))
            tls = client_context(options.tls) if options.tls and options.server else None
            # A scheduler restarts a named job by itself, and that must not depend on us.
            patient = bool(options.run and options.server)
            self._link = Link(self.address, tls, lambda start: _greeting(hello, start), self._on_note, patient=patient)
        except LinkError as error:
            if self._embedded:
                self._embedded.release()
            raise MsprobeError(str(error)) from None
        super().__init__(hello, self._link.send)

    def has_room(self, nbytes: int) -> bool:
        if self._keeps_in_step:
            return self._link.has_room(nbytes, PATIENCE_SECONDS)
        unjudged = self._sequence - self._messages - self._values - self.summary.checked - self.summary.skipped
        # A job that has started without its server keeps its first step for it.
        is_down = self._link.down_since is not None and (self._link.was_up or self._messages > 0)
        return not is_down and unjudged < _MOST_UNJUDGED and self._link.has_room(nbytes, 0)

    def end_step(self, tally: Callable[[], Tally]) -> None:
        """Waiting lets the very next step rerun what was wrong in this one."""
        if not self._keeps_in_step or self._link.down_since is not None or self._link.idle_for(_CATCH_UP_SECONDS):
            super().end_step(tally)
        elif (counts := tally()).sent > self._told:
            self._told = counts.sent
            self.tell(counts)
            with self._news:
                self._news.wait_for(lambda: self.summary.tally.sent >= counts.sent, _CATCH_UP_SECONDS)

    def rest(self, tally: Callable[[], Tally]) -> bool:
        seconds = _CATCH_UP_SECONDS if self._keeps_in_step else _REST_SECONDS
        if (is_news := super().rest(tally)) and self._link.down_since is None and not self._link.idle_for(seconds):
            self._link.wait_for_answers(seconds)
        return is_news

    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        self._announces, self._progress_at = False, time.monotonic()
        try:
            self.tell(Goodbye(tally))
            problem = self._wait_for_verdicts(timeout)
        except KeyboardInterrupt:
            if not self._offered_ctrl_c:
                raise
            problem = "Ctrl-C ended the wait for the last verdicts"
        finally:
            self._link.close()
            if self._embedded:
                self._embedded.release()
        return msgspec.structs.replace(self.summary, tally=tally, incomplete=problem) if problem else self.summary

    def abandon(self) -> None:
        self._link.abandon()
        if self._embedded:
            self._embedded.abandon()

    def _wait_for_verdicts(self, timeout: float | None) -> str:
        started = time.monotonic()
        while not self._final.wait(0.05):
            now, down_since = time.monotonic(), self._link.down_since
            if timeout is not None and now - started > timeout:
                return "the time to wait for the last verdicts ran out"
            if down_since is not None and now - down_since > GONE_SECONDS:
                return f"the server at {self.address} is gone"
            if min(now - self._progress_at, self._link.idle_seconds) > STALLED_SECONDS:
                return f"the server at {self.address} gave no verdict for {STALLED_SECONDS:.0f} s"
            if not self._offered_ctrl_c and now - started > 10:
                self._offered_ctrl_c = True
                log.warning("waiting for the last verdicts from %s; Ctrl-C stops waiting", self.address)
        return ""

    def _on_note(self, payload: bytes) -> None:
        try:
            news = decode_message(payload)
        except FormatError:
            return  # a newer server may have more to say
        if not isinstance(news, News):
            return
        known, self._progress_at = self.summary.wrong_operators, time.monotonic()
        with self._news:
            self.suspects, self.summary = {**self.suspects, **news.suspects}, news.summary
            self._news.notify_all()
        self.is_asked, self._asked = self.is_asked or news.asked > self._asked, news.asked
        if news.final:
            self._final.set()
        for finding in news.summary.findings if self._announces else ():
            if finding.status == "error" and finding.operator not in known:
                where = f" in {finding.module}" if finding.module else ""
                log.warning("%s is wrong%s, at step %d: %s", finding.operator, where, finding.step, finding.message)


def _greeting(hello: Hello, resume_from: int) -> bytes:
    return encode_message(msgspec.structs.replace(hello, resume_from=resume_from))


def open_outlet(options: AttachOptions, hello: Hello, *, announces: bool = True) -> Outlet:
    return RecordingOutlet(options.record, hello) if options.record else LiveOutlet(options, hello, announces)
