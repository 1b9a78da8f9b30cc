"""The repro command: which call it picks, and which files it writes."""

import os
import shutil

import pytest
from helpers.files import DATA, ROOT, read_csv
from helpers.processes import run
from helpers.reproducers import (
    exit_status,
)
from helpers.sweeps import SWEEPS
from typer.testing import CliRunner

from msprobe_lite.cli.commands import app
from msprobe_lite.errors import MsprobeError
from msprobe_lite.report.store.discovery import find_store
from msprobe_lite.repro.evidence import find_evidence
from msprobe_lite.repro.files import claim_script

STORE = "msprobe_20261225000000.sqlite"


@pytest.mark.parametrize(
    ("name", "rank", "words"),
    [
        ("Aten.abz.0", None, "has no call named Aten.abz.0; these can be reproduced: Aten.abs"),
        ("abs", 5, "has no call named abs on rank 5"),
        (None, 5, "has no wrong call on rank 5"),
        ("PASSING", None, "passed, so there is nothing to reproduce"),
    ],
)
def test_a_wrong_name_gets_the_names_that_can_be_reproduced(tmp_path, name, rank, words):
    name = name and name.replace("PASSING", read_csv(DATA / "v1" / "rows.csv")[0]["API Name"])
    with pytest.raises(MsprobeError, match=words):
        find_evidence(find_store(shutil.copytree(DATA / "v1", tmp_path / "v1") / STORE, None), name, rank)


def test_the_users_own_files_are_not_overwritten(tmp_path):
    store = shutil.copytree(DATA / "v1", tmp_path / "v1") / STORE

    def repro(name):
        return CliRunner().invoke(app, ["repro", str(store), "abs", "--out", str(tmp_path / name)])

    for name in ("train.py", "model.pt"):
        (tmp_path / name).write_text("mine")
    assert ["is not a reproducer" in str(repro(name).exception) for name in ("train.py", "model.py")] == [True, True]
    assert [(tmp_path / name).read_text() for name in ("train.py", "model.pt")] == ["mine", "mine"]
    assert repro("new.py").exit_code == 0
    (tmp_path / "new.py").write_text(edited := (tmp_path / "new.py").read_text() + "# my note")
    assert repro("new.py").exit_code == 0 and (tmp_path / "new_2.py").read_text() == edited
    assert [exit_status(tmp_path / name) for name in ("new.py", "new_2.py")] == [0, 0]


def test_each_reproducer_gets_a_new_name_and_both_arguments_are_optional(tmp_path, monkeypatch):
    shutil.copytree(DATA / "v1", tmp_path / "msprobe_reports")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repro_2.pt").write_text("mine")
    for arguments, name in (([], "repro.py"), (["abs"], "repro_3.py"), (["msprobe_reports"], "repro_4.py")):
        output = CliRunner().invoke(app, ["repro", *arguments], catch_exceptions=False).stdout
        assert output.startswith("Aten.abs.") and output.endswith(f"run: python {name}\n")
    assert (tmp_path / "repro_2.pt").read_text() == "mine" and not (tmp_path / "repro_2.py").exists()


def test_a_reproducer_that_cannot_be_written_leaves_no_file(tmp_path):
    with pytest.raises(OSError, match="full"), claim_script(tmp_path / "repro.py"):
        raise OSError("the disk is full")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["flag_gems", "os:system('ls')", "a:b\nc", "import:x", ""])
def test_only_a_name_becomes_a_reproducers_library(tmp_path, name):
    with pytest.raises(MsprobeError, match="names no function"):
        CliRunner().invoke(app, ["repro", str(tmp_path), "mm", "--library", name], catch_exceptions=False)


@pytest.mark.e2e
def test_a_librarys_fault_is_shrunk_and_reproduced_within_it(tmp_path):
    library, paths = (
        ["--library", "helpers.sweeps:faulty_library"],
        {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])},
    )
    flags = ["--device", "cpu", "--shape", "13", "--dtype", "fp32", "--out", tmp_path, *library]
    swept = run("msprobe-lite", "sweep", SWEEPS / "hardswish.toml", *flags, env=paths)
    assert "give `msprobe-lite repro` --library helpers.sweeps:faulty_library" in swept.stderr
    script = tmp_path / "repro.py"
    command = ["repro", str(tmp_path), "hardswish", "--out", str(script), "--shrink"]
    assert (CliRunner().invoke(app, command).exit_code, exit_status(script)) == (2, 0)
    assert "from 13 input elements to 1." in CliRunner().invoke(app, command + library).stdout
    assert exit_status(script) == 1
    script.write_text(script.read_text().replace("helpers.sweeps", "not_installed"))
    assert exit_status(script) == 2
