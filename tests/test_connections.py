"""The limits on a connection, with time moved by hand."""

import pytest
from clients import Rank
from support import wait_until
from twisted.internet.address import IPv4Address
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from msprobe_lite.records.body import MAGIC
from msprobe_lite.transport import client, connection
from msprobe_lite.transport.frames import Label, ReplyDecoder, Word, frame_header
from msprobe_lite.transport.server import WAIT_SECONDS, FrameServer
from msprobe_lite.upstream.wire import Reception


class Reactor(Clock):
    def callFromThread(self, function, *arguments):
        function(*arguments)

    def wait(self, seconds):
        self.pump([WAIT_SECONDS] * round(seconds / WAIT_SECONDS))


class Wire(StringTransport):
    def setTcpNoDelay(self, on):
        pass

    setTcpKeepAlive = setTcpNoDelay


class Receiver:
    """Its first body names its group."""

    group = None

    def write(self, piece):
        self._body = bytes(piece).removeprefix(MAGIC)

    def accept(self):
        self.group = self.group or self._body

    def begin(self, *anything):
        pass

    flush = discard = close = begin


@pytest.fixture
def frames():
    return FrameServer(Reactor(), lambda task: task(), Reception(lambda send_note: Receiver()), most_clients=4)


def connect(frames, data=b""):
    peer = frames.buildProtocol(IPv4Address("TCP", "192.0.2.1", 1))
    peer.makeConnection(Wire())
    if data:
        send(frames, peer, data)
    return peer


def send(frames, peer, data):
    peer.dataReceived(data)
    frames.reactor.advance(0)


def frame(body):
    return frame_header(Label(0), [MAGIC, body]) + MAGIC + body


@pytest.mark.parametrize(
    ("data", "seconds"), [(b"", 600), (frame(b"run")[:-1], 15), (frame(b"run") + b"half", 120), (frame(b"run"), 600)]
)
def test_a_silent_peer_is_dropped_at_its_limit(frames, data, seconds):
    peer = connect(frames, data)
    frames.reactor.wait(seconds - 1)
    assert not peer.transport.disconnecting
    frames.reactor.wait(4)
    assert peer.transport.disconnected


def test_a_trickle_buys_a_stranger_no_time_and_a_heartbeat_keeps_a_client(frames):
    stranger, known = connect(frames), connect(frames, frame(b"run"))
    for byte in frame(b"run")[:10]:
        send(frames, stranger, bytes([byte]))
        frames.reactor.wait(2)
    assert stranger.transport.disconnected
    for _ in range(30):
        frames.reactor.wait(client.HEARTBEAT_SECONDS)
        send(frames, known, frame(b"run"))
    assert not known.transport.disconnecting


def test_only_the_held_group_waits_and_is_not_blamed_for_it(frames):
    busy, quiet = connect(frames, frame(b"busy") + b"half"), connect(frames, frame(b"quiet"))
    frames.hold(False, frozenset([b"busy"]), "")
    frames.reactor.wait(400)
    assert [peer.transport.producerState for peer in (busy, quiet)] == ["paused", "producing"]
    assert [Word.WAIT in peer.transport.value() for peer in (busy, quiet)] == [True, False]
    frames.hold(False, frozenset(), "")
    assert (busy.transport.producerState, busy.transport.disconnecting) == ("producing", False)


def test_strangers_displace_each_other_and_one_client_too_many_is_told(frames, caplog):
    clients = [connect(frames, frame(b"run")) for _ in range(3)]
    strangers = [connect(frames) for _ in range(50)]
    clients.append(connect(frames, frame(b"run")))
    assert [peer for peer in clients + strangers if not peer.transport.disconnecting] == [*clients, strangers[-1]]
    (note,) = ReplyDecoder().feed(connect(frames, frame(b"run")).transport.value())
    assert note == (Word.DENY, b"the server has 4 clients, which is its limit")
    assert (frames.refusals, len(caplog.records)) == (50, 2)


def test_answers_do_not_pile_up_for_a_peer_that_does_not_read(frames, monkeypatch):
    monkeypatch.setattr(connection, "MAX_UNREAD_BYTES", 100)
    peer = connect(frames, frame(b"run") * 9)
    peer.transport.producer.pauseProducing()
    send(frames, peer, frame(b"run") * 3)
    assert not peer.transport.disconnecting
    send(frames, peer, frame(b"run"))
    assert peer.transport.disconnected


def test_an_idle_link_repeats_its_hello_and_its_calls_are_none_the_worse(server, monkeypatch):
    monkeypatch.setattr(client, "HEARTBEAT_SECONDS", 0.02)
    rank, answers = Rank(server, job="idle"), []
    link = rank.outlet._link
    first, settle = link._connection, link._settle
    monkeypatch.setattr(link, "_settle", lambda replies: settle(replies) or answers.extend(replies))
    for beats in (3, 6):
        wait_until(lambda beats=beats: answers.count((Word.OK, Label(0))) >= beats)
        rank.send(2)
    rank.finish()
    assert link._connection is first
