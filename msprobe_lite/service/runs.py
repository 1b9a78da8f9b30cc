"""A run and its clients. Verdicts come back in any order, and enter the report in the order of the calls."""

import time
from collections.abc import Callable
from pathlib import Path

from msprobe_lite.records.messages import Goodbye, Hello, News, encode_message
from msprobe_lite.records.result import Result
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.report.run_report import RunReport

# How long a client that went without a goodbye is given to come back, before its run is reported as incomplete.
GRACE_SECONDS = 10.0
_NEWS_SECONDS = 1.0
# Each costs the client two further runs of an operator, and perhaps a watched step.
_MOST_SUSPECTS = 256


class Client:
    def __init__(self, hello: Hello, run: "Run") -> None:
        self.hello, self.run = hello, run
        self.send_note: Callable[[bytes], None] | None = None
        self.left_at = self.goodbye_at = 0.0
        self.judging = 0
        self._suspects: dict[int, str] = {}
        self.final: Summary | None = None
        self._next = max(hello.resume_from, run.report.last_sequence.get(hello.client, 0) + 1)
        # None holds the place of a call that is being judged.
        self._arrived: dict[int, Result | Tally | Goodbye | None] = {}
        self._news_at, self._has_news = 0.0, False

    def has_had(self, sequence: int) -> bool:
        return sequence < self._next or sequence in self._arrived

    def expect(self, sequence: int) -> None:
        self._arrived[sequence] = None
        self.judging += 1

    def suspect(self, signature: int, result: Result) -> None:
        if signature not in self._suspects and len(self._suspects) < _MOST_SUSPECTS:
            self._suspects[signature] = next(
                output.label for output in result.outputs if output.status is result.status
            )
            self._news_at = 0.0

    def take(self, sequence: int, item: Result | Tally | Goodbye) -> None:
        self.judging -= sequence in self._arrived
        self._arrived[sequence] = item
        while (due := self._arrived.get(self._next)) is not None:
            del self._arrived[self._next]
            self._next += 1
            self._enter(self._next - 1, due)

    def give_up_gaps(self) -> None:
        """A damaged frame that was never resent must not hold back the verdicts behind it."""
        while self._arrived and not self.judging:
            self._next = min(self._arrived)
            item = self._arrived.pop(self._next)
            assert item is not None
            self.take(self._next, item)

    def conclude(self, summary: Summary) -> None:
        self.final = summary
        self.send_news()

    def send_news(self, *, if_due: bool = False) -> None:
        now = time.monotonic()
        if self.send_note and (not if_due or (self._has_news and now - self._news_at >= _NEWS_SECONDS)):
            self._news_at, self._has_news = now, False
            summary = self.final or self.run.report.summary(None if self.hello.launcher else self.hello.client)
            self.send_note(encode_message(News(summary, self.final is not None, self._suspects)))

    def _enter(self, sequence: int, item: Result | Tally | Goodbye) -> None:
        hello, report = self.hello, self.run.report
        if isinstance(item, Result):
            report.add(hello.client, sequence, item)
            for client in (self, *self.run.launchers):
                client._has_news = True
            return
        if not hello.launcher:
            tally = item.tally if isinstance(item, Goodbye) else item
            report.set_client(hello.client, hello.rank, hello.host, tally, finished=isinstance(item, Goodbye))
        if isinstance(item, Tally):
            self.send_news()  # the client may be waiting for it
        else:
            self.goodbye_at = time.monotonic()
            if not hello.launcher:
                report.flush()
                self.conclude(report.summary(hello.client))


class Run:
    def __init__(self, directory: Path, name: str | None) -> None:
        self.name = name
        self.report = RunReport(directory, name)
        self.clients: list[Client] = []
        self.launchers: list[Client] = []

    def join(self, hello: Hello) -> Client:
        client = Client(hello, self)
        (self.launchers if hello.launcher else self.clients).append(client)
        return client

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
            client.give_up_gaps()
        self.report.close()
        ranks = sorted({client.hello.rank for client in self.clients if not client.goodbye_at})
        incomplete = f"rank {', '.join(map(str, ranks))} {why_unfinished}" if ranks else ""
        summary = self.report.summary(incomplete=incomplete)
        for launcher in self.launchers:
            if launcher.goodbye_at:
                launcher.conclude(summary)
        return summary
