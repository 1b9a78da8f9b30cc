"""Everything that an earlier release stored or sent is still read, and a later format is refused by name."""

import shutil
import socket
import sqlite3

import pytest
from helpers.files import DATA, read_csv
from helpers.processes import ServerProcess, run, wait_until

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.codec.control import Hello, StatusUpdate, decode_message, encode_message
from msprobe_lite.records.codec.envelope import read_raw_header
from msprobe_lite.records.summary import Summary
from msprobe_lite.report.csv.rows import result_row
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.database import Store
from msprobe_lite.repro.evidence import find_evidence
from msprobe_lite.transport.frames import ReplyCode, ReplyDecoder

V1 = DATA / "v1"
STORE = "msprobe_20261225000000.sqlite"
# The columns that do not depend on the wording of a release.
STABLE_COLUMNS = (
    "API Name",
    "Forward Test Success",
    "Backward Test Success",
    "Step",
    "Phase",
    "Module",
    "Source",
    "Operator",
)


def stable_cells(path):
    return [[row[column] for column in STABLE_COLUMNS] for row in read_csv(path)]


@pytest.mark.e2e
def test_a_version_1_recording_is_checked_completely(tmp_path):
    assert run("msprobe-lite", "check", V1 / "calls.msprobe", "--out", tmp_path).returncode == 1
    assert stable_cells(next(tmp_path.glob("*result*.csv"))) == stable_cells(V1 / "rows.csv")


@pytest.mark.e2e
def test_a_version_1_client_is_served(tmp_path):
    """A recording is a client's side of the wire, byte for byte."""
    with ServerProcess(tmp_path, tls=False) as server, socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall((V1 / "calls.msprobe").read_bytes())
        wait_until(lambda: "1 wrong operator" in server.output)
    assert stable_cells(next(server.out.glob("*result*.csv"))) == stable_cells(V1 / "rows.csv")


@pytest.mark.e2e
def test_a_version_1_spool_is_finished(tmp_path):
    shutil.copytree(V1 / "spool", tmp_path / "reports" / ".spool-sample")
    with ServerProcess(tmp_path, tls=False) as server:
        wait_until(lambda: "1 wrong operator" in server.output)
    assert stable_cells(next(server.out.glob("*result*.csv"))) == stable_cells(V1 / "rows.csv")
    assert not list(server.out.glob(".spool-*"))


def test_a_version_1_server_is_understood():
    events = list(ReplyDecoder().feed((V1 / "replies.bin").read_bytes()))
    assert [event.code for event in events] == [ReplyCode.OK, ReplyCode.ERROR, ReplyCode.MESSAGE, ReplyCode.DENY]
    update = decode_message(events[2].payload)
    assert (update.final, update.suspects, update.summary.wrong_operators) == (True, {-5: "output 0"}, ["Aten.abs"])


def test_a_version_1_store_opens_completely(tmp_path):
    store = Store.open(shutil.copy(V1 / STORE, tmp_path / STORE))
    rows, expected = list(store.rows()), read_csv(V1 / "rows.csv")
    store.close()
    assert [result_row(row.name, row.result)[:9] for row in rows] == [list(row.values())[:9] for row in expected]
    assert rows[0].result.outputs[0].standard.name == "ulp"
    resumed = RunWriter(tmp_path, "sample")
    resumed.close()
    assert (resumed.summary().wrong_operators, resumed.summary().tally.sent) == (["Aten.abs"], len(rows))


def test_version_1_evidence_is_found_and_later_evidence_is_refused_by_name(tmp_path):
    folder = shutil.copytree(V1, tmp_path / "v1")
    _, kept = find_evidence(folder / STORE, "Aten.abs.0")
    assert kept.read_bytes() in (V1 / "calls.msprobe").read_bytes()
    assert decode_call(bytearray(kept.read_bytes())).op == "aten.abs.default"
    kept.with_name("format.json").write_text('{"version": 99}')
    with pytest.raises(FormatError, match="evidence version 99"):
        find_evidence(folder / STORE, "Aten.abs.0")


def test_a_later_store_is_refused_by_name(tmp_path):
    database = sqlite3.connect(shutil.copy(V1 / STORE, tmp_path / STORE))
    database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(FormatError, match="store version 99"):
        Store.open(tmp_path / STORE)


def test_version_1_keys_are_still_written():
    """A renamed field must keep its stored name, or an older server would not understand this release."""
    body = bytearray((V1 / "sliced.call").read_bytes())
    stored, written = (read_raw_header(each, dict) for each in (body, b"".join(encode_call(decode_call(body), 1))))
    assert stored.keys() <= written.keys()
    assert stored["pieces"][0].keys() == written["pieces"][0].keys()
    assert {"share", "trampled", "unrecorded", "earlier_draw", "start_of_draw", "outline"} <= written.keys()
    assert "asks" in read_raw_header(encode_message(Hello("client", "job")), dict)
    assert "asked" in read_raw_header(encode_message(StatusUpdate(Summary())), dict)
