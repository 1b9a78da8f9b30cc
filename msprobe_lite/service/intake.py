"""Takes the bodies of one connection, or of one recording, to the desk."""

from collections.abc import Callable

from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.dispatch.spool import Appender
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.messages import Hello, News, encode_message
from msprobe_lite.records.summary import Summary
from msprobe_lite.service.arrivals import HEAD_BYTES, Arrival, read_arrival, read_hello
from msprobe_lite.service.desk import Desk
from msprobe_lite.service.runs import Client
from msprobe_lite.transport.errors import Refused


class Intake:
    """The desk hears of a body only when it is on disk."""

    def __init__(self, desk: Desk, send_note: Callable[[bytes], None]) -> None:
        self._desk, self._send_note = desk, send_note
        self._client: Client | None = None
        self._appender: Appender | None = None
        self._head: list[memoryview] = []
        self._head_bytes = 0
        self._arrivals: list[Arrival] = []

    @property
    def group(self) -> object:
        return self._client.run if self._client else None

    def begin(self, length: int, checksum: bytes) -> None:
        if self._appender is not None:
            self._appender.begin(length, checksum)
        elif length > HEAD_BYTES:
            raise Refused(f"a frame of {length} bytes arrived where a hello was due")

    def write(self, piece: memoryview) -> None:
        if self._head_bytes < HEAD_BYTES:
            self._head.append(piece)
            self._head_bytes += len(piece)
        if self._appender is not None:
            self._appender.write(piece)

    def accept(self) -> None:
        head = self._head[0] if len(self._head) == 1 else b"".join(self._head)
        self._head, self._head_bytes = [], 0
        try:
            if self._appender is None:
                self._greet(read_hello(head), bytes(head))
            else:
                self._note(head, self._appender)
        except FormatError as error:
            raise Refused(str(error)) from None

    def discard(self) -> None:
        self._head, self._head_bytes = [], 0
        if self._appender is not None:
            self._appender.discard()

    def flush(self) -> None:
        if self._appender is not None and self._client is not None:
            self._appender.flush()
            arrivals, self._arrivals = self._arrivals, []
            self._desk.take(self._client, arrivals)

    def close(self) -> None:
        self._desk.spool.release(arrival.ticket for arrival in self._arrivals)
        # The client may have a newer connection by now.
        if self._client is not None and self._client.send_note is self._send_note:
            self._desk.part(self._client)

    def _note(self, head: bytes | memoryview, appender: Appender) -> None:
        def read_more(ticket: Ticket, size: int) -> bytearray:
            appender.flush()
            return ticket.read(size)

        ticket = appender.finish()
        try:
            arrival = read_arrival(ticket, head, read_more)
            content = arrival.content
            assert self._client is not None
            self._desk.charge(self._client, arrival)
            if isinstance(content, Hello) and content.client != self._client.hello.client:
                raise Refused("a second client said hello on one connection")
        except BaseException:
            self._desk.spool.release([ticket])
            raise
        self._arrivals.append(arrival)

    def _greet(self, hello: Hello, body: bytes) -> None:
        if hello.asks:
            self._send_note(encode_message(News(Summary(), final=True, asked=self._desk.ask_for_a_step(hello.run))))
            return
        self._client = self._desk.greet(hello, self._send_note)
        self._appender = Appender(self._desk.spool, body)
