"""`msprobe-lite view` over HTTP: whom it answers, what it serves, and that it changes nothing."""

import gzip
import os
import re
import shutil
import signal
import socket
import sqlite3

import psutil
import pytest
from helpers import processes
from helpers.files import ROOT
from helpers.processes import wait_until
from helpers.results import make_result, write_run
from helpers.view import served, view_command

from msprobe_lite.records.result import Status
from msprobe_lite.report.html.saved import PageOverview, save_page
from msprobe_lite.report.run_writer import RunWriter

pytestmark = pytest.mark.e2e
RUN_ROUTES = ("/run", "/run/data", "/run/calls", "/run/call")


def listed(client):
    """Return the runs by their paths, once all have been read."""

    def when_read():
        runs = client.json("/runs/data")["runs"]
        return all("outcome" in run or run["problem"] for run in runs) and [{run["path"]: run for run in runs}]

    return wait_until(when_read)[0]


def sweep_page(path):
    save_page(path, PageOverview("sweep", "clean", "clean: no wrong operator", "mul"), {})
    return path


def test_nothing_is_served_without_the_token(tmp_path):
    name = write_run(tmp_path, make_result()).path.name
    with served(tmp_path) as client, served(tmp_path) as other:
        for route in ("/", "/runs/data", "/page", "/unknown", *RUN_ROUTES):
            assert client.send(f"{route}?path={name}")[0] == 403
            for token in ("", other.token, client.token[:-1], "令牌", b"\xff"):
                status, body = client.get(route, path=name, token=token)
                assert status == 403 and b"token is missing or wrong" in body
        assert [client.get(route, path=name)[0] for route in ("/", *RUN_ROUTES[:3], "/unknown")] == [200] * 4 + [404]
        for method in ("POST", "PUT", "DELETE"):
            assert client.send(f"/?token={client.token}", method)[0] == 501


def test_a_saved_page_has_a_token_that_opens_nothing_else(tmp_path):
    page, _ = sweep_page(tmp_path / "sweep_1.html"), sweep_page(tmp_path / "sweep_2.html")
    (tmp_path / "sweep_notes.html").write_text("<p>someone's notes")
    with served(tmp_path) as client:
        links = {each["path"]: each["link"] for each in client.json("/runs/data")["pages"]}
        assert links.keys() == {"sweep_1.html", "sweep_2.html"}
        status, body, headers = client.send(f"/{links[page.name]}")
        assert (status, body) == (200, page.read_bytes()) and "default-src 'none'" in headers["Content-Security-Policy"]
        token = links[page.name].rpartition("=")[2]
        assert client.get("/runs/data", token=token)[0] == 403
        assert client.get("/page", path="sweep_2.html", token=token)[0] == 403


def test_nothing_outside_the_folder_is_served(tmp_path):
    secret = write_run(tmp_path / "folder-outside", make_result("secret", Status.ERROR), name="same").path
    own = write_run(folder := tmp_path / "folder", make_result(), name="same").path
    page = sweep_page(folder / "sweep_1.html")
    # Its name makes it a second store of the run inside.
    (link := folder / "msprobe_20200101000000.sqlite").symlink_to(secret)
    (folder / "linked").symlink_to(secret.parent)
    (folder / "sweep_2.html").symlink_to(sweep_page(secret.with_name("sweep_2.html")))
    (folder / "msprobe_loop.sqlite").symlink_to("msprobe_loop.sqlite")
    os.mkfifo(folder / "msprobe_20200101000001.sqlite")
    (folder / "notes.txt").write_text("private")
    with served(folder) as client:
        assert [(path, run["outcome"]) for path, run in listed(client).items()] == [(own.name, "clean")]
        (saved,) = client.json("/runs/data")["pages"]
        names = [link.name, f"linked/{secret.name}", f"../{secret.parent.name}/{secret.name}", secret, "notes.txt"]
        for name in [*names, "msprobe_loop.sqlite", "msprobe_20200101000001.sqlite", "msprobe_\0.sqlite", ""]:
            assert {client.get(route, path=name)[0] for route in RUN_ROUTES} == {404}, name
        assert client.get("/notes.txt")[0] == client.get(f"/{own.name}")[0] == 404

        for served_before, target in ((own, secret), (page, secret.with_name("sweep_2.html"))):
            served_before.unlink()
            served_before.symlink_to(target)
        assert client.get("/run/calls", path=own.name)[0] == client.send(f"/{saved['link']}")[0] == 404


