"""The two promises: what a release stored still opens, and what it offered is still there."""

import inspect
import re
import shutil
import socket
import sqlite3

import pytest
from support import ROOT, SAMPLES, ServerProcess, read_csv, run, wait_until

import msprobe_lite
from msprobe_lite import testing
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.call_codec import decode_call
from msprobe_lite.records.messages import decode_message
from msprobe_lite.report.csv_files import result_row
from msprobe_lite.report.picking import pick_call
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.report.store import Store
from msprobe_lite.transport.frames import ReplyDecoder, Word

V1 = SAMPLES / "v1"
STORE = "msprobe_20261225000000.sqlite"
LASTING = ("API Name", "Forward Test Success", "Backward Test Success", "Step", "Phase", "Module", "Source", "Operator")


def lasting_cells(path):
    return [[row[column] for column in LASTING] for row in read_csv(path)]


def test_a_version_1_recording_is_judged_whole(tmp_path):
    assert run("msprobe-lite", "check", V1 / "calls.msprobe", "--out", tmp_path).returncode == 1
    assert lasting_cells(next(tmp_path.glob("*result*.csv"))) == lasting_cells(V1 / "rows.csv")


def test_a_version_1_client_is_served(tmp_path):
    """A recording is a client's side of the wire, byte for byte."""
    with ServerProcess(tmp_path, tls=False) as server, socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall((V1 / "calls.msprobe").read_bytes())
        wait_until(lambda: "1 wrong operator" in server.output)
    assert lasting_cells(next(server.out.glob("*result*.csv"))) == lasting_cells(V1 / "rows.csv")


def test_a_version_1_spool_is_finished(tmp_path):
    shutil.copytree(V1 / "spool", tmp_path / "reports" / ".spool-sample")
    with ServerProcess(tmp_path, tls=False) as server:
        wait_until(lambda: "1 wrong operator" in server.output)
    assert lasting_cells(next(server.out.glob("*result*.csv"))) == lasting_cells(V1 / "rows.csv")
    assert not list(server.out.glob(".spool-*"))


def test_a_version_1_server_is_understood():
    events = list(ReplyDecoder().feed((V1 / "replies.bin").read_bytes()))
    assert [event.word for event in events] == [Word.OK, Word.ERROR, Word.NOTE, Word.DENY]
    news = decode_message(events[2].payload)
    assert (news.final, news.suspects, news.summary.wrong_operators) == (True, {-5: "output 0"}, ["Aten.abs"])


def test_a_version_1_store_opens_whole(tmp_path):
    store = Store.open(shutil.copy(V1 / STORE, tmp_path / STORE))
    rows, expected = list(store.rows()), read_csv(V1 / "rows.csv")
    store.close()
    assert [result_row(row.name, row.result)[:9] for row in rows] == [list(row.values())[:9] for row in expected]
    assert rows[0].result.outputs[0].standard.name == "ulp"
    resumed = RunReport(tmp_path, "sample")
    resumed.close()
    assert (resumed.summary().wrong_operators, resumed.summary().tally.sent) == (["Aten.abs"], len(rows))


def test_version_1_evidence_is_found_and_later_evidence_is_refused_by_name(tmp_path):
    folder = shutil.copytree(V1, tmp_path / "v1")
    _, kept = pick_call(folder / STORE, "Aten.abs.0")
    assert kept.read_bytes() in (V1 / "calls.msprobe").read_bytes()
    assert decode_call(bytearray(kept.read_bytes())).op == "aten.abs.default"
    kept.with_name("format.json").write_text('{"version": 99}')
    with pytest.raises(FormatError, match="evidence version 99"):
        pick_call(folder / STORE, "Aten.abs.0")


def test_a_later_store_is_refused_by_name(tmp_path):
    database = sqlite3.connect(shutil.copy(V1 / STORE, tmp_path / STORE))
    database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(FormatError, match="store version 99"):
        Store.open(tmp_path / STORE)


def test_the_manual_lists_the_whole_public_surface():
    listed = set(re.findall(r"[\w-]+", (ROOT / "docs" / "reference.md").read_text()))
    names = {*msprobe_lite.__all__, *testing.__all__, *inspect.signature(msprobe_lite.attach).parameters}
    for kind in (msprobe_lite.Session, msprobe_lite.Summary, msprobe_lite.Finding, testing.Fault):
        names |= {name for name in dir(kind) if not name.startswith("_")}
    commands = ("demo", "run", "certs", "check", "ask", "report", "diff", "repro", "sweep")
    for command in (["msprobe-server"], *(["msprobe-lite", name] for name in commands)):
        names |= set(re.findall(r"--[a-z-]+", run(*command, "--help").stdout))
    assert names - listed == set()
