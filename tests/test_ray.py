"""One real Ray cluster on loopback. Its head has a CPU; further nodes come and go, and their GPUs are only declared."""

import contextlib
import json
import os
import queue
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict

import psutil
import pytest
import torch
from judges import scripted_judge
from support import PROGRAMS, ROOT, ServerProcess, read_csv, run, wait_until

import msprobe_lite
from msprobe_lite.dispatch import pool as pools
from msprobe_lite.dispatch.pool import QUEUE_SLOTS, Job, Pool, WorkerError
from msprobe_lite.dispatch.ray_cluster import Layout
from msprobe_lite.dispatch.ray_node import digest_of, new_inspection
from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.service.devices import worker_devices

PATH = f"{ROOT}{os.pathsep}{ROOT / 'tests'}"
# Ray then notices a dead node in 2 s, not in 20.
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}


class Node:
    def __init__(self, path=PATH, **settings):
        command = [sys.executable, PROGRAMS / "ray_node.py", json.dumps(settings)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = psutil.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes)
        self.address = self.process.stdout.readline().strip()
        assert self.address

    def signal(self, name):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, name)()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.signal("kill")
        self.process.__exit__(*exception)


@pytest.fixture(scope="module")
def head():
    # The path of a socket must be short, which pytest's folders are not.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("PYTHONPATH", PATH)
        patch.setattr(sys, "excepthook", sys.excepthook)
        with Node(num_cpus=1, num_gpus=0, temp_dir=folder, _system_config=QUICK) as head:
            head.add = lambda num_cpus=0, **more: Node(gcs_address=head.address, num_cpus=num_cpus, **more)
            yield head
            if ray := sys.modules.get("ray"):
                ray.shutdown()


class Submitter:
    def __init__(self, device, folder):
        self.pool, self._answers, self._bodies = Pool([device], scripted_judge), queue.SimpleQueue(), folder / "bodies"

    def __call__(self, text, missing=0, attempts=0):
        with open(self._bodies, "ab") as file:
            ticket = Ticket(file.name, file.tell(), file.write(text.encode()) + missing)
        self.pool.submit([Job(ticket, self._answers.put, attempts)])

    def answers(self, count):
        return [self._answers.get(timeout=60) for _ in range(count)]

    def close(self):
        self.pool.close()


def node(name, **resources):
    return {"NodeID": name, "NodeManagerHostname": name, "Resources": resources}


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_gpu_gets_an_actor_or_else_each_node_with_cpus():
    def places(layout, *nodes):
        return [(place.node, place.gpu, place.cpus) for place in layout.places_in(nodes)]

    bare, small, large = node("bare"), node("small", CPU=2.0), node("large", CPU=96.0, GPU=2.0)
    assert places(Layout(cpu_only=True), bare, small, large) == [("small", None, 2), ("large", None, 8)]
    layout = Layout(cpu_only=False)
    assert places(layout, bare, small) == [("small", None, 2)]
    assert places(layout, bare, small, large) == [("large", 0, 0), ("large", 1, 0)]
    assert places(layout, bare, small) == []


def test_devices_can_only_ask_for_a_clusters_cpus():
    assert worker_devices([], "head:1") == ["ray:head:1"]
    assert worker_devices(["cpu"], "head:1") == ["ray-cpu:head:1"]
    with pytest.raises(msprobe_lite.MsprobeError, match="the cluster hands out the GPUs"):
        worker_devices(["cuda:0"], "head:1")


