"""A step's values on their way from a training process, through the server and the store, to `diff --values`."""

import shutil
import signal
import sys

import pytest
import torch
from helpers.clients import FakeRank
from helpers.files import DATA
from helpers.ported_model import MISTAKES, compare_values, loss_of, model_of, record_sample, tokens_of, trained
from helpers.processes import ServerProcess, run, wait_until
from torch import nn
from typer.testing import CliRunner

import msprobe_lite
from msprobe_lite.cli.commands import app
from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.codec.envelope import BodyKind
from msprobe_lite.records.module_values import (
    MAX_VALUE_STEPS,
    MAX_VALUES_BYTES,
    decode_values,
)
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.diff.values.compare import compare_run_values
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.store.discovery import find_store
from msprobe_lite.report.store.reader import open_run
from msprobe_lite.service.headers import read_spooled_message
from msprobe_lite.service.runs.quota import RunQuota
from msprobe_lite.transport.recording import find_recordings, read_bodies

pytestmark = pytest.mark.e2e


def test_the_server_refuses_too_many_steps_and_too_large_a_step():
    (recorded,) = trained(model_of(layers=0))
    with pytest.raises(FormatError, match="the limit is"):
        read_spooled_message(SpoolEntry("", 0, MAX_VALUES_BYTES + 1), recorded.body)
    quota, message = RunQuota(), read_spooled_message(SpoolEntry("", 0, len(recorded.body)), recorded.body)
    for sequence in [*range(MAX_VALUE_STEPS)] * 2:
        quota.charge(Hello("client", "job"), message._replace(sequence=sequence), 1)
    with pytest.raises(FormatError, match="too many steps' values"):
        quota.charge(Hello("client", "job"), message._replace(sequence=MAX_VALUE_STEPS), 1)


def test_values_are_stored_once_across_a_killed_server(tmp_path):
    def steps_stored():
        with open_run(find_store(server.out)) as store:
            return [(each.step, store.values_body(each)[20:]) for each in store.values_entries()]

    def send(each):
        values, numbers = decode_values(each.body)
        rank.connection.send_values(values, bytes(numbers))

    recorded = trained(model_of(layers=1), steps=3)
    with ServerProcess(tmp_path) as server:
        rank = FakeRank(server)
        send(recorded[0])
        wait_until(lambda: any(server.out.glob("*.sqlite")) and steps_stored())
        send(recorded[1])
        rank.wait_for_acks()
        server.process.send_signal(signal.SIGSTOP)
        send(recorded[2])
        server.stop(signal.SIGKILL)
    with ServerProcess(tmp_path, port=server.port) as server:
        assert not rank.connection.finish(Tally()).incomplete
    assert steps_stored() == [(step, each.body[20:]) for step, each in enumerate(recorded)]


def test_diff_compares_the_values_from_attach_and_from_run(server, tmp_path, capfd):
    def command(*words):
        return CliRunner().invoke(app, [*map(str, words)])

    def attached(name, change=None):
        model = model_of(change, layers=2)
        with msprobe_lite.attach(model, **server.options, run=name, include="Step.values,silu") as session:
            loss_of(model, tokens_of()).backward()
        assert session.summary.ok and session.summary.tally.steps_with_values == 1

    def diff(new):
        return command("diff", "--values", server.out, server.out, "--old-run", "values-gpu", "--new-run", new)

    attached("values-gpu")
    attached("values-npu", MISTAKES["missing mask"][0])
    pointer = "msprobe-lite diff --values GPU_RUN NPU_RUN"
    assert capfd.readouterr().err.count(pointer) == 2
    for form, expected in (("html", f"msprobe-lite diff --values GPU_RUN {server.out}"), ("markdown", pointer)):
        command("report", server.out, "--run", "values-gpu", "--format", form, "--out", tmp_path / form)
        assert (tmp_path / form).read_text().count(expected) == 1
    done = diff("values-npu")
    assert done.exit_code == 1 and "the runs first differ in the code of layers.1.attention" in done.output

    script = "from helpers.ported_model import *; loss_of(model_of(layers=2), tokens_of()).backward()"
    flags = ("--server", server.address, "--tls", server.certs, "--run", "values-npu", "--include", "Step.values,silu")
    launched = run("msprobe-lite", "run", *flags, "--", sys.executable, "-c", script, cwd=DATA.parent)
    assert launched.returncode == 0 and pointer in launched.stdout + launched.stderr, launched.stderr
    done = diff("values-npu")
    assert done.exit_code == 0 and "the new run was started more than once" in done.output


def test_version_1_values_open_and_agree_with_todays(tmp_path):
    """The recording is of this very model, so this also pins which elements are sampled."""
    model = nn.Sequential(nn.Linear(20, 20), nn.Tanh())
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter).sin() / 4
    with msprobe_lite.attach(model, record=tmp_path / "calls", run="today", include="Step.values"):
        model(torch.arange(300.0).view(15, 20).cos()).square().sum().backward()
    shutil.copy(DATA / "v1" / "values.msprobe", tmp_path / "calls")
    run("msprobe-lite", "check", tmp_path / "calls", "--out", tmp_path)
    today = find_store(tmp_path, "today")
    for old in (find_store(tmp_path, "sample"), shutil.copy(DATA / "v1" / "values.sqlite", tmp_path / "v1.sqlite")):
        diff = compare_values(old, today)
        assert diff.exit_status == 0 and "2 weights, 3 inputs, 3 outputs, 6 gradients" in diff.text
    without = shutil.copy(DATA / "v1" / "msprobe_20261225000000.sqlite", tmp_path / "without.sqlite")
    assert "the old run has no values" in compare_values(without, today).text


def test_a_version_2_trace_opens_and_agrees_with_todays(tmp_path):
    """This also pins the signs with which an output is summed."""
    losses = record_sample(tmp_path, "today")
    today, sample = (RunValues.from_bodies(map(read_bodies, find_recordings(each))) for each in (tmp_path, DATA / "v2"))
    with open_run(shutil.copy(DATA / "v2" / "trace.sqlite", tmp_path / "v2.sqlite")) as store:
        assert [point.loss for point in store.trace().curve()] == [
            *(pytest.approx(each, 1e-4) for each in losses),
            None,
        ]
        for old in (sample, RunValues.from_store(store)):
            diff = compare_run_values(old, today)
            assert diff.exit_status == 0 and diff.agreed_steps == [*range(10)], diff.text
    # Only the trace needs the new version, so an older server still checks a run that excludes it.
    versions = {body[7]: body[5] for body in read_bodies(*find_recordings(tmp_path))}
    assert versions.pop(BodyKind.TRACE) == 2 and set(versions.values()) == {1}
