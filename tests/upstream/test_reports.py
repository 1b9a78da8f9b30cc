"""The two-way CSVs, their join and the English headers, against what mindstudio-probe 8.1.2 wrote."""

import csv
import io
import json
import re

import pandas
import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.files import DATA, read_csv
from helpers.processes import run
from typer.testing import CliRunner

import msprobe_lite
from msprobe_lite import MsprobeError
from msprobe_lite.cli.commands import app
from msprobe_lite.compare.checking import check
from msprobe_lite.compare.standards.two_way import compare_two_way
from msprobe_lite.operators.upstream_standards import standard_for
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.report.csv import headers
from msprobe_lite.report.csv.writer import CsvOptions
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.upstream.reports import read_details

THEIRS = DATA / "upstream_reports"
NPU, GPU = THEIRS / "npu_details.csv", THEIRS / "gpu_details.csv"
CASES = list(map(json.loads, (DATA / "standards.jsonl").read_text().splitlines()))
NAMES = [row["API name"] for row in read_csv(THEIRS / "npu_result.csv")]
# Where upstream has a bug, the three-way verdict that it should have given.
CORRECTED = {
    "Tensor.reshape.0": "pass",
    "Torch.mul.2": "pass",
    "Torch.addmm.0": "pass",
    "Torch.tanh.0": "pass",
    "Torch.log.0": "error",
}
# Upstream's ladder fails these for a NaN or an infinity that is due, or for their dtype.
LADDER_CORRECTED = ("Torch.neg.0", "Tensor.reshape.0", "Torch.square.0", "Torch.bitwise_and.0")


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def join(folder, npu=NPU, gpu=GPU, *flags):
    arguments = ["check", "--npu", npu, "--gpu", gpu, "--out", folder / "joined", *flags]
    outcome = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    outcome.result, outcome.details = (max(folder.glob(f"joined/*_{kind}_*.csv")) for kind in ("result", "details"))
    outcome.verdicts = {row["API Name"]: row["Forward Test Success"] for row in read_csv(outcome.result)}
    return outcome


def table(path):
    return list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")))


