"""Tests the spool's limits, and what a later server can recover from it."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe_lite.dispatch.spool.lock import SpoolOwner
from msprobe_lite.dispatch.spool.spool import Spool, SpoolLimits
from msprobe_lite.dispatch.spool.writer import SegmentWriter

SERVER = SpoolOwner("server", 8000)


def write_body(writer, body, *, corrupt=False):
    writer.begin(len(body), hashlib.md5(body + b"?" * corrupt).hexdigest().encode())
    for chunk in (body[:3], body[3:]):
        writer.write(chunk)
    entry = writer.discard() if corrupt else writer.finish()
    writer.flush()
    return entry


def segments(spool):
    return sorted(spool.folder.glob("*.segment"))


def adopted_bodies(spool):
    return [[bytes(entry.read()) for entry in entries] for entries in spool.adopt_orphans()]


def make_orphan(folder, owner, body):
    spool = Spool(folder, owner)
    write_body(SegmentWriter(spool, b"head"), body)
    spool.close(keep=True)
    return spool


def test_the_spool_fills_and_empties(tmp_path):
    spool = Spool(tmp_path, SERVER, SpoolLimits(nbytes=300, segment_bytes=200))
    writer, bodies = SegmentWriter(spool, b"head"), [bytes([number]) * 101 for number in range(3)]
    entries = [write_body(writer, body) for body in bodies]
    assert (spool.is_full, len(segments(spool))) == (True, 2)
    spool.release(entries[:1])
    assert (spool.is_full, len(segments(spool))) == (False, 2)
    assert [entry.read() for entry in entries[1:]] == bodies[1:]
    spool.release(entries[1:])
    assert not segments(spool)
    assert write_body(writer, b"more").read() == b"more"


def test_many_tiny_bodies_fill_it_too(tmp_path):
    spool = Spool(tmp_path, SERVER, SpoolLimits(entries=2))
    writer = SegmentWriter(spool, b"head")
    assert [write_body(writer, b"x") and spool.is_full for _ in range(3)] == [False, False, True]


def test_the_last_free_space_is_left_to_the_reports(tmp_path):
    spool = Spool(tmp_path, SERVER)
    spool._reserve_bytes = 1 << 62
    with pytest.raises(OSError, match="the disk is full"):
        write_body(SegmentWriter(spool, b"head"), b"body")
    assert (spool.disk_error.strerror, segments(spool)) == ("the disk is full", [])
    spool._reserve_bytes = 0
    spool.check_disk()
    assert not spool.disk_error


@given(st.lists(st.tuples(st.binary(max_size=40), st.booleans()), max_size=6), st.integers(0, 600), st.booleans())
def test_the_intact_bodies_before_any_truncation_are_recovered(bodies, length, pad_with_zeros):
    with tempfile.TemporaryDirectory() as name:
        dead = Spool(Path(name), SERVER)
        writer = SegmentWriter(dead, b"head")
        sent = [(b"first.", False), *((body + b".", corrupt) for body, corrupt in bodies)]
        entries = [entry for body, corrupt in sent if (entry := write_body(writer, body, corrupt=corrupt))]
        intact = [body for body, corrupt in sent if not corrupt]
        expected = [body for body, entry in zip(intact, entries, strict=True) if entry.offset + entry.size <= length]
        (path,) = segments(dead)
        path.write_bytes(path.read_bytes()[:length] + bytes(500 * pad_with_zeros))
        dead.close(keep=True)
        successor = Spool(Path(name), SERVER)
        assert adopted_bodies(successor) == ([[b"head", *expected]] if length >= 44 else [])
        assert list(Path(name).iterdir()) == [successor.folder]
        successor.close()


def test_only_an_orphan_of_the_same_kind_is_adopted_and_the_same_port_comes_first(tmp_path):
    live = Spool(tmp_path, SERVER)
    entry = write_body(SegmentWriter(live, b"head"), b"live")
    make_orphan(tmp_path, SpoolOwner("embedded", 8000), b"other kind")
    make_orphan(tmp_path, SpoolOwner("server", 8001), b"other port")
    make_orphan(tmp_path, SERVER, b"own")
    successors = [Spool(tmp_path, SERVER) for _ in range(3)]
    assert [adopted_bodies(spool) for spool in successors] == [[[b"head", b"own"]], [[b"head", b"other port"]], []]
    assert entry.read() == b"live"


def test_a_spool_of_a_newer_version_is_left_alone_and_logged(tmp_path, caplog):
    newer = make_orphan(tmp_path, SERVER, b"body")
    (newer.folder / "owner.json").write_text(json.dumps({"version": 99, "kind": "server"}))
    assert adopted_bodies(Spool(tmp_path, SERVER)) == []
    assert segments(newer)
    assert "spool version 99" in caplog.text


@pytest.mark.parametrize("replaced_by_a_copy", [False, True])
def test_the_spool_stays_usable_and_locked_after_its_parent_is_removed(tmp_path, replaced_by_a_copy):
    def write_without_checksum(body):
        writer.begin(len(body), b"")
        writer.write(body)
        entry = writer.finish()
        writer.flush()
        return entry

    spool = Spool(out := tmp_path / "out", SERVER)
    writer = SegmentWriter(spool, b"head")
    write_without_checksum(b"before")
    out.rename(old := tmp_path / "old")
    if replaced_by_a_copy:
        shutil.copytree(old, out)
        writer = SegmentWriter(spool, b"head")
    shutil.rmtree(old)
    assert write_without_checksum(b"after").read() == b"after"
    assert adopted_bodies(Spool(out, SERVER)) == []
