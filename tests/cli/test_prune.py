"""`msprobe-lite prune` deletes old evidence, and nothing else."""

import os
import time

import pytest
from helpers.results import make_result
from typer.testing import CliRunner

from msprobe_lite.cli.commands import app
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.result import Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.evidence import EvidenceRef
from msprobe_lite.repro.evidence import find_evidence


def add_wrong_call(writer, sequence=1, finished=True):
    writer.offer_evidence("client", sequence, EvidenceRef(0, __file__, 0, 1000))
    writer.add("client", sequence, make_result("mm", Status.ERROR))
    writer.set_client("client", 0, "host", Tally(sent=sequence), finished)
    writer.flush()


def old_run(folder, days, *, name=None, finished=True, is_open=False):
    """Return the writer of a run with 1,000 bytes of evidence, which was last written that many days ago."""
    add_wrong_call(writer := RunWriter(folder, name), finished=finished)
    if not is_open:
        writer.close()
    os.utime(writer.path, (then := time.time() - days * 86_400, then))
    return writer


def have_evidence(*writers):
    return [any(writer.path.with_suffix(".evidence").glob("*.call")) for writer in writers]


def prune(folder, *flags):
    return CliRunner().invoke(app, ["prune", str(folder), *flags], catch_exceptions=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_the_calls_of_old_runs_are_deleted(tmp_path):
    old, new = old_run(tmp_path, 31), old_run(tmp_path, 29)
    (old.path.with_suffix(".evidence") / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert "0 bytes deleted, 2.0 kB kept" in prune(tmp_path).stdout
    assert "1.0 kB would be deleted, 1.0 kB kept" in prune(tmp_path, "--older-than", "30d", "--dry-run").stdout
    assert contents(tmp_path) == before

    done = prune(tmp_path, "--older-than", "30d")
    assert done.exit_code == 0 and f"{old.path.stem}: deleted: 1.0 kB, last written 31 days ago" in done.stdout
    assert have_evidence(old, new) == [False, True]
    assert [path.suffix for path, _ in before.items() - contents(tmp_path).items()] == [".call"]
    with pytest.raises(MsprobeError, match="`msprobe-lite prune` has deleted"):
        find_evidence(old.path, "mm")


def test_a_size_limit_deletes_the_runs_that_were_written_longest_ago(tmp_path):
    runs = [old_run(tmp_path, days) for days in (2, 3, 1)]
    prune(tmp_path, "--max-bytes", "2kB")
    assert have_evidence(*runs) == [True, False, True]


def test_a_run_that_may_go_on_is_left_alone(tmp_path):
    live = old_run(tmp_path, 9, is_open=True, name="split")
    other_store_of_live = old_run(tmp_path, 9, name="split")
    awaits_its_server, crashed = old_run(tmp_path, 0.9, finished=False), old_run(tmp_path, 1.1, finished=False)
    done = prune(tmp_path, "--max-bytes", "0")
    assert (done.exit_code, done.stdout.count("may still be going on")) == (0, 2)
    assert have_evidence(live, other_store_of_live, awaits_its_server, crashed) == [True, True, True, False]
    live.close()


def test_a_pruned_run_keeps_new_evidence_when_it_is_restarted(tmp_path):
    store = old_run(tmp_path, 2, name="week").path
    prune(tmp_path, "--older-than", "1d")
    add_wrong_call(restarted := RunWriter(tmp_path, "week"), 2)
    restarted.close()
    assert (restarted.path, restarted.summary().errors, find_evidence(store, "mm")[0].name) == (store, 2, "Aten.mm.1")


def test_what_cannot_be_read_is_kept_and_reported(tmp_path):
    damaged, later, fine = (old_run(tmp_path, 5) for _ in range(3))
    damaged.path.write_text("no longer a store")
    (later.path.with_suffix(".evidence") / "format.json").write_text('{"version": 2}')
    done = prune(tmp_path, "--max-bytes", "0")
    assert (done.exit_code, done.stdout.count(": failed: ")) == (2, 2)
    assert have_evidence(damaged, later, fine) == [True, True, False]


@pytest.mark.parametrize("age", ["30", "3m", "-1d", "soon"])
def test_an_age_needs_a_clear_unit(tmp_path, age):
    with pytest.raises(MsprobeError, match="as in 30d"):
        prune(tmp_path, "--older-than", age)


def test_one_runs_file_does_not_stand_for_its_whole_folder(tmp_path):
    run = old_run(tmp_path, 5)
    with pytest.raises(MsprobeError, match="is not a folder of reports"):
        prune(run.path, "--max-bytes", "0")
    assert have_evidence(run) == [True]
