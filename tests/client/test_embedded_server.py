"""The server that `attach` starts is private to its user, and is not pinned to the training thread's core."""

import os
import stat
import tempfile
import threading
import uuid
from pathlib import Path

import psutil
import pytest
import torch
from helpers.calls import call_of

from msprobe_lite import MsprobeError
from msprobe_lite.client import embedded_server
from msprobe_lite.client.server_connection import ServerConnection, Timeouts
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.tally import Tally
from msprobe_lite.session.request_step import request_checked_step
from msprobe_lite.transport.connect import Address
from msprobe_lite.util import affinity


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Return a home for runtime folders whose path is too long for a socket's address, and is not UTF-8."""
    (folder := tmp_path / ("long" * 30 + os.fsdecode(b" %41:\xff"))).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder / f"msprobe-lite-{os.geteuid()}"


@pytest.fixture
def cpus():
    """Pin this thread to one core after a session has started, as torch_npu does."""
    allowed = os.sched_getaffinity(0)
    affinity.remember_allowed_cpus()
    os.sched_setaffinity(0, {min(allowed)})
    yield allowed
    os.sched_setaffinity(0, allowed)
    affinity.remember_allowed_cpus()


def connect(**options):
    return ServerConnection(AttachOptions(**options), Hello(uuid.uuid4().hex, "job"), timeouts=Timeouts(gone=10_000))


@pytest.mark.e2e
def test_the_server_has_no_port_serves_its_owner_and_is_not_waited_for_once_it_is_gone(tmp_path, home, cpus):
    home.mkdir()
    home.chmod(0o777)
    first = connect(out=tmp_path / "out", sample="all")
    (server,) = (child for child in psutil.Process().children() if str(tmp_path / "out") in child.cmdline())
    try:
        assert not [port for each in (server, *server.children()) for port in each.net_connections("inet")]
        path = Path(first.address.host)
        assert [stat.S_IMODE(each.stat().st_mode) for each in (home, path.parent, path)] == [0o700, 0o700, 0o600]
        client_threads = [thread.native_id for thread in threading.enumerate() if thread.name == "msprobe-sender"]
        assert [os.sched_getaffinity(each) for each in (server.pid, client_threads[-1])] == [cpus, cpus]

        assert str(first.address).isascii()
        assert Address.parse(str(first.address)) == first.address
        assert "asked 1 process" in request_checked_step(AttachOptions(server=str(first.address)))
        for connection in (connect(server=str(first.address)), connect(out=tmp_path / "out")):
            assert connection.address == first.address
            connection.send_call(call_of(torch.neg, torch.rand(500_000)))
            assert connection.finish(Tally(sent=1)).checked == 1
    finally:
        server.kill()
    assert first.finish(Tally()).incomplete.startswith("the local server is gone")
    assert not first.has_room(0)
    with pytest.raises(MsprobeError, match="that local server has ended"):
        connect(server=str(first.address))


@pytest.mark.parametrize("depth", range(3))
def test_a_symlink_in_the_runtime_folder_is_refused(tmp_path, home, depth):
    folder = embedded_server.runtime_folder(["out"])
    (shared := tmp_path / "shared").mkdir(mode=0o755)
    planted = (home, folder, folder / "log")[depth]
    if planted.exists():
        planted.rename(tmp_path / "old")
    planted.symlink_to(shared)
    with pytest.raises(MsprobeError, match="is a symbolic link"):
        embedded_server.runtime_folder(["out"])
    assert stat.S_IMODE(shared.stat().st_mode) != 0o700


def test_another_users_runtime_folder_is_refused(home, monkeypatch):
    other = os.geteuid() + 1
    home.with_name(f"msprobe-lite-{other}").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(MsprobeError, match="belongs to another user"):
        embedded_server.runtime_folder(["out"])


@pytest.mark.parametrize("setting", ["0", "2"])
def test_a_cpu_limit_from_before_attach_is_kept_unless_torch_npu_has_set_it(cpus, monkeypatch, setting):
    monkeypatch.setenv("CPU_AFFINITY_CONF", setting)
    done = threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    os.sched_setaffinity(other.native_id, cpus)
    affinity.remember_allowed_cpus()
    done.set()
    affinity.widen_affinity()
    assert os.sched_getaffinity(0) == (cpus if setting == "2" else {min(cpus)})
