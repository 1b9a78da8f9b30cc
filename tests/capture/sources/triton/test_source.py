"""Triton launches are checked against their own source. Without a GPU, the launch itself runs in the interpreter."""

import importlib.util
import os
import runpy
import sys

import psutil
import pytest
import torch
from helpers.calls import capturing_everything
from helpers.user_references import forget_references  # noqa: F401

import msprobe_lite as msprobe
from msprobe_lite.capture.sources.compiled.draws import _draw
from msprobe_lite.capture.sources.triton import check as launch_check
from msprobe_lite.records.result import Status
from msprobe_lite.repro.programs import has_program, write_program

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (importlib.util.find_spec("triton") and (IS_INTERPRETED or torch.cuda.is_available())):
    pytest.skip("`make test-triton` runs these", allow_module_level=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from helpers import triton_kernels as k  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.e2e]
DEVICE = "cpu" if IS_INTERPRETED else "cuda"


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(DEVICE, dtype)


def launches(run, **options):
    with capturing_everything(**options) as calls:
        run()
    assert not calls.tally.capture_faults
    return [each for each in calls.results() if each.op.startswith(("triton.", "extension."))]


def slots(*values):
    return torch.tensor(values, device=DEVICE)


HEALTHY = {
    "rms norm": lambda: k.rms_norm(randn(50, 100), randn(100)),
    "rms norm in fp16": lambda: k.rms_norm(randn(50, 100, dtype=torch.float16), randn(100, dtype=torch.float16)),
    "rms norm in bf16": lambda: k.rms_norm(randn(50, 100, dtype=torch.bfloat16), randn(100, dtype=torch.bfloat16)),
    "rows of a wider tensor": lambda: k.rms_norm(randn(50, 300)[:, 100:200], randn(100)),
    "in place": lambda: k.shift_(randn(1000)),
    "matmul": lambda: k.matmul(randn(40, 100), randn(100, 50)),
    "matmul in fp16": lambda: k.matmul(randn(40, 100, dtype=torch.float16), randn(100, 50, dtype=torch.float16)),
    "atomics": lambda: k.column_sum(randn(30, 20)),
    "a slot that many rows write": lambda: k.cache_write(randn(12, 8), slots(*[0] * 11, 3), randn(4, 8)),
    "random numbers": lambda: k.dropout(randn(256)),
    "indices": lambda: k.argmax(randn(20, 16)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_launch_passes_and_keeps_its_bits(name):
    results = []
    (result,) = launches(lambda: results.append(HEALTHY[name]() * 1))
    assert result.status is Status.PASS, result.message
    torch.testing.assert_close(results[0], HEALTHY[name](), **({} if name == "atomics" else {"rtol": 0, "atol": 0}))


FAULTS = {
    "the tail is masked off": ("in place", k.shift_kernel, "SHIFT, mask=offsets < n", "SHIFT, mask=offsets < n - 1"),
    "the tail is not padded with zeros": (
        "rms norm",
        k.rms_norm_kernel,
        "mask=mask, other=0.0).to(tl.float32)\n    scale",
        "mask=mask, other=1.0).to(tl.float32)\n    scale",
    ),
    "a stride is ignored": ("rows of a wider tensor", k.rms_norm_kernel, "row * stride", "row * n"),
    "the last program does nothing": (
        "rms norm",
        k.rms_norm_kernel,
        "mask = columns < n",
        "mask = (columns < n) & (row + 0 * columns < tl.num_programs(0) - 1)",
    ),
    "the grid's axes are swapped": (
        "matmul",
        k.matmul_kernel,
        "columns = tl.program_id(1)",
        "columns = tl.program_id(0)",
    ),
    "a cast is missing": ("rms norm", k.rms_norm_kernel, "_squared(values)", "_squared(values.to(tl.float16))"),
    "the last tile is left out": (
        "matmul in fp16",
        k.matmul_kernel,
        "range(0, k, BLOCK)",
        "range(0, k - BLOCK, BLOCK)",
    ),
    "an update is not atomic": ("atomics", k.column_sum_kernel, "tl.atomic_add(", "tl.store("),
    "an index is off by one": ("indices", k.argmax_kernel, "WIDTH)), 0))", "WIDTH)), 0) + 1)"),
    "another random stream": ("random numbers", k.dropout_kernel, "tl.rand(seed,", "tl.rand(seed + 1,"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_miscompiled_kernel_is_an_error(name):
    workload, kernel, old, new = FAULTS[name]
    with k.miscompiled(kernel, old, new):
        (result,) = launches(HEALTHY[workload])
    assert (result.op, result.status) == (f"triton.{kernel.fn.__name__}.default", Status.ERROR)
    assert "triton_kernels.py:" in result.origin.source


def test_an_error_has_the_index_in_the_real_tensor():
    with k.miscompiled(*FAULTS["the last program does nothing"][1:]):
        (result,) = launches(HEALTHY["rms norm"])
    assert result.outputs[0].label == "`y`" and "worst at [49, " in result.message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "SHIFT, mask=offsets < n)",
            "SHIFT)",
            "program [1, 0, 0] stores 28 elements outside `x`, the first at offset 100",
        ),
        ("offsets, mask=offsets < n))", "offsets))", "program [1, 0, 0] loads 28 elements outside `x`"),
    ],
)
def test_an_access_outside_its_tensor_is_an_error(old, new, words):
    kernel = k.with_source(k.shift_kernel, old, new)
    (result,) = launches(lambda: kernel[(2,)](randn(200)[:100], 100, BLOCK=64))
    assert result.status is Status.ERROR and result.message.startswith(words)


@pytest.mark.parametrize("name", ["the tail is masked off", "a stride is ignored"])
def test_a_reproducer_fails_until_the_kernel_is_right(name, tmp_path, monkeypatch):
    def exit_status():
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(script), run_name="__main__")
        return end.value.code

    workload, *fault = FAULTS[name]
    monkeypatch.setattr(sys, "argv", [script := tmp_path / "repro.py"])
    with k.miscompiled(*fault):
        with capturing_everything() as calls:
            HEALTHY[workload]()
        write_program(script, *filter(has_program, calls), [])
        assert exit_status() == 1
    assert exit_status() == 0


