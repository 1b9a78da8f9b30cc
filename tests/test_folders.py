"""An output folder that is deleted, replaced or shared never turns a run clean."""

import contextlib
import json
import shutil
import uuid

import pytest
from clients import Rank, worker_of
from support import ServerProcess, read_csv, wait_until
from typer.testing import CliRunner

import msprobe_lite
from msprobe_lite.cli.commands import app
from msprobe_lite.dispatch.owners import Owner
from msprobe_lite.dispatch.spool import Appender, Spool
from msprobe_lite.records.messages import Goodbye, Hello, News, encode_message
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.report.digest import digest_of
from msprobe_lite.report.parts import parts_of
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.report.store import Progress, ValuesRow
from msprobe_lite.service.runs import Run

PASS, ERROR = Status.PASS, Status.ERROR


def result(status=PASS, rank=0):
    outputs = (OutputResult("output 0", status, "bound", "why", "float32", (2,)),)
    return Result("aten.mm.default", Origin(rank), status, "why", outputs)


def finish(report, client, *statuses, rank=0, after=0):
    for sequence, status in enumerate(statuses, after + 1):
        report.add(client, sequence, result(status, rank))
    report.set_client(client, rank, "host", Tally(sent=after + len(statuses)), True)
    report.flush()


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def replace_by_a_copy(out):
    out.rename(old := out.with_name("old"))
    shutil.copytree(old, out)


HARMS = {
    "folder deleted": shutil.rmtree,
    "folder moved": lambda out: out.rename(out.with_name("old")),
    "folder replaced by a copy": replace_by_a_copy,
    "store deleted": lambda out: next(out.glob("*.sqlite")).unlink(),
    "CSVs deleted": lambda out: [path.unlink() for path in out.glob("*.csv")],
}


@pytest.mark.parametrize("harm", HARMS)
def test_the_verdicts_of_a_live_run_are_written_again(tmp_path, harm):
    report = RunReport(out := tmp_path / "out", None, job="job")
    finish(report, "first", ERROR, PASS)
    HARMS[harm](out)
    finish(report, "second", PASS)
    report.close()
    assert [row["Forward Test Success"] for row in read_csv(report.summary().files[0])] == ["error", "pass", "pass"]
    stored = digest_of(report.path).summary
    assert (stored.checked, stored.errors, stored.tally.problems, stored.incomplete) == (3, 1, (), "")
    assert command("report", out).exit_code == 1


def test_a_rank_that_ends_gets_its_deleted_csvs_back(tmp_path):
    report = RunReport(tmp_path, None)
    report.add("client", 1, result(ERROR))
    report.flush()
    HARMS["CSVs deleted"](tmp_path)
    finish(report, "client", after=1)
    assert len(read_csv(report.summary().files[0])) == 1


@pytest.mark.parametrize("harm", ["emptied", "overwritten", "deleted while closed"])
def test_a_run_that_has_lost_verdicts_is_not_clean(tmp_path, harm):
    report = RunReport(tmp_path, "job")
    finish(report, "first", PASS)
    if harm == "deleted while closed":
        report.close()
        report.path.unlink()
    else:
        report.path.write_bytes(b"" if harm == "emptied" else b"?" * 50_000)
    finish(report, "second", PASS, rank=1)
    report.close()
    for summary in (report.summary(), report.summary("first"), digest_of(report.path).summary):
        assert "earlier verdicts are lost" in summary.tally.problems[0]
    assert command("report", tmp_path, "--run", "job").exit_code == 2


def test_values_that_left_the_spool_do_not_hold_the_rows_up(tmp_path):
    report = RunReport(tmp_path, None)
    report.add_values(ValuesRow("client", 1, "", 0, 0, (tmp_path / "gone").read_bytes))
    finish(report, "client", PASS)
    for summary in (report.summary("client"), digest_of(report.path).summary):
        assert (summary.checked, summary.exit_status) == (1, 2)
        assert "spool" in summary.tally.problems[0]


@pytest.mark.parametrize("name", ["job", None])
def test_a_run_that_two_servers_have_split_is_read_whole(tmp_path, name):
    one, other = (RunReport(tmp_path / "out", name, job="job") for _ in range(2))
    finish(one, "first", ERROR)
    finish(other, "second", PASS, PASS, rank=1)
    one.close()
    other.close()
    assert parts_of(one.path) == parts_of(other.path) == [one.path, other.path]
    done = command("report", tmp_path / "out", "--format", "json", *(("--run", name) if name else ()))
    assert (done.exit_code, json.loads(done.stdout)["exit_status"]) == (1, 1)
    assert msprobe_lite.load(tmp_path / "out", name).status.tolist() == ["error", "pass", "pass"]
    with contextlib.closing(RunReport(tmp_path / "healthy", None)) as healthy:
        finish(healthy, "client", PASS)
    assert command("diff", healthy.path, other.path).exit_code == 1
    assert "parts of one run" in str(command("diff", one.path, other.path).exception)


def test_later_and_other_jobs_are_runs_of_their_own(tmp_path):
    beside = RunReport(tmp_path, None, job="another")
    for status in (ERROR, PASS):
        with contextlib.closing(RunReport(tmp_path, None, job="job")) as report:
            finish(report, status.name, status)
    finish(beside, "client", ERROR)
    beside.close()
    assert parts_of(report.path) == [report.path]


