"""The program msprobe-server, run as a user runs it."""

import signal
import socket

import psutil
import pytest
import torch
from helpers.commands import assert_one_line
from helpers.files import read_csv
from helpers.processes import ServerProcess, run, wait_until

import msprobe_lite

pytestmark = [pytest.mark.e2e, pytest.mark.oldest_dependencies]


def test_the_server_says_what_to_do_and_finishes_its_queue_when_stopped(tmp_path):
    server = ServerProcess(tmp_path)
    workers = psutil.Process(server.process.pid).children()
    x = torch.randn(300, 300)
    with msprobe_lite.attach(**server.options, sample="all") as session:
        for _ in range(40):
            x @ x
        frames = session._attachment.sink.destination._frame_client
        wait_until(lambda: not frames.is_stalled_for(-1))  # every call is acknowledged
        assert server.stop(signal.SIGINT) == 0
        assert len(read_csv(next(server.out.glob("*result*.csv")))) == 40
        frames.down_since = 0  # it need not wait for a server that we have stopped
    assert f'attach(model, server="{server.address}", tls="certs/")' in server.output
    assert "certs/client.key" in server.output
    assert "rank 0 was still running when the server stopped" in server.output
    wait_until(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in workers))


def test_mistakes_on_the_server_get_one_line(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "config.toml").write_text("[server]\nprot = 1")
    serve = ("msprobe-server", "--host", "127.0.0.1", "--port")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run(*serve, taken.getsockname()[1], cwd=tmp_path), "already in use", "another --port")
    assert_one_line(run(*serve, 0, "--out", "file/x", cwd=tmp_path), "cannot write to", "give --out")
    assert_one_line(run(*serve, 0, "--config", "config.toml", cwd=tmp_path), "`prot`", "did you mean `port`")
    assert_one_line(run(*serve, 0, "--devices", "npu:0", cwd=tmp_path), "--devices", "cuda:0")
    assert_one_line(run(*serve, 0, "--devices", "cuda:99", cwd=tmp_path), "cuda:99 cannot start", "check --devices")
    assert_one_line(run("msprobe-server", "--host", "0.0.0.0", "--port", 0, cwd=tmp_path), "--tls DIR, or --insecure")
    assert_one_line(run("msprobe-lite", "check", tmp_path), "holds no *.msprobe file")
    assert_one_line(run("msprobe-lite", "check", tmp_path / "config.toml"), "is not a recording")
