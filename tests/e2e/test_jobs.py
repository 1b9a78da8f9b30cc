"""Jobs that restart, have several roles, are asked for a step, or outlive their server."""

import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from helpers.files import read_csv
from helpers.processes import ServerProcess, run, wait_until
from torch import nn

import msprobe_lite as msprobe
from msprobe_lite.transport.tls.certificates import ensure_certificates

pytestmark = pytest.mark.e2e


def test_two_roles_with_a_rank_0_each_have_their_own_files(server):
    files = []
    for role, work in (("trainer", torch.ones), ("../roll out", torch.zeros)):
        with msprobe.attach(**server.options, run="two roles", role=role) as session:
            work(2)
        files.append(Path(session.summary.files[0]))
    trainer, rollout = files
    assert rollout == trainer.with_name(trainer.name.replace("_trainer_", "_-roll-out_"))
    assert [[row["API Name"] for row in read_csv(file)] for file in files] == [["Aten.ones.0"], ["Aten.zeros.0"]]


def test_a_named_job_starts_while_its_server_is_down_and_closes_while_it_is_stalled(tmp_path, caplog):
    ensure_certificates(tmp_path / "certs")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        options = {"server": f"127.0.0.1:{ours.getsockname()[1]}", "tls": tmp_path / "certs"}
        with pytest.raises(msprobe.MsprobeError):
            msprobe.attach(**options)
        session = msprobe.attach(**options, run="early")
    torch.ones(3).exp()
    session.step()
    assert "training goes on while we retry" in caplog.text
    with ServerProcess(tmp_path, port=options["server"].rpartition(":")[2]) as server:
        wait_until(lambda: session.summary.checked == 2)
        session.close()
        assert session.summary.ok

        stalled = msprobe.attach(**options)
        server.process.send_signal(signal.SIGSTOP)
        try:
            torch.ones(3).exp()
            stalled.close(timeout=0.2)
        finally:
            server.process.send_signal(signal.SIGCONT)
    assert (stalled.summary.unanswered, stalled.summary.exit_status) == (2, 2)
    assert "ran out" in stalled.summary.incomplete


def test_ask_makes_a_live_job_check_a_step(server):
    def ask(name):
        return run("msprobe-lite", "ask", "--server", server.address, "--tls", server.certs, "--run", name)

    def step():
        model(x)
        time.sleep(0.01)
        return session.summary.tally.watched_steps

    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    with msprobe.attach(model, **server.options, run="live", steps=0) as session:
        assert [step() for _ in range(20)][-1] == 1
        missed, asked = ask("another"), ask("live")
        wait_until(lambda: step() == 2)
    assert (missed.returncode, "no process of the run 'another'" in missed.stderr) == (2, True)
    assert (asked.returncode, asked.stdout.startswith("asked 1 process ")) == (0, True)
    assert len({row["Step"] for row in read_csv(session.summary.files[0])}) == 2
