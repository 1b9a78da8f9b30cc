import contextlib
import io
import resource
import stat

import pytest
from support import SAMPLES, read_csv

from msprobe_lite.records.origin import Origin, Rerun
from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
from msprobe_lite.records.summary import Tally
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.report.terminal import print_summary


def result(op="aten.mm.default", status=Status.PASS, message="", rerun=None, accepted=False, **origin):
    standard = StandardResult("ulp", True, {"ulp_mean": 0.25}, {"ulp": True})
    outputs = (OutputResult("output 0", status, "bound", message, "float32", (2, 3), standard=standard),)
    return Result(op, Origin(**origin), status, message, () if status is Status.SKIP else outputs, accepted, rerun)


def reported(folder, *results, name=None):
    report = RunReport(folder, name)
    for sequence, each in enumerate(results, 1):
        report.add("client", sequence, each)
    report.set_client("client", 0, "host", Tally(sent=len(results), not_sampled=7, steps=3, watched_steps=2), True)
    report.close()
    return report.summary()


def table(summary):
    print_summary(summary, text := io.StringIO())
    return text.getvalue()


@pytest.mark.parametrize("kind", ["result", "details"])
def test_upstreams_columns_come_first_in_its_encoding(tmp_path, kind):
    reported(tmp_path, result())
    (path,) = tmp_path.glob(f"api_precision_compare_{kind}_??????????????_rank0.csv")
    data = path.read_bytes()
    assert data.startswith((SAMPLES / f"upstream_{kind}_header.csv").read_bytes().rstrip() + b",Step,")
    assert data.count(b"\r\n") == data.count(b"\n") == 2
    assert not stat.S_IMODE(path.stat().st_mode) & ~0o640


def test_rows_are_named_and_filled_as_upstreams_are(tmp_path):
    results = [
        result(step=4, module="head", source="train.py:9"),
        result(status=Status.ERROR, message="wrong", phase="backward"),
        result("npu.npu_rms_norm.default", Status.SKIP, "no reference"),
        result("aten.add_.Tensor", Status.WARNING, "doubtful", phase="optimizer"),
    ]
    summary = reported(tmp_path, *results)
    rows, details = map(read_csv, summary.files)
    assert [list(row.values())[:4] for row in rows] == [
        ["Aten.mm.0", "pass", " ", ""],
        ["Aten.mm.1", " ", "error", "wrong"],
        ["NPU.npu_rms_norm.0", "SKIP", " ", "no reference"],
        ["Aten.add_.0", "Warning", " ", "doubtful"],
    ]
    assert [rows[0][column] for column in ("Step", "Module", "Source")] == ["4", "head", "train.py:9"]
    assert [row["API Name"] for row in details[:2]] == ["Aten.mm.0.forward.output.0", "Aten.mm.1.backward.output.0"]
    filled = {column: cell for column, cell in list(details[1].items())[1:27] if cell != " "}
    assert filled == {
        "ULP误差平均值": "0.25000000000000",
        "ULP误差判定结果": "pass",
        "比对结果": "error",
        "比对算法": "ULP误差比对法",
    }


def test_users_text_stays_text(tmp_path):
    summary = reported(tmp_path, result(status=Status.ERROR, message='a,"b"\n[bold]', module="=HYPERLINK(1)\x1b[2J"))
    (row,) = read_csv(summary.files[0])
    assert (row["Message"], row["Module"]) == ('a,"b"\\n[bold]', "'=HYPERLINK(1)\\x1b[2J")
    assert "\x1b" not in table(summary)
    assert "[bold]" in table(summary)


def test_a_rerun_never_overwrites_and_a_named_run_goes_on(tmp_path):
    first, second = reported(tmp_path, result(), name="job"), reported(tmp_path, result())
    assert first.files != second.files
    again = reported(tmp_path, result(), name="job")
    assert (again.files, again.checked) == (first.files, 2)
    assert [row["API Name"] for row in read_csv(again.files[0])] == ["Aten.mm.0", "Aten.mm.1"]


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("limit", "stored"), [(0, False), (40_000, False), (40_000, True)], ids=["no store", "full store", "full CSV"]
)
def test_what_found_no_room_is_written_later_and_once(tmp_path, limit, stored):
    report = RunReport(tmp_path, None)
    for sequence in range(1, 501):
        report.add("client", sequence, result(module="m" * 200))
    if stored:
        report.commit()
    with files_limited_to(limit), pytest.raises(OSError):
        report.flush()
    assert not any(path.read_bytes() for path in tmp_path.glob("*.csv"))
    report.close()
    (store,) = tmp_path.glob("*.sqlite")
    assert RunReport(tmp_path, None, store).summary().checked == 500
    assert [row["API Name"] for row in read_csv(report.summary().files[0])] == [f"Aten.mm.{n}" for n in range(500)]


@pytest.mark.parametrize("kept", [0, 2, -9, None])
def test_csvs_that_were_cut_short_are_written_again_and_whole_ones_are_left(tmp_path, kept):
    reported(tmp_path, result(), result(rank=1), result(), name="job")
    whole = {path: path.read_bytes() for path in tmp_path.glob("*.csv")}
    cut = min(whole)
    cut.write_bytes(whole[cut][:kept])
    inode = cut.stat().st_ino
    RunReport(tmp_path, "job").close()
    assert {path: path.read_bytes() for path in tmp_path.glob("*api_precision*")} == whole
    assert (cut.stat().st_ino == inode) == (kept is None)


def test_the_table_lists_wrong_operators_first_and_then_the_counts(tmp_path):
    results = [
        result("aten.foo.default", Status.SKIP, "no reference"),
        result("aten.gelu.default", Status.WARNING, "accepted (known): off", accepted=True),
        result(status=Status.ERROR, message="3 elements are off", module="layers.0", step=2),
        result(status=Status.ERROR, message="later", rerun=Rerun(0, 0.0)),
    ]
    text = table(reported(tmp_path, *results))
    order = ["1 wrong operator, in 2 calls", "Aten.mm", "layers.0", "3 elements are off", "suspect the kernel"]
    order += ["accepted  Aten.gelu", "Aten.foo", "3 checked, 7 not sampled, 1 skipped", "2 of 3 steps watched"]
    assert sorted(order, key=text.index) == order
