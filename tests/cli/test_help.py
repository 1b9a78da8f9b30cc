"""The help of every command, and the answers to a wrong path."""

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


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("msprobe_report", "does not exist; there are runs in msprobe_reports"),
        (".", "holds no run; there are runs in msprobe_reports"),
        ("msprobe_reports/rows.csv", "is not a run's store"),
        ("msprobe_reports/calls.msprobe", "is a recording, which has no verdicts; give it to `msprobe-lite check`"),
    ],
)
def test_a_wrong_path_gets_the_right_one(reports, path, words):
    with pytest.raises(MsprobeError, match=words):
        invoke("report", path)
