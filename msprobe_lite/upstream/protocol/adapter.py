"""Translates an upstream process's calls into our own messages, so that the server has one input format."""

import uuid

from msprobe_lite.records.codec.control import ControlMessage, Goodbye, Hello, encode_message
from msprobe_lite.records.codec.envelope import Bytes
from msprobe_lite.records.codec.opaque import encode_opaque_header
from msprobe_lite.records.metadata import Origin, RoutingHeader
from msprobe_lite.records.tally import Tally
from msprobe_lite.transport.frames import checksum_of
from msprobe_lite.transport.server.stream import BodyReceiver
from msprobe_lite.upstream.names import to_op_name

# The only argument of a call that still holds upstream's pickle.
PICKLE = "pickle"


class UpstreamAdapter:
    """Writes the hello, calls, tallies and goodbye of one upstream process to a receiver.

    Upstream's processes do not say which job they belong to. Overlapping ones with one `job` share a run.
    """

    def __init__(self, receiver: BodyReceiver, job: str, rank: int, host: str) -> None:
        self._receiver = receiver
        self._sequence = self.calls = self._steps = self._next_step = 0
        self._step: int | None = None
        self._send_message(Hello(uuid.uuid4().hex, job, rank=rank, host=host))

    def begin_call(self, name: str, rank: int, step: int, nbytes: int) -> None:
        """Start a call whose pickle has `nbytes` bytes. Pass the pickle to `write`, and then call `end_call`."""
        # Upstream sends `Aten` calls only from backward, and labels them all as step 0.
        is_backward = name.startswith("Aten.")
        step = self._next_step = (self._step or step) if is_backward else step
        origin = Origin(rank, step, "backward" if is_backward else "forward", source=name)
        head = encode_opaque_header(RoutingHeader(to_op_name(name), origin), self._sequence, PICKLE, nbytes)
        self._receiver.begin(len(head) + nbytes, b"")
        self.write(head)

    def write(self, chunk: Bytes) -> None:
        """Append bytes to the body that has been started."""
        self._receiver.write(memoryview(chunk))

    def end_call(self) -> None:
        """Accept the call that has been written."""
        self._accept()
        self.calls += 1
        if self._next_step != self._step:
            self._step, self._steps = self._next_step, self._steps + 1
            self._send_message(self._tally(0))  # the process may end without a stop message

    def finish(self, dropped: int = 0) -> None:
        """Send the goodbye. `dropped` counts the calls that the client numbered and never sent."""
        self._send_message(Goodbye(self._tally(dropped)))

    def _tally(self, dropped: int) -> Tally:
        return Tally(sent=self.calls, dropped=dropped, steps=self._steps, watched_steps=self._steps)

    def _send_message(self, message: ControlMessage) -> None:
        body = encode_message(message, self._sequence)
        self._receiver.begin(len(body), checksum_of([body]))
        self.write(body)
        self._accept()

    def _accept(self) -> None:
        self._receiver.accept()
        self._sequence += 1
