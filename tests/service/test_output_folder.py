"""Tests that an output folder that is deleted, replaced or shared never makes a run look clean."""

import contextlib
import json
import shutil
import uuid

import pytest
from helpers.clients import FakeRank, make_result, worker_of
from helpers.files import read_csv
from helpers.processes import NEVER, ServerProcess, wait_until
from typer.testing import CliRunner

import msprobe_lite
from msprobe_lite.cli.commands import app
from msprobe_lite.records.codec.control import StatusUpdate, encode_message
from msprobe_lite.records.result import Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.aggregate import aggregate_run
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.discovery import stores_of_run
from msprobe_lite.report.store.rows import ValuesRow

PASS, ERROR = Status.PASS, Status.ERROR


def add_client(report, client, *statuses, rank=0, after=0):
    for sequence, status in enumerate(statuses, after + 1):
        report.add(client, sequence, make_result(status, rank))
    report.set_client(client, rank, "host", Tally(sent=after + len(statuses)), True)
    report.flush()


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def replace_by_a_copy(out):
    out.rename(old := out.with_name("old"))
    shutil.copytree(old, out)


DAMAGE = {
    "folder deleted": shutil.rmtree,
    "folder moved": lambda out: out.rename(out.with_name("old")),
    "folder replaced by a copy": replace_by_a_copy,
    "store deleted": lambda out: next(out.glob("*.sqlite")).unlink(),
    "CSVs deleted": lambda out: [path.unlink() for path in out.glob("*.csv")],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_verdicts_of_a_live_run_are_written_again(tmp_path, damage):
    report = RunWriter(out := tmp_path / "out", None, job="job")
    add_client(report, "first", ERROR, PASS)
    DAMAGE[damage](out)
    add_client(report, "second", PASS)
    report.close()
    assert [row["Forward Test Success"] for row in read_csv(report.summary().files[0])] == ["error", "pass", "pass"]
    stored = aggregate_run(report.path).summary
    assert (stored.checked, stored.errors, stored.tally.problems, stored.incomplete) == (3, 1, (), "")
    assert run_command("report", out).exit_code == 1


def test_a_rank_that_ends_gets_its_deleted_csvs_back(tmp_path):
    report = RunWriter(tmp_path, None)
    report.add("client", 1, make_result(ERROR))
    report.flush()
    DAMAGE["CSVs deleted"](tmp_path)
    add_client(report, "client", after=1)
    assert len(read_csv(report.summary().files[0])) == 1


@pytest.mark.parametrize("damage", ["emptied", "overwritten", "deleted while closed"])
def test_a_run_that_has_lost_verdicts_is_not_clean(tmp_path, damage):
    report = RunWriter(tmp_path, "job")
    add_client(report, "first", PASS)
    if damage == "deleted while closed":
        report.close()
        report.path.unlink()
    else:
        report.path.write_bytes(b"" if damage == "emptied" else b"?" * 50_000)
    add_client(report, "second", PASS, rank=1)
    report.close()
    for summary in (report.summary(), report.summary("first"), aggregate_run(report.path).summary):
        assert "earlier verdicts are lost" in summary.tally.problems[0]
    assert run_command("report", tmp_path, "--run", "job").exit_code == 2


def test_values_that_left_the_spool_do_not_block_the_rows(tmp_path):
    report = RunWriter(tmp_path, None)
    report.add_values(ValuesRow("client", 1, "", 0, 0, (tmp_path / "gone").read_bytes))
    add_client(report, "client", PASS)
    for summary in (report.summary("client"), aggregate_run(report.path).summary):
        assert (summary.checked, summary.exit_status) == (1, 2)
        assert "spool" in summary.tally.problems[0]


@pytest.mark.parametrize("name", ["job", None])
def test_a_run_that_two_servers_have_split_is_read_whole(tmp_path, name):
    one, other = (RunWriter(tmp_path / "out", name, job="job") for _ in range(2))
    add_client(one, "first", ERROR)
    add_client(other, "second", PASS, PASS, rank=1)
    one.close()
    other.close()
    assert stores_of_run(one.path) == stores_of_run(other.path) == [one.path, other.path]
    done = run_command("report", tmp_path / "out", "--format", "json", *(("--run", name) if name else ()))
    assert (done.exit_code, json.loads(done.stdout)["exit_status"]) == (1, 1)
    assert msprobe_lite.load(tmp_path / "out", name).status.tolist() == ["error", "pass", "pass"]
    with contextlib.closing(RunWriter(tmp_path / "healthy", None)) as healthy:
        add_client(healthy, "client", PASS)
    assert run_command("diff", healthy.path, other.path).exit_code == 1
    assert "parts of one run" in str(run_command("diff", one.path, other.path).exception)


def test_later_and_other_jobs_are_runs_of_their_own(tmp_path):
    beside = RunWriter(tmp_path, None, job="another")
    for status in (ERROR, PASS):
        with contextlib.closing(RunWriter(tmp_path, None, job="job")) as report:
            add_client(report, status.name, status)
    add_client(beside, "client", ERROR)
    beside.close()
    assert stores_of_run(report.path) == [report.path]


@pytest.mark.parametrize(("files", "is_lost"), [((), True), (("moved/result.csv",), False)])
def test_a_launcher_notices_that_a_new_server_lacks_the_earlier_verdicts(server, files, is_lost):
    connection = FakeRank(server, job=uuid.uuid4().hex, launcher=True).connection
    for summary in (Summary(checked=5, files=("out/result.csv",)), Summary(checked=3, files=files)):
        connection._on_server_message(encode_message(StatusUpdate(summary)))
    if not is_lost:
        connection.summary = Summary()  # this server has no such file
    assert any("lost earlier verdicts" in problem for problem in connection.finish(Tally()).tally.problems) == is_lost


@pytest.mark.e2e
def test_a_server_whose_folder_is_deleted_counts_the_loss_and_one_that_cannot_write_stops(tmp_path):
    server = ServerProcess(tmp_path, tls=False, slow_seconds=NEVER)
    try:
        launcher, rank = FakeRank(server, launcher=True), FakeRank(server)
        rank.send(2)
        wait_until(lambda: rank.connection.summary.checked == 2)
        worker_of(server).suspend()
        rank.send(3)
        rank.wait_for_acks()
        shutil.rmtree(server.out, ignore_errors=True)
        worker_of(server).resume()
        rank.send(2)
        summaries = [rank.connection.finish(Tally(sent=7)), launcher.connection.finish(Tally())]
        for summary in (*summaries, aggregate_run(next(server.out.glob("*.sqlite"))).summary):
            assert (summary.exit_status, summary.checked, summary.skipped) == (2, 4, 3)
            assert "was deleted or damaged" in summary.tally.problems[0]

        healthy = FakeRank(server, job="next")
        healthy.send(2)
        healthy.finish()

        wait_until(lambda: len(list(server.out.glob("*.html"))) == 2)
        shutil.rmtree(server.out)
        server.out.touch()
        late = FakeRank(server, job="late")
        late.send(1)
        assert server.process.wait(60) == 2
        assert late.connection.finish(Tally(sent=1), timeout=0).exit_status == 2
    finally:
        server.stop(9)
    assert f"msprobe-server: cannot write to {server.out}: it is not a folder; give --out" in server.output
