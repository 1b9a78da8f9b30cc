import hashlib
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe_lite.dispatch import spool as spools
from msprobe_lite.dispatch.owners import Owner
from msprobe_lite.dispatch.spool import Appender, Spool
from msprobe_lite.report.store import Progress
from msprobe_lite.service.ordering import Ordering

SERVER = Owner("server", 8000)


def spooled(appender, body, *, damaged=False):
    appender.begin(len(body), hashlib.md5(body + b"?" * damaged).hexdigest().encode())
    for piece in (body[:3], body[3:]):
        appender.write(piece)
    ticket = appender.discard() if damaged else appender.finish()
    appender.flush()
    return ticket


def segments(spool):
    return sorted(spool.folder.glob("*.segment"))


def inherited(spool):
    return [[bytes(ticket.read()) for ticket in tickets] for tickets in spool.inherit()]


def left_behind(folder, owner, body):
    spool = Spool(folder, owner)
    spooled(Appender(spool, b"head"), body)
    spool.close(keep=True)
    return spool


def test_the_spool_fills_and_empties(tmp_path, monkeypatch):
    monkeypatch.setattr(spools, "SEGMENT_BYTES", 200)
    spool = Spool(tmp_path, SERVER, limit=300)
    appender, bodies = Appender(spool, b"head"), [bytes([number]) * 101 for number in range(3)]
    tickets = [spooled(appender, body) for body in bodies]
    assert (spool.full, len(segments(spool))) == (True, 2)
    spool.release(tickets[:1])
    assert (spool.full, len(segments(spool))) == (False, 2)
    assert [ticket.read() for ticket in tickets[1:]] == bodies[1:]
    spool.release(tickets[1:])
    assert not segments(spool)
    assert spooled(appender, b"more").read() == b"more"


def test_many_tiny_bodies_fill_it_too(tmp_path, monkeypatch):
    monkeypatch.setattr(spools, "SPOOL_ENTRIES", 2)
    spool = Spool(tmp_path, SERVER)
    appender = Appender(spool, b"head")
    assert [spooled(appender, b"x") and spool.full for _ in range(3)] == [False, False, True]


def test_the_last_of_the_disk_is_left_to_the_reports(tmp_path):
    spool = Spool(tmp_path, SERVER)
    spool._reserve = 1 << 62
    with pytest.raises(OSError, match="the disk is full"):
        spooled(Appender(spool, b"head"), b"body")
    assert (spool.trouble.strerror, segments(spool)) == ("the disk is full", [])
    spool._reserve = 0
    spool.check_disk()
    assert not spool.trouble


@given(st.lists(st.tuples(st.binary(max_size=40), st.booleans()), max_size=6), st.integers(0, 600), st.booleans())
def test_an_heir_gets_the_intact_bodies_before_any_cut(entries, cut, zeros):
    with tempfile.TemporaryDirectory() as name:
        dead = Spool(Path(name), SERVER)
        appender = Appender(dead, b"head")
        sent = [(b"first.", False), *((body + b".", damaged) for body, damaged in entries)]
        tickets = [ticket for body, damaged in sent if (ticket := spooled(appender, body, damaged=damaged))]
        whole = [body for body, damaged in sent if not damaged]
        expected = [body for body, ticket in zip(whole, tickets, strict=True) if ticket.offset + ticket.size <= cut]
        (path,) = segments(dead)
        path.write_bytes(path.read_bytes()[:cut] + bytes(500 * zeros))
        dead.close(keep=True)
        heir = Spool(Path(name), SERVER)
        assert inherited(heir) == ([[b"head", *expected]] if cut >= 44 else [])
        assert list(Path(name).iterdir()) == [heir.folder]
        heir.close()


def test_only_a_dead_spool_of_the_same_kind_is_taken_and_ones_own_port_first(tmp_path):
    live = Spool(tmp_path, SERVER)
    ticket = spooled(Appender(live, b"head"), b"live")
    left_behind(tmp_path, Owner("embedded", 8000), b"other kind")
    left_behind(tmp_path, Owner("server", 8001), b"other port")
    left_behind(tmp_path, SERVER, b"own")
    heirs = [Spool(tmp_path, SERVER) for _ in range(3)]
    assert [inherited(heir) for heir in heirs] == [[[b"head", b"own"]], [[b"head", b"other port"]], []]
    assert ticket.read() == b"live"


def test_a_later_spool_is_left_alone_by_name(tmp_path, caplog):
    later = left_behind(tmp_path, SERVER, b"body")
    (later.folder / "owner.json").write_text(json.dumps({"version": 99, "kind": "server"}))
    assert inherited(Spool(tmp_path, SERVER)) == []
    assert segments(later)
    assert "spool version 99" in caplog.text


@given(st.lists(st.integers(1, 12) | st.sampled_from(["give up", "restart"]), max_size=40))
def test_each_body_is_let_through_once_whatever_is_repeated_given_up_or_forgotten(events):
    ordering, through = Ordering(Progress()), []
    for event in [*events, *range(1, 13)]:
        if event == "give up":
            ordering.stop_waiting()
        elif event == "restart":
            ordering = Ordering(ordering.progress)
        elif ordering.expect(event):
            ordering.fill(event, f"body {event}")
        through += ordering.due()
    in_order = [(number, f"body {number}") for number in range(1, 13)]
    assert (sorted(through) if "give up" in events else through) == in_order
    assert ordering.progress == Progress(12)


@pytest.mark.parametrize("below", [None, 1 << 61])
def test_giving_up_a_gap_does_not_pass_a_call_that_is_being_judged(below):
    ordering = Ordering(Progress())
    assert ordering.expect(5) and ordering.expect(1 << 60)
    ordering.fill(1 << 60, "last")
    ordering.stop_waiting(below)
    assert not list(ordering.due())
    ordering.fill(5, "first")
    assert [item for _, item in ordering.due()] == ["first", "last"]
