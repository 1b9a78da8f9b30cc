import dataclasses
import re

import pytest
import torch
from clients import Rank
from support import call_of, tampered

from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.summary import Tally
from msprobe_lite.report import evidence
from msprobe_lite.report.evidence import Exhibit, kept_bodies
from msprobe_lite.report.picking import pick_call
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.report.store import Store

ERROR, WARNING = Status.ERROR, Status.WARNING


def enter(report, spool, sequence, op, status=ERROR, signature=0, size=100, client="client"):
    path = spool / f"{sequence}.segment"
    path.write_bytes(b"before" + bytes([sequence]) * size + b"after")
    report.offer_evidence(client, sequence, Exhibit(signature, str(path), 6, size))
    report.add(client, sequence, Result(f"aten.{op}.default", Origin(), status))
    report.commit()


def kept(report):
    store = Store.open(report.path)
    paths = {row: kept_bodies(report.path)(row) for row in store.rows()}
    store.close()
    assert all(set(path.read_bytes()) == {row.sequence} for row, path in paths.items() if path)
    assert set(filter(None, paths.values())) == set(report.path.parent.glob("*.evidence/*.call"))
    return [row.name.removeprefix("Aten.") for row, path in paths.items() if path]


def test_a_wrong_call_is_kept_byte_for_byte_and_a_right_one_is_not(server):
    rank, right = Rank(server, rank=5, job="evidence"), call_of(torch.neg, torch.rand(2_000_000))
    wrong = tampered(right, lambda values: values + 1)
    rank.send(1, call=right)
    rank.send(1, call=wrong)
    stamp = re.search(r"_(\d{14})_", rank.outlet.finish(Tally(sent=2)).files[0])[1]
    store = server.out / f"msprobe_{stamp}.sqlite"
    sent = b"".join(encode_call(dataclasses.replace(wrong, origin=Origin(5, 1)), 2))
    assert pick_call(store, "Aten.neg.1", 5)[1].read_bytes() == sent
    assert len(list(store.with_suffix(".evidence").glob("*.call"))) == 1


def test_the_first_few_of_each_signature_are_kept_also_across_a_restart(tmp_path):
    for sequence, (status, signature) in enumerate([(WARNING, 1)] * 4 + [(ERROR, 1)] * 4 + [(ERROR, 2)]):
        report = RunReport(tmp_path, "run")
        enter(report, tmp_path, sequence, "mm", status, signature)
        report.close()
    assert kept(report) == ["mm.0", "mm.1", "mm.2", "mm.4", "mm.5", "mm.6", "mm.8"]


@pytest.mark.parametrize(("quota", "files"), [(300, 99), (9999, 3)])
def test_errors_displace_warnings_and_a_first_call_displaces_a_second(tmp_path, monkeypatch, quota, files):
    monkeypatch.setattr(evidence, "MOST_FILES", files)
    report, states = RunReport(tmp_path, None, evidence_bytes=quota), []
    calls = [("exp", WARNING), *[("mm", ERROR)] * 3, ("exp", WARNING), ("add", ERROR), ("neg", ERROR), ("sin", ERROR)]
    for sequence, (op, status) in enumerate(calls):
        enter(report, tmp_path, sequence, op, status)
        states.append(" ".join(kept(report)))
    assert states[2:] == ["exp.0 mm.0 mm.1", *["mm.0 mm.1 mm.2"] * 2, "mm.0 mm.1 add.0", *["mm.0 add.0 neg.0"] * 2]


def test_a_call_that_can_never_fit_displaces_nothing(tmp_path, caplog):
    report = RunReport(tmp_path, None, evidence_bytes=300)
    enter(report, tmp_path, 1, "exp", WARNING)
    enter(report, tmp_path, 2, "mm", size=301)
    assert kept(report) == ["exp.0"]
    assert "--evidence-bytes" in caplog.text


@pytest.mark.parametrize("step", [(evidence.os, "fsync"), (Store, "write")])
def test_the_heir_of_a_writer_that_died_at_any_step_keeps_the_call_once(tmp_path, monkeypatch, step):
    def die(*arguments):
        raise SystemExit

    dead = RunReport(tmp_path, None)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(*step, die)
        enter(dead, tmp_path, 1, "mm")
    dead._let_go()
    heir = RunReport(tmp_path, None, Store.find(tmp_path, ["client"])["client"][0])
    for sequence in (1, 2, 3):
        enter(heir, tmp_path, sequence, "mm")
    assert kept(heir) == ["mm.0", "mm.1", "mm.2"]
    assert len(list(tmp_path.glob("*.evidence/*"))) == 4


def test_no_name_steers_the_path_and_a_failure_costs_no_verdict(tmp_path, caplog):
    report = RunReport(tmp_path / "out", "../run")
    enter(report, tmp_path, 1, "/tmp/x", client="../../*")
    assert kept(report) == ["/tmp/x.0"]
    (file,) = tmp_path.rglob("*.call")
    assert re.fullmatch(r"out/msprobe_\d{14}\.evidence/error(-[0-9a-f]+){4}\.call", str(file.relative_to(tmp_path)))
    report.offer_evidence("client", 2, Exhibit(0, str(tmp_path / "gone"), 0, 9))
    report.add("client", 2, Result("aten.mm.default", Origin(), ERROR))
    report.close()
    assert (report.summary().errors, kept(report)) == (2, ["/tmp/x.0"])
    assert "not all evidence is kept" in caplog.text