@pytest.mark.parametrize("address", ["local", "127.0.0.1", "ray://127.0.0.1:1", "127.0.0.1:99999"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(WorkerError, match="give HOST:PORT"):
        Pool([f"ray:{address}"], scripted_judge)


@pytest.mark.parametrize(("listens", "said"), [(False, "no Ray cluster answers at"), (True, "--ray needs Ray")])
def test_a_wrong_address_or_a_missing_ray_is_one_line(tmp_path, listens, said):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError('No module named ray')")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        options = ["--port", 0, "--ray", f"127.0.0.1:{port.getsockname()[1]}"]
        done = run("msprobe-server", *options, cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"})
    (line,) = done.stderr.splitlines()
    assert (done.returncode, said in line) == (2, True)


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
    inspect_node, version = new_inspection(), msprobe_lite.__version__
    digests = [{module: digest_of(module)} for module in (str(source), "team_references", "team_references.norms")]
    assert [inspect_node(version, digest) for digest in digests] == [""] * 3
    source.write_text("second = 2")
    assert all("differs from the server's" in inspect_node(version, digest) for digest in digests)
    source.unlink()
    assert all("is missing" in inspect_node(version, digest) for digest in digests)


def test_a_node_must_have_the_servers_release():
    assert f"it has msprobe_lite {msprobe_lite.__version__} and the server 0.0.0" in new_inspection()("0.0.0", {})


def test_a_node_without_msprobe_lite_is_named_in_one_line(head, tmp_path):
    (tmp_path / "msprobe_lite.py").write_text("raise ModuleNotFoundError('No module named msprobe_lite')")
    (elsewhere := tmp_path / "elsewhere").mkdir()  # Ray puts a driver's folder on its workers' path
    with head.add(num_gpus=1, path=str(tmp_path)):
        done = run("msprobe-server", "--port", 0, "--ray", head.address, cwd=elsewhere)
    assert re.fullmatch(r"msprobe-server: .* Ray node .* cannot import msprobe_lite .*\n", done.stderr)
    assert done.returncode == 2


def test_a_call_that_ends_its_actor_gets_a_reason_and_the_others_their_results(head, tmp_path, monkeypatch):
    with contextlib.closing(Submitter(f"ray-cpu:{head.address}", tmp_path)) as submit:
        for order, ending in {
            "crash": "its process died",
            "hoard": "out of memory",
            "hang": "no answer in 1 s",
        }.items():
            monkeypatch.setattr(pools, "CALL_SECONDS", 1.0 if order == "hang" else 60.0)
            for text in ("quick", order, "quick"):
                submit(text, attempts=int(text == order))
            reasons = [answer for answer in submit.answers(3) if isinstance(answer, str)]
            assert reasons == [f"replaying this call ended the worker twice ({ending})"]
        submit(f"crash-once {tmp_path / 'crashed'}")
        submit("quick", missing=1)
        retried, unread = sorted(submit.answers(2), key=lambda answer: isinstance(answer, str))
        assert (retried.op, (tmp_path / "crashed").exists()) == ("cpu", True)
        assert "cannot be read from the spool" in unread
    wait_until(lambda: has_ended(int(retried.message)))


def test_calls_outlast_every_gpu_node_and_go_to_one_that_joins(head, tmp_path, monkeypatch, caplog):
    with head.add(num_gpus=2) as first, contextlib.closing(Submitter(f"ray:{head.address}", tmp_path)) as submit:
        from msprobe_lite.dispatch import ray_actor

        monkeypatch.setattr(ray_actor, "MOST_BYTES_UNDER_WAY", 3 << 20)
        submit(f"wait {tmp_path / 'go'}", attempts=1)  # any blame would be its last
        submit("quick")
        (quick,) = submit.answers(1)
        assert quick.op == "cuda:0"
        assert sorted(submit.pool.depths()) == [0, 1]

        psutil.Process(int(quick.message)).suspend()
        for _ in range(3 * QUEUE_SLOTS):
            submit("large " + "x" * (1 << 20))
        assert submit.pool.depths() == [QUEUE_SLOTS] * 2
        allowance = submit.pool._crew._allowance
        wait_until(lambda: allowance.taken > 1 << 20)
        assert allowance.taken < 4 << 20

        first.signal("kill")
        wait_until(lambda: "no Ray actor is alive; calls wait" in caplog.text)
        (tmp_path / "go").touch()
        with head.add(num_gpus=1):
            assert {answer.op for answer in submit.answers(3 * QUEUE_SLOTS + 1)} == {"cuda:0"}
            assert allowance.taken == 0


def test_no_actor_outlives_a_killed_server_even_if_it_hangs(head, tmp_path):
    note = tmp_path / "hanging"
    (tmp_path / "body").write_text(body := f"hang {note}")
    script = f"""if True:
        from judges import scripted_judge
        from msprobe_lite.dispatch.pool import Job, Pool, Ticket
        pool = Pool(["ray-cpu:{head.address}"], scripted_judge)
        pool.submit([Job(Ticket({str(tmp_path / "body")!r}, 0, {len(body)}), print)])
        input()"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as server:
        actor = int(wait_until(lambda: note.exists() and note.read_text().strip()))
        server.kill()
    wait_until(lambda: has_ended(actor))


@pytest.fixture(scope="module")
def ray_server(head, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    with head.add(num_cpus=1, num_gpus=0) as second, ServerProcess(folder, "--ray", head.address, tls=False) as server:
        server.second = second
        yield server


def test_a_node_that_is_killed_mid_run_changes_no_row(ray_server):
    def rows(disturbances):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
        optimizer, batches = torch.optim.Adam(model.parameters()), torch.randn(4, 5, 6)
        with msprobe_lite.attach(model, **ray_server.options, sample="all") as session:
            for step, batch in enumerate(batches):
                if step in disturbances:
                    ray_server.second.signal(disturbances[step])
                model(batch).square().mean().backward()
                optimizer.step()
        assert session.summary.ok
        assert session.summary.checked > 100
        return [read_csv(path) for path in session.summary.files]

    # Suspended first, so that it dies with a full queue.
    assert rows({}) == rows({1: "suspend", 2: "kill"})
    wait_until(lambda: "is gone; its calls go to the other actors" in ray_server.output)


@pytest.mark.parametrize(
    ("variable", "value", "reason"), [("MSPROBE_STEPS", "soon", "soon"), ("MSPROBE_TLS", "no-certs", "no-certs")]
)
def test_a_worker_that_cannot_attach_or_connect_is_a_gap_of_the_others_run(head, server, variable, value, reason):
    arguments = (head.address, server.address, server.certs, variable, value)
    done = run(sys.executable, PROGRAMS / "ray_troubles.py", *arguments)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert (seen["ok"], seen["errors"], seen["faults"]) == (False, 0, 0)
    assert re.match(rf"the Ray process \d+ on \S+ \(Troubled\) is not checked: .*{reason}", seen["gaps"][0])
    assert "asynchronously" in seen["device failure"]


def test_the_hook_checks_every_kind_of_worker_in_one_run(head, ray_server):
    done = run(sys.executable, PROGRAMS / "ray_job.py", head.address, ray_server.address)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    actors = seen.pop("pids")
    assert seen == {"roles": ["Threaded", "Rollout", "own"], "threads": 2, "idle": [False, []]}
    # They were killed while idle. A run ends a while after its last client, whom the server must have seen go.
    wait_until(lambda: all(map(has_ended, actors)))
    wait_until(lambda: not any(link.laddr.port == ray_server.port and link.raddr for link in links_of(ray_server)))
    ray_server.stop()

    tables = re.findall(r"^run (\S+): (.*)\n((?: .*\n)+)", ray_server.output, re.MULTILINE)
    doomed, job = sorted(tables)
    assert (doomed[0], doomed[1].partition(":")[0], "rank 0" in doomed[2]) == ("doomed", "incomplete", True)
    assert (job[0][:4], job[1].partition(":")[0]) == ("ray-", "clean"), job
    files = re.search(r"(api_precision_compare_result_\d+_)\S+ and 2 more ranks", job[2])[1]
    rows = [row for path in ray_server.out.glob(f"{files}*") if "_own_" not in path.name for row in read_csv(path)]
    steps = defaultdict(list)
    for row in rows:
        if row["Module"] == "1":
            steps[row["Operator"].split(".")[1]].append(int(row["Step"]))
    counts = {"tanh": 6, "tanh_backward": 6, "softplus": 3, "softplus_backward": 3, "sigmoid": 3, "sigmoid_backward": 2}
    assert steps == {operator: list(range(count)) for operator, count in counts.items()}


def links_of(server):
    return [link for link in psutil.net_connections("tcp") if link.pid == server.process.pid]
