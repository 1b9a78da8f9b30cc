import codecs
import contextlib
import math
import re
from pathlib import Path

import pytest
import torch
from reproducers import exit_status
from support import read_csv, run
from typer.testing import CliRunner

import msprobe_lite
from msprobe_lite import MsprobeError
from msprobe_lite.cli.commands import app
from msprobe_lite.compare import check
from msprobe_lite.config.sweeps import load_sweeps
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import Status
from msprobe_lite.sweep import fills, taking
from msprobe_lite.sweep.cases import CPU, LAYOUTS, Operand
from msprobe_lite.sweep.from_opinfo import cases_of_info, infos_named
from msprobe_lite.sweep.from_tables import cases_of_table
from msprobe_lite.sweep.grid import Grid
from msprobe_lite.sweep.rows import Row, timing_table
from msprobe_lite.sweep.timing import latency
from msprobe_lite.testing import inject
from msprobe_lite.testing.device import _FaultyDevice

SWEEPS = Path(__file__).parents[1] / "configs" / "sweeps"
THREE = {"float32", "float16", "bfloat16"}


def tables_in(text):
    tables = []
    for block in re.findall(r"(?:^\|.*\n?)+", text, re.MULTILINE):
        header, _, *lines = ([cell.strip() for cell in line[1:-1].split(" | ")] for line in block.splitlines())
        tables.append([dict(zip(header, line, strict=True)) for line in lines])
    return tables


@pytest.fixture
def sweep(server):
    def invoke(*flags):
        link = ["--device", "cpu", "--server", server.address, "--tls", server.certs]
        result = CliRunner().invoke(app, ["sweep", *map(str, [*link, *flags])], catch_exceptions=False)
        return result.exit_code, *tables_in(result.stdout)

    return invoke


@pytest.fixture
def toml(tmp_path):
    def write(text):
        (tmp_path / "own.toml").write_text(f"[[sweep]]\n{text}")
        return tmp_path / "own.toml"

    return write


def wrong_in(rows):
    return {(row["dtype"], row["direction"]) for row in rows if row["status"] == "error"}


MIXED = {"float32+float16", "float32+bfloat16", "bfloat16+float32", "float16+bfloat16"}
# fp16 holds every bf16 value from 2^-17 up, so narrowing changes none of these operands.
UNHARMED = {("float16+bfloat16", "forward")}
SHIPPED = [
    ("hardswish", "13", "F01", {(dtype, "backward") for dtype in THREE}),
    ("masked_scatter_backward", "17x17", "F02", {(dtype, "backward") for dtype in THREE}),
    ("softmax_cross_entropy", "4x1000", "F06", {("float16", "forward"), ("bfloat16", "forward")}),
    ("mul", "30x20", "F03", {(dtype, way) for dtype in MIXED for way in ("forward", "backward")} - UNHARMED),
]


@pytest.mark.parametrize(("name", "shape", "fault", "due"), SHIPPED)
def test_a_shipped_sweep_passes_a_healthy_device_and_fails_a_faulty_one(sweep, name, shape, fault, due):
    status, counts = sweep(SWEEPS / f"{name}.toml", "--shape", shape)
    assert status == 0
    assert {row["dtype"] for row in counts} >= THREE
    assert {row["cases"] for row in counts} == {"1 pass"}
    status, _, others = sweep(SWEEPS / f"{name}.toml", "--shape", shape, "--fault", fault)
    assert status == 1
    assert wrong_in(others) == due


def test_the_command_times_a_simulated_npu_and_gives_a_wrong_result_no_speed(server):
    flags = ["--simulate", "--fault", "F01", "--time", "--shape", "13", "--dtype", "bf16"]
    ran = run(
        "msprobe-lite", "sweep", SWEEPS / "hardswish.toml", *flags, "--server", server.address, "--tls", server.certs
    )
    assert ran.returncode == 1, ran.stderr
    (forward, backward), means = tables_in(ran.stdout)
    assert float(forward["speed-up"].removesuffix("x")) > 0
    assert (backward["status"], backward["speed-up"], backward["candidate ms"]) == ("error", "-", "-")
    assert [row["mean speed-up"] for row in means] == [forward["speed-up"], "-"]
    assert "only where `self` is 3" in ran.stderr
    assert "hardswish bfloat16 13" in str(read_csv(ran.stderr.split()[-1]))


def test_opinfo_cases_reach_the_breakpoint_that_no_sample_does(sweep):
    status, _, others = sweep("hardswish", "--dtype", "fp32", "--fault", "F01")
    assert status == 1
    assert [(row["direction"], row["size"]) for row in others] == [("backward", "1x22 (edge values)")]


