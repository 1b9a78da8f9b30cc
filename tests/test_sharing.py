"""Many runs on one server: each gets its share, and none can harm another."""

import re
import socket
import urllib.error
import urllib.request
from functools import partial

import pytest
from clients import Rank, worker_of
from prometheus_client.parser import text_string_to_metric_families
from support import ROOT, ServerProcess, read_csv, run, wait_until

from msprobe_lite.dispatch.pool import Job
from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.dispatch.spool import SPOOL_ENTRIES
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Hello, encode_message
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.summary import Tally
from msprobe_lite.report.store import Progress
from msprobe_lite.service.ordering import MAX_GAPS, Ordering
from msprobe_lite.service.turns import CALL_COST, Turns
from msprobe_lite.transport.frames import Label, ReplyDecoder, Word, frame_header


def judged(turns, count):
    """By one worker, which takes them in the order in which it is given them."""
    given, order = [], []
    while len(order) < count:
        given += turns.due(1)
        ticket = given.pop(0).ticket
        turns.settle(ticket.path, ticket.size)
        order.append(ticket.path)
    return "".join(order)


def add(turns, run, count, size=0):
    for number in range(count):
        turns.add(run, Job(Ticket(run, number, size), print))


def test_runs_take_turns_by_the_cost_of_their_calls():
    turns = Turns()
    add(turns, "a", 100)
    add(turns, "B", 100, 2 * CALL_COST)
    assert judged(turns, 12) == "aBaaaBaaaBaa"


@pytest.mark.parametrize(("size", "ahead"), [(0, 16), (1 << 30, 2)])
def test_a_newcomer_waits_only_for_what_the_worker_was_given(size, ahead):
    turns = Turns()
    add(turns, "busy", 1000, size)
    given = list(turns.due(1))
    add(turns, "new", 1)
    turns.settle("busy", size)
    assert (len(given), [job.ticket.path for job in turns.due(1)]) == (ahead, ["new"])
    assert turns.crowding() == {"busy"}


def test_the_gaps_that_are_remembered_are_bounded():
    ordering = Ordering(Progress())
    for sequence in range(2, 10_002, 2):
        assert ordering.expect(sequence)
        ordering.fill(sequence, "body")
    ordering.stop_waiting()
    assert (len(list(ordering.due())), len(ordering.progress.missed)) == (5000, MAX_GAPS)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("watched"), "--metrics-port", 0, tls=False) as server:
        server.pages = wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", server.output))[0]
        yield server


def page(server, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.pages + path) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def figure(server, name):
    families = text_string_to_metric_families(page(server, "/metrics")[1])
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"msprobe_{name}")


def test_a_run_that_has_filled_the_spool_holds_up_no_other(watched):
    worker, busy = worker_of(watched), Rank(watched, job="busy")
    worker.suspend()
    try:
        busy.send(300)
        busy.send(SPOOL_ENTRIES, call=Call("aten.neg.default", unrecorded="left out"))
        wait_until(lambda: figure(watched, "held_runs") == 1)
        busy.send(1)
        quiet = Rank(watched, job="quiet")
        for _ in range(3):
            quiet.send(1)
            quiet.wait_for_answers()
        assert busy.outlet._link.idle_for(-1)
    finally:
        worker.resume()
    quiet.finish()
    assert figure(watched, "queued_calls") > SPOOL_ENTRIES / 2
    summary = busy.outlet.finish(Tally(sent=busy.sent))
    assert (summary.checked, summary.skipped) == (301, SPOOL_ENTRIES)
    assert figure(watched, "verdicts_total") == busy.sent + quiet.sent


def calls(*headings):
    return [partial(encode_call, Call(op, Origin(rank), unrecorded="left out")) for op, rank in headings]


def messages(*records):
    return [lambda sequence, record=record: [encode_message(record, sequence)] for record in records]


@pytest.mark.parametrize(
    ("hello", "bodies", "words"),
    [
        ({"rank": -1}, [], "-1 is not a rank"),
        ({"run": "x" * 3000}, [], "a name in the hello is too long"),
        ({}, calls(("aten.neg.default", 1 << 20)), "1048576 is not a rank"),
        ({}, calls(*(("aten.neg.default", rank) for rank in range(9))), "too many ranks"),
        ({}, calls(*((f"aten.neg.{number}", 0) for number in range(2049))), "too many operators"),
        ({}, messages(Tally(passed_over={"views": 1 << 63})), "is not a count"),
        ({}, messages(Tally(unseen=("x" * 300_000,))), "a TALLY has"),
        ({"launcher": True}, calls(("aten.neg.default", 0)), "a launcher may send no call"),
        ({"launcher": True}, messages(*[Tally()] * 17), "16 messages at most"),
    ],
)
def test_what_is_beyond_a_limit_is_refused_with_the_reason(watched, hello, bodies, words):
    every = [*messages(Hello(words, words, **hello)), *bodies]
    with socket.create_connection(("127.0.0.1", watched.port)) as peer:
        for sequence, body in enumerate(encode(sequence) for sequence, encode in enumerate(every)):
            peer.sendall(b"".join([frame_header(Label(sequence), body), *body]))
        events = [event for event in ReplyDecoder().feed(peer.makefile("rb").read()) if event.word is not Word.NOTE]
    assert [event.word for event in events] == [Word.OK] * len(bodies) + [Word.DENY]
    assert words in events[-1].payload.decode()


def test_names_stay_text(watched):
    name, before = "../../\x1b[2J\n=run", set(watched.out.parent.iterdir())
    rank = Rank(watched, run=name)
    rank.send(1, call=Call(name, unrecorded=name), module="=" + name * 1000)
    (row,) = read_csv(rank.outlet.finish(Tally(sent=1)).files[0])
    assert (row["Module"][:5], len(row["Module"])) == ("'=../", 2001)
    wait_until(lambda: r"run ../../\x1b[2J\n=run" in watched.output)
    assert "\x1b" not in watched.output
    assert set(watched.out.parent.iterdir()) == before
    assert not [path for path in watched.out.rglob("*") if "run" in path.name]


def test_the_health_check_follows_the_workers(watched):
    assert (page(watched, "/health"), page(watched, "/other")[0]) == ((200, "ok\n"), 404)
    worker_of(watched).kill()
    wait_until(lambda: page(watched, "/health") == (503, "no worker is running\n"))
    wait_until(lambda: figure(watched, "healthy") == 1)
    assert re.search(r"^\d{4}-\S+ msprobe_lite: the worker for cpu is lost", watched.output, re.MULTILINE)


def test_the_systemd_unit_starts_the_server_with_flags_that_it_has():
    (command,) = re.findall(r"^ExecStart=(.*)", (ROOT / "configs" / "msprobe-server.service").read_text(), re.MULTILINE)
    assert "msprobe-server --" in command
    assert set(re.findall(r"--[a-z-]+", command)) <= set(
        re.findall(r"--[a-z-]+", run("msprobe-server", "--help").stdout)
    )
