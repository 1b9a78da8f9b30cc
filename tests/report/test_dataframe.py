"""`msprobe_lite.load`."""

import contextlib
import sqlite3

import pytest
from helpers.results import make_result, write_run

import msprobe_lite
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.oldest_dependencies


def test_each_call_of_the_chosen_run_is_a_row(tmp_path):
    write_run(tmp_path, make_result("add", role="actor", rank=2, step=5), name="first")
    write_run(tmp_path, make_result("mul", Status.ERROR), make_result("sort", Status.SKIP))
    assert msprobe_lite.load(tmp_path).status.tolist() == ["error", "SKIP"]
    first = msprobe_lite.load(tmp_path, "first")
    assert first[["name", "role", "rank", "step", "bound_used"]].values.tolist() == [["Aten.add.0", "actor", 2, 5, 0.1]]


@pytest.mark.parametrize(
    ("name", "reason"),
    [("", "holds no run"), ("none", "does not exist"), ("text", "not a results"), ("damaged", "cannot read")],
)
def test_a_path_without_a_readable_run_is_an_msprobe_error(tmp_path, name, reason):
    (tmp_path / "text").write_text("no store at all")
    damaged = write_run(tmp_path / "damaged", make_result()).path
    with contextlib.closing(sqlite3.connect(damaged)) as database, database:
        database.execute("UPDATE calls SET details = x'c1'")
    with pytest.raises(msprobe_lite.MsprobeError, match=reason):
        msprobe_lite.load(tmp_path / name)