def test_opinfo_cases_range_over_pairs_shapes_layouts_and_values():
    cases = [case for info in infos_named("aten::mul") for case in cases_of_info(info, Grid())]
    assert {case.dtypes for case in cases} >= THREE | {"float32+bfloat16", "int32+float32"}
    assert {case.size for case in cases} >= {"0x7", "129x257", "1025x1031"}
    assert {case.variant for case in cases} >= {*LAYOUTS[1:], "edge values", "inf and NaN", "sample 0"}
    left, right = next(case for case in cases if case.variant == "inf and NaN").tensors(CPU)
    assert len({str(pair) for pair in zip(left.flatten().tolist(), right.flatten().tolist(), strict=True)}) == 36


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_edge_values_are_the_dtypes_own(dtype):
    values, limits = fills.edges([3.0], dtype), torch.finfo(dtype)
    assert torch.equal(values.to(dtype).double().abs().sort().values[:-2], values.abs().sort().values[:-2])
    step = 2 * limits.eps
    assert set(values.tolist()) >= {3 - step, 3, 3 + step, -3 - step, -3, limits.tiny * limits.eps}
    assert sorted(math.copysign(1, zero) for zero in values[values == 0]) == [-1, 1]


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_layout_moves_the_memory_and_keeps_the_values(layout):
    values = torch.arange(60.0).view(1, 3, 4, 5).expand(2, 3, 4, 5)
    tensor = Operand((2, 3, 4, 5), torch.float32, fills.repeating(values)).laid_out(layout).make(CPU, None)
    assert torch.equal(tensor, values)
    assert not tensor.is_contiguous() or tensor.storage_offset()


def test_a_large_call_is_cut_and_one_without_room_is_never_made(sweep):
    flags = ["--dtype", "fp32+bf16", "--memory", "20MB", "--shape", "600x500,99999999x99999999", "--fault", "F03"]
    status, _, rows = sweep(SWEEPS / "mul.toml", *flags)
    assert status == 1
    assert [(row["status"], row["note"][:16]) for row in rows] == [
        *[("error", "judged in pieces")] * 2,
        ("SKIP", "it needs about 4"),
    ]


@pytest.mark.parametrize(("fault", "due"), [([], "pass"), (["--fault", "F02"], "error")])
def test_a_call_too_large_for_the_link_is_judged_here_if_memory_allows(sweep, monkeypatch, fault, due):
    monkeypatch.setattr(taking, "MAX_CALL_BYTES", 100_000)
    flags = ["--dtype", "fp32", "--memory", "20MB", "--shape", "64x64,256x256,512x512", "--time", *fault]
    _, rows, _ = sweep(SWEEPS / "masked_scatter_backward.toml", *flags)
    assert [row["status"] for row in rows] == [due, due, "SKIP"]
    assert [row["note"].startswith("judged on this machine") for row in rows] == [False, True, False]
    assert rows[2]["note"] == "its tensors exceed the limit of 1.25 MB for one call, and it cannot be cut"


def test_a_large_result_of_small_inputs_is_foreseen_and_nothing_checked_is_not_clean(sweep, toml):
    path = toml('call = "mm"\narguments = [{ shape = ["a", 1] }, { shape = [1, "a"] }]\nshapes = ["3000"]')
    status, _, rows = sweep(path, "--memory", "20MB")
    assert status == 2
    assert {row["status"] for row in rows} == {"SKIP"}


def own_hardswish(x):
    return (x.float() * (x.float() + 3).clamp(0, 6) / 6).to(x.dtype)


def shifted_hardswish(x):
    return x * (x + 3.1).clamp(0, 6) / 6


def hardswish_with_wrong_gradient(x):
    return own_hardswish(x).detach() + (x - x.detach())


def refusing(x):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("function", "exit_status", "statuses"),
    [
        ("own_hardswish", 0, ["pass", "pass"]),
        ("shifted_hardswish", 1, ["error", "error"]),
        ("hardswish_with_wrong_gradient", 1, ["pass", "error"]),
        ("refusing", 2, ["raised"]),
    ],
)
def test_a_function_is_judged_whole_though_each_of_its_calls_is_right(sweep, toml, function, exit_status, statuses):
    path = toml('call = "hardswish"\narguments = [{ scale = 3 }]\ndtypes = "fp32"')
    status, rows, _ = sweep(path, "--function", f"test_sweep:{function}", "--time")
    assert (status, [row["status"] for row in rows]) == (exit_status, statuses)
    assert [row["speed-up"] != "-" for row in rows] == [each == "pass" for each in statuses]


