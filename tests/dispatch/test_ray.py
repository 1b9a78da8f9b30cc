"""Runs a real Ray cluster on loopback. Its head has a CPU. Other nodes come and go; their GPUs are only declared."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections import defaultdict

import psutil
import pytest
import torch
from helpers.files import PROGRAMS, read_csv
from helpers.processes import ServerProcess, run, wait_until
from helpers.workers import PYTHONPATH, ScriptedPool, failures_in, has_ended, kill_server_with_hung_worker

import msprobe_lite
from msprobe_lite.dispatch.queues import QUEUE_SLOTS
from msprobe_lite.dispatch.worker import JobFailure

pytestmark = pytest.mark.ray

# Ray then notices a dead node in 2 s, not in 20.
FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


class Node:
    def __init__(self, path=PYTHONPATH, **settings):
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
        patch.setenv("PYTHONPATH", PYTHONPATH)
        patch.setattr(sys, "excepthook", sys.excepthook)
        with Node(num_cpus=1, num_gpus=0, temp_dir=folder, _system_config=FAST_HEALTH_CHECKS) as head:
            head.add = lambda num_cpus=0, **more: Node(gcs_address=head.address, num_cpus=num_cpus, **more)
            yield head
            if ray := sys.modules.get("ray"):
                ray.shutdown()


def test_a_node_without_msprobe_lite_is_named_in_one_line(head, tmp_path):
    (tmp_path / "msprobe_lite.py").write_text("raise ModuleNotFoundError('No module named msprobe_lite')")
    (elsewhere := tmp_path / "elsewhere").mkdir()  # Ray puts a driver's folder on its workers' path
    with head.add(num_gpus=1, path=str(tmp_path)):
        done = run("msprobe-server", "--port", 0, "--ray", head.address, cwd=elsewhere)
    assert re.fullmatch(r"msprobe-server: .* Ray node .* cannot import msprobe_lite .*\n", done.stderr)
    assert done.returncode == 2


def test_a_call_that_ends_its_actor_fails_and_the_others_get_results(head, tmp_path):
    exit_reasons = {"crash": "its process died", "allocate": "out of memory", "hang": "no answer in 1 s"}
    with contextlib.closing(ScriptedPool([f"ray-cpu:{head.address}"], tmp_path)) as actors:
        for order, exit_reason in exit_reasons.items():
            actors.submit("quick")
            actors.submit(order, failed_attempts=1, base_seconds=1.0 if order == "hang" else 60.0)
            actors.submit("quick")
            expected = JobFailure(f"replaying this call ended the worker twice ({exit_reason})")
            assert failures_in(actors.next_outcomes(3)) == [expected]
        actors.submit(f"crash-once {tmp_path / 'crashed'}")
        actors.submit("quick", missing_bytes=1)
        retried, unread = sorted(actors.next_outcomes(2), key=lambda outcome: isinstance(outcome, JobFailure))
        assert (retried.op, (tmp_path / "crashed").exists()) == ("cpu", True)
        assert unread.is_spool_loss
    wait_until(lambda: has_ended(int(retried.message)))


def test_calls_survive_the_loss_of_every_gpu_node_and_go_to_one_that_joins(head, tmp_path, caplog):
    with head.add(num_gpus=2) as first, contextlib.closing(ScriptedPool([f"ray:{head.address}"], tmp_path)) as actors:
        in_flight = actors.pool._backends[0]._in_flight
        in_flight.limit = 3 << 20
        actors.submit(f"wait {tmp_path / 'go'}", failed_attempts=1)  # it fails if the loss counts as its attempt
        actors.submit("quick")
        quick = actors.next_outcome()
        assert quick.op == "cuda:0"
        assert sorted(actors.pool.depths()) == [0, 1]

        psutil.Process(int(quick.message)).suspend()
        for _ in range(3 * QUEUE_SLOTS):
            actors.submit("large " + "x" * (1 << 20))
        assert actors.pool.depths() == [QUEUE_SLOTS] * 2
        wait_until(lambda: in_flight.used > 1 << 20)
        assert in_flight.used < 4 << 20

        first.signal("kill")
        wait_until(lambda: "no Ray actor is alive; calls wait" in caplog.text)
        (tmp_path / "go").touch()
        with head.add(num_gpus=1):
            assert {result.op for result in actors.next_outcomes(3 * QUEUE_SLOTS + 1)} == {"cuda:0"}
            assert in_flight.used == 0


def test_no_actor_outlives_a_killed_server_even_if_it_hangs(head, tmp_path):
    actor, _ = kill_server_with_hung_worker(f"ray-cpu:{head.address}", tmp_path)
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
    done = run(sys.executable, PROGRAMS / "ray_failures.py", *arguments)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert (seen["ok"], seen["errors"], seen["faults"]) == (False, 0, 0)
    assert re.match(rf"the Ray process \d+ on \S+ \(Misconfigured\) is not checked: .*{reason}", seen["gaps"][0])
    assert "asynchronously" in seen["device failure"]


@pytest.mark.oldest_dependencies
def test_the_hook_checks_every_kind_of_worker_in_one_run(head, ray_server):
    done = run(sys.executable, PROGRAMS / "ray_job.py", head.address, ray_server.address)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    actors = seen.pop("pids")
    assert seen == {"roles": ["Threaded", "Rollout", "own"], "threads": 2, "idle": [False, []]}
    # They were killed while idle. The server must have seen them disconnect before it is stopped.
    wait_until(lambda: all(map(has_ended, actors)))
    wait_until(lambda: not any(each.laddr.port == ray_server.port and each.raddr for each in sockets_of(ray_server)))
    ray_server.stop()

    tables = re.findall(r"^run (\S+): (.*)\n((?: .*\n)+)", ray_server.output, re.MULTILINE)
    crashing, job = sorted(tables)
    assert (crashing[0], crashing[1].partition(":")[0], "rank 0" in crashing[2]) == ("crashing", "incomplete", True)
    assert (job[0][:4], job[1].partition(":")[0]) == ("ray-", "clean"), job
    files = re.search(r"(api_precision_compare_result_\d+_)\S+ and 2 more ranks", job[2])[1]
    rows = [row for path in ray_server.out.glob(f"{files}*") if "_own_" not in path.name for row in read_csv(path)]
    steps = defaultdict(list)
    for row in rows:
        if row["Module"] == "1":
            steps[row["Operator"].split(".")[1]].append(int(row["Step"]))
    counts = {"tanh": 6, "tanh_backward": 6, "softplus": 3, "softplus_backward": 3, "sigmoid": 3, "sigmoid_backward": 2}
    assert steps == {operator: list(range(count)) for operator, count in counts.items()}


def sockets_of(server):
    return [each for each in psutil.net_connections("tcp") if each.pid == server.process.pid]
