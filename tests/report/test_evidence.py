"""Which wrong calls a run keeps for reproducers."""

import dataclasses
import re

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.clients import FakeRank

from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store import evidence
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.discovery import find_client_stores
from msprobe_lite.report.store.evidence import EvidenceRef, evidence_finder
from msprobe_lite.repro.evidence import find_evidence

ERROR, WARNING = Status.ERROR, Status.WARNING


def add_call(writer, spool, sequence, op, status=ERROR, signature=0, size=100, client="client"):
    path = spool / f"{sequence}.segment"
    path.write_bytes(b"before" + bytes([sequence]) * size + b"after")
    writer.offer_evidence(client, sequence, EvidenceRef(signature, str(path), 6, size))
    writer.add(client, sequence, Result(f"aten.{op}.default", Origin(), status))
    writer.commit()


def kept(writer):
    """Return the names of the calls that have evidence, after checking that each file holds its call's body."""
    store = Store.open(writer.path)
    paths = [(row, evidence_finder(writer.path)(row)) for row in store.rows()]
    store.close()
    assert all(set(path.read_bytes()) == {row.sequence} for row, path in paths if path)
    assert {path for _, path in paths if path} == set(writer.path.parent.glob("*.evidence/*.call"))
    return [row.name.removeprefix("Aten.") for row, path in paths if path]


def test_a_wrong_call_is_kept_byte_for_byte_and_a_correct_one_is_not(server):
    rank, correct = FakeRank(server, rank=5, job="evidence"), call_of(torch.neg, torch.rand(2_000_000))
    wrong = tampered(correct, lambda values: values + 1)
    rank.send(1, call=correct)
    rank.send(1, call=wrong)
    timestamp = re.search(r"_(\d{14})_", rank.connection.finish(Tally(sent=2)).files[0])[1]
    store = server.out / f"msprobe_{timestamp}.sqlite"
    sent = b"".join(encode_call(dataclasses.replace(wrong, origin=Origin(5, 1)), 2))
    assert find_evidence(store, "Aten.neg.1", 5)[1].read_bytes() == sent
    assert len(list(store.with_suffix(".evidence").glob("*.call"))) == 1


def test_the_first_few_of_each_signature_are_kept_also_across_a_restart(tmp_path):
    for sequence, (status, signature) in enumerate([(WARNING, 1)] * 4 + [(ERROR, 1)] * 4 + [(ERROR, 2)]):
        writer = RunWriter(tmp_path, "run")
        add_call(writer, tmp_path, sequence, "mm", status, signature)
        writer.close()
    assert kept(writer) == ["mm.0", "mm.1", "mm.2", "mm.4", "mm.5", "mm.6", "mm.8"]


@pytest.mark.parametrize(("quota", "files"), [(300, 99), (9999, 3)])
def test_an_error_evicts_a_warning_and_a_first_call_evicts_a_second(tmp_path, monkeypatch, quota, files):
    monkeypatch.setattr(evidence, "MAX_FILES", files)
    writer, states = RunWriter(tmp_path, None, evidence_bytes=quota), []
    calls = [("exp", WARNING), *[("mm", ERROR)] * 3, ("exp", WARNING), ("add", ERROR), ("neg", ERROR), ("sin", ERROR)]
    for sequence, (op, status) in enumerate(calls):
        add_call(writer, tmp_path, sequence, op, status)
        states.append(" ".join(kept(writer)))
    assert states[2:] == ["exp.0 mm.0 mm.1", *["mm.0 mm.1 mm.2"] * 2, "mm.0 mm.1 add.0", *["mm.0 add.0 neg.0"] * 2]


def test_a_call_that_can_never_fit_evicts_nothing(tmp_path, caplog):
    writer = RunWriter(tmp_path, None, evidence_bytes=300)
    add_call(writer, tmp_path, 1, "exp", WARNING)
    add_call(writer, tmp_path, 2, "mm", size=301)
    assert kept(writer) == ["exp.0"]
    assert "--evidence-bytes" in caplog.text


@pytest.mark.parametrize("step", [(evidence.os, "fsync"), (Store, "write")])
def test_a_call_is_kept_once_after_a_writer_crashed_at_any_step(tmp_path, monkeypatch, step):
    def crash(*arguments):
        raise SystemExit

    crashed = RunWriter(tmp_path, None)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(*step, crash)
        add_call(crashed, tmp_path, 1, "mm")
    crashed._close_store()
    successor = RunWriter(tmp_path, None, find_client_stores(tmp_path, ["client"])["client"][0])
    for sequence in (1, 2, 3):
        add_call(successor, tmp_path, sequence, "mm")
    assert kept(successor) == ["mm.0", "mm.1", "mm.2"]
    assert len(list(tmp_path.glob("*.evidence/*"))) == 4


def test_no_name_affects_the_path_and_a_failure_loses_no_verdict(tmp_path, caplog):
    writer = RunWriter(tmp_path / "out", "../run")
    add_call(writer, tmp_path, 1, "/tmp/x", client="../../*")
    assert kept(writer) == ["/tmp/x.0"]
    (file,) = tmp_path.rglob("*.call")
    assert re.fullmatch(r"out/msprobe_\d{14}\.evidence/error(-[0-9a-f]+){4}\.call", str(file.relative_to(tmp_path)))
    writer.offer_evidence("client", 2, EvidenceRef(0, str(tmp_path / "gone"), 0, 9))
    writer.add("client", 2, Result("aten.mm.default", Origin(), ERROR))
    writer.close()
    assert (writer.summary().errors, kept(writer)) == (2, ["/tmp/x.0"])
    assert "not all evidence is kept" in caplog.text
