"""A run's store and CSV files stay consistent through restarts and failed writes."""

import contextlib
import resource

import pytest
from helpers.files import read_csv
from helpers.results import make_result, write_run

from msprobe_lite.report.run_writer import RunWriter


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_new_run_never_overwrites_and_a_named_run_continues(tmp_path):
    first, unnamed, again = (write_run(tmp_path, make_result(), name=name).summary() for name in ("job", None, "job"))
    assert first.files != unnamed.files
    assert (again.files, again.checked) == (first.files, 2)
    assert [row["API Name"] for row in read_csv(again.files[0])] == ["Aten.mm.0", "Aten.mm.1"]


@pytest.mark.parametrize(
    ("limit", "committed"), [(0, False), (40_000, False), (40_000, True)], ids=["no store", "full store", "full CSV"]
)
def test_rows_that_did_not_fit_on_disk_are_written_later_and_once(tmp_path, limit, committed):
    writer = RunWriter(tmp_path, None)
    for sequence in range(1, 501):
        writer.add("client", sequence, make_result(module="m" * 200))
    if committed:
        writer.commit()
    with file_size_limit(limit), pytest.raises(OSError):
        writer.flush()
    assert not any(path.read_bytes() for path in tmp_path.glob("*.csv"))
    writer.close()
    (store,) = tmp_path.glob("*.sqlite")
    assert RunWriter(tmp_path, None, store).summary().checked == 500
    assert [row["API Name"] for row in read_csv(writer.summary().files[0])] == [f"Aten.mm.{n}" for n in range(500)]


@pytest.mark.parametrize("kept_bytes", [0, 2, -9, None])
def test_a_truncated_csv_is_rewritten_and_a_complete_one_is_left_alone(tmp_path, kept_bytes):
    write_run(tmp_path, make_result(), make_result(rank=1), make_result(), name="job")
    complete = {path: path.read_bytes() for path in tmp_path.glob("*.csv")}
    truncated = min(complete)
    truncated.write_bytes(complete[truncated][:kept_bytes])
    inode = truncated.stat().st_ino
    RunWriter(tmp_path, "job").close()
    assert {path: path.read_bytes() for path in tmp_path.glob("*api_precision*")} == complete
    assert (truncated.stat().st_ino == inode) == (kept_bytes is None)
