"""Sweeps of the NPU's own operators, which torch's OpInfo does not know and the CPU cannot run."""

import pytest
import torch
from helpers.attention import SMALL_SLICES, operands, sdpa, train
from helpers.sweeps import tables_in
from typer.testing import CliRunner

import msprobe_lite
from msprobe_lite.cli.commands import app
from msprobe_lite.testing import NPU_FAULTS

pytestmark = pytest.mark.npu_sim


@pytest.fixture
def sweep(server, monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "0")  # the command sets it, and this restores it afterwards

    def invoke(*flags):
        connection = ["--device", "npu", "--server", server.address, "--tls", server.certs]
        result = CliRunner().invoke(app, ["sweep", *map(str, [*connection, *flags])], catch_exceptions=False)
        return result.exit_code, *tables_in(result.stdout)

    return invoke


def test_the_samples_of_a_spec_pass_a_healthy_kernel_and_fail_a_faulty_one(sweep):
    operators = ("npu_swiglu", "npu::npu_swiglu_backward", "--dtype", "bf16")
    status, counts = sweep(*operators)
    assert status == 0
    assert [(row["operator"], row["direction"]) for row in counts] == [
        ("npu_swiglu", "forward"),
        ("npu_swiglu_backward", "backward"),
    ]
    fault = next(key for key, each in NPU_FAULTS.items() if "npu_swiglu_backward" in each.operators)
    status, _, rows = sweep(*operators, "--fault", fault)
    assert (status, {(row["status"], row["operator"]) for row in rows}) == (1, {("error", "npu_swiglu_backward")})


def test_an_exception_is_not_excused_because_the_cpu_lacks_the_operator(sweep, tmp_path):
    (tmp_path / "own.toml").write_text('[[sweep]]\ncall = "npu::npu_swiglu"\narguments = [{ gradient = false }]')
    status, _, (row,) = sweep(tmp_path / "own.toml", "--dtype", "bf16", "--shape", "4x8,4x7")
    assert (status, row["status"], row["size"]) == (2, "raised", "4x7")


@pytest.mark.parametrize("sample", ["all", "auto"])
def test_recorded_attention_with_dropout_is_tried_with_masks_of_its_own(sweep, tmp_path, sample):
    inputs = operands("npu", torch.bfloat16, 150, key_heads=2)
    with msprobe_lite.attach(record=tmp_path, sample=sample, step_bytes=SMALL_SLICES):
        train(sdpa(is_causal=True, dropout_p=0.2), *inputs)
    status, counts = sweep("*attention*", "--from", tmp_path)
    assert (status, [row["cases"] for row in counts]) == (0, ["1 pass", "1 pass"])
    assert sweep("*attention*", "--from", tmp_path, "--fault", "N04")[0] == 1