def saved(path, rows, encoding="utf-8", above="", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    path.write_bytes((above + text.getvalue()).encode(encoding, "replace"))
    return path


def edited(path, source, call, **cells):
    header, *rows = table(source)
    columns = {figure: header.zh for figure, header in headers.TWO_WAY.items()}
    row = next(row for row in rows if row[0].startswith(f"{call}."))
    for name, value in cells.items():
        row[header.index(columns.get(name, name))] = value
    return saved(path, [header, *rows])


def test_the_join_gives_upstreams_reports_except_for_its_bugs(tmp_path):
    ours = join(tmp_path)
    assert ours.exit_code == 1
    assert re.fullmatch(r"api_precision_compare_result_\d{14}\.csv", ours.result.name)
    for kind, path in (("result", ours.result), ("details", ours.details)):
        assert path.read_bytes().split(b"\n")[0] == (THEIRS / f"joined_{kind}.csv").read_bytes().split(b"\n")[0]

    # Upstream lists the call that it refuses under the name of its output.
    due = {row[0].removesuffix(".forward.output.0"): row[1:3] for row in table(THEIRS / "joined_result.csv")}
    due |= {name: [status, " "] for name, status in CORRECTED.items()}
    assert {row[0]: row[1:3] for row in table(ours.result)} == due

    rows = list(zip(table(ours.details), table(THEIRS / "joined_details.csv"), strict=True))
    differing = {mine[0].removesuffix(".forward.output.0") for mine, theirs in rows if mine[:-1] != theirs[:-1]}
    # For a NaN upstream leaves the cell of the test blank, beside the same verdict.
    assert differing == {*CORRECTED, "Torch.matmul.1"}


@pytest.mark.parametrize("position", range(len(CASES)), ids=NAMES[: len(CASES)])
@pytest.mark.parametrize("side", ["npu", "gpu"])
def test_two_way_figures_and_ladder_are_upstreams(position, side):
    case, theirs = CASES[position], read_details.read_details(THEIRS / f"{side}_details.csv")[position]
    got, reference = (
        torch.tensor(
            [float(v) if isinstance(v, str) else v for v in case[values]], dtype=getattr(torch, case[dtype][6:])
        )
        for values, dtype in ((side, "dtype"), ("cpu", "cpu_dtype"))
    )
    ours = compare_two_way(standard_for(f"aten.{case['api_name']}.default"), got, reference)
    if theirs.call in LADDER_CORRECTED or (side, theirs.call) in (("gpu", "Torch.square.1"), ("gpu", "Torch.rsqrt.0")):
        assert (theirs.status, ours.status) == (Status.ERROR, Status.PASS)
        return
    assert ours.status == theirs.status
    expected = theirs.figures
    if case["upstream_bug"] == "B5":
        expected |= dict.fromkeys(expected.keys() & {"abs_fail_rate", "small_fail_rate"}, 0)
    assert {name: ours.figures[name] for name in expected} == pytest.approx(expected, 1e-5, 1e-9, nan_ok=True)


def with_figures(rows, change):
    return [rows[0], *([*row[:4], *map(change, row[4:21]), *row[21:]] for row in rows[1:])]


SAVES = {
    "GBK": lambda path, rows: saved(path, rows, "gbk"),
    "Unicode text": lambda path, rows: saved(path, rows, "utf-16", delimiter="\t"),
    "decimal commas": lambda path, rows: saved(
        path, with_figures(rows, lambda cell: cell.replace(".", ",")), above="sep=;\n", delimiter=";"
    ),
    "title and blank rows": lambda path, rows: saved(
        path, [["精度预检, 第一次"], [], *rows[:9], [""] * 23, *rows[9:], []], "utf-8-sig"
    ),
    "letter case": lambda path, rows: saved(path, [[row[0], *map(str.upper, row[1:])] for row in rows]),
    "trimmed, reordered, with a column more": lambda path, rows: saved(
        path, [["note", *map(str.strip, reversed(row))] for row in rows]
    ),
    "two files end to end": lambda path, rows: saved(path, [*rows[:9], ["\ufeffAPI Name", *rows[0][1:]], *rows[9:]]),
    "English": lambda path, rows: saved(
        path, [[*rows[0][:4], *(each.en for each in headers.TWO_WAY.values()), *rows[0][21:]], *rows[1:]]
    ),
}


@pytest.mark.parametrize("way", SAVES)
def test_a_file_that_went_through_a_spreadsheet(tmp_path, way):
    npu, gpu = (SAVES[way](tmp_path / path.name, table(path)) for path in (NPU, GPU))
    clean, ours = join(tmp_path), join(tmp_path, npu, gpu)
    assert clean.details != ours.details
    assert [row[:-1] for row in table(ours.details)] == [row[:-1] for row in table(clean.details)]


def test_rows_in_another_order_and_names_that_repeat(tmp_path):
    header, *rows = table(NPU)
    shuffled = join(tmp_path, saved(tmp_path / "sorted.csv", [header, *sorted(rows, key=lambda row: row[0][::-1])]))
    assert sorted(table(shuffled.result)) == sorted(table(join(tmp_path).result))

    # In the second step the GPU is as bad as the NPU.
    twice = join(tmp_path, *(saved(tmp_path / path.name, [*table(path), *rows]) for path in (NPU, GPU)))
    assert [row[1] for row in table(twice.result) if row[0] == "Torch.sum.0"] == ["error", "pass"]


@pytest.mark.parametrize(
    ("reading", "writing"),
    [({}, {}), ({"skipinitialspace": True}, {"index": False}), ({"na_values": " "}, {"sep": ";", "decimal": ","})],
)
def test_a_file_that_went_through_pandas(tmp_path, reading, writing):
    for path in (NPU, GPU):
        pandas.read_csv(path, **reading).to_csv(tmp_path / path.name, **writing)
    clean = join(tmp_path).verdicts
    assert join(tmp_path, tmp_path / NPU.name).verdicts == clean
    assert join(tmp_path, tmp_path / NPU.name, tmp_path / GPU.name).verdicts == clean


def test_sorted_rows_whose_names_repeat_are_paired_by_step_or_not_at_all(tmp_path):
    header, *npu = table(NPU)
    # In the second step the GPU is as bad as the NPU.
    steps = {"npu": [npu, npu], "gpu": [table(GPU)[1:], npu]}

    def verdicts(has_step):
        paths = []
        for side, parts in steps.items():
            rows = [[*row, step] for step, part in enumerate(parts) for row in part]
            rows = sorted(rows, key=lambda row: (row[0], -row[-1])) if side == "gpu" else rows
            paths.append(saved(tmp_path / side, [[*header, "Step" if has_step else "note"], *rows]))
        return {
            name: [(row[1], "were sorted" in row[3]) for row in table(join(tmp_path, *paths).result) if row[0] == name]
            for name in ("Torch.sum.0", "Torch.exp.0")
        }

    unaffected = {"Torch.exp.0": [("pass", False)] * 2}
    assert verdicts(True) == {"Torch.sum.0": [("error", False), ("pass", False)]} | unaffected
    assert verdicts(False) == {"Torch.sum.0": [("SKIP", True)] * 2} | unaffected


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: THEIRS / "npu_result.csv", "is a summary"),
        (lambda path: THEIRS / "joined_details.csv", "three-way report already"),
        (lambda path: GPU, "are both"),
        (lambda path: path, "No such file"),
        (lambda path: path.parent, "Is a directory"),
        (lambda path: saved(path, table(NPU), "cp1252"), "made `?` of its headers"),
        (lambda path: saved(path, table(NPU), "utf-16-le"), "UTF-16 with a BOM"),
        (lambda path: saved(path, [], above="PK\x03\x04\x14\x00"), "save a workbook as CSV"),
        (lambda path: saved(path, table(NPU)[:1]), "no rows"),
        (lambda path: saved(path, table(NPU)[::-1]), "line 1: a row is above the header"),
        (lambda path: saved(path, [row[:11] + row[12:] for row in table(NPU)]), "lacks the column 均方根误差 (RMSE)"),
        (lambda path: saved(path, [row + row[11:12] for row in table(NPU)]), "均方根误差` twice"),
        (lambda path: saved(path, [*table(NPU)[:2], table(NPU)[2][:9]]), "line 5: it ends after 9 cells"),
        (lambda path: saved(path, [], above=NPU.read_text("utf-8")[:-20]), "cut short"),
        (lambda path: edited(path, NPU, "Torch.abs.0", rmse="#NAME?"), "line 5: '#NAME?' is not a number"),
        (lambda path: edited(path, NPU, "Torch.abs.0", ulp_max="4,000"), "thousands or decimals"),
        (lambda path: saved(path, [table(NPU)[0], ["Torch.x.0.forward.output.0", *table(NPU)[1][1:]]]), "in common"),
    ],
)
def test_a_file_that_cannot_be_joined_is_named_with_the_cause(tmp_path, make, words):
    with pytest.raises(MsprobeError, match=re.escape(words)):
        join(tmp_path, make(tmp_path / "npu.csv"))
    assert not (tmp_path / "joined").exists()


