"""The CSV files have mindstudio-probe's names, columns and encoding."""

import stat

import pytest
from helpers.files import DATA, read_csv
from helpers.results import make_result, write_run

from msprobe_lite.records.result import Status


@pytest.mark.parametrize("kind", ["result", "details"])
def test_upstreams_columns_come_first_in_its_encoding(tmp_path, kind):
    write_run(tmp_path, make_result())
    (path,) = tmp_path.glob(f"api_precision_compare_{kind}_??????????????_rank0.csv")
    data = path.read_bytes()
    assert data.startswith((DATA / f"upstream_{kind}_header.csv").read_bytes().rstrip() + b",Step,")
    assert data.count(b"\r\n") == data.count(b"\n") == 2
    assert not stat.S_IMODE(path.stat().st_mode) & ~0o640


def test_rows_are_named_and_filled_as_upstreams_are(tmp_path):
    results = [
        make_result(message="", step=4, module="head", source="train.py:9"),
        make_result("mm", Status.ERROR, "wrong", phase="backward"),
        make_result("npu_rms_norm", Status.SKIP, "no reference", namespace="npu"),
        make_result("add_", Status.WARNING, "doubtful", phase="optimizer"),
    ]
    rows, details = map(read_csv, write_run(tmp_path, *results).summary().files)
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


def test_control_characters_and_formulas_are_escaped(tmp_path):
    result = make_result("mm", Status.ERROR, 'a,"b"\n[bold]', module="=HYPERLINK(1)\x1b[2J")
    (row,) = read_csv(write_run(tmp_path, result).summary().files[0])
    assert (row["Message"], row["Module"]) == ('a,"b"\\n[bold]', "'=HYPERLINK(1)\\x1b[2J")
