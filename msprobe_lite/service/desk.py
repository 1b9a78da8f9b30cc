"""The one thread that touches the spool, the runs and their reports."""

import contextlib
import errno
import logging
import queue
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.dispatch.owners import Owner
from msprobe_lite.dispatch.pool import Job, Pool, WorkerError
from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.dispatch.spool import Spool
from msprobe_lite.dispatch.worker import UNREADABLE, unreadable
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.joined import encode_joined
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.origin import Heading
from msprobe_lite.records.policy import DEFAULT_EVIDENCE_BYTES, Policy
from msprobe_lite.records.result import Result, SkipCause, Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.report.csv_files import Layout
from msprobe_lite.report.evidence import Exhibit
from msprobe_lite.report.press import Press
from msprobe_lite.service.allowances import Allowance
from msprobe_lite.service.arrivals import HEAD_BYTES, Arrival, read_arrival, read_hello
from msprobe_lite.service.joins import Joins, Part, answers_of
from msprobe_lite.service.judging import new_judge
from msprobe_lite.service.register import Register
from msprobe_lite.service.runs import Client, Run
from msprobe_lite.service.turns import Turns

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_TICK_SECONDS = 0.25
# Waking the desk costs more than entering a small call's verdict, so while more are to come those wait for a few.
_ANSWER_BATCH = 8
_SMALL_BYTES = 1 << 20
# Nobody finishes its spool: the recordings are still there.
_CHECK = Owner("check")
# Waiting for room does not mend these. The server stops when they have lasted this long.
_UNUSABLE_FOLDER = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST}
GIVE_UP_SECONDS = 10.0


class Progress(NamedTuple):
    clients: int
    queued: int
    verdicts: Counter[Status]


class Pause(NamedTuple):
    """Whose intake must wait, and what is wrong if that is more than a full spool."""

    everyone: bool = False
    runs: frozenset[object] = frozenset()
    trouble: str = ""


class Vitals(NamedTuple):
    runs: int
    held_runs: int
    queued: int
    spool_bytes: int
    workers: int
    verdicts: Counter[Status]