def test_a_file_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(read_details.MAX_BYTES + 1)
    with pytest.raises(MsprobeError, match="over 512 MiB"):
        join(tmp_path, tmp_path / "large.csv")


@pytest.mark.parametrize(
    ("call", "npu", "gpu", "due"),
    [
        # More mismatches than the NaNs account for.
        ("Tensor.reshape.0", {"mismatch_rate": "0.67"}, {}, "error"),
        # The small values may be off by rounding alone, or by more.
        ("Torch.mul.2", {"max_abs": "0.01"}, {"max_abs": "0.01"}, "pass"),
        ("Torch.mul.2", {"max_abs": "0.01"}, {}, "Warning"),
        ("Torch.mul.2", {"max_abs": "0.01"}, {"max_abs": "0.01", "abs_fail_rate": "0"}, "Warning"),
        ("Torch.mul.2", {"max_abs": "0.01", "rel_fail_rate": "50%"}, {}, "error"),
        # The reference has the NaN too.
        ("Torch.log.0", {}, {"cosine": "nan"}, "pass"),
        # A wrong shape leaves no figure.
        ("Torch.argmax.0", {"mismatch_rate": " "}, {}, "error"),
        ("Torch.sum.0", {}, {"Shape": "(9,)"}, "SKIP"),
        # 26.2.0 measures every floating output for the benchmark standard.
        (
            "Torch.sum.0",
            {"API Name": "Torch.mm.9.forward.output.0"},
            {"API Name": "Torch.mm.9.forward.output.0"},
            "error",
        ),
    ],
)
def test_upstreams_bugs_are_corrected_where_the_figures_allow(tmp_path, call, npu, gpu, due):
    verdicts = join(
        tmp_path, edited(tmp_path / "a", NPU, call, **npu), edited(tmp_path / "b", GPU, call, **gpu)
    ).verdicts
    assert verdicts.get(call, verdicts.get("Torch.mm.9")) == due