@contextlib.contextmanager
def sloppy_library():
    library = torch.library.Library("aten", "IMPL")
    library.impl("hardswish", shifted_hardswish, "CPU")
    try:
        yield
    finally:
        library._destroy()


def test_a_librarys_kernels_are_judged_and_nothing_that_rests_on_a_wrong_forward_is_timed(sweep):
    flags = ["--library", "test_sweep:sloppy_library", "--time", "--shape", "13", "--dtype", "fp32"]
    status, rows, _ = sweep(SWEEPS / "hardswish.toml", *flags)
    assert status == 1
    assert [(row["status"], row["speed-up"]) for row in rows] == [("error", "-"), ("pass", "-")]


def test_a_wrong_case_names_the_kernel_within_it(sweep):
    flags = ["--shape", "4x1000,5x1000", "--dtype", "bf16", "--fault", "F06"]
    _, _, (first, second) = sweep(SWEEPS / "softmax_cross_entropy.toml", *flags)
    assert first["note"].startswith("Aten._log_softmax: ") and "elements are off" in first["note"]
    assert second["note"] == "Aten._log_softmax"


def test_backwards_without_a_call_are_counted_and_not_all_listed(sweep, toml):
    path = toml('call = "add"\narguments = [{}, {}]\ndtypes = "fp32"\nshapes = ["1", "2", "3", "4", "999999x999999"]')
    status, _, rows = sweep(path)
    assert (status, [row["size"] for row in rows]) == (2, ["1", "2", "2 more", "999999x999999"])


def not_compiling(x):
    raise SyntaxError("at 33:15:\n    y = x // 2\n        ^\nno such operation in fp16")


def not_compiling_for_a_cause(x):
    raise SyntaxError("at 33:15:\n    y = x // 2\n        ^") from TypeError("no such operation in fp16")


@pytest.mark.parametrize(
    ("function", "arguments", "status", "note"),
    [
        ("not_compiling", "{}", "raised", "SyntaxError: at 33:15: no such operation in fp16"),
        ("not_compiling_for_a_cause", "{}", "raised", "SyntaxError: at 33:15: no such operation in fp16"),
        ("refusing", "{ shape = [0] }", "SKIP", "stock torch refuses it too: max(): Expected reduction dim"),
    ],
)
def test_an_exception_is_told_by_its_cause_and_put_down_to_who_raised_it(
    sweep, toml, function, arguments, status, note
):
    path = toml(f'call = "max"\narguments = [{arguments}]\ndtypes = "fp32"')
    _, _, (row,) = sweep(path, "--function", f"test_sweep:{function}")
    assert (row["status"], row["note"][: len(note)]) == (status, note)


def test_a_librarys_fault_is_shrunk_and_reproduced_within_it(tmp_path):
    library, paths = ["--library", "test_sweep:sloppy_library"], {"PYTHONPATH": str(Path(__file__).parent)}
    flags = ["--device", "cpu", "--shape", "13", "--dtype", "fp32", "--out", tmp_path, *library]
    swept = run("msprobe-lite", "sweep", SWEEPS / "hardswish.toml", *flags, env=paths)
    assert "give `msprobe-lite repro` --library test_sweep:sloppy_library" in swept.stderr
    script = tmp_path / "repro.py"
    command = ["repro", str(tmp_path), "hardswish", "--out", str(script), "--shrink"]
    assert (CliRunner().invoke(app, command).exit_code, exit_status(script)) == (2, 0)
    assert "from 13 input elements to 1." in CliRunner().invoke(app, command + library).stdout
    assert exit_status(script) == 1
    script.write_text(script.read_text().replace("test_sweep", "not_installed"))
    assert exit_status(script) == 2


@pytest.mark.parametrize("name", ["flag_gems", "os:system('ls')", "a:b\nc", "import:x", ""])
def test_only_a_name_becomes_a_reproducers_library(tmp_path, name):
    with pytest.raises(MsprobeError, match="names no function"):
        CliRunner().invoke(app, ["repro", str(tmp_path), "mm", "--library", name], catch_exceptions=False)


def test_a_recordings_signatures_are_tried_once_each_with_their_strides(sweep, tmp_path):
    weight, ones = torch.randn(8, 6).t(), torch.ones(6, 8)
    with msprobe_lite.attach(record=tmp_path, sample="all"):
        for each in (weight, weight, ones.clone()):
            each.addcmul_(ones, ones)
    assert sweep("--from", tmp_path)[0] == 0
    status, counts, _ = sweep("addcmul_", "--from", tmp_path, "--fault", "F04")
    assert (status, [row["cases"] for row in counts]) == (1, ["1 error, 1 pass"])


