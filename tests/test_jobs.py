"""Jobs that restart, have several roles, are asked for a step, or outlast their server's patience."""

import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from support import ServerProcess, read_csv, run, wait_until
from torch import nn

import msprobe_lite as msprobe
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.summary import Tally
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.transport.certificates import ensure_certificates


def test_two_roles_with_a_rank_0_each_have_their_own_files(server):
    files = []
    for role, work in (("trainer", torch.ones), ("../roll out", torch.zeros)):
        with msprobe.attach(**server.options, run="two roles", role=role) as session:
            work(2)
        files.append(Path(session.summary.files[0]))
    trainer, rollout = files
    assert rollout == trainer.with_name(trainer.name.replace("_trainer_", "_-roll-out_"))
    assert [[row["API Name"] for row in read_csv(file)] for file in files] == [["Aten.ones.0"], ["Aten.zeros.0"]]


def test_a_named_job_starts_while_its_server_is_down_and_outlasts_a_stalled_one(tmp_path, caplog):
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


def test_an_operator_asks_a_live_job_for_a_step(server):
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


@pytest.mark.parametrize(
    ("processes", "words"),
    [
        (
            [(0, "", 0, 4), (1, "", 4, 4), (2, "", 0, 4)],
            "only rank 1 is wrong; 8 such calls are right on 2 other ranks",
        ),
        ([(0, "npu:3 on a", 4, 4), (1, "npu:4 on a", 0, 4), (1, "npu:3 on a", 4, 4)], "only npu:3 on a is wrong"),
        ([(0, "", 4, 4), (1, "", 4, 4), (2, "", 0, 4)], ""),
        ([(0, "", 1, 50), (1, "", 0, 50)], ""),
        ([(0, "", 4, 4)], ""),
    ],
    ids=["one rank", "one chip across restarts", "two ranks", "too rare to tell", "no others"],
)
def test_the_summary_says_when_one_rank_or_chip_is_wrong(tmp_path, processes, words):
    report = RunReport(tmp_path, None)
    for client, (rank, chip, wrong, calls) in enumerate(processes):
        report.set_client(str(client), rank, "a", Tally(chip=chip), True)
        for number in range(calls):
            status = Status.ERROR if number < wrong else Status.PASS
            report.add(str(client), number + 1, Result("aten.mm.default", Origin(rank), status))
    (finding,) = report.summary().findings
    assert (bool(finding.alone), finding.alone.startswith(words)) == (bool(words), True)
