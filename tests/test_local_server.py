"""The server that `attach` starts admits only its owner."""

import os
import stat
import tempfile
import threading
import uuid
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from support import call_of

from msprobe_lite import MsprobeError
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.summary import Tally
from msprobe_lite.session import embedded, outlets
from msprobe_lite.session.asking import ask_for_a_step
from msprobe_lite.transport.dialing import Address
from msprobe_lite.util import affinity


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Its path is too long for a socket's address, and is not UTF-8."""
    (folder := tmp_path / ("long" * 30 + os.fsdecode(b" %41:\xff"))).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder / f"msprobe-lite-{os.geteuid()}"


@pytest.fixture
def cpus():
    """Pins this thread to one core after a session has started, as torch_npu does."""
    allowed = os.sched_getaffinity(0)
    affinity.remember_allowed_cpus()
    os.sched_setaffinity(0, {min(allowed)})
    yield allowed
    os.sched_setaffinity(0, allowed)
    affinity.remember_allowed_cpus()


def connect(**options):
    return outlets.LiveOutlet(AttachOptions(**options), Hello(uuid.uuid4().hex, "job"), announces=False)


def test_it_has_no_port_serves_its_owner_and_is_not_waited_for_once_it_is_gone(tmp_path, home, cpus, monkeypatch):
    home.mkdir()
    home.chmod(0o777)
    first = connect(out=tmp_path / "out", sample="all")
    (server,) = (child for child in psutil.Process().children() if str(tmp_path / "out") in child.cmdline())
    try:
        assert not [port for each in (server, *server.children()) for port in each.net_connections("inet")]
        path = Path(first.address.host)
        assert [stat.S_IMODE(each.stat().st_mode) for each in (home, path.parent, path)] == [0o700, 0o700, 0o600]
        links = [thread.native_id for thread in threading.enumerate() if thread.name == "msprobe-link"]
        assert [os.sched_getaffinity(each) for each in (server.pid, links[-1])] == [cpus, cpus]

        assert str(first.address).isascii()
        assert Address.parse(str(first.address)) == first.address
        assert "asked 1 process" in ask_for_a_step({"server": str(first.address)})
        for outlet in (connect(server=str(first.address)), connect(out=tmp_path / "out")):
            assert outlet.address == first.address
            outlet.send(partial(encode_call, call_of(torch.neg, torch.rand(500_000))), 0, 0)
            assert outlet.finish(Tally(sent=1)).checked == 1
    finally:
        server.kill()
    monkeypatch.setattr(outlets, "GONE_SECONDS", 10_000)
    assert first.finish(Tally()).incomplete.startswith("the local server is gone")
    assert not first.has_room(0)
    with pytest.raises(MsprobeError, match="that local server has ended"):
        connect(server=str(first.address))


@pytest.mark.parametrize("depth", range(3))
def test_a_link_in_the_meeting_folder_is_refused(tmp_path, home, depth):
    folder = embedded._meeting_place(["out"])
    (shared := tmp_path / "shared").mkdir(mode=0o755)
    planted = (home, folder, folder / "log")[depth]
    if planted.exists():
        planted.rename(tmp_path / "old")
    planted.symlink_to(shared)
    with pytest.raises(MsprobeError, match="is a symbolic link"):
        embedded._meeting_place(["out"])
    assert stat.S_IMODE(shared.stat().st_mode) != 0o700


def test_another_users_meeting_folder_is_refused(home, monkeypatch):
    other = os.geteuid() + 1
    home.with_name(f"msprobe-lite-{other}").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(MsprobeError, match="belongs to another user"):
        embedded._meeting_place(["out"])


@pytest.mark.parametrize("setting", ["0", "2"])
def test_a_limit_from_before_attach_is_kept_unless_torch_npu_has_set_it(cpus, monkeypatch, setting):
    monkeypatch.setenv("CPU_AFFINITY_CONF", setting)
    done = threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    os.sched_setaffinity(other.native_id, cpus)
    affinity.remember_allowed_cpus()
    done.set()
    affinity.widen_affinity()
    assert os.sched_getaffinity(0) == (cpus if setting == "2" else {min(cpus)})
