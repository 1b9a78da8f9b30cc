"""The reader that takes no lock: the writer never waits for it, and it never returns half of a commit."""

import contextlib
import os
import shutil
import sqlite3

import pytest
from helpers.results import make_result, write_run

from msprobe_lite.report.store import lock_free
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.lock_free import LockFreeStore


@pytest.fixture
def path(tmp_path):
    return write_run(tmp_path / "a?b#c%20", *[make_result(message="x" * 500)] * 200).path


def test_a_commit_in_the_middle_of_a_query_does_not_wait_and_the_query_runs_again(path, monkeypatch):
    store, connect, commits = LockFreeStore.open(path), sqlite3.connect, []

    def commit_once():
        if not commits:
            with contextlib.closing(connect(path, timeout=0)) as writer, writer:
                writer.execute("UPDATE calls SET step = 7")
            commits.append(True)

    def interrupted(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(commit_once, 1000)
        return database

    monkeypatch.setattr(sqlite3, "connect", interrupted)
    assert [columns[6] for columns in store.call_columns(0, 200)] == [7] * 200
    assert commits


def test_a_half_written_file_is_not_read_and_a_dead_writer_is_named(path, tmp_path, monkeypatch):
    monkeypatch.setattr(lock_free, "_MAX_WAIT_SECONDS", 0.05)
    store = LockFreeStore.open(path)
    with contextlib.closing(sqlite3.connect(path)) as writer:
        writer.execute("UPDATE run SET name = 'not committed'")
        assert store.name is None  # the change is only in the writer's memory
        writer.execute("PRAGMA cache_size = 1")
        writer.execute("UPDATE calls SET step = 7")
        with pytest.raises(BlockingIOError, match="being written"):
            store.call_columns(0, 200)
        crashed = shutil.copytree(path.parent, tmp_path / "crashed") / path.name
    assert {row.result.origin.step for row in store.rows()} == {0}

    os.utime(f"{crashed}-journal", (0, 0))
    with pytest.raises(BlockingIOError, match="run `msprobe-lite report`"):
        LockFreeStore.open(crashed)
    Store.open(crashed).close()
    assert {row.result.origin.step for row in LockFreeStore.open(crashed).rows()} == {0}
