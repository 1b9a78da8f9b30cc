"""Defines `Destination`, which numbers and encodes everything that a client sends."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING

from msgspec.structs import replace

from msprobe_lite.records.codec.control import ControlMessage, Hello, encode_message
from msprobe_lite.records.codec.envelope import Bytes
from msprobe_lite.records.module_values import StepValues, encode_values
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.records.trace import TraceChunk, encode_trace
from msprobe_lite.transport.frames import FrameId
from msprobe_lite.transport.outbox import Outbox

if TYPE_CHECKING:
    from msprobe_lite.records.call import Call

# Returns the parts of a body, given its sequence number.
Encoder = Callable[[int], Sequence[Bytes]]


class Destination(ABC):
    """Where a client's bodies go: a `ServerConnection` or a `FileRecorder`.

    Any thread may use it, and a signal handler may raise an exception at any point in it: a body is sent whole or not
    at all. That is why it takes no lock.

    Example:
        destination = open_destination(options, new_hello(options.run, rank=0))
        if destination.has_room(nbytes):
            destination.send_call(call)
        summary = destination.finish(Tally(sent=destination.sent))
    """

    # The latest that the server has sent.
    summary = Summary()
    # The signatures of wrong calls, each with the label of a wrong output.
    suspects: Mapping[int, str] = MappingProxyType({})
    # Whether `msprobe-lite ask` has requested a checked step. Whoever acts on the request resets this.
    step_requested = False
    # The least time between two tallies that `end_step` sends only to keep the server's counts fresh.
    tally_interval = 2.0

    def __init__(self, hello: Hello, outbox: Outbox) -> None:
        self.hello, self._outbox = hello, outbox
        self._tally_sent_at = 0.0
        self._idle_at_sequence = -1

    @property
    def sent(self) -> int:
        """The exact number of calls that were accepted for sending, even if an exception then interrupted `send`."""
        return self._outbox.last.total_calls

    @property
    def backlog(self) -> int:
        """The number of calls that were sent and wait for their verdicts. It is always 0 for a recording.

        The server reports its counts about once a second, so even one that keeps up is a second's calls behind.
        """
        return 0

    def has_room(self, nbytes: int) -> bool:
        """Return whether a call of that size should be sent now."""
        return True

    def send(self, encode: Encoder, rank: int, step: int, is_call: bool = True) -> None:
        """Give a body the next sequence number, and queue it. `encode` may be called more than once."""
        accepted = False
        while not accepted:  # another thread may take the number while the body is being encoded
            sequence = self._last_sequence + 1
            accepted = self._outbox.send(FrameId(sequence, rank, step), encode(sequence), is_call)

    def send_call(self, call: "Call") -> None:
        """Queue a call. Its snapshots are sent from where they are, so they must not change."""
        from msprobe_lite.records.codec.call import encode_call  # it needs torch, which the launcher does not load

        self.send(lambda sequence: encode_call(call, sequence), call.origin.rank, call.origin.step)

    def send_values(self, values: StepValues | TraceChunk, numbers: bytes) -> None:
        """Queue the sampled values of one step, or a chunk of the trace, which has no `numbers`."""
        encode = (
            partial(encode_trace, values) if isinstance(values, TraceChunk) else partial(encode_values, values, numbers)
        )
        self.send(lambda sequence: [encode(sequence)], values.rank, values.step, is_call=False)

    def send_message(self, message: ControlMessage) -> None:
        """Queue a control message."""
        self.send(lambda sequence: [encode_message(message, sequence)], self.hello.rank, 0, is_call=False)

    def end_step(self, tally: Callable[[], Tally]) -> None:
        """Send the tally from time to time, so that the counts of a process that gets killed are nearly right."""
        if time.monotonic() - self._tally_sent_at > self.tally_interval:
            self._tally_sent_at = time.monotonic()
            self.send_message(tally())

    def flush_idle(self, tally: Callable[[], Tally], may_be_killed_now: bool = False) -> bool:
        """Report that this process is idle, and so may be killed without a goodbye.

        Returns whether a report was needed. It is not if nothing was sent since the last one. With
        `may_be_killed_now`, a connection waits longer for its frames to be acknowledged.
        """
        if self._last_sequence == self._idle_at_sequence:
            return False
        self.send_message(replace(tally(), at_rest=True))
        self._idle_at_sequence = self._last_sequence
        return True

    def limit_waits(self, timeout: float) -> None:  # noqa: B027 (a recording never waits)
        """Limit all further waiting to `timeout` seconds, because a close with that timeout has begun."""

    @abstractmethod
    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        """Say goodbye, and return the final summary. That is also in `summary`, even if the wait is interrupted."""

    @abstractmethod
    def detach_after_fork(self) -> None:
        """In a forked child, close the copies of the parent's descriptors without writing to them."""

    @property
    def _last_sequence(self) -> int:
        return self._outbox.last.frame_id.sequence
