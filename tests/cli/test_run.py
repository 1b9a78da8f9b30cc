"""Training scripts, under `msprobe-lite run` or with `attach`, run as a user runs them."""

import socket

import pytest
from helpers.commands import assert_one_line
from helpers.files import PROGRAMS, read_csv
from helpers.processes import run

pytestmark = [pytest.mark.e2e, pytest.mark.oldest_dependencies]

TRAIN = PROGRAMS / "train.py"
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", TRAIN)
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def run_under_launcher(server, *command, options=()):
    return run("msprobe-lite", "run", "--server", server.address, "--tls", server.certs, *options, "--", *command)


def rows_of(done):
    return read_csv(next(word for word in done.stderr.split() if word.endswith("rank0.csv")))


def assert_two_pairs(paths):
    stamp = paths[0].name.split("_")[-2]
    assert sorted(path.name for path in paths) == [
        f"api_precision_compare_{kind}_{stamp}_rank{rank}.csv" for kind in ("details", "result") for rank in (0, 1)
    ]
    for path in (path for path in paths if "result" in path.name):
        rows = read_csv(path)
        assert "error" not in {row[f"{side} Test Success"] for row in rows for side in ("Forward", "Backward")}
        assert {row["Backward Test Success"] for row in rows if "allreduce" in row["Operator"]} == {"pass"}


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
    assert {row["Step"] for row in rows} == {"0", "1", "2"}
    assert "aten.cos.default" not in {row["Operator"] for row in rows}


@pytest.mark.parametrize(
    "how", [("--workers", "fork"), ("--workers", "spawn"), ("--child", "fork"), ("--child", "spawn")]
)
def test_run_checks_every_process_that_computes_with_names_and_steps(server, how):
    done = run_under_launcher(server, "python", TRAIN, *how, options=("--steps", "1-2", "--exclude", "head"))
    assert (done.returncode, done.stdout) == (0, "trained\n"), done.stderr
    rows = rows_of(done)
    assert [(row["Module"], row["Step"]) for row in rows if "hardswish_backward" in row["Operator"]] == [
        ("bend", "1"),
        ("bend", "2"),
    ]
    assert not [row for row in rows if row["Module"] == "head" or row["Operator"] == "aten.cos.default"]


def test_the_exit_status_of_run_tells_the_outcome(server):
    wrong = """if True:
        import msprobe, msprobe_lite.testing as testing
        with testing.inject("F11"), msprobe.attach():
            testing.FAULTS["F11"].workload("cpu")"""
    assert run_under_launcher(server, "python", "-c", wrong).returncode == 1
    nothing = run_under_launcher(server, "python", "-c", "print(1)")
    assert (nothing.returncode, "nothing was checked" in nothing.stderr) == (2, True)
    assert_one_line(run_under_launcher(server, "no-such-program"), "cannot run no-such-program")


def test_a_killed_process_makes_the_run_incomplete(server):
    done = run_under_launcher(server, "sh", "-c", f"python {TRAIN} --die </dev/null")
    assert done.returncode == 2
    assert "rank 0 went away without closing its session" in done.stderr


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


def test_run_is_complete_when_a_pool_ends_its_workers(server):
    script = "import multiprocessing, torch\nwith multiprocessing.Pool(1) as pool: pool.map(torch.ones, [1, 2])"
    done = run_under_launcher(server, "python", "-c", script)
    assert done.returncode == 0, done.stderr
    assert [row["Operator"] for row in rows_of(done)].count("aten.ones.default") == 2


def test_run_counts_the_calls_that_a_mistyped_pattern_left_out(server):
    done = run_under_launcher(server, "python", TRAIN, options=("--include", "adddmm"))
    assert done.returncode == 2
    assert "3 of 3 steps checked" in done.stderr
    assert " 0 not sampled" not in done.stderr
