"""A run and its clients. Verdicts come back in any order, and enter the report in the order of the calls."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.dispatch.spool import Spool
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.messages import Goodbye, Hello, News, encode_message
from msprobe_lite.records.result import Result
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.records.values import Place
from msprobe_lite.report.digest import digest_of
from msprobe_lite.report.parts import parts_of
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.report.store import Progress, ValuesRow
from msprobe_lite.service.ordering import Ordering

# How long a client that went without a goodbye is given to come back, before its run is reported as incomplete.
GRACE_SECONDS = 10.0
_NEWS_SECONDS = 1.0
# Each costs the client two further runs of an operator, and perhaps a watched step.
_MOST_SUSPECTS = 256

Item = Result | Tally | Goodbye | Place


class Client:
    def __init__(self, hello: Hello, run: "Run", progress: Progress) -> None:
        self.hello, self.run = hello, run
        self.rank = None if hello.launcher else hello.rank
        run.report.enroll(hello.client, self.rank, hello.host)
        self.send_note: Callable[[bytes], None] | None = None
        self.left_at = self.joined_at = time.monotonic()
        # When its goodbye arrived. That enters the report only after the verdicts before it.
        self.sent_all_at = 0.0
        self.asked = 0
        self.goodbye_at = self.left_at if run.report.clients[hello.client].finished else 0.0
        self.judging = 0
        self._suspects: dict[int, str] = {}
        self.final: Summary | None = None
        self.ordering: Ordering[tuple[Item, Ticket]] = Ordering(progress)
        # What stays in the spool until the client is done with, for a server that may have to take our place.
        self.mementos: list[Ticket] = []
        self._news_at, self._has_news = 0.0, False

    def suspect(self, signature: int, result: Result) -> None:
        if signature not in self._suspects and len(self._suspects) < _MOST_SUSPECTS:
            self._suspects[signature] = next(
                output.label for output in result.outputs if output.status is result.status
            )
            self._news_at = 0.0

    def take(self, sequence: int, item: Item, ticket: Ticket) -> None:
        if isinstance(item, Goodbye):
            self.sent_all_at = time.monotonic()
        elif isinstance(item, Result) and item.origin.role != self.hello.role:
            item = replace(item, origin=replace(item.origin, role=self.hello.role))
        self.ordering.fill(sequence, (item, ticket))
        self._advance()

    def stop_waiting(self, below: int | None = None) -> None:
        """A frame that will not be sent again must not hold back the verdicts behind it."""
        self.ordering.stop_waiting(below)
        self._advance()

    def conclude(self, summary: Summary) -> None:
        self.final = summary
        self.send_news()

    def send_news(self, *, if_due: bool = False) -> None:
        now = time.monotonic()
        if self.send_note and (not if_due or (self._has_news and now - self._news_at >= _NEWS_SECONDS)):
            self._news_at, self._has_news = now, False
            summary = self.final or self.run.report.summary(None if self.hello.launcher else self.hello.client)
            self.send_note(encode_message(News(summary, self.final is not None, self._suspects, self.asked)))

    def _advance(self) -> None:
        for sequence, (item, ticket) in self.ordering.due():
            if self.hello.launcher:
                self.mementos.append(ticket)  # the run may have no store to keep its goodbye
            else:
                self.run.entered.append(ticket)
                self.run.advanced.add(self)
            self._enter(sequence, item, ticket)

    def _enter(self, sequence: int, item: Item, ticket: Ticket) -> None:
        hello, report = self.hello, self.run.report
        if isinstance(item, Result):
            report.add(hello.client, sequence, item)
            for client in (self, *self.run.launchers):
                client._has_news = True
            return
        if isinstance(item, Place):
            report.add_values(ValuesRow(hello.client, sequence, hello.role, item.rank, item.step, ticket.read))
            return
        if isinstance(item, Goodbye):
            report.set_client(hello.client, self.rank, hello.host, item.tally, finished=True)
        elif not hello.launcher:
            report.set_client(hello.client, self.rank, hello.host, item, finished=False)
        if isinstance(item, Tally):
            self.send_news()  # the client may be waiting for it
        else:
            self.goodbye_at = time.monotonic()
            self.run.is_awaited = True


class Run:
    def __init__(self, report: RunReport, spool: Spool) -> None:
        self.name, self.report, self._spool = report.name, report, spool
        self.clients: list[Client] = []
        self.launchers: list[Client] = []
        # Since the last commit: the bodies that have entered the report, and whose they are.
        self.entered: list[Ticket] = []
        self.advanced: set[Client] = set()
        # Whether a client waits for the next flush.
        self.is_awaited = False
        self._failure = ""
        # Known once the run has ended.
        self.stores: list[Path] = []

    def join(self, hello: Hello, progress: Progress) -> Client:
        client = Client(hello, self, progress)
        (self.launchers if hello.launcher else self.clients).append(client)
        self.report.set_progress(hello.client, progress)
        self.is_awaited |= bool(client.goodbye_at)
        return client

    def flush(self) -> None:
        """After an `OSError` it can be tried again. A body leaves the spool only once the store has its verdict."""
        self.is_awaited = False
        while self.advanced:
            client = self.advanced.pop()
            self.report.set_progress(client.hello.client, client.ordering.progress)
        self.report.commit()
        self._spool.release(self.entered)
        self.entered.clear()
        self.report.flush()
        for client in self.clients:
            if client.goodbye_at and client.final is None:
                client.conclude(self.report.summary(client.hello.client))

    def note_failure(self, reason: str) -> bool:
        """Tells those who wait for a flush that it has failed for good. Returns whether the reason is new."""
        for client in (*self.clients, *self.launchers):
            if client.goodbye_at and client.final is None:
                client.conclude(self.report.summary(None if client.hello.launcher else client.hello.client, reason))
        known, self._failure = self._failure, reason
        return reason != known

    @property
    def is_over(self) -> bool:
        now = time.monotonic()
        if any(client.judging for client in self.clients):
            return False
        unfinished = [client for client in (*self.clients, *self.launchers) if not client.goodbye_at]
        if self.launchers and all(launcher.goodbye_at for launcher in self.launchers):
            # The command has ended, so whoever is gone stays gone, and whoever is still here has outlived it.
            waited = now - max(launcher.goodbye_at for launcher in self.launchers) > GRACE_SECONDS
            return waited or not any(client.send_note for client in unfinished)
        return all(not client.send_note and now - client.left_at > GRACE_SECONDS for client in unfinished)

    def end(self, why_unfinished: str) -> Summary:
        for client in self.clients:
            client.stop_waiting()
        ranks = self.report.cut_off_ranks({client.hello.client for client in self.clients if client.send_note})
        self.flush()
        self.report.close()
        incomplete = f"rank {', '.join(map(str, ranks))} {why_unfinished}" if ranks else ""
        summary = self.report.summary(incomplete=incomplete)
        self.stores = [self.report.path] if self.report.path else []
        try:
            if self.stores and len(parts := parts_of(self.stores[0])) > 1:  # other servers have judged some of it
                self.stores, summary = parts, replace(digest_of(parts[0]).summary, files=summary.files)
        except (FormatError, OSError) as error:
            summary = replace(summary, incomplete=incomplete or f"other parts of the run cannot be read: {error}")
        for launcher in self.launchers:
            if launcher.goodbye_at:
                launcher.conclude(summary)
        return summary
