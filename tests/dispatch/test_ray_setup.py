"""Tests the parts of the Ray backend that need no cluster."""

import os
import socket
import sys

import pytest
import torch
from helpers.commands import assert_one_line
from helpers.files import ROOT
from helpers.processes import ServerProcess, run
from helpers.workers import ScriptedPool

import msprobe_lite
from msprobe_lite.dispatch.queues import WorkerError
from msprobe_lite.dispatch.ray.actor import make_node_check
from msprobe_lite.dispatch.ray.cluster import Placement
from msprobe_lite.dispatch.ray.source_digest import source_digest
from msprobe_lite.service.workers.devices import worker_devices


def node(name, **resources):
    return {"NodeID": name, "NodeManagerHostname": name, "Resources": resources}


def test_each_gpu_gets_an_actor_or_else_each_node_with_cpus():
    def slots(placement, *nodes):
        return [(slot.node, slot.gpu, slot.cpus) for slot in placement.slots_in(nodes)]

    bare, small, large = node("bare"), node("small", CPU=2.0), node("large", CPU=96.0, GPU=2.0)
    assert slots(Placement(cpu_only=True), bare, small, large) == [("small", None, 2), ("large", None, 8)]
    placement = Placement(cpu_only=False)
    assert slots(placement, bare, small) == [("small", None, 2)]
    assert slots(placement, bare, small, large) == [("large", 0, 0), ("large", 1, 0)]
    assert slots(placement, bare, small) == []


def test_devices_can_only_ask_for_a_clusters_cpus():
    assert worker_devices([], "head:1") == ["ray:head:1"]
    assert worker_devices(["cpu"], "head:1") == ["ray-cpu:head:1"]
    with pytest.raises(msprobe_lite.MsprobeError, match="the cluster hands out the GPUs"):
        worker_devices(["cuda:0"], "head:1")


@pytest.mark.parametrize("address", ["local", "127.0.0.1", "ray://127.0.0.1:1", "127.0.0.1:99999"])
def test_a_malformed_address_is_refused(tmp_path, address):
    with pytest.raises(WorkerError, match="give HOST:PORT"):
        ScriptedPool([f"ray:{address}"], tmp_path)


@pytest.mark.e2e
@pytest.mark.parametrize(("listens", "message"), [(False, "no Ray cluster answers at"), (True, "--ray needs Ray")])
def test_a_wrong_address_or_a_missing_ray_is_reported_in_one_line(tmp_path, listens, message):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError('No module named ray')")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        options = ["--port", 0, "--ray", f"127.0.0.1:{port.getsockname()[1]}"]
        done = run("msprobe-server", *options, cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"})
    assert_one_line(done, message)


@pytest.mark.e2e
def test_without_the_flag_ray_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    with ServerProcess(tmp_path, tls=False) as server, msprobe_lite.attach(**server.options, sample="all") as session:
        torch.ones(2).exp()
    script = "import sys, msprobe_lite; msprobe_lite.ray_hook; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", script).stdout == "False\n"
    assert session.summary.ok
    assert not (tmp_path / "imported").exists()


def test_a_node_must_have_the_servers_bench_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "team_references").mkdir()
    (source := tmp_path / "team_references" / "norms.py").write_text("first = 1")
    check_node, version = make_node_check(), msprobe_lite.__version__
    digests = [{module: source_digest(module)} for module in (str(source), "team_references", "team_references.norms")]
    assert [check_node(version, digest) for digest in digests] == [""] * 3
    source.write_text("second = 2")
    assert all("differs from the server's" in check_node(version, digest) for digest in digests)
    source.unlink()
    assert all("is missing" in check_node(version, digest) for digest in digests)


def test_a_node_must_have_the_servers_release():
    assert f"it has msprobe_lite {msprobe_lite.__version__} and the server 0.0.0" in make_node_check()("0.0.0", {})