def test_a_join_that_lacks_rows_is_never_clean(tmp_path):
    def kept(path, *calls):
        rows = [row for row in table(path) if row[0].startswith(("API", *calls))]
        return saved(tmp_path / f"{len(calls)}{path.name}", rows)

    npu, gpu = ([kept(path, "Torch.exp"), kept(path, "Torch.exp", "Torch.mv")] for path in (NPU, GPU))
    assert join(tmp_path, npu[1], gpu[1]).exit_code == 0
    short = join(tmp_path, npu[1], gpu[0])
    assert (short.exit_code, short.verdicts) == (2, {"Torch.mv.0": "SKIP", "Torch.exp.0": "pass"})
    assert "1 output that only the GPU's file has" in (short := join(tmp_path, npu[0], gpu[1])).output
    assert short.exit_code == 2


def test_an_operator_that_was_only_skipped_is_a_gap_unless_it_is_a_known_issue(tmp_path):
    def kept(path):
        edited(copy := tmp_path / path.name, path, "Torch.mv.0", **{"DEVICE Dtype": "torch.float64"})
        return saved(copy, [row for row in table(copy) if row[0].startswith(("API", "Torch.exp", "Torch.mv"))])

    npu, gpu = kept(NPU), kept(GPU)
    (tmp_path / "known.toml").write_text('[[known_issue]]\noperator = "mv"\nreason = "fp64"')
    assert join(tmp_path, npu, gpu).exit_code == 2
    assert join(tmp_path, npu, gpu, "--config", tmp_path / "known.toml").exit_code == 0


def reported(folder, results, layout, name=None):
    report = RunWriter(folder, name, csv_options=layout)
    for sequence, result in enumerate(results, 1):
        report.add("client", sequence, result)
    report.close()
    return only(folder, "accuracy_checking_details_*") if layout.two_way else None


def test_our_two_way_files_join_to_the_outcomes_of_a_direct_check(tmp_path):
    x = torch.randn(32, 32)
    healthy = [
        call_of(function, *[each.to(dtype) for each in arguments])
        for dtype in (torch.float32, torch.bfloat16)
        for function, *arguments in ((torch.mm, x, x), (torch.exp, x), (torch.mul, x, x * 1e-4))
    ]
    faulty = [tampered(call, lambda values: torch.where(x > 1, values * 1.5 + 1e-3, values)) for call in healthy]
    faulty.append(tampered(healthy[1], lambda values: values.masked_fill(x == x.max(), torch.nan)))
    policy = Policy(two_way=True)
    direct, peers = (
        [check(call, "cpu", policy) for call in calls] for calls in (healthy + faulty, [*healthy * 2, healthy[1]])
    )
    npu = reported(tmp_path / "npu", direct, CsvOptions("en", True))
    gpu = reported(tmp_path / "gpu", peers, CsvOptions(None, True))
    assert table(gpu)[0][:23] == table(GPU)[0]
    assert table(only(gpu.parent, "accuracy_checking_result_*"))[0][:4] == table(THEIRS / "npu_result.csv")[0]

    joined = join(tmp_path, npu, gpu, "--headers", "en")
    assert list(joined.verdicts.values()) == ["pass"] * len(healthy) + ["error"] * len(faulty)
    assert joined.details.read_bytes()[3:].isascii()
    ours = table(only(npu.parent, "api_precision_compare_details_*"))
    for one, other in zip(table(joined.details), ours, strict=True):
        assert [cell for cell in one[:25] if not cell[0].isdigit()] == [c for c in other[:25] if not c[0].isdigit()]