def test_a_servers_reference_does_not_undo_the_verdict():
    with k.miscompiled(*FAULTS["the tail is masked off"][1:]), capturing_everything() as calls:
        HEALTHY["in place"]()
    msprobe.bench("triton::shift_kernel", writes="x")(lambda x: x.exp_())
    assert [each.status for each in calls.results("triton")] == [Status.ERROR]


def test_other_programs_have_their_turn():
    with k.miscompiled(k.rms_norm_kernel, "mask = columns < n", "mask = (columns < n) & (row + 0 * columns != 5)"):
        x, weight = randn(10, 16), randn(16)
        results = launches(lambda: [k.rms_norm(x, weight) for _ in range(8)])
    assert {each.status for each in results} == {Status.PASS, Status.ERROR}


def test_a_reference_finds_a_bug_in_the_source():
    def transposed():
        return k.rms_norm(randn(20, 20).t(), randn(20))

    assert [each.status for each in launches(transposed)] == [Status.PASS]

    @msprobe.bench("triton::rms_norm_kernel", writes="y")
    def reference(x, weight, y, eps):
        y.copy_(x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight)

    assert [(each.op, each.status) for each in launches(transposed)] == [
        ("triton.rms_norm_kernel.default", Status.ERROR)
    ]
    assert [each.status for each in launches(HEALTHY["rms norm"])] == [Status.PASS]


@pytest.mark.skipif(IS_INTERPRETED and triton.__version__ < "3.3", reason="its autotuner needs a device")
def test_the_trial_launches_of_autotuning_are_left_out():
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    tuned = triton.autotune(configs, key=["n"], restore_value=["x"], do_bench=lambda run, **_: (run(), [1.0])[1])(
        k.shift_kernel
    )
    results = launches(lambda: tuned[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](randn(100), 100))
    assert [each.status for each in results] == [Status.PASS]


def test_a_launch_that_cannot_be_interpreted_is_a_gap_unless_its_caller_is_watched(monkeypatch):
    monkeypatch.setattr(launch_check, "_MAX_PROGRAMS", 10)
    (gap,) = launches(HEALTHY["atomics"])
    assert gap.status is Status.SKIP and "all its 30 programs add to `total`" in gap.message
    assert launches(lambda: msprobe.watch(k.column_sum, lambda x: x.sum(0))(randn(30, 20))) == []


@triton.jit
def logic_kernel(x, y, n, BLOCK: tl.constexpr):
    offsets, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for step in range(3):
        total += tl.load(x + offsets, offsets > 2 and offsets < n, 0.0) * step.to(tl.float32)
    tl.store(y + offsets, max(total, -total) + tl.extra.libdevice.tanh(total))


def test_pythons_constructs_mean_what_they_mean_to_the_compiler():
    """Triton's own interpreter gets each of these wrong or refuses it, so the expected values come from torch."""
    x, y = randn(16), torch.zeros(16, device=DEVICE)
    process = launch_check.InterpreterProcess()
    try:
        check = launch_check.LaunchCheck(process, logic_kernel.fn, {"x": x, "y": y, "n": 10, "BLOCK": 16}, (1, 1, 1), 0)
    finally:
        process.stop()
    total = 3 * x.cpu() * torch.tensor([2 < n < 10 for n in range(16)])
    stored = torch.frombuffer(bytearray(check._native.stores[0].values), dtype=torch.float64)
    torch.testing.assert_close(stored.float(), total.abs() + total.tanh())


def test_a_launch_inside_a_wrapper_makes_the_wrapper_complete():
    library = torch.library.Library("triton_tests", "DEF")
    library.define("drop(Tensor x) -> Tensor")
    library.impl("drop", k.dropout, DEVICE.upper())
    with capturing_everything() as calls:
        torch.ops.triton_tests.drop(randn(64)).sum()
    assert calls.is_clean() and calls.one("dropout_kernel").origin.within == "triton_tests.drop.default"


def test_the_interpreters_process_ends_with_the_session():
    before = set(psutil.Process().children())
    launches(HEALTHY["in place"])
    assert set(psutil.Process().children()) <= before


@triton.jit
def draw_kernel(out, seed, NORMAL: tl.constexpr):
    offsets = tl.arange(0, 128)
    tl.store(out + offsets, tl.randn(seed, offsets) if NORMAL else tl.rand(seed, offsets))


@pytest.mark.parametrize("is_normal", [False, True])
def test_our_copy_of_inductors_draws_equals_tritons(is_normal):
    draw_kernel[(1,)](out := torch.empty(128, device=DEVICE), seed := -(3**38), NORMAL=is_normal)
    torch.testing.assert_close(_draw(seed, 128, out.device, is_normal, in_triton=True), out)
