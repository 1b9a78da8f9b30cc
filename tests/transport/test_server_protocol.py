"""Tests the limits on a connection, with a fake clock and fake sockets."""

import pytest
from helpers.clients import frame
from twisted.internet.address import IPv4Address
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from msprobe_lite.transport.client import HEARTBEAT_SECONDS
from msprobe_lite.transport.frames import ReplyCode, ReplyDecoder
from msprobe_lite.transport.server.factory import POLL_SECONDS, FrameServer
from msprobe_lite.transport.server.protocol import MAX_UNREAD_BYTES
from msprobe_lite.transport.server.stream import FrameStream

HELLO = frame(0, b"run")


class FakeReactor(Clock):
    def callFromThread(self, function, *arguments):
        function(*arguments)

    def wait(self, seconds):
        self.pump([POLL_SECONDS] * round(seconds / POLL_SECONDS))


class FakeSocket(StringTransport):
    def setTcpNoDelay(self, on):
        pass

    setTcpKeepAlive = setTcpNoDelay


class GroupReceiver:
    """Takes its first body as the name of its group, and stores nothing."""

    group = None

    def write(self, chunk):
        self._body = bytes(chunk)

    def accept(self):
        self.group = self.group or self._body

    def begin(self, *anything):
        pass

    flush = discard = close = begin


def new_stream(first_bytes, remote, send):
    return FrameStream(lambda send_message: GroupReceiver(), send)


@pytest.fixture
def frames():
    return FrameServer(FakeReactor(), lambda task: task(), new_stream, max_clients=4)


def connect(frames, data=b""):
    connection = frames.buildProtocol(IPv4Address("TCP", "192.0.2.1", 1))
    connection.makeConnection(FakeSocket())
    if data:
        send(frames, connection, data)
    return connection


def send(frames, connection, data):
    connection.dataReceived(data)
    frames.reactor.advance(0)


@pytest.mark.parametrize(
    ("data", "seconds"),
    [(b"", 600), (HELLO[:-1], 15), (HELLO + b"half", 120), (HELLO, 600)],
    ids=["before the hello", "inside the hello", "inside a frame", "between frames"],
)
def test_a_silent_client_is_dropped_at_its_limit(frames, data, seconds):
    connection = connect(frames, data)
    frames.reactor.wait(seconds - 1)
    assert not connection.transport.disconnecting
    frames.reactor.wait(4)
    assert connection.transport.disconnected


def test_a_slow_hello_gains_no_time_but_a_heartbeat_keeps_a_client_connected(frames):
    slow, client = connect(frames), connect(frames, HELLO)
    for byte in HELLO[:10]:
        send(frames, slow, bytes([byte]))
        frames.reactor.wait(2)
    assert slow.transport.disconnected
    for _ in range(30):
        frames.reactor.wait(HEARTBEAT_SECONDS)
        send(frames, client, HELLO)
    assert not client.transport.disconnecting


def test_only_the_paused_group_waits_and_it_does_not_time_out(frames):
    busy, quiet = connect(frames, frame(0, b"busy") + b"half"), connect(frames, frame(0, b"quiet"))
    frames.set_paused(False, frozenset([b"busy"]), "")
    frames.reactor.wait(400)
    assert [each.transport.producerState for each in (busy, quiet)] == ["paused", "producing"]
    assert [ReplyCode.WAIT in each.transport.value() for each in (busy, quiet)] == [True, False]
    frames.set_paused(False, frozenset(), "")
    assert (busy.transport.producerState, busy.transport.disconnecting) == ("producing", False)


def test_connections_without_a_hello_push_each_other_out_and_one_client_too_many_is_told(frames, caplog):
    clients = [connect(frames, HELLO) for _ in range(3)]
    silent = [connect(frames) for _ in range(50)]
    clients.append(connect(frames, HELLO))
    assert [each for each in clients + silent if not each.transport.disconnecting] == [*clients, silent[-1]]
    (message,) = ReplyDecoder().feed(connect(frames, HELLO).transport.value())
    assert message == (ReplyCode.DENY, b"the server has 4 clients, which is its limit")
    assert (frames.refusals, len(caplog.records)) == (50, 2)


def test_replies_do_not_pile_up_for_a_client_that_does_not_read(frames):
    connection = connect(frames, HELLO * 9)
    connection.transport.producer.pauseProducing()
    connection.write(bytes(MAX_UNREAD_BYTES - 100))
    send(frames, connection, HELLO * 3)
    assert not connection.transport.disconnecting
    send(frames, connection, HELLO)
    assert connection.transport.disconnected
