"""Where a session's bodies go: over a link, or into a recording. Needs no torch."""

import logging
import math
import os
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
from msprobe_lite.transport.client import Link, wait_for
from msprobe_lite.transport.dialing import Address
from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.frames import Label
from msprobe_lite.transport.outbox import Outbox
from msprobe_lite.transport.recording import SUFFIX, Recording
from msprobe_lite.transport.tls import client_context

log = logging.getLogger(__name__)

# With sample="all", how long training waits for a server that takes nothing, before calls are dropped.
PATIENCE_SECONDS = 600.0
# With sample="auto", nothing more is sampled while this many frames wait for their verdicts.
_MOST_UNJUDGED = 5000
# How long closing waits for a server that is gone or refuses its frames, and for one that gives no further verdict.
GONE_SECONDS = 15.0
STALLED_SECONDS = 600.0
_TALLY_SECONDS = 2.0
# With sample="all", how long the end of a step waits for its verdicts.
_CATCH_UP_SECONDS = 2.0
# With sample="auto", how long a process that comes to rest waits for the server to have its last frames.
_REST_SECONDS = 0.25
# Even `close(timeout=0)` gives the goodbye this long to leave.
_LEAST_CLOSE_SECONDS = 0.05
_LOST = "the server lost earlier verdicts of this run when it was restarted; run the job again"

Encode = Callable[[int], Sequence[Bytes]]


class Outlet:
    """Numbers the bodies of one client. Its subclasses deliver them.

    Any thread may use it, and a signal handler may raise an exception at any point: a body is sent whole or not at all.
    """

    summary = Summary()
    suspects: Mapping[int, str] = MappingProxyType({})
    # Whether an operator has asked for a checked step. Whoever acts on that resets it.
    is_asked = False

    def __init__(self, hello: Hello, outbox: Outbox) -> None:
        self.hello, self._outbox, self._deliver = hello, outbox, outbox.send
        self._tally_at, self._rested_at = 0.0, -1

    @property
    def sent(self) -> int:
        """The exact number of calls that `send` has taken, including any that it then left with an exception."""
        return self._outbox.last.total_calls

    def has_room(self, nbytes: int) -> bool:
        return True

    def limit_waits(self, timeout: float) -> None:
        """A close with that timeout has begun."""

    def send(self, encode: Encode, rank: int, step: int, is_call: bool = True) -> None:
        is_taken = False
        while not is_taken:  # another thread may take the number while the body is encoded
            sequence = self._outbox.last.label.sequence + 1
            is_taken = self._deliver(Label(sequence, rank, step), encode(sequence), is_call)

    def send_values(self, values: Values, numbers: bytes) -> None:
        self.send(lambda sequence: [encode_values(values, numbers, sequence)], values.rank, values.step, is_call=False)

    def tell(self, message: Message) -> None:
        self.send(lambda sequence: [encode_message(message, sequence)], self.hello.rank, 0, is_call=False)

    def end_step(self, tally: Callable[[], Tally]) -> None:
        """Now and then sends the counts, so that those of a process that is killed are nearly right."""
        if time.monotonic() - self._tally_at > _TALLY_SECONDS:
            self._tally_at = time.monotonic()
            self.tell(tally())

    def rest(self, tally: Callable[[], Tally]) -> bool:
        """For an idle process that may be ended without warning. Returns whether the server had yet to be told."""
        if is_news := self._outbox.last.label.sequence != self._rested_at:
            self.tell(msgspec.structs.replace(tally(), at_rest=True))
            self._rested_at = self._outbox.last.label.sequence
        return is_news

    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        """Says goodbye and returns the final summary. That is also in `summary`, even if the wait is interrupted."""
        raise NotImplementedError

    def abandon(self) -> None:
        """For a forked child: lets go of what belongs to the parent."""


class RecordingOutlet(Outlet):
    def __init__(self, directory: Path, hello: Hello) -> None:
        require_writable(directory, "record")
        name = f"calls_{datetime.now():%Y%m%d%H%M%S}_rank{hello.rank}_{hello.client[:8]}{SUFFIX}"
        self._recording = Recording(directory / name, encode_message(hello))
        super().__init__(hello, self._recording)

    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        files = (os.fspath(self._recording.path),)
        self.summary = Summary(tally=tally, files=files, incomplete="recorded, not yet checked")
        try:
            self.tell(Goodbye(tally))
            self._recording.flush()
        except OSError as error:
            if error.errno is None:  # from a signal handler, such as a TimeoutError
                raise
            log.warning("the recording lacks its last records: %s", error)
        finally:
            self._recording.close()
        return self.summary

    def abandon(self) -> None:
        self._recording.close()


