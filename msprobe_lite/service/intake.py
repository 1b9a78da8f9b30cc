"""Takes the bodies of one connection, or of one recording, to the desk."""

import time
from collections.abc import Callable

from msprobe_lite.dispatch.spool import Entry, Ticket
from msprobe_lite.records.body import PREFIX, FormatError, Kind, read_header, read_prefix
from msprobe_lite.records.messages import Hello, News, decode_message
from msprobe_lite.records.origin import Heading
from msprobe_lite.service.desk import Desk
from msprobe_lite.service.runs import Client
from msprobe_lite.transport.errors import Refused


class Intake:
    def __init__(self, desk: Desk, send_note: Callable[[bytes], None]) -> None:
        self._desk, self._send_note = desk, send_note
        self._entry: Entry | None = None
        self._client: Client | None = None

    def begin(self) -> None:
        self._entry = self._desk.spool.begin()

    def write(self, piece: memoryview) -> None:
        assert self._entry is not None
        self._entry.write(piece)

    def accept(self) -> None:
        assert self._entry is not None
        ticket, self._entry = self._desk.spool.keep(self._entry), None
        queued = False
        try:
            queued = self._take(ticket)
        except FormatError as error:
            raise Refused(str(error)) from None
        finally:
            if not queued:
                self._desk.spool.release(ticket)

    def discard(self) -> None:
        if self._entry is not None:
            self._entry.discard()
            self._entry = None

    def close(self) -> None:
        # The client may have a newer connection by now.
        if self._client is not None and self._client.send_note is self._send_note:
            self._client.send_note, self._client.left_at = None, time.monotonic()

    def _take(self, ticket: Ticket) -> bool:
        """Returns whether the body waits in the spool for a worker."""
        prefix = read_prefix(ticket.read(PREFIX.size))
        header = ticket.read(prefix.header_end)
        message = None if prefix.kind is Kind.CALL else decode_message(header)
        if isinstance(message, Hello):
            self._greet(message)
        elif self._client is None or isinstance(message, News):
            raise Refused(f"a {prefix.kind.name} arrived out of turn")
        elif self._client.has_had(prefix.sequence):
            pass  # its answer was lost, so the client sent it again
        elif message is not None:
            self._client.take(prefix.sequence, message)
        else:
            self._desk.judge(self._client, prefix.sequence, read_header(header, Heading), ticket)
            return True
        return False

    def _greet(self, hello: Hello) -> None:
        if self._client is not None and self._client.hello.client != hello.client:
            raise Refused("a second client said hello on one connection")
        self._client = self._desk.admit(hello)
        self._client.send_note = self._send_note
        if self._client.final is not None:
            self._client.send_news()
