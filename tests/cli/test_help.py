"""The help of every command, and the answers to common mistakes."""

import json
import logging
import re
import shutil

import pytest
import typer
from helpers.files import DATA
from typer.testing import CliRunner

from msprobe_lite.cli import server
from msprobe_lite.cli.commands import app
from msprobe_lite.errors import MsprobeError

pytestmark = pytest.mark.oldest_dependencies

COMMANDS = typer.main.get_command(app).commands
TIME = "20261225000000"


def invoke(*words, program=app):
    return CliRunner().invoke(program, words, catch_exceptions=False)


@pytest.fixture
def reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(DATA / "v1", tmp_path / "msprobe_reports")


def test_no_summary_is_cut_short():
    text = invoke("-h").stdout.partition("Commands:")[2]
    assert "..." not in text and all(f"\n  {name} " in text for name in COMMANDS)


@pytest.mark.parametrize("name", [*COMMANDS, "server"])
def test_every_flag_is_explained_and_no_python_type_is_shown(name):
    text = (invoke("-h", program=server.app) if name == "server" else invoke(name, "-h")).stdout
    assert "-q, --quiet" in text and not re.search(r"[{}]|\[\[|<[a-z]", text), text
    command = COMMANDS.get(name) or typer.main.get_command(server.app)
    assert [each.name for each in command.params if (each.help or "[").startswith("[")] == []


@pytest.mark.parametrize("words", [("-v", "report"), ("report", "--verbose")])
def test_the_log_level_may_come_before_or_after_the_command(reports, monkeypatch, words):
    monkeypatch.setenv("MSPROBE_LOG_LEVEL", "")
    logger = logging.getLogger("msprobe_lite")
    try:
        invoke(*words, "--format", "json")
        assert logger.level == logging.DEBUG
    finally:
        logger.setLevel(logging.NOTSET)


def test_report_finds_the_default_folder_and_the_run_of_any_of_its_files(reports):
    (csv := reports / f"api_precision_compare_result_{TIME}_rank0.csv").touch()
    expected = invoke("report", str(reports / f"msprobe_{TIME}.sqlite"), "--format", "markdown").stdout
    assert "Aten.abs" in expected
    for path in ((), (str(csv),), (str(reports / f"msprobe_{TIME}.evidence"),)):
        assert invoke("report", *path, "--format", "markdown").stdout == expected


def test_the_name_of_the_file_chooses_the_format(reports):
    invoke("report", "--out", "report.json")
    assert json.loads((reports.parent / "report.json").read_text())["findings"][0]["operator"] == "Aten.abs"


@pytest.mark.parametrize("name", ["run", "diagnose"])
@pytest.mark.parametrize(
    ("command", "words"), [("train.py", "write it as: -- python train.py"), ("python train.py", "without quotes")]
)
def test_a_command_that_cannot_start_is_refused_before_anything_is_made(tmp_path, name, command, words):
    with pytest.raises(MsprobeError, match=words):
        invoke(name, "--out", str(tmp_path / "out"), "--", command)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("msprobe_report", "does not exist; there are runs in msprobe_reports"),
        (".", "holds no run; there are runs in msprobe_reports"),
        ("msprobe_reports/rows.csv", r"is not a results store \(a msprobe_.*; there are runs in msprobe_reports"),
        ("msprobe_reports/calls.msprobe", "is a recording, which has no verdicts; give it to `msprobe-lite check`"),
    ],
)
def test_a_wrong_path_gets_the_right_one(reports, path, words):
    with pytest.raises(MsprobeError, match=words):
        invoke("report", path)
