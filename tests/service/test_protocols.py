"""Tests that our own clients get our own stream. tests/upstream covers the clients of mindstudio-probe."""

import pytest
from helpers.clients import frame

from msprobe_lite.records.codec.control import Hello, encode_message
from msprobe_lite.service.protocols import ProtocolDetector
from msprobe_lite.transport.frames import HEADER
from msprobe_lite.transport.server.stream import FrameStream, RemoteHost

HELLO = frame(0, encode_message(Hello("client", "job")))


def open_stream(first_bytes, is_anonymous=False):
    detector = ProtocolDetector(lambda send_message: None)
    return detector.open_stream(first_bytes, RemoteHost("host", is_anonymous), lambda reply: None)


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_our_client_gets_a_plain_stream_and_needs_a_certificate(is_anonymous):
    stream = open_stream(HELLO, is_anonymous)
    assert (type(stream), bool(stream.refusal)) == (FrameStream, is_anonymous)


def test_a_header_alone_decides_nothing_unless_its_length_is_impossible():
    assert open_stream(HELLO[: HEADER.size]) is None
    assert type(open_stream(b"GET / HTTP/1.1\r\n")) is FrameStream
