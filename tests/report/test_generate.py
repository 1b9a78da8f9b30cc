"""`msprobe-lite report`, in every format."""

import json
import re
import shutil
import sys
from xml.etree import ElementTree

import pytest
from helpers.files import DATA
from helpers.pages import page_data
from helpers.processes import run
from helpers.results import make_result, write_run
from typer.testing import CliRunner

from msprobe_lite.cli.commands import app
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.oldest_dependencies

PASSING = make_result()


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("results", "ending", "status"),
    [
        ([PASSING, make_result("add", Status.WARNING)], {}, 0),
        ([PASSING], {"finished": False, "at_rest": True}, 0),
        ([make_result(status=Status.ERROR)], {}, 1),
        ([], {}, 2),
        ([make_result(status=Status.SKIP)], {}, 2),
        ([PASSING], {"finished": False}, 2),
        ([PASSING, PASSING], {"finished": False, "at_rest": True, "sent": 1}, 2),
        ([PASSING], {"dropped": 1}, 2),
        ([PASSING], {"sent": 2}, 2),
    ],
)
def test_every_format_has_the_runs_exit_status(tmp_path, results, ending, status):
    write_run(tmp_path, *results, **ending)
    for name in ("html", "json", "junit", "markdown"):
        assert report(tmp_path, "--format", name, "--out", tmp_path / "new" / name).exit_code == status
    assert json.loads((tmp_path / "new" / "json").read_text())["exit_status"] == status
    assert ElementTree.parse(tmp_path / "new" / "junit").getroot()[0].get("errors") == str(int(status == 2))


def test_without_out_a_page_is_written_beside_the_store_and_other_formats_are_printed(tmp_path):
    page = write_run(tmp_path, PASSING, name="first").path.with_suffix(".html")
    write_run(tmp_path, PASSING)
    assert json.loads(report(tmp_path, "--format", "json", "--run", "first").stdout)["run"] == "first"
    assert report(tmp_path, "--run", "first").stdout.splitlines()[1] == str(page)
    assert list(tmp_path.glob("*.html")) == [page]


@pytest.mark.e2e
def test_a_store_is_never_overwritten_by_its_report(tmp_path):
    store = write_run(tmp_path, PASSING).path
    refused = run(sys.executable, "-m", "msprobe_lite", "report", store, "--out", store)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "give --out" in refused.stderr


@pytest.mark.e2e
def test_a_version_1_store_is_reported_without_torch_or_pandas(tmp_path):
    shutil.copy(next((DATA / "v1").glob("msprobe_*.sqlite")), tmp_path)
    done = run(sys.executable, "-X", "importtime", "-m", "msprobe_lite", "report", tmp_path)
    assert done.returncode == 1
    assert (findings := page_data(next(tmp_path.glob("*.html")).read_text("utf-8"))["findings"])
    assert [each["operator"] for each in findings if each["status"] == "error"] == ["Aten.abs"]
    assert set(re.findall(r"\| +(torch|pandas|msgspec)$", done.stderr, re.MULTILINE)) == {"msgspec"}