class Stage:
    """A run whose clients send messages, with no server around it."""

    def __init__(self, folder):
        self.spool = Spool(folder, Owner())
        self.run = Run(RunReport(folder, "job"), self.spool)

    def client(self, *items, connected=False, **hello):
        client = self.run.join(Hello(uuid.uuid4().hex, "job", **hello), Progress())
        client.send_note = (lambda note: None) if connected else None
        for sequence, item in enumerate(items, 1):
            client.ordering.expect(sequence)
            client.take(sequence, item, self.spool.remember(b"body"))
        return client

    def healthy(self):
        return self.client(result(), Goodbye(Tally(sent=1)))

    def end(self):
        """Returns the server's summary, which a later report must agree with."""
        summary = self.run.end("went away")
        self.spool.close()
        stored = digest_of(self.run.report.path).summary
        assert (stored.exit_status, bool(stored.incomplete)) == (summary.exit_status, bool(summary.incomplete))
        assert stored.tally == summary.tally
        return summary


@pytest.mark.parametrize(
    ("items", "options", "status"),
    [
        ((), {"rank": 1}, 2),
        ((Tally(at_rest=True),), {"rank": 1}, 0),
        ((Tally(at_rest=True),), {"rank": 1, "connected": True}, 2),
        ((Tally(at_rest=True), result(rank=1)), {"rank": 1}, 2),
        ((), {"launcher": True}, 2),
        ((Goodbye(Tally()),), {"launcher": True}, 0),
        ((Goodbye(Tally(problems=("the command failed",))),), {"launcher": True}, 2),
    ],
    ids=["silent", "at rest", "may wake", "woke", "launcher killed", "command succeeded", "command failed"],
)
def test_the_server_and_a_later_report_agree_on_how_a_run_ended(tmp_path, items, options, status):
    stage = Stage(tmp_path)
    stage.healthy()
    stage.client(*items, **options)
    summary = stage.end()
    assert summary.exit_status == status
    assert bool(summary.incomplete) == (status == 2 and "rank" in options)


def test_a_start_that_was_cut_off_counts_in_the_next_one(tmp_path):
    first = Stage(tmp_path)
    first.client(result(rank=3), rank=3)
    first.end()
    second = Stage(tmp_path)
    second.healthy()
    assert second.end().incomplete == "rank 3 went away"


def test_a_server_reports_the_part_that_another_has_judged(tmp_path):
    one, other = Stage(tmp_path), Stage(tmp_path)
    one.client(result(ERROR), Goodbye(Tally(sent=1)))
    other.healthy()
    for stage in (one, other):
        stage.run.flush()
    assert [stage.end().errors for stage in (one, other)] == [1, 1]


def test_a_launcher_alone_leaves_a_store_only_if_it_has_something_to_say(tmp_path):
    stage = Stage(tmp_path)
    stage.client(Goodbye(Tally()), launcher=True)
    stage.run.flush()
    assert not list(tmp_path.glob("*.sqlite"))
    launcher = stage.client(Goodbye(Tally(problems=("the command failed",))), launcher=True)
    assert stage.end().tally.problems == launcher.final.tally.problems == ("the command failed",)


@pytest.mark.parametrize("harm", ["folder deleted", "folder replaced by a copy"])
def test_the_spool_goes_on_and_stays_its_owners(tmp_path, harm):
    spool = Spool(out := tmp_path / "out", Owner("server"))

    def spooled(body):
        appender.begin(len(body), b"")
        appender.write(body)
        ticket = appender.finish()
        appender.flush()
        return ticket

    appender = Appender(spool, b"head")
    spooled(b"before")
    HARMS[harm](out)
    appender = appender if harm == "folder deleted" else Appender(spool, b"head")
    assert spooled(b"after").read() == b"after"
    assert not list(Spool(out, Owner("server")).inherit())


@pytest.mark.parametrize(("files", "is_lost"), [((), True), (("moved/result.csv",), False)])
def test_a_launcher_notices_that_a_new_server_lacks_the_earlier_verdicts(server, files, is_lost):
    outlet = Rank(server, job=uuid.uuid4().hex, launcher=True).outlet
    for summary in (Summary(checked=5, files=("out/result.csv",)), Summary(checked=3, files=files)):
        outlet._on_note(encode_message(News(summary)))
    if not is_lost:
        outlet.summary = Summary()  # this server has no such file
    assert any("lost earlier verdicts" in problem for problem in outlet.finish(Tally()).tally.problems) == is_lost


def test_a_server_whose_folder_is_deleted_counts_the_loss_and_one_that_cannot_write_stops(tmp_path):
    server = ServerProcess(tmp_path, tls=False)
    try:
        launcher, rank = Rank(server, launcher=True), Rank(server)
        rank.send(2)
        wait_until(lambda: rank.outlet.summary.checked == 2)
        worker_of(server).suspend()
        rank.send(3)
        rank.wait_for_answers()
        shutil.rmtree(server.out, ignore_errors=True)
        worker_of(server).resume()
        rank.send(2)
        summaries = [rank.outlet.finish(Tally(sent=7)), launcher.outlet.finish(Tally())]
        for summary in (*summaries, digest_of(next(server.out.glob("*.sqlite"))).summary):
            assert (summary.exit_status, summary.checked, summary.skipped) == (2, 4, 3)
            assert "was deleted or damaged" in summary.tally.problems[0]

        healthy = Rank(server, job="next")
        healthy.send(2)
        healthy.finish()

        wait_until(lambda: len(list(server.out.glob("*.html"))) == 2)
        shutil.rmtree(server.out)
        server.out.touch()
        late = Rank(server, job="late")
        late.send(1)
        assert server.process.wait(60) == 2
        assert late.outlet.finish(Tally(sent=1), timeout=0).exit_status == 2
    finally:
        server.stop(9)
    assert f"msprobe-server: cannot write to {server.out}: it is not a folder; give --out" in server.output