def test_the_ladder_decides_only_when_asked_and_an_error_outranks_a_later_warning(tmp_path):
    x = torch.linspace(1, 9, 64).bfloat16()
    rounded = check(call_of(torch.mul, x, x), "cpu", Policy(two_way=True))
    wrong = OutputResult("output 0", Status.ERROR, "layout", "got shape (1,)")
    both = Result("aten.sort.default", Origin(phase="backward"), Status.ERROR, "", (wrong, *rounded.outputs))
    for ladder_decides, due in ((False, "pass"), (True, "Warning")):
        details = reported(tmp_path / due, [rounded, both], CsvOptions(None, True, ladder_decides))
        assert [(row["Status"], row["Ladder"]) for row in read_csv(details)] == [
            *((due, "Warning"), ("error", " "), (due, "Warning"))
        ]
        summary = table(only(tmp_path / due, "accuracy_checking_result_*"))
        assert [row[:3] for row in summary[1:]] == [["Aten.mul.0", due, " "], ["Aten.sort.0", " ", "error"]]


def test_a_resumed_run_keeps_its_layout_unless_given_another(tmp_path):
    result = check(call_of(torch.exp, torch.rand(8)), "cpu", Policy(two_way=True))
    steps = [
        (CsvOptions(), "标杆比对法", 2),
        (CsvOptions("en"), "benchmark", 2),
        (CsvOptions(two_way=True), "benchmark", 4),
        (CsvOptions(), "benchmark", 4),
        (CsvOptions("zh"), "标杆比对法", 4),
    ]
    for count, (layout, label, files) in enumerate(steps, 1):
        reported(tmp_path, [result], layout, "job")
        tables = [table(path) for path in sorted(tmp_path.glob("*.csv"))]
        assert [len(rows) - 1 for rows in tables] == [count] * files
        assert {row[26] for row in tables[-2][1:]} == {label}
        assert {"".join(rows[0]).isascii() for rows in tables[::2]} == {label.isascii()}


def assert_english_and_two_way(folder):
    paths = sorted(folder.glob("*.csv"))
    assert len(paths) == 4
    assert all(path.read_bytes()[3:].isascii() for path in paths)
    assert float(read_csv(paths[0])[0]["Cosine Similarity"]) == pytest.approx(1)


@pytest.mark.e2e
def test_the_environment_reaches_the_server_on_this_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("MSPROBE_HEADERS", "en")
    (tmp_path / "config.toml").write_text('[server]\nheaders = "zh"\ntwo_way = true')
    x = torch.rand(8)
    with msprobe_lite.attach(out=tmp_path, sample="all", config=tmp_path / "config.toml") as session:
        x.exp()
    assert session.summary.ok
    assert_english_and_two_way(tmp_path)


@pytest.mark.e2e
def test_the_flags_of_check_and_run(tmp_path):
    x, flags = torch.rand(8), ("--headers", "en", "--two-way", "--out")
    with msprobe_lite.attach(record=tmp_path / "calls", sample="all"):
        x.exp()
    assert run("msprobe-lite", "check", tmp_path / "calls", "--devices", "cpu", *flags, tmp_path / "a").returncode == 0
    program = "import torch; torch.tensor([1., 2.]).exp()"
    assert run("msprobe-lite", "run", *flags, tmp_path / "b", "--", "python", "-c", program).returncode == 0
    assert_english_and_two_way(tmp_path / "a")
    assert_english_and_two_way(tmp_path / "b")
