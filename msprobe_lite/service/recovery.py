"""Takes over the calls that a killed server left in the output folder."""

import time

from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.service.coordinator import Coordinator
from msprobe_lite.service.headers import HEAD_BYTES, SpooledMessage, read_hello, read_spooled_message
from msprobe_lite.service.runs.registry import RunRegistry


def recover_orphans(spool: Spool, registry: RunRegistry, coordinator: Coordinator) -> bool:
    """Enqueue the messages in the spools of dead servers as if they had just arrived. Return whether there were any.

    Call it on the event loop, before any client connects. Messages whose verdicts are stored already are dropped as
    duplicates.
    """
    segments: list[tuple[Hello, list[SpoolEntry]]] = []
    for entries in spool.adopt_orphans():
        try:
            segments.append((read_hello(entries[0].read()), entries))
        except FormatError:  # a collective's batch, which is built again from its members
            spool.release(entries)
    clients = registry.restore([hello for hello, _ in segments])
    for hello, (hello_entry, *entries) in segments:
        coordinator.enqueue(clients[hello.client], _read_messages(spool, entries))
        spool.release([hello_entry])
    for hello, _ in segments:
        clients[hello.client].skip_missing(below=hello.resume_from)
        clients[hello.client].disconnected_at = time.monotonic()  # its time to reconnect starts now
    return bool(segments)


def _read_messages(spool: Spool, entries: list[SpoolEntry]) -> list[SpooledMessage]:
    messages = []
    for entry in entries:
        try:
            messages.append(read_spooled_message(entry, entry.read(HEAD_BYTES)))
        except FormatError:
            spool.release([entry])  # it was refused when it first arrived
    return messages
