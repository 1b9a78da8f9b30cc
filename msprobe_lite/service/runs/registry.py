"""Decides which run each client belongs to, also across a restart of the server."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.control import Hello, encode_message
from msprobe_lite.report.csv.writer import CsvOptions
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.discovery import find_client_stores
from msprobe_lite.report.store.rows import CommittedRange
from msprobe_lite.service.runs.run import Client, Run

# A client that has finished may connect once more, if its final summary did not reach it.
_MAX_REMEMBERED_CLIENTS = 10_000
# Each holds two open files.
MAX_OPEN_RUNS = 1024
MAX_CLIENTS_IN_RUN = 1 << 16

# The store that has a client's earlier rows, and the messages that those rows cover.
_StoredState = tuple[Path, CommittedRange]


class RunRegistry:
    """Finds or creates the `Client` and the `Run` for each hello, and lists the runs that have not ended.

    Clients share a run if they give the same run name, or else the same job while the run is open.
    """

    def __init__(self, out: Path, spool: Spool, evidence_bytes: int, csv_options: CsvOptions) -> None:
        self._out, self._spool, self._evidence_bytes, self._csv_options = out, spool, evidence_bytes, csv_options
        # The run that a new client joins, by `_run_key`.
        self._runs: dict[tuple[str, str], Run] = {}
        self._clients: dict[str, Client] = {}
        self.open_runs: list[Run] = []

    def admit(self, hello: Hello) -> Client:
        """Return the client that sent this hello. Raise `FormatError` if there are too many runs or clients."""
        known = self._clients.get(hello.client)
        if known and (known.final_summary is not None or known.run in self.open_runs):
            return known
        run = self._runs.get(_run_key(hello))
        if run is None and len(self.open_runs) >= MAX_OPEN_RUNS:
            raise FormatError(f"the server has {MAX_OPEN_RUNS} open runs, which is its limit")
        if run and len(run.clients) + len(run.launchers) >= MAX_CLIENTS_IN_RUN:
            raise FormatError(f"this run has had {MAX_CLIENTS_IN_RUN} clients, which is the limit")
        if known:
            self._release_retained(known)
        # A client that starts at 1 has had no acknowledgement. So a recording that is checked again is a new run.
        may_have_rows = known is not None or hello.resume_from > 1 or hello.launcher
        stored = find_client_stores(self._out, [hello.client]).get(hello.client) if may_have_rows else None
        return self._add_client(hello, stored)

    def restore(self, hellos: Sequence[Hello]) -> dict[str, Client]:
        """Add the clients whose hellos were in a dead server's spool, and return them by id."""
        by_id = {hello.client: hello for hello in hellos}
        stored = find_client_stores(self._out, by_id)
        # Those with stored rows come first, so that the other clients of their jobs continue the same stores.
        return {client: self._add_client(by_id[client], stored.get(client)) for client in {**stored, **by_id}}

    def keep_open(self, run: Run) -> None:
        """List a run as open, even if it had ended."""
        if run not in self.open_runs:
            self.open_runs.append(run)

    def close(self, run: Run) -> None:
        """Remove a run that has ended, so that the next client of its job starts a new one."""
        self.open_runs.remove(run)
        self._runs = {key: other for key, other in self._runs.items() if other is not run}
        for client in run.clients_and_launchers:
            self.release_if_done(client)

    def release_if_done(self, client: Client) -> None:
        """Release what the spool retains for a client, if it is disconnected and its run has ended."""
        if not client.is_connected and client.run not in self.open_runs:
            self._release_retained(client)

    def _release_retained(self, client: Client) -> None:
        self._spool.release(client.retained_entries)
        client.retained_entries.clear()

    def _add_client(self, hello: Hello, stored: _StoredState | None) -> Client:
        run = self._find_or_create_run(hello, stored[0] if stored else None)
        committed = stored[1] if stored else run.report.progress.get(hello.client, CommittedRange())
        client = self._clients[hello.client] = run.join(hello, committed)
        self.keep_open(run)
        # The hello tells a server that takes over about this client, even if none of its calls is waiting.
        with contextlib.suppress(OSError):  # on a full disk the client must still be admitted, to be told so
            client.retained_entries.append(self._spool.append_body(encode_message(hello)))
        if len(self._clients) > _MAX_REMEMBERED_CLIENTS:
            self._clients = {key: other for key, other in self._clients.items() if other.run in self.open_runs}
        return client

    def _find_or_create_run(self, hello: Hello, store: Path | None) -> Run:
        """Return the run for a client, preferring one that writes the `store` with its earlier rows."""
        for run in self.open_runs if store else ():
            if run.report.path == store:
                return run
        key = _run_key(hello)
        current = self._runs.get(key)
        if current and (store is None or current.report.resume(store)):
            return current
        report = RunWriter(self._out, hello.run, store, self._evidence_bytes, self._csv_options, hello.job)
        if current and report.path is None:
            return current  # another server is writing the client's own store
        run = Run(report, self._spool)
        self._runs.setdefault(key, run)
        return run


def _run_key(hello: Hello) -> tuple[str, str]:
    return ("name", hello.run) if hello.run else ("job", hello.job)
