"""Sweeps and shrinking, on a device whose task queue fails."""

import pytest
import torch
from reproducers import drafted
from support import call_of, tampered
from trials import randn
from typer.testing import CliRunner

from msprobe_lite.cli import repro_shrink
from msprobe_lite.cli.commands import app
from msprobe_lite.records.policy import Policy
from msprobe_lite.testing.device import _FaultyDevice
from msprobe_lite.testing.npu.task_queue import QUEUE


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


def test_a_sweep_turns_the_queue_off_and_outlives_a_refusal(sweep):
    result = sweep()
    assert (result.exit_code, QUEUE.is_dead) == (2, False)
    assert "refuses torch.complex64" in result.stdout and "bfloat16" in result.stdout


def test_a_timed_sweep_stops_when_the_queue_has_died(sweep):
    result = sweep("--time")
    assert (result.exit_code, "bfloat16" in result.stdout) == (2, False)
    assert "npu:0 stopped working in case 1" in " ".join(result.stderr.split())


def test_shrinking_stops_when_the_queue_has_died(monkeypatch, caplog):
    def kernel(right, x):
        if x.numel() < 16:
            QUEUE.fail("exp")
        return right(x) + 1

    draft = drafted(tampered(call_of(torch.exp, randn(64)), lambda values: values + 1))
    monkeypatch.setattr(repro_shrink, "pretend", lambda *_: _FaultyDevice({"exp": kernel}))
    small = repro_shrink.shrunk(draft, Policy(), None, False, None)
    assert small.call.arguments["self"].shape == (16,) and "stopped working" in caplog.text
