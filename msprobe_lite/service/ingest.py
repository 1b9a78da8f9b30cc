"""Writes the bodies of one connection or recording into the spool, and then passes them to the coordinator."""

from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.dispatch.spool.writer import SegmentWriter
from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.control import Hello, StatusUpdate, encode_message
from msprobe_lite.records.codec.envelope import Bytes
from msprobe_lite.records.summary import Summary
from msprobe_lite.service.coordinator import Coordinator
from msprobe_lite.service.headers import HEAD_BYTES, SpooledMessage, read_hello, read_spooled_message
from msprobe_lite.service.runs.run import Client
from msprobe_lite.transport.errors import StreamRefused
from msprobe_lite.transport.server.stream import SendBytes


class Ingester:
    """Implements `BodyReceiver` for one connection, on the event loop's thread.

    The coordinator learns of a body in `flush`, once it is in the spool. The client's acknowledgement follows that.
    """

    def __init__(self, spool: Spool, coordinator: Coordinator, send_message: SendBytes) -> None:
        self._spool, self._coordinator, self._send_message = spool, coordinator, send_message
        # Both are None until the hello has arrived.
        self._client: Client | None = None
        self._writer: SegmentWriter | None = None
        # The first chunks of the current body, which hold its header.
        self._head: list[memoryview] = []
        self._head_bytes = 0
        self._unflushed: list[SpooledMessage] = []

    @property
    def group(self) -> object:
        """The client's run, so that all the connections of a run are paused together."""
        return self._client.run if self._client else None

    def begin(self, length: int, checksum: bytes) -> None:
        """Start a spool entry. The hello is only kept in memory, so its size is limited."""
        if self._writer is not None:
            self._writer.begin(length, checksum)
        elif length > HEAD_BYTES:
            raise StreamRefused(f"a frame of {length} bytes arrived where a hello was expected")

    def write(self, chunk: memoryview) -> None:
        """Add a chunk to the entry, and keep it if it may hold a part of the header."""
        if self._head_bytes < HEAD_BYTES:
            self._head.append(chunk)
            self._head_bytes += len(chunk)
        if self._writer is not None:
            self._writer.write(chunk)

    def accept(self) -> None:
        """Read the complete body's header. Raise `StreamRefused` if it is invalid or exceeds the run's quota."""
        head = self._head[0] if len(self._head) == 1 else b"".join(self._head)
        self._head, self._head_bytes = [], 0
        try:
            if self._client is None or self._writer is None:
                self._accept_hello(bytes(head))
            else:
                self._accept_message(head, self._client, self._writer)
        except FormatError as error:
            raise StreamRefused(str(error)) from None

    def discard(self) -> None:
        """Abandon the current body, if there is one."""
        self._head, self._head_bytes = [], 0
        if self._writer is not None:
            self._writer.discard()

    def flush(self) -> None:
        """Write to the spool, and then hand the accepted bodies to the coordinator."""
        if self._client is not None and self._writer is not None:
            self._writer.flush()
            messages, self._unflushed = self._unflushed, []
            self._coordinator.enqueue(self._client, messages)

    def close(self) -> None:
        """Release the bodies that were never acknowledged, and disconnect the client."""
        self._spool.release(message.entry for message in self._unflushed)
        # The client may have a newer connection by now.
        if self._client is not None and self._client.send_message is self._send_message:
            self._coordinator.disconnect(self._client)

    def _accept_hello(self, body: bytes) -> None:
        hello = read_hello(body)
        if hello.requests_step:  # from `msprobe-lite ask`, which joins no run
            clients = self._coordinator.request_checked_step(hello.run)
            self._send_message(encode_message(StatusUpdate(Summary(), final=True, step_requests=clients)))
        else:
            self._client = self._coordinator.connect(hello, self._send_message)
            self._writer = SegmentWriter(self._spool, body)

    def _accept_message(self, head: Bytes, client: Client, writer: SegmentWriter) -> None:
        def read_more(entry: SpoolEntry, size: int) -> bytearray:
            writer.flush()
            return entry.read(size)

        entry = writer.finish()
        try:
            message = read_spooled_message(entry, head, read_more)
            client.run.quota.charge(client.hello, message, len(client.run.clients))
            if isinstance(message.content, Hello) and message.content.client != client.hello.client:
                raise StreamRefused("a second client said hello on one connection")
        except BaseException:
            self._spool.release([entry])
            raise
        self._unflushed.append(message)
