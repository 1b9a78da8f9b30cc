"""How one case is checked: large calls, a user's function, a library, and exceptions."""

import pytest
import torch
from helpers.sweeps import SWEEPS

from msprobe_lite.capture import capture_all
from msprobe_lite.capture.devices import CPU
from msprobe_lite.compare.checking import check
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Status
from msprobe_lite.testing.injection import _FaultyDevice


def test_a_large_call_is_sliced_and_one_that_does_not_fit_is_never_allocated(sweep):
    flags = ["--dtype", "fp32+bf16", "--memory", "20MB", "--shape", "600x500,99999999x99999999", "--fault", "F03"]
    status, _, rows = sweep(SWEEPS / "mul.toml", *flags)
    assert status == 1
    assert [(row["status"], row["note"][:17]) for row in rows] == [
        *[("error", "checked in slices")] * 2,
        ("SKIP", "it needs about 4e"),
    ]


@pytest.mark.parametrize(("fault", "expected"), [([], "pass"), (["--fault", "F02"], "error")])
def test_a_call_too_large_to_send_is_checked_locally_if_memory_allows(sweep, monkeypatch, fault, expected):
    monkeypatch.setattr(capture_all, "MAX_CALL_BYTES", 100_000)
    flags = ["--dtype", "fp32", "--memory", "20MB", "--shape", "64x64,256x256,512x512", "--time", *fault]
    _, rows, _ = sweep(SWEEPS / "masked_scatter_backward.toml", *flags)
    assert [row["status"] for row in rows] == [expected, expected, "SKIP"]
    assert [row["note"].startswith("checked on this machine") for row in rows] == [False, True, False]
    assert rows[2]["note"] == "its tensors exceed the limit of 1.25 MB for one call, and it cannot be sliced"


def test_a_large_result_of_small_inputs_is_predicted_and_a_sweep_of_skips_is_incomplete(sweep, sweep_file):
    path = sweep_file('call = "mm"\narguments = [{ shape = ["a", 1] }, { shape = [1, "a"] }]\nshapes = ["3000"]')
    status, _, rows = sweep(path, "--memory", "20MB")
    assert status == 2
    assert {row["status"] for row in rows} == {"SKIP"}


def test_a_wrong_shape_is_an_error_even_in_a_call_too_large_to_send():
    sent = []
    wrong = _FaultyDevice({"sum": lambda kernel, x: kernel(x).expand(2)})
    with wrong, capture_all.CaptureAllMode(sent.append, Origin(), CPU, memory=1000, largest=0):
        torch.ones(4000).sum()
    assert sent[-1].skip_reason and check(sent[-1]).status is Status.ERROR


@pytest.mark.parametrize(
    ("function", "exit_status", "statuses"),
    [
        ("own_hardswish", 0, ["pass", "pass"]),
        ("shifted_hardswish", 1, ["error", "error"]),
        ("hardswish_with_wrong_gradient", 1, ["pass", "error"]),
        ("raising", 2, ["raised"]),
    ],
)
def test_a_function_is_checked_whole_though_each_of_its_calls_is_correct(
    sweep, sweep_file, function, exit_status, statuses
):
    path = sweep_file('call = "hardswish"\narguments = [{ scale = 3 }]\ndtypes = "fp32"')
    status, rows, _ = sweep(path, "--function", f"helpers.sweeps:{function}", "--time")
    assert (status, [row["status"] for row in rows]) == (exit_status, statuses)
    assert [row["speed-up"] != "-" for row in rows] == [each == "pass" for each in statuses]


def test_a_librarys_kernels_are_checked_and_the_backward_of_a_wrong_forward_is_not_timed(sweep):
    flags = ["--library", "helpers.sweeps:faulty_library", "--time", "--shape", "13", "--dtype", "fp32"]
    status, rows, _ = sweep(SWEEPS / "hardswish.toml", *flags)
    assert status == 1
    assert [(row["status"], row["speed-up"]) for row in rows] == [("error", "-"), ("pass", "-")]


def test_a_wrong_case_names_the_kernel_within_it(sweep):
    flags = ["--shape", "4x1000,5x1000", "--dtype", "bf16", "--fault", "F06"]
    _, _, (first, second) = sweep(SWEEPS / "softmax_cross_entropy.toml", *flags)
    assert first["note"].startswith("Aten._log_softmax: ") and "elements are off" in first["note"]
    assert second["note"] == "Aten._log_softmax"


def test_backwards_without_a_call_are_counted_and_not_all_listed(sweep, sweep_file):
    path = sweep_file(
        'call = "add"\narguments = [{}, {}]\ndtypes = "fp32"\nshapes = ["1", "2", "3", "4", "999999x999999"]'
    )
    status, _, rows = sweep(path)
    assert (status, [row["size"] for row in rows]) == (2, ["1", "2", "2 more", "999999x999999"])


@pytest.mark.parametrize(
    ("function", "arguments", "status", "note"),
    [
        ("not_compiling", "{}", "raised", "SyntaxError: at 33:15: no such operation in fp16"),
        ("not_compiling_for_a_cause", "{}", "raised", "SyntaxError: at 33:15: no such operation in fp16"),
        ("raising", "{ shape = [0] }", "SKIP", "stock torch refuses it too: max(): Expected reduction dim"),
    ],
)
def test_an_exception_is_described_by_its_cause_and_is_a_skip_if_torch_raises_it_too(
    sweep, sweep_file, function, arguments, status, note
):
    path = sweep_file(f'call = "max"\narguments = [{arguments}]\ndtypes = "fp32"')
    _, _, (row,) = sweep(path, "--function", f"helpers.sweeps:{function}")
    assert (row["status"], row["note"][: len(note)]) == (status, note)


def test_a_case_that_stock_torch_refuses_too_is_no_gap(sweep, sweep_file):
    table = sweep_file(
        'call = "linalg.inv"\narguments = [{ gradient = false }]\nshapes = ["3x3", "2x3"]\ndtypes = ["fp32"]'
    )
    status, _, (row,) = sweep(table)
    assert (status, row["status"]) == (0, "SKIP")