class Desk:
    """The callbacks run on the desk's thread. With `holds_runs`, no run ends before `close`."""

    def __init__(
        self,
        out: Path,
        devices: Sequence[str],
        policy: Policy,
        *,
        holds_runs: bool = False,
        owner: Owner = _CHECK,
        evidence_bytes: int = DEFAULT_EVIDENCE_BYTES,
    ) -> None:
        self._out, self._holds_runs, self._has_heir = out, holds_runs, owner != _CHECK
        self.on_end: Callable[[Run, Summary], None] = lambda run, summary: None
        self.on_pause: Callable[[Pause], None] = lambda pause: None
        self.on_tick: Callable[[Progress], None] = lambda progress: None
        self.on_failure: Callable[[], None] = lambda: None
        # Why the desk has given up, if it has.
        self.failure = ""
        try:
            self._pool = Pool(devices, partial(new_judge, policy), policy.bench_modules)
        except WorkerError as error:
            raise MsprobeError(str(error)) from None
        try:
            self.spool = Spool(out, owner)
        except OSError as error:
            self._pool.close()
            raise MsprobeError(f"cannot write to {out}: {error.strerror}; make room, or give another --out") from None
        if not self._has_heir:
            self.spool.discard_abandoned()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        layout = Layout(policy.headers, policy.two_way, ladder_decides=policy.standard == "msprobe")
        self._register = Register(out, self.spool, evidence_bytes, layout)
        self._verdicts: Counter[Status] = Counter()
        self._answers: deque[tuple[Run, Ticket, Callable[[], None]]] = deque()
        self._joins: weakref.WeakKeyDictionary[Run, Joins] = weakref.WeakKeyDictionary()
        self.queued = 0
        self._turns = Turns()
        self._press = Press()
        self._allowances: weakref.WeakKeyDictionary[Run, Allowance] = weakref.WeakKeyDictionary()
        self._pause = Pause()
        self._report_trouble: OSError | None = None
        self._unusable_since: float | None = None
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

    def finish(self, why_unfinished: str) -> bool:
        """From another thread: waits for every verdict, ends the runs, and returns whether all could be stored."""
        while not self.failure and not self.ask(lambda: not self.queued and self._end_all(why_unfinished)):
            self._drained.wait(_TICK_SECONDS)
        return not self._register.open_runs

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join()
        self._pool.close()
        self._press.close()
        unfinished = self._has_heir and bool(self._register.open_runs)
        if unfinished and not self.failure:
            self.failure = f"some verdicts are not stored; make room in {self._out}, and start the server again"
        self.spool.close(keep=unfinished)

    def recover(self) -> None:
        """Takes over what a server that was killed left in the output folder. Call it before any client is greeted."""
        segments: list[tuple[Hello, list[Ticket]]] = []
        for tickets in self.spool.inherit():
            try:
                segments.append((read_hello(tickets[0].read()), tickets))
            except FormatError:
                self.spool.release(tickets)
        clients = self._register.restore([hello for hello, _ in segments])
        for hello, (head, *tickets) in segments:
            arrivals = []
            for ticket in tickets:
                try:
                    arrivals.append(read_arrival(ticket, ticket.read(HEAD_BYTES)))
                except FormatError:
                    self.spool.release([ticket])  # it was refused when it came
            self.take(clients[hello.client], arrivals)
            self.spool.release([head])
        for hello, _ in segments:
            clients[hello.client].stop_waiting(hello.resume_from)
            clients[hello.client].left_at = time.monotonic()
        if segments:
            log.warning("taking over from a server that did not finish: %d calls wait in its spool", self.queued)

    def greet(self, hello: Hello, send_note: Callable[[bytes], None]) -> Client:
        client = self._register.admit(hello)
        client.send_note = send_note
        client.stop_waiting(hello.resume_from)
        if client.final is not None or hello.launcher:  # a launcher checks that no verdict was lost meanwhile
            client.send_news()
        return client

    def part(self, client: Client) -> None:
        client.send_note, client.left_at = None, time.monotonic()
        self._register.forget_if_done(client)

    def charge(self, client: Client, arrival: Arrival) -> None:
        """Raises `FormatError` if the body must be refused."""
        allowance = self._allowances.get(client.run) or self._allowances.setdefault(client.run, Allowance())
        allowance.charge(client.hello, arrival, len(client.run.clients))

    def vitals(self) -> Vitals:
        runs, workers = len(self._register.open_runs), len(self._pool.depths())
        held = runs if self._pause.everyone else len(self._pause.runs)
        return Vitals(runs, held, self.queued, self.spool.nbytes, workers, self._verdicts.copy())

    def take(self, client: Client, arrivals: Sequence[Arrival]) -> None:
        """Their tickets are the desk's to release from now on."""
        for arrival in arrivals:
            sequence, content, ticket = arrival
            if isinstance(content, Hello) or not client.ordering.expect(sequence):
                self.spool.release([ticket])  # its answer was lost, so the client sent it again
                continue
            self._register.keep_open(client.run)
            if not isinstance(content, Heading):
                client.take(sequence, content, ticket)
                continue
            client.judging += 1
            if content.share is None or len(content.share.members) == 1:
                self._queue(client.run, ticket, partial(self._worker_answered, client, arrival))
            elif parts := self._joins.setdefault(client.run, Joins()).offer(Part(client, arrival, content)):
                self._queue_joined(parts)

    def ask_for_a_step(self, name: str | None) -> int:
        """Of the live clients of the run with that name, or of every run. Returns how many there are."""
        runs = (run for run in self._register.open_runs if name in (None, run.name))
        clients = [client for run in runs for client in run.clients if client.send_note and not client.sent_all_at]
        for client in clients:
            client.asked += 1
            client.send_news()
        return len(clients)

    def set_problem(self, run: object, key: str, problem: str) -> None:
        """Sets or withdraws a problem of a run, which is a receiver's `group`. With None, it is every open run's."""
        for each in self._register.open_runs:
            if run in (None, each):
                each.report.set_problem(key, problem)

    def _queue(self, run: Run, ticket: Ticket, enter: Callable[[Result | str], None]) -> None:
        self._turns.add(run, Job(ticket, partial(Desk._answered, self, run, ticket, enter)))
        self.queued += 1
        self._drained.clear()

    def _queue_joined(self, parts: list[Part]) -> None:
        def enter(answer: Result | str) -> None:
            self.spool.release(held)
            answers: Iterator[Result | str] = repeat(answer) if isinstance(answer, str) else answers_of(parts, answer)
            for part in parts:
                self._worker_answered(part.client, part.arrival, next(answers))

        held: list[Ticket] = []
        try:
            held.append(self.spool.remember(encode_joined([part.arrival.ticket.read() for part in parts])))
        except FileNotFoundError as error:
            enter(unreadable(error))
        except OSError as error:
            enter(f"the server could not join its members: {error.strerror or error}")
        else:
            self._queue(parts[0].client.run, held[0], enter)

    def _give_up_joins(self, run: Run, *, at_once: bool = False) -> None:
        if run in self._joins:
            for part, reason, cause in self._joins[run].given_up(run.clients, at_once=at_once):
                self._judged(part.client, part.arrival, reason, cause)

    def _answered(self, run: Run, ticket: Ticket, enter: Callable[[Result | str], None], answer: Result | str) -> None:
        """On one of the pool's threads."""
        self._answers.append((run, ticket, partial(enter, answer)))
        if len(self._answers) >= min(_ANSWER_BATCH, self._turns.in_pool // 2) or ticket.size > _SMALL_BYTES:
            self.submit(lambda: None)

    def _keep_workers_busy(self) -> None:
        """After every task, so that no worker waits for the frames that are queued before its answer."""
        while self._answers:
            run, ticket, enter = self._answers.popleft()
            self._turns.settle(run, ticket.size)
            self.queued -= 1
            self._attempt(enter)
            if not self.queued:
                self._drained.set()
        if self.queued > self._turns.in_pool and (jobs := list(self._turns.due(len(self._pool.depths())))):
            self._pool.submit(jobs)

    def _worker_answered(self, client: Client, arrival: Arrival, answer: Result | str) -> None:
        """A text in place of a result says how the server failed, so the run must not come out clean."""
        if is_lost := isinstance(answer, str) and answer.startswith(UNREADABLE):
            client.run.report.note_spool_loss(client.hello.client)
        self._judged(client, arrival, answer, SkipCause.OTHER if is_lost else SkipCause.INTERNAL_ERROR)

    def _judged(
        self, client: Client, arrival: Arrival, answer: Result | str, cause: SkipCause = SkipCause.OTHER
    ) -> None:
        sequence, heading, ticket = arrival
        assert isinstance(heading, Heading)
        client.judging -= 1
        result = answer if isinstance(answer, Result) else Result.skipped(heading.op, heading.origin, answer, cause)
        result = replace(result, signature=heading.signature)
        self._verdicts[result.status] += 1
        if result.status >= Status.WARNING:
            client.run.report.offer_evidence(client.hello.client, sequence, Exhibit(heading.signature, *ticket))
        client.take(sequence, result, ticket)
        if result.status is Status.ERROR:
            client.suspect(heading.signature, result)

    def _work(self) -> None:
        next_tick, is_idle = 0.0, True
        while True:
            try:
                task = self._tasks.get(timeout=None if is_idle else max(0, next_tick - time.monotonic()))
            except queue.Empty:
                pass
            else:
                if task is None:
                    return
                self._attempt(task)
            self._attempt(self._keep_workers_busy)
            is_idle = False
            if time.monotonic() >= next_tick:
                self._attempt(self._tick)
                next_tick = time.monotonic() + _TICK_SECONDS
                is_idle = not (self._register.open_runs or self.spool.trouble or self._report_trouble)
            elif self._tasks.empty():
                self._attempt(self._flush_awaited)
            self._regulate()

    def _attempt(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            log.error("cannot keep the reports in %s: %s", self._out, error, exc_info=not isinstance(error, OSError))

    def _regulate(self) -> None:
        trouble = self._weigh_trouble()
        # With nothing to judge, only a frame that is yet to come can empty the spool.
        runs = self._turns.crowding() if self.spool.full else frozenset()
        pause = Pause(bool(trouble) or (self.spool.overfull and self.queued > 0), runs, trouble)
        if bool(trouble) != bool(self._pause.trouble):
            log.warning("%s", trouble or f"{self._out} can be written again; calls are taken")
        if pause != self._pause:
            self._pause = pause
            self.on_pause(pause)

    def _weigh_trouble(self) -> str:
        """Returns why nothing can be written, if that is so. Gives up if it will not pass."""
        if (error := self._report_trouble or self.spool.trouble) is None:
            self._unusable_since = None
            return ""
        cause = "it is not a folder" if error.errno in (errno.EEXIST, errno.ENOTDIR) else error.strerror or str(error)
        trouble, needs_room = f"cannot write to {self._out}: {cause.lower()}", error.errno not in _UNUSABLE_FOLDER
        if needs_room and self._has_heir:
            self._unusable_since = None
        elif self._unusable_since is None:
            self._unusable_since = time.monotonic()
        elif time.monotonic() - self._unusable_since > GIVE_UP_SECONDS and not self.failure:
            self.failure = f"{trouble}; give --out a folder that can be written, and start again"
            self.on_failure()
        return f"{trouble}; no calls are taken until {'there is room' if needs_room else 'it can be written'}"

    @contextlib.contextmanager
    def _writing_reports(self, run: Run) -> Iterator[None]:
        """What could not be written is kept, and the next tick tries again."""
        try:
            yield
        except OSError as error:
            self._report_trouble = error
        except Exception as error:
            if run.note_failure(f"the server cannot store the run ({error}); see its log"):
                log.exception("cannot store a run in %s", self._out)

    def _flush_awaited(self) -> None:
        for run in self._register.open_runs:
            if run.is_awaited:
                with self._writing_reports(run):
                    run.flush()

    def _tick(self) -> None:
        self._report_trouble = None
        for run in list(self._register.open_runs):
            self._attempt(partial(self._tend, run))  # one run's trouble must not reach the next
        self.spool.check_disk()
        connected = sum(client.send_note is not None for run in self._register.open_runs for client in run.clients)
        self.on_tick(Progress(connected, self.queued, self._verdicts))

    def _tend(self, run: Run) -> None:
        if not self._holds_runs:
            self._give_up_joins(run)
        for client in run.clients if self.spool.full else ():
            if not client.judging:
                client.stop_waiting()  # what waits behind a gap must not fill the spool
        with self._writing_reports(run):
            run.flush()
            if run.is_over and not self._holds_runs:
                self._end(run, "went away without closing its session")
        for client in (*run.clients, *run.launchers):
            client.send_news(if_due=True)

    def _end_all(self, why_unfinished: str) -> bool:
        for run in list(self._register.open_runs):
            self._give_up_joins(run, at_once=True)
            with self._writing_reports(run):
                self._end(run, why_unfinished)
            for client in (*run.clients, *run.launchers):
                client.send_news()
        self._regulate()
        return True

    def _end(self, run: Run, why_unfinished: str) -> None:
        summary = run.end(why_unfinished)
        self._register.close(run)
        for store in run.stores:
            self._press.order(store, summary.incomplete)
        if run.clients or run.stores:
            self.on_end(run, summary)
