"""Finding a run, and reading it while it is written."""

import contextlib

import pytest
from helpers.results import make_result, write_run

from msprobe_lite import MsprobeError
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.discovery import find_store, find_two_runs


def test_a_reader_does_not_block_the_writer(tmp_path):
    with contextlib.closing(Store.open(write_run(tmp_path, *[make_result()] * 5, name="live").path)) as store:
        rows = store.rows(batch_size=2)
        next(rows)
        write_run(tmp_path, make_result(), name="live")
        assert [row.name for row in rows] == [f"Aten.mm.{number}" for number in range(1, 5)]


def test_the_newest_run_is_found_unless_another_is_named(tmp_path):
    first, newest = (write_run(tmp_path, make_result(), name=name).path for name in ("first", None))
    assert find_store(tmp_path) == newest
    assert {find_store(first), find_store(tmp_path, "first"), find_store(tmp_path, first.stem[8:])} == {first}
    with pytest.raises(MsprobeError, match=r"no run 'third'.*\(first\)"):
        find_store(tmp_path, "third")


def test_a_run_is_not_compared_with_itself(tmp_path):
    first, newest = (write_run(tmp_path, make_result(), name=name).path for name in ("first", None))
    assert find_two_runs(tmp_path, tmp_path, "first", None) == (first, newest)
    with pytest.raises(MsprobeError, match="--old-run"):
        find_two_runs(tmp_path, tmp_path, None, None)