class LiveOutlet(Outlet):
    def __init__(self, options: AttachOptions, hello: Hello, announces: bool) -> None:
        self.hello, self._announces, self._keeps_in_step = hello, announces, options.sample == "all"
        self._progress_at = time.monotonic()
        self._is_final = self._has_lost_verdicts = False
        self._asked = self._told = 0
        self._timeout = math.inf
        self._embedded = None if options.server else EmbeddedServer(options)
        try:
            self.address = self._embedded.address if self._embedded else Address.parse(str(options.server))
            tls = client_context(options.tls) if options.tls and not self.address.is_local else None
            # A scheduler restarts a named job by itself, and that must not depend on us.
            patient = bool(options.run and options.server)
            self._link = Link(self.address, tls, lambda start: _greeting(hello, start), self._on_note, patient=patient)
        except BaseException as error:
            if self._embedded:
                self._embedded.release()
            if isinstance(error, LinkError):
                raise MsprobeError(str(error)) from None
            raise
        super().__init__(hello, self._link)

    def has_room(self, nbytes: int) -> bool:
        if self._link.has_ended:
            return False
        if self._keeps_in_step:
            return self._link.has_room(nbytes, PATIENCE_SECONDS)
        unjudged = self.sent - self.summary.checked - self.summary.skipped
        # A job that has started without its server keeps its first step for it.
        is_down = self._link.down_since is not None and (self._link.was_up or self._tally_at > 0)
        return not is_down and unjudged < _MOST_UNJUDGED and self._link.has_room(nbytes, 0)

    def limit_waits(self, timeout: float) -> None:
        self._timeout, self._link.deadline = timeout, time.monotonic() + timeout

    def end_step(self, tally: Callable[[], Tally]) -> None:
        """Waiting lets the very next step rerun what was wrong in this one."""
        if not self._keeps_in_step or self._link.down_since is not None or self._link.idle_for(_CATCH_UP_SECONDS):
            super().end_step(tally)
        elif (counts := tally()).sent > self._told:
            self.tell(counts)
            self._told = counts.sent
            wait_for(lambda: self.summary.tally.sent >= counts.sent or self._link.has_ended, _CATCH_UP_SECONDS)

    def rest(self, tally: Callable[[], Tally]) -> bool:
        seconds = _CATCH_UP_SECONDS if self._keeps_in_step else _REST_SECONDS
        if (is_news := super().rest(tally)) and self._link.down_since is None and not self._link.idle_for(seconds):
            self._link.wait_for_answers(seconds)
        return is_news

    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        self._announces, self._progress_at = False, time.monotonic()
        deadline = self._progress_at + max(self._timeout if timeout is None else timeout, _LEAST_CLOSE_SECONDS)
        if self._has_lost_verdicts:
            tally = msgspec.structs.replace(tally, problems=(*tally.problems, _LOST))
        problem = "the wait for the last verdicts was interrupted"
        try:
            self.tell(Goodbye(tally))
            self._link.begin_closing()
            problem = self._wait_for_verdicts(deadline)
        finally:
            problem = problem or (_LOST if self._has_lost_verdicts and _LOST not in tally.problems else "")
            self._link.close(max(deadline - time.monotonic(), _LEAST_CLOSE_SECONDS))
            self._is_final = True
            if problem:
                self.summary = msgspec.structs.replace(self.summary, tally=tally, incomplete=problem)
            if self._embedded:
                self._embedded.release(deadline - time.monotonic())
        return self.summary

    def abandon(self) -> None:
        self._link.abandon()
        if self._embedded:
            self._embedded.abandon()

    def _wait_for_verdicts(self, deadline: float) -> str:
        """Returns why they did not all come, if they did not."""
        link, server = self._link, "the local server" if self.address.is_local else f"the server at {self.address}"
        started = willing_at = time.monotonic()
        has_warned = False
        while not wait_for(lambda: self._is_final, _LEAST_CLOSE_SECONDS):
            now, down_since, complaint = time.monotonic(), link.down_since, link.complaint
            willing_at = max(willing_at, self._progress_at) if complaint else now
            if (link.has_ended and not self._is_final) or (down_since is not None and now - down_since > GONE_SECONDS):
                cause = self._embedded.last_words() if self._embedded else ""
                return f"{server} is gone" + (f" ({cause})" if cause else "")
            if now > deadline:
                return "the time to wait for the last verdicts ran out"
            if now - willing_at > GONE_SECONDS:
                return f"{server} {complaint}"
            if min(now - self._progress_at, link.idle_seconds) > STALLED_SECONDS:
                return f"{server} gave no verdict for {STALLED_SECONDS:.0f} s"
            if not has_warned and now - started > 10:
                has_warned = True
                log.warning("waiting for the last verdicts from %s; Ctrl-C stops waiting", server)
        return ""

    def _on_note(self, payload: bytes) -> None:
        try:
            news = decode_message(payload)
        except FormatError:
            return  # a newer server may have more to say
        if not isinstance(news, News) or self._is_final:
            return
        before, known = self.summary, self.summary.wrong_operators
        if news.summary != before:
            self._progress_at = time.monotonic()
        # A launcher sends no calls, so it cannot tell a loss from its own counts.
        if self.hello.launcher and _has_started_over(before, news.summary):
            self._has_lost_verdicts = True
        self.suspects, self.summary = {**self.suspects, **news.suspects}, news.summary
        self.is_asked, self._asked = self.is_asked or news.asked > self._asked, news.asked
        self._is_final |= news.final
        for finding in news.summary.findings if self._announces else ():
            if finding.status == "error" and finding.operator not in known:
                where = f" in {finding.module}" if finding.module else ""
                log.warning("%s is wrong%s, at step %d: %s", finding.operator, where, finding.step, finding.message)


def _has_started_over(before: Summary, after: Summary) -> bool:
    """A server that has taken over the store may have fewer verdicts at first, but it has the same files."""
    old, new = ({os.path.basename(file) for file in summary.files} for summary in (before, after))
    return after.checked + after.skipped < before.checked + before.skipped and not old <= new


def _greeting(hello: Hello, resume_from: int) -> bytes:
    return encode_message(msgspec.structs.replace(hello, resume_from=resume_from))


def open_outlet(options: AttachOptions, hello: Hello, *, announces: bool = True) -> Outlet:
    return RecordingOutlet(options.record, hello) if options.record else LiveOutlet(options, hello, announces)
