"""Tests that many runs can share one server, and that its metrics and health check tell the truth."""

import re
import socket
import urllib.error
import urllib.request
from functools import partial

import psutil
import pytest
from helpers.clients import FakeRank, frame, worker_of
from helpers.files import ROOT, read_csv
from helpers.processes import NEVER, ServerProcess, run, wait_until
from prometheus_client.parser import text_string_to_metric_families

from msprobe_lite.dispatch.spool.spool import DEFAULT_LIMITS
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.codec.control import Hello, encode_message
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.tally import Tally
from msprobe_lite.transport.frames import ReplyCode, ReplyDecoder

pytestmark = [pytest.mark.e2e, pytest.mark.oldest_dependencies]


@pytest.fixture(scope="module")
def monitored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitored")
    with ServerProcess(folder, "--metrics-port", 0, tls=False, slow_seconds=NEVER) as server:
        server.metrics_url = wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", server.output))[0]
        yield server


def get_page(server, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.metrics_url + path) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def metric(server, name):
    families = text_string_to_metric_families(get_page(server, "/metrics")[1])
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"msprobe_{name}")


def test_a_run_that_has_filled_the_spool_does_not_delay_another(monitored):
    worker, busy = worker_of(monitored), FakeRank(monitored, job="busy")
    worker.suspend()
    try:
        busy.send(300)
        busy.send(DEFAULT_LIMITS.entries, call=Call("aten.neg.default", skip_reason="left out"))
        wait_until(lambda: metric(monitored, "held_runs") == 1)
        busy.send(1)
        quiet = FakeRank(monitored, job="quiet")
        for _ in range(3):
            quiet.send(1)
            quiet.wait_for_acks()
        assert busy.has_unacknowledged_frames
    finally:
        worker.resume()
    quiet.finish()
    assert metric(monitored, "queued_calls") > DEFAULT_LIMITS.entries / 2
    summary = busy.connection.finish(Tally(sent=busy.sent))
    assert (summary.checked, summary.skipped) == (301, DEFAULT_LIMITS.entries)
    assert metric(monitored, "verdicts_total") == busy.sent + quiet.sent


def calls(*headers):
    return [partial(encode_call, Call(op, Origin(rank), skip_reason="left out")) for op, rank in headers]


def messages(*records):
    return [lambda sequence, record=record: [encode_message(record, sequence)] for record in records]


@pytest.mark.parametrize(
    ("hello", "bodies", "reason"),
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
def test_a_message_beyond_a_limit_is_refused_with_the_reason(monitored, hello, bodies, reason):
    every = [*messages(Hello(reason, reason, **hello)), *bodies]
    with socket.create_connection(("127.0.0.1", monitored.port)) as connection:
        for sequence, body in enumerate(encode(sequence) for sequence, encode in enumerate(every)):
            connection.sendall(frame(sequence, *body))
        events = [
            event
            for event in ReplyDecoder().feed(connection.makefile("rb").read())
            if event.code is not ReplyCode.MESSAGE
        ]
    assert [event.code for event in events] == [ReplyCode.OK] * len(bodies) + [ReplyCode.DENY]
    assert reason in events[-1].payload.decode()


def test_a_hostile_name_reaches_no_path_formula_or_terminal(monitored):
    name, before = "../../\x1b[2J\n=run", set(monitored.out.parent.iterdir())
    rank = FakeRank(monitored, run=name)
    rank.send(1, call=Call(name, skip_reason=name), module="=" + name * 1000)
    (row,) = read_csv(rank.connection.finish(Tally(sent=1)).files[0])
    assert (row["Module"][:5], len(row["Module"])) == ("'=../", 2001)
    wait_until(lambda: r"run ../../\x1b[2J\n=run" in monitored.output)
    assert "\x1b" not in monitored.output
    assert set(monitored.out.parent.iterdir()) == before
    assert not [path for path in monitored.out.rglob("*") if "run" in path.name]


def test_the_health_check_follows_the_workers(monitored):
    assert (get_page(monitored, "/health"), get_page(monitored, "/other")[0]) == ((200, "ok\n"), 404)
    worker_of(monitored).kill()
    wait_until(lambda: get_page(monitored, "/health") == (503, "no worker is running\n"))
    wait_until(lambda: metric(monitored, "healthy") == 1)
    assert re.search(r"^\d{4}-\S+ msprobe_lite: the worker for cpu is lost", monitored.output, re.MULTILINE)


def test_the_systemd_unit_starts_the_server_with_flags_that_it_has():
    (command,) = re.findall(r"^ExecStart=(.*)", (ROOT / "configs" / "msprobe-server.service").read_text(), re.MULTILINE)
    assert "msprobe-server --" in command
    assert set(re.findall(r"--[a-z-]+", command)) <= set(
        re.findall(r"--[a-z-]+", run("msprobe-server", "--help").stdout)
    )


def test_the_servers_main_process_does_not_load_torch(monitored):
    rank = FakeRank(monitored, job="no torch")
    rank.send(1)
    rank.finish()

    def has_torch(process):
        return any("libtorch" in each.path for each in process.memory_maps())

    assert (has_torch(psutil.Process(monitored.process.pid)), has_torch(worker_of(monitored))) == (False, True)
