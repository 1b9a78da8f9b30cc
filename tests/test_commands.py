"""The programs, run as a user runs them."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch
from support import PROGRAMS, ROOT, ServerProcess, read_csv, run, wait_until

import msprobe_lite

TRAIN = PROGRAMS / "train.py"
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", TRAIN)
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def launched(server, *command, options=()):
    return run("msprobe-lite", "run", "--server", server.address, "--tls", server.certs, *options, "--", *command)


def rows_of(done):
    return read_csv(next(word for word in done.stderr.split() if word.endswith("rank0.csv")))


def assert_one_line(done, *words):
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert all(word in done.stderr for word in words), done.stderr


def test_the_demo_and_a_reproducer_of_its_fault(tmp_path):
    done = run("msprobe-lite", "demo", "--out", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    order = ["simulated", "no wrong operator", "1 wrong operator", "error   Aten.hardswish_backward", "As it should be"]
    assert sorted(order, key=done.stdout.index) == order

    options = {"cwd": tmp_path, "env": {"CUDA_VISIBLE_DEVICES": ""}}
    done = run(
        "msprobe-lite", "repro", ".", "hardswish_backward", "--shrink", "--simulate", "--fault", "F01", **options
    )
    assert done.returncode == 0 and "self: bfloat16 [1]: [3.0]" in done.stdout, done
    launcher = ("python", "-m", "msprobe_lite.testing", "--simulate")
    assert [run(*launcher, *fault, "repro.py", **options).returncode for fault in (("--fault", "F01"), ())] == [1, 0]


def test_the_server_says_what_to_do_and_finishes_its_queue_when_stopped(tmp_path):
    server = ServerProcess(tmp_path)
    workers = psutil.Process(server.process.pid).children()
    x = torch.randn(300, 300)
    with msprobe_lite.attach(**server.options, sample="all") as session:
        for _ in range(40):
            x @ x
        wait_until(lambda: not session._sink.outlet._link._buffered)
        assert server.stop(signal.SIGINT) == 0
        assert len(read_csv(next(server.out.glob("*result*.csv")))) == 40
        session._sink.outlet._link.down_since = 0  # it need not wait for a server that we have stopped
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


def test_a_wrong_port_in_a_script_is_one_line_without_a_traceback():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        script = run("python", TRAIN, "--attach", env={"MSPROBE_SERVER": address})
        assert_one_line(run("msprobe-lite", "run", "--server", address, "--", "python", TRAIN), "nothing listens")
    assert (script.returncode, script.stdout, len(script.stderr.splitlines())) == (1, "", 1)
    assert "nothing listens on that port" in script.stderr


def test_a_script_closes_at_exit_and_its_forked_loader_neither_captures_nor_closes(server):
    environment = {"MSPROBE_SERVER": server.address, "MSPROBE_TLS": str(server.certs)}
    done = run("python", TRAIN, "--attach", "--workers", "fork", env=environment)
    assert (done.returncode, done.stdout, done.stderr.count("clean: no wrong operator")) == (0, "trained\n", 1)
    rows = rows_of(done)
    assert {row["Step"] for row in rows} == {"0"}
    assert "aten.cos.default" not in {row["Operator"] for row in rows}


@pytest.mark.parametrize(
    "how", [("--workers", "fork"), ("--workers", "spawn"), ("--child", "fork"), ("--child", "spawn")]
)
def test_run_checks_every_process_that_computes_with_names_and_steps(server, how):
    done = launched(server, "python", TRAIN, *how, options=("--steps", "1-2", "--exclude", "head"))
    assert (done.returncode, done.stdout) == (0, "trained\n"), done.stderr
    rows = rows_of(done)
    assert [(row["Module"], row["Step"]) for row in rows if "hardswish_backward" in row["Operator"]] == [
        ("bend", "1"),
        ("bend", "2"),
    ]
    assert not [row for row in rows if row["Module"] == "head" or row["Operator"] == "aten.cos.default"]


def test_runs_exit_status(server):
    wrong = """if True:
        import msprobe, msprobe_lite.testing as testing
        with testing.inject("F11"), msprobe.attach():
            testing.FAULTS["F11"].workload("cpu")"""
    assert launched(server, "python", "-c", wrong).returncode == 1
    nothing = launched(server, "python", "-c", "print(1)")
    assert (nothing.returncode, "nothing was checked" in nothing.stderr) == (2, True)
    assert_one_line(launched(server, "no-such-program"), "cannot run no-such-program")


def test_a_killed_process_makes_the_run_incomplete(server):
    done = launched(server, "sh", "-c", f"python {TRAIN} --die </dev/null")
    assert done.returncode == 2
    assert "rank 0 went away without closing its session" in done.stderr


def assert_two_pairs(paths):
    stamp = paths[0].name.split("_")[-2]
    assert sorted(path.name for path in paths) == [
        f"api_precision_compare_{kind}_{stamp}_rank{rank}.csv" for kind in ("details", "result") for rank in (0, 1)
    ]
    for path in (path for path in paths if "result" in path.name):
        rows = read_csv(path)
        assert "error" not in {row[f"{side} Test Success"] for row in rows for side in ("Forward", "Backward")}
        assert {row["Backward Test Success"] for row in rows if "allreduce" in row["Operator"]} == {"pass"}


def test_two_ranks_under_run_with_a_server_named(server):
    before = set(server.out.glob("*.csv"))
    options = ("--server", server.address, "--tls", server.certs)
    done = run("msprobe-lite", "run", *options, "--", *TORCHRUN, env=ON_LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert_two_pairs(sorted(set(server.out.glob("*.csv")) - before))


def test_two_ranks_share_one_embedded_server(tmp_path):
    done = run(*TORCHRUN, "--attach", cwd=tmp_path, env=ON_LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert_two_pairs(sorted((tmp_path / "msprobe_reports").glob("*.csv")))


def test_run_can_record_and_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.MINE = 'ran'")
    command = ("python", "-c", "import torch; print(MINE, torch.ones(2).exp().shape)")
    done = run("msprobe-lite", "run", "--record", tmp_path / "calls", "--", *command, env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stdout) == (0, "ran torch.Size([2])\n")
    assert run("msprobe-lite", "check", tmp_path / "calls", "--out", tmp_path / "out").returncode == 0


def test_a_remote_attach_loads_neither_twisted_nor_pandas(server):
    script = f"""if True:
        import sys, msprobe
        assert "torch" not in sys.modules
        with msprobe.attach(server={server.address!r}, tls={str(server.certs)!r}):
            import torch; torch.ones(2)
        print(msprobe.__name__, [name for name in ("twisted", "pandas", "OpenSSL") if name in sys.modules])"""
    assert run("python", "-c", script).stdout == "msprobe_lite []\n"


def test_the_alias_hands_over_to_upstreams_package_wherever_it_is_on_the_path(tmp_path):
    (tmp_path / "msprobe").mkdir()
    (tmp_path / "msprobe" / "__init__.py").write_text("OWNER = 'upstream'")
    (tmp_path / "msprobe" / "pytorch.py").write_text("from msprobe import OWNER")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    script = "import msprobe.pytorch; print(msprobe.pytorch.OWNER)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "upstream\n"


def test_run_is_complete_when_a_pool_ends_its_workers(server):
    script = "import multiprocessing, torch\nwith multiprocessing.Pool(1) as pool: pool.map(torch.ones, [1, 2])"
    done = launched(server, "python", "-c", script)
    assert done.returncode == 0, done.stderr
    assert [row["Operator"] for row in rows_of(done)].count("aten.ones.default") == 2


def test_run_counts_the_calls_that_a_mistyped_pattern_left_out(server):
    done = launched(server, "python", TRAIN, options=("--include", "adddmm"))
    assert done.returncode == 2
    assert "1 of 3 steps watched" in done.stderr
    assert " 0 not sampled" not in done.stderr
