"""The one thread that touches the spool, the runs and their reports."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.dispatch.pool import Job, Pool, WorkerError
from msprobe_lite.dispatch.spool import Spool, Ticket
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.origin import Heading
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.service.judging import new_judge
from msprobe_lite.service.runs import Client, Run

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_TICK_SECONDS = 0.25
# A client that has finished may connect once more, if the last news did not reach it.
_REMEMBERED_CLIENTS = 10_000


class Progress(NamedTuple):
    clients: int
    queued: int
    verdicts: Counter[Status]


class Desk:
    """The callbacks run on the desk's thread. With `holds_runs`, no run ends before `close`."""

    def __init__(self, out: Path, devices: Sequence[str], policy: Policy, *, holds_runs: bool = False) -> None:
        self._out, self._holds_runs = out, holds_runs
        self.on_end: Callable[[Run, Summary], None] = lambda run, summary: None
        self.on_full: Callable[[bool], None] = lambda full: None
        self.on_tick: Callable[[Progress], None] = lambda progress: None
        try:
            self._pool = Pool(devices, partial(new_judge, policy))
        except WorkerError as error:
            raise MsprobeError(str(error)) from None
        self.spool = Spool(out)
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._runs: dict[tuple[str, str], Run] = {}
        self._open_runs: list[Run] = []
        self._clients: dict[str, Client] = {}
        self._verdicts: Counter[Status] = Counter()
        self.queued, self._was_full = 0, False
        self._drained = threading.Event()
        self._drained.set()
        self._thread = threading.Thread(target=self._work, name="msprobe-desk", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def ask(self, question: Callable[[], Answer]) -> Answer:
        """From another thread: runs it here, and waits."""
        future: Future[Answer] = Future()

        def answer() -> None:
            try:
                future.set_result(question())
            except Exception as error:
                future.set_exception(error)

        self.submit(answer)
        return future.result()

    def finish(self, why_unfinished: str) -> None:
        """From another thread: waits until every call that was taken has its verdict, and ends the runs."""
        while not self.ask(lambda: not self.queued and self._end_all(why_unfinished)):
            self._drained.wait()

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join()
        self._pool.close()
        self.spool.close()

    def admit(self, hello: Hello) -> Client:
        client = self._clients.get(hello.client)
        if client is None:
            key = ("name", hello.run) if hello.run else ("job", hello.job)
            if key not in self._runs:
                self._runs[key] = Run(self._out, hello.run)
            client = self._clients[hello.client] = self._runs[key].join(hello)
            self._forget_old_clients()
        if client.final is None and client.run not in self._open_runs:
            self._open_runs.append(client.run)
        return client

    def judge(self, client: Client, sequence: int, heading: Heading, ticket: Ticket) -> None:
        def judged(answer: Result | str) -> None:
            self.queued -= 1
            if not self.queued:
                self._drained.set()
            self.spool.release(ticket)
            result = answer if isinstance(answer, Result) else Result.skipped(heading.op, heading.origin, answer)
            self._verdicts[result.status] += 1
            if result.status is Status.ERROR:
                client.suspect(heading.signature, result)
            client.take(sequence, result)

        client.expect(sequence)
        self.queued += 1
        self._drained.clear()
        if client.run not in self._open_runs:
            self._open_runs.append(client.run)
        self._pool.submit(Job(ticket, lambda answer: self.submit(lambda: judged(answer))))

    def _work(self) -> None:
        next_tick = 0.0
        while True:
            try:
                task = self._tasks.get(timeout=_TICK_SECONDS if self._open_runs or next_tick else None)
            except queue.Empty:
                task = self._tick
            if task is None:
                return
            self._attempt(task)
            if self.spool.full != self._was_full:
                self._was_full = self.spool.full
                self.on_full(self._was_full)
            if task == self._tick:
                next_tick = 0.0
            elif not next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
            elif time.monotonic() > next_tick:
                self._attempt(self._tick)
                next_tick = time.monotonic() + _TICK_SECONDS

    def _attempt(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            log.error("cannot keep the reports in %s: %s", self._out, error, exc_info=not isinstance(error, OSError))

    def _tick(self) -> None:
        for run in list(self._open_runs):
            run.report.flush()
            for client in (*run.clients, *run.launchers):
                client.send_news(if_due=True)
            if run.is_over and not self._holds_runs:
                self._end(run, "went away without closing its session")
        connected = sum(client.send_note is not None for run in self._open_runs for client in run.clients)
        self.on_tick(Progress(connected, self.queued, self._verdicts))

    def _end_all(self, why_unfinished: str) -> bool:
        for run in list(self._open_runs):
            self._end(run, why_unfinished)
            for client in (*run.clients, *run.launchers):
                client.send_news()
        return True

    def _end(self, run: Run, why_unfinished: str) -> None:
        self._open_runs.remove(run)
        self._runs = {key: other for key, other in self._runs.items() if other is not run}
        summary = run.end(why_unfinished)
        if run.clients:
            self.on_end(run, summary)

    def _forget_old_clients(self) -> None:
        if len(self._clients) > _REMEMBERED_CLIENTS:
            self._clients = {key: client for key, client in self._clients.items() if client.run in self._open_runs}
