"""Tests what the receiving end stores and replies, without a socket."""

import errno
import struct

import pytest
from helpers.clients import frame
from hypothesis import given
from hypothesis import strategies as st

from msprobe_lite.transport.frames import ReplyCode, ReplyDecoder
from msprobe_lite.transport.server.stream import FrameStream


class ListReceiver(list):
    def begin(self, length, checksum):
        self.body = b""

    def write(self, chunk):
        self.body += chunk

    def accept(self):
        self.append(self.body)

    def flush(self):
        pass

    def discard(self):
        self.body = b""


class FullDiskReceiver(ListReceiver):
    def flush(self):
        raise OSError(errno.ENOSPC, "No space left on device")


def receive(chunks, receiver_type=ListReceiver, split_ahead=False):
    bodies, replies = receiver_type(), bytearray()
    stream = FrameStream(lambda send_message: bodies, replies.extend)
    for chunk in [stream.split(chunk) for chunk in chunks] if split_ahead else chunks:
        (stream.feed_split if split_ahead else stream.feed)(chunk)
    return bodies, list(ReplyDecoder().feed(replies))


@given(st.lists(st.binary(max_size=90), max_size=5), st.integers(1, 200), st.booleans())
def test_any_split_of_the_stream_gives_the_same_bodies(sent, size, split_ahead):
    data = b"".join(frame(number, body) for number, body in enumerate(sent))
    bodies, replies = receive(
        [data[start : start + size] for start in range(0, len(data), size)], split_ahead=split_ahead
    )
    assert bodies == sent
    assert [(code, frame_id.sequence) for code, frame_id in replies] == [(ReplyCode.OK, n) for n in range(len(sent))]


def test_a_corrupted_body_gets_an_error_reply_and_the_next_is_accepted():
    bodies, replies = receive([frame(1, b"first")[:-1] + b"?", frame(2, b"second")])
    assert bodies == [b"second"]
    assert [reply.code for reply in replies] == [ReplyCode.ERROR, ReplyCode.OK]


def test_a_frame_that_cannot_be_stored_is_not_acknowledged():
    _, replies = receive([frame(1, b"first") + frame(2, b"second")], FullDiskReceiver)
    assert replies == [(ReplyCode.DENY, b"cannot store a frame: No space left on device")]


@pytest.mark.parametrize(("length", "codes"), [(None, [ReplyCode.OK]), (-1, [ReplyCode.DENY])])
def test_only_a_stream_in_the_middle_of_a_frame_is_refused_for_lack_of_room(length, codes):
    replies = bytearray()
    stream = FrameStream(lambda send_message: ListReceiver(), replies.extend)
    stream.feed(frame(1, b"first")[:length])
    stream.refuse_partial_frame("there is no room")
    assert [reply.code for reply in ReplyDecoder().feed(replies)] == codes


@pytest.mark.parametrize("split_ahead", [False, True])
def test_an_oversized_frame_is_refused_at_its_header(split_ahead):
    chunks = [frame(1, b"early") + struct.pack(">QQQQ32s", 1 << 40, 2, 0, 0, b""), frame(3, b"late")]
    bodies, (_, message) = receive(chunks, split_ahead=split_ahead)
    assert bodies == [b"early"]
    assert message.code is ReplyCode.DENY
    assert b"the limit is" in message.payload
