"""The sweep command, from its flags to its tables and its exit status."""

import re
import shlex
from pathlib import Path

import pytest
from helpers.files import read_csv
from helpers.pages import page_data
from helpers.processes import run
from helpers.sweeps import DEFAULT_DTYPES, SWEEPS, tables_in

from msprobe_lite import MsprobeError


def wrong_rows(rows):
    return {(row["dtype"], row["direction"]) for row in rows if row["status"] == "error"}


MIXED = {"float32+float16", "float32+bfloat16", "bfloat16+float32", "float16+bfloat16"}
# fp16 holds every bf16 value from 2^-17 up, so the faulty cast changes none of these operands.
UNAFFECTED = {("float16+bfloat16", "forward")}
SHIPPED = [
    ("hardswish", "13", "F01", {(dtype, "backward") for dtype in DEFAULT_DTYPES}),
    ("masked_scatter_backward", "17x17", "F02", {(dtype, "backward") for dtype in DEFAULT_DTYPES}),
    ("softmax_cross_entropy", "4x1000", "F06", {("float16", "forward"), ("bfloat16", "forward")}),
    (
        "mul",
        "30x20",
        "F03",
        {(dtype, direction) for dtype in MIXED for direction in ("forward", "backward")} - UNAFFECTED,
    ),
]


@pytest.mark.parametrize(("name", "shape", "fault", "expected"), SHIPPED)
def test_a_shipped_sweep_passes_a_healthy_device_and_fails_a_faulty_one(sweep, name, shape, fault, expected):
    status, counts = sweep(SWEEPS / f"{name}.toml", "--shape", shape)
    assert status == 0
    assert {row["dtype"] for row in counts} >= DEFAULT_DTYPES
    assert {row["cases"] for row in counts} == {"1 pass"}
    status, _, others = sweep(SWEEPS / f"{name}.toml", "--shape", shape, "--fault", fault)
    assert status == 1
    assert wrong_rows(others) == expected


def test_the_command_times_a_simulated_npu_and_does_not_time_a_wrong_result(server, tmp_path):
    flags = ["--simulate", "--fault", "F01", "--time", "--shape", "13", "--dtype", "bf16", "--out", tmp_path]
    done = run(
        "msprobe-lite", "sweep", SWEEPS / "hardswish.toml", *flags, "--server", server.address, "--tls", server.certs
    )
    assert done.returncode == 1, done.stderr
    (forward, backward), means = tables_in(done.stdout)
    assert float(forward["speed-up"].removesuffix("x")) > 0
    assert (backward["status"], backward["speed-up"], backward["candidate ms"]) == ("error", "-", "-")
    assert [row["mean speed-up"] for row in means] == [forward["speed-up"], "-"]
    assert "only where `self` is 3" in done.stderr
    assert "hardswish bfloat16 13" in str(read_csv(done.stderr.split()[-1]))
    page = page_data(next(tmp_path.glob("sweep_*.html")).read_text())
    assert [(case["status"], case["speed_up"] is None) for case in page["cases"]] == [("pass", False), ("error", True)]
    assert Path(shlex.split(page["repro"][0])[2]).is_file()


def test_opinfo_cases_reach_the_breakpoint_that_no_sample_does(sweep):
    status, _, others = sweep("hardswish", "--dtype", "fp32", "--fault", "F01")
    assert status == 1
    assert [(row["direction"], row["size"]) for row in others] == [("backward", "1x22 (edge values)")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('call = "mul"', "lacks `arguments`"),
        ('call = "mul"\narguments = [{}]\nshape = "3"', "did you mean `shapes`"),
        ('call = "mul"\narguments = [{ value = [1] }]', "did you mean `values`"),
        ('call = "mul"\narguments = [{ values = [] }]', "`values` in an argument"),
        ('call = "mul"\narguments = [{ between = [2, 1] }]', "a lower and an upper end"),
        ('call = "mul"\narguments = [{}]\nshapes = [[2, 3]]', "as in '4096' or '17x33'"),
        ('call = "mul"\narguments = [{}]\ndtypes = "fp33"', "`dtypes` in"),
        ('call = "mul"\narguments = [{ shape = ["c"] }]', "has no size `c`"),
        ('call = "mull"\narguments = [{}]', "no operator `mull`"),
        ('call = "helpers.sweeps:raising"\narguments = [{}]', "can only be the reference"),
        ("call = ", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_refused_with_advice(sweep, sweep_file, text, words):
    with pytest.raises(MsprobeError, match=re.escape(words)):
        sweep(sweep_file(text))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "name an operator"),
        ("hardswich", "did you mean `hardswish`"),
        ("mul --shape 3y4", "--shape is"),
        ("mul --device tpu9", "cannot use the device tpu9"),
        ("mul --fault F99", "there is no fault"),
        ("mul --function helpers.sweeps:absent", "has no function"),
        ("mul --library torch:get_num_threads", "no context manager"),
        ("mul --baseline-device cpu", "add --time"),
    ],
)
def test_a_wrong_flag_is_refused_with_advice(sweep, flags, words):
    with pytest.raises(MsprobeError, match=re.escape(words)):
        sweep(*flags.split())


def test_names_may_be_typed_with_full_width_punctuation(sweep):
    status, rows = sweep("neg，aten：：abs", "--dtype", "fp32", "--shape", "4", "--device", "ｃｐｕ")  # noqa: RUF001
    assert (status, {row["operator"] for row in rows}) == (0, {"neg", "abs"})
