"""Speaks for one of upstream's processes as one of our own clients would, so that the server knows no other kind."""

import uuid

from msprobe_lite.records.body import Bytes
from msprobe_lite.records.messages import Goodbye, Hello, Message, encode_message
from msprobe_lite.records.origin import Heading, Origin
from msprobe_lite.records.parcels import parcel_head
from msprobe_lite.records.summary import Tally
from msprobe_lite.transport.frames import checksum_of
from msprobe_lite.transport.inbound import Receiver
from msprobe_lite.upstream.names import op_of

# The one argument of a call that is still as upstream sent it.
PICKLE = "pickle"


class Relay:
    """Upstream's processes do not say which job they belong to, so those of one `job` that overlap share a run."""

    def __init__(self, receiver: Receiver, job: str, rank: int, host: str) -> None:
        self._receiver = receiver
        self._sequence = self.calls = self._steps = self._coming_step = 0
        self._step: int | None = None
        self._say(Hello(uuid.uuid4().hex, job, rank=rank, host=host))

    def begin_call(self, name: str, rank: int, step: int, nbytes: int) -> None:
        """The pickle follows through `write`, and then `end_call`."""
        # The dispatcher's calls are sent from inside backward, and all claim step 0.
        is_backward = name.startswith("Aten.")
        step = self._coming_step = (self._step or step) if is_backward else step
        origin = Origin(rank, step, "backward" if is_backward else "forward", source=name)
        head = parcel_head(Heading(op_of(name), origin), self._sequence, PICKLE, nbytes)
        self._receiver.begin(len(head) + nbytes, b"")
        self.write(head)

    def write(self, piece: Bytes) -> None:
        self._receiver.write(memoryview(piece))

    def end_call(self) -> None:
        self._accept()
        self.calls += 1
        if self._coming_step != self._step:
            self._step, self._steps = self._coming_step, self._steps + 1
            self._say(self._tally(0))  # it may never say goodbye

    def finish(self, dropped: int = 0) -> None:
        self._say(Goodbye(self._tally(dropped)))

    def _tally(self, dropped: int) -> Tally:
        return Tally(sent=self.calls, dropped=dropped, steps=self._steps, watched_steps=self._steps)

    def _say(self, message: Message) -> None:
        body = encode_message(message, self._sequence)
        self._receiver.begin(len(body), checksum_of([body]))
        self.write(body)
        self._accept()

    def _accept(self) -> None:
        self._receiver.accept()
        self._sequence += 1
