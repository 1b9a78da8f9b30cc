"""Tests the bytes of frames and replies."""

import hashlib
import struct

import pytest

from msprobe_lite.transport.errors import StreamCorrupted
from msprobe_lite.transport.frames import (
    FrameId,
    ReplyCode,
    ReplyDecoder,
    encode_reply,
    encode_server_message,
    frame_header,
)


def test_frame_and_reply_have_upstreams_bytes():
    expected = struct.pack(">QQQQ", 5, 7, 2, 9) + hashlib.md5(b"hello").hexdigest().encode()
    assert frame_header(FrameId(7, 2, 9), [b"he", b"llo"]) == expected
    assert encode_reply(ReplyCode.OK, FrameId(7, 2, 9)) == b"OK___" + struct.pack(">QQQ", 7, 2, 9)


def test_a_server_message_is_decoded_from_single_bytes_unless_it_is_corrupted():
    data, decoder = encode_server_message(ReplyCode.MESSAGE, b"payload"), ReplyDecoder()
    assert [event for byte in data for event in decoder.feed(bytes([byte]))] == [(ReplyCode.MESSAGE, b"payload")]
    with pytest.raises(StreamCorrupted, match="fails its MD5"):
        list(decoder.feed(data[:-1] + b"?"))
