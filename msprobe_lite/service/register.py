"""Which run each client belongs to, also across a restart of the server."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.dispatch.spool import Spool
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.messages import Hello, encode_message
from msprobe_lite.report.csv_files import Layout
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.report.store import Progress, Store
from msprobe_lite.service.runs import Client, Run

# A client that has finished may connect once more, if the last news did not reach it.
_REMEMBERED_CLIENTS = 10_000
# Each holds two open files.
MAX_OPEN_RUNS = 1024
MAX_CLIENTS_IN_RUN = 1 << 16

# The store that has a client's earlier rows, and how far they go.
_Past = tuple[Path, Progress]


class Register:
    def __init__(self, out: Path, spool: Spool, evidence_bytes: int, layout: Layout) -> None:
        self._out, self._spool, self._evidence_bytes, self._layout = out, spool, evidence_bytes, layout
        self._runs: dict[tuple[str, str], Run] = {}
        self._clients: dict[str, Client] = {}
        self.open_runs: list[Run] = []

    def admit(self, hello: Hello) -> Client:
        known = self._clients.get(hello.client)
        if known and (known.final is not None or known.run in self.open_runs):
            return known
        run = self._runs.get(_key_of(hello))
        if run is None and len(self.open_runs) >= MAX_OPEN_RUNS:
            raise FormatError(f"the server has {MAX_OPEN_RUNS} open runs, which is its limit")
        if run and len(run.clients) + len(run.launchers) >= MAX_CLIENTS_IN_RUN:
            raise FormatError(f"this run has had {MAX_CLIENTS_IN_RUN} clients, which is the limit")
        if known:
            self._spool.release(known.mementos)
            known.mementos.clear()
        # Nothing was ever answered to one that starts at 1, which is also how a recording is checked anew.
        has_past = known is not None or hello.resume_from > 1 or hello.launcher
        return self._enroll(hello, Store.find(self._out, [hello.client]).get(hello.client) if has_past else None)

    def restore(self, hellos: Sequence[Hello]) -> dict[str, Client]:
        """Admits the clients that a dead server's spool tells of."""
        by_id = {hello.client: hello for hello in hellos}
        pasts = Store.find(self._out, by_id)
        # Those with a past come first, so that the others of their jobs join them.
        return {key: self._enroll(by_id[key], pasts.get(key)) for key in {**pasts, **by_id}}

    def keep_open(self, run: Run) -> None:
        if run not in self.open_runs:
            self.open_runs.append(run)

    def close(self, run: Run) -> None:
        self.open_runs.remove(run)
        self._runs = {key: other for key, other in self._runs.items() if other is not run}
        for client in (*run.clients, *run.launchers):
            self.forget_if_done(client)

    def forget_if_done(self, client: Client) -> None:
        if client.send_note is None and client.run not in self.open_runs:
            self._spool.release(client.mementos)
            client.mementos.clear()

    def _enroll(self, hello: Hello, past: _Past | None) -> Client:
        run = self._run_of(hello, past[0] if past else None)
        progress = past[1] if past else run.report.progress.get(hello.client, Progress())
        client = self._clients[hello.client] = run.join(hello, progress)
        self.keep_open(run)
        with contextlib.suppress(OSError):  # on a full disk it must still be let in, to be told so
            client.mementos.append(self._spool.remember(encode_message(hello)))
        if len(self._clients) > _REMEMBERED_CLIENTS:
            self._clients = {key: other for key, other in self._clients.items() if other.run in self.open_runs}
        return client

    def _run_of(self, hello: Hello, store: Path | None) -> Run:
        for run in self.open_runs if store else ():
            if run.report.path == store:
                return run
        key = _key_of(hello)
        current = self._runs.get(key)
        if current and (store is None or current.report.go_on_with(store)):
            return current
        run = Run(RunReport(self._out, hello.run, store, self._evidence_bytes, self._layout, hello.job), self._spool)
        if current and run.report.path is None:
            return current  # its own store has another writer
        self._runs.setdefault(key, run)
        return run


def _key_of(hello: Hello) -> tuple[str, str]:
    return ("name", hello.run) if hello.run else ("job", hello.job)
