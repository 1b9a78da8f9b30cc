"""Gathers what one run has recorded for `diff --values`, from its store or from the bodies that it sent."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from msprobe_lite.records.codec.control import Goodbye, Hello, decode_message
from msprobe_lite.records.codec.envelope import BodyKind, Bytes, read_header, read_prefix
from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.records.module_values import ValuesHeader
from msprobe_lite.records.tally import Tally
from msprobe_lite.records.trace import Trace
from msprobe_lite.report.store.reader import RunReader

ReadBody = Callable[[], Bytes]


@dataclass
class ProcessValues:
    """What one process has recorded. A body is read only when it is needed."""

    client: str
    # By step, the module values.
    values: dict[int, ReadBody] = field(default_factory=dict)
    chunks: list[ReadBody] = field(default_factory=list)
    # How many steps it has run, or 0 if it has not said.
    step_count: int = 0

    def trace(self) -> Trace:
        """Decode the trace. It is empty for a release that recorded none."""
        return Trace(read() for read in self.chunks)


class RunValues:
    """The traces and module values of one run. Of a rank that was started several times, the last start counts.

    Attributes:
        processes: By role and rank.
        was_restarted: Whether some rank was started more than once.
    """

    def __init__(self) -> None:
        self.processes: dict[RoleRank, ProcessValues] = {}
        self.was_restarted = False

    @classmethod
    def from_store(cls, store: RunReader) -> "RunValues":
        """Return the values of a stored run, which must stay open while they are used."""
        run, entries = cls(), [*store.values_entries(), *store.values_entries(is_trace=True)]
        # A start with values comes after one without, which has hardly run.
        last_clients = {(each.role, each.rank): each.client for each in sorted(entries, key=lambda e: not e.is_trace)}
        for entry in entries:
            if entry.client != last_clients[entry.role, entry.rank]:
                run.was_restarted = True
                continue
            process = run._add(
                entry.client, (entry.role, entry.rank), entry.step, entry.is_trace, partial(store.values_body, entry)
            )
            if row := store.clients.get(entry.client):
                process.step_count = row.tally.steps
        return run

    @classmethod
    def from_bodies(cls, clients: Iterable[Iterable[Bytes]]) -> "RunValues":
        """Return the values among the bodies of each client, which begin with its hello.

        Example:
            run = RunValues.from_bodies(map(read_bodies, find_recordings(folder)))
        """
        run = cls()
        for bodies in clients:
            hello, process = Hello("", ""), None
            for body in bodies:
                kind = read_prefix(body).kind
                if kind in (BodyKind.VALUES, BodyKind.TRACE):
                    header = read_header(body, ValuesHeader)
                    key, read = (hello.role, header.rank), partial(bytes, body)
                    process = run._add(hello.client, key, header.step, kind is BodyKind.TRACE, read)
                elif kind is BodyKind.HELLO:
                    hello = read_header(body, Hello)
                elif (
                    kind is not BodyKind.CALL and process and isinstance(last := decode_message(body), Tally | Goodbye)
                ):
                    process.step_count = (last if isinstance(last, Tally) else last.tally).steps
        return run

    def trace(self, process: RoleRank) -> Trace:
        """Decode the trace of a role and rank. It is empty if the run has no such process."""
        return self.processes[process].trace() if process in self.processes else Trace()

    def _add(self, client: str, key: RoleRank, step: int, is_trace: bool, read: ReadBody) -> ProcessValues:
        if (process := self.processes.get(key)) is None or process.client != client:
            self.was_restarted |= process is not None
            process = self.processes[key] = ProcessValues(client)
        if is_trace:
            process.chunks.append(read)
        else:
            process.values[step] = read
        return process