def test_a_call_recorded_in_pieces_is_tried_at_its_whole_size(sweep, tmp_path):
    left, right = torch.randn(300, 200), torch.randn(300, 200).bfloat16()
    with inject("F03"), msprobe_lite.attach(record=tmp_path, step_bytes="8MB"):
        left * right
    status, _, (row,) = sweep("mul", "--from", tmp_path, "--fault", "F03")
    assert (status, row["size"]) == (1, "300x200 (recorded)")


def test_latency_leaves_out_the_warm_up_and_waits_for_the_device():
    now, queued, costs = [0.0], [], iter([5.0, 1.0])

    def wait():
        now[0] += sum(queued)
        queued.clear()

    assert latency(lambda: queued.append(next(costs, 0.001)), wait, lambda: now[0]) == pytest.approx(0.001)


def test_the_mean_is_geometric_and_one_wrong_case_withholds_it():
    def row(dtype, status, candidate):
        return Row("mul", dtype, "4", "", "forward", status, nbytes=2_000_000, baseline=0.004, candidate=candidate)

    rows = [row("a", "pass", 0.0005), row("a", "pass", 0.008), row("b", "pass", 0.001), row("b", "accepted", 0.001)]
    cases, means = tables_in(timing_table(rows))
    assert [(each["speed-up"], each["GB/s"]) for each in cases[::3]] == [("8.00x", "4.000"), ("-", "-")]
    assert [each["mean speed-up"] for each in means] == ["2.00x", "-"]


def test_a_file_from_windows_reads_the_same(tmp_path):
    text = (SWEEPS / "mul.toml").read_bytes()
    (tmp_path / "mul.toml").write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"))
    assert load_sweeps(tmp_path / "mul.toml") == load_sweeps(SWEEPS / "mul.toml")


def test_a_table_describes_indices_constants_layouts_and_special_values(toml):
    arguments = '[{}, { shape = ["a"], dtype = "int64", between = [0, "b"] }, { none = true }]'
    rest = 'shapes = "50x3"\ndtypes = "bf16"\nlayouts = ["contiguous", "transposed"]\nspecial_values = true'
    (table,) = load_sweeps(toml(f'call = "nll_loss"\narguments = {arguments}\n{rest}'))
    cases = list(cases_of_table(table, Grid()))
    assert [case.variant for case in cases] == ["", "transposed", "edge values", "inf and NaN"]
    scores, targets = cases[1].tensors(CPU)
    assert (scores.dtype, scores.stride(), scores.requires_grad) == (torch.bfloat16, (1, 50), True)
    assert (set(targets.tolist()), cases[1].args[2]) == ({0, 1, 2}, None)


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
        ('call = "test_sweep:refusing"\narguments = [{}]', "can only be the reference"),
        ("call = ", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_refused_with_the_way_out(sweep, toml, text, words):
    with pytest.raises(MsprobeError, match=re.escape(words)):
        sweep(toml(text))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "name an operator"),
        ("hardswich", "did you mean `hardswish`"),
        ("mul --shape 3y4", "--shape is"),
        ("mul --device tpu9", "cannot use the device tpu9"),
        ("mul --fault F99", "there is no fault"),
        ("mul --function test_sweep:absent", "has no function"),
        ("mul --library torch:get_num_threads", "no context manager"),
        ("mul --baseline-device cpu", "add --time"),
    ],
)
def test_a_wrong_flag_is_refused_with_the_way_out(sweep, flags, words):
    with pytest.raises(MsprobeError, match=re.escape(words)):
        sweep(*flags.split())


def test_names_may_be_typed_with_full_width_punctuation(sweep):
    status, rows = sweep("neg，aten：：abs", "--dtype", "fp32", "--shape", "4", "--device", "ｃｐｕ")  # noqa: RUF001
    assert (status, {row["operator"] for row in rows}) == (0, {"neg", "abs"})


def test_a_wrong_shape_is_an_error_even_in_a_call_too_large_to_send():
    sent = []
    wrong = _FaultyDevice({"sum": lambda right, x: right(x).expand(2)})
    with wrong, taking.Taker(sent.append, Origin(), CPU, memory=1000, largest=0):
        torch.ones(4000).sum()
    assert sent[-1].unrecorded and check(sent[-1]).status is Status.ERROR


def test_a_case_that_stock_torch_refuses_too_is_no_gap(sweep, toml):
    table = toml('call = "linalg.inv"\narguments = [{ gradient = false }]\nshapes = ["3x3", "2x3"]\ndtypes = ["fp32"]')
    status, _, (row,) = sweep(table)
    assert (status, row["status"]) == (0, "SKIP")
