"""Sweeps and shrinking, on a device whose task queue fails."""

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.npu import randn
from helpers.reproducers import reproducer_of, shrink
from typer.testing import CliRunner

from msprobe_lite.cli.commands import app
from msprobe_lite.repro import trials
from msprobe_lite.testing.injection import _FaultyDevice
from msprobe_lite.testing.npu.task_queue import QUEUE

pytestmark = pytest.mark.npu_sim


@pytest.fixture(autouse=True)
def asynchronous_refusals(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    yield
    QUEUE.restart()


def refused_in_fp32(x):
    if x.dtype == torch.float32:
        torch.view_as_complex(x.new_zeros(1, 2))[[0]]
    return x.neg()


@pytest.fixture
def sweep(server, tmp_path):
    def invoke(*flags):
        (tmp_path / "own.toml").write_text('[[sweep]]\ncall = "torch.neg"\narguments = [{ gradient = false }]')
        cases = [tmp_path / "own.toml", "--dtype", "fp32,bf16", "--shape", "4x4"]
        link = ["--device", "npu", "--server", server.address, "--tls", server.certs]
        words = ["sweep", *cases, *link, "--function", f"{__name__}：refused_in_fp32", *flags]  # noqa: RUF001
        return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)

    return invoke


def test_a_sweep_turns_the_queue_off_and_continues_after_a_rejected_call(sweep):
    result = sweep()
    assert (result.exit_code, QUEUE.is_stopped) == (2, False)
    assert "refuses torch.complex64" in result.stdout and "bfloat16" in result.stdout


def test_a_timed_sweep_stops_when_the_queue_has_stopped(sweep):
    result = sweep("--time")
    assert (result.exit_code, "bfloat16" in result.stdout) == (2, False)
    assert "npu:0 stopped working in case 1" in " ".join(result.stderr.split())


def test_shrinking_stops_when_the_queue_has_stopped(monkeypatch, caplog):
    def kernel(right, x):
        if x.numel() < 16:
            QUEUE.fail("exp")
        return right(x) + 1

    reproducer = reproducer_of(tampered(call_of(torch.exp, randn(64)), lambda values: values + 1))
    monkeypatch.setattr(trials, "simulated_device", lambda *_: _FaultyDevice({"exp": kernel}))
    small = shrink(reproducer)
    assert small.call.arguments["self"].shape == (16,) and "stopped working" in caplog.text