def test_the_stores_of_the_first_release_open_and_no_file_changes(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "data" / "v1", tmp_path / "v1")
    name = "msprobe_20261225000000.sqlite"

    def state():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}

    before = state()
    for path in before:
        path.chmod(0o555)
    with served(folder) as client, sqlite3.connect(folder / name, isolation_level=None) as other:
        other.execute("BEGIN EXCLUSIVE" if os.geteuid() == 0 else "BEGIN")  # a reader that locks could not go on
        assert listed(client)[name]["outcome"] == "wrong"
        calls = client.json("/run/calls", path=name)
        assert calls["total"] == client.json("/run/data", path=name)["calls"] > 20
        assert "repro" in client.json("/run/call", path=name, id=calls["rows"][0]["id"])
    assert state() == before


def test_the_list_has_each_run_once_and_names_what_it_cannot_read(tmp_path):
    writers = RunWriter(tmp_path / "a" / "b", "split"), RunWriter(tmp_path / "a" / "b", "split")
    odd = write_run(tmp_path / os.fsdecode(b"\xff &?#"), make_result()).path
    (tmp_path / "msprobe_1.sqlite").write_text("not a database" * 20)
    later = write_run(tmp_path / "later", make_result()).path
    with sqlite3.connect(later) as database:
        database.execute("PRAGMA user_version = 99")
    with served(tmp_path) as client:
        for number, writer in enumerate(writers):
            writer.add(f"client {number}", 1, make_result(rank=number))
            writer.commit()
            split = str(writers[0].path.relative_to(tmp_path))
            wait_until(lambda: listed(client).get(split, {}).get("ranks") == number + 1)  # noqa: B023
        runs = listed(client)
        assert len(runs) == 4 and "is not a results store" in runs["msprobe_1.sqlite"]["problem"]
        assert "has store version 99" in runs[f"later/{later.name}"]["problem"]
        status, body = client.get("/run/data", path="msprobe_1.sqlite")
        assert status == 503 and b"is not a results store" in body
        link = runs[f"\\xff &?#/{odd.name}"]["link"]
        assert client.send(f"/{link}")[0] == client.send(f"/{link}".replace("run?", "run/data?"))[0] == 200


def test_a_bad_filter_is_refused_and_unchanged_data_is_not_sent_again(tmp_path):
    name = write_run(tmp_path, *[make_result()] * 30).path.name
    with served(tmp_path) as client:
        for bad in ({"rank": "x"}, {"sort": "id; DROP"}, {"limit": 10**6}, {"offset": -1}, {"last_step": 10**30}):
            status, body = client.get("/run/calls", path=name, **bad)
            assert status == 400 and next(iter(bad)).encode() in body
        known = client.json("/run/calls", path=name)["rows"][0]["id"]
        for unknown in ("", "7", f"{known}000", f"{known}{'9' * 30}", "-\N{SUPERSCRIPT TWO}"):
            assert client.get("/run/call", path=name, id=unknown)[0] == 404
        target = f"/run/calls?path={name}&token={client.token}"
        _, body, headers = client.send(target, headers={"Accept-Encoding": "gzip"})
        assert gzip.decompress(body) == client.send(target)[1]
        assert client.send(target, headers={"If-None-Match": headers["ETag"]})[:2] == (304, b"")


def test_the_command_listens_on_loopback_and_prints_its_tunnel(tmp_path):
    write_run(tmp_path / "msprobe_reports", make_result())
    with view_command("--port", 0, cwd=tmp_path) as client:
        process = psutil.Process(client.process.pid)
        connections = getattr(process, "net_connections", None) or process.connections
        assert [tuple(each.laddr) for each in connections() if each.status == "LISTEN"] == [("127.0.0.1", client.port)]
        assert re.search(rf"ssh -N -L {client.port}:127.0.0.1:{client.port} \S*{socket.gethostname()}\n", client.output)
        assert len(listed(client)) == 1
        assert not any("libtorch" in each.path for each in process.memory_maps())

        taken = processes.run("msprobe-lite", "view", tmp_path, "--port", client.port)
        assert taken.returncode == 2 and f"cannot listen on port {client.port}" in taken.stderr
        client.process.send_signal(signal.SIGINT)
        assert client.process.wait(30) == -signal.SIGINT
    missing = processes.run("msprobe-lite", "view", tmp_path / "missing")
    assert missing.returncode == 2 and "missing does not exist" in missing.stderr
