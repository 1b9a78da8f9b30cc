import hashlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe_lite.transport.dialing import Address
from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.frames import Label, ReplyDecoder, Word, encode_reply, frame_header
from msprobe_lite.transport.inbound import Inbound


class Bodies(list):
    def begin(self, length, checksum):
        self.pieces = b""

    def write(self, piece):
        self.pieces += piece

    def accept(self):
        self.append(self.pieces)

    def flush(self):
        pass

    def discard(self):
        self.pieces = b""


def receive(chunks):
    bodies, replies = Bodies(), bytearray()
    inbound = Inbound(lambda send_note: bodies, replies.extend)
    for chunk in chunks:
        inbound.feed(chunk)
    return bodies, list(ReplyDecoder().feed(replies))


def frame(sequence, body):
    return frame_header(Label(sequence), [body]) + body


def test_frame_and_reply_have_upstreams_bytes():
    expected = struct.pack(">QQQQ", 5, 7, 2, 9) + hashlib.md5(b"hello").hexdigest().encode()
    assert frame_header(Label(7, 2, 9), [b"he", b"llo"]) == expected
    assert encode_reply(Word.OK, Label(7, 2, 9)) == b"OK___" + struct.pack(">QQQ", 7, 2, 9)


@given(st.lists(st.binary(max_size=90), max_size=5), st.integers(1, 200))
def test_any_split_of_the_stream_gives_the_same_bodies(sent, size):
    wire = b"".join(frame(number, body) for number, body in enumerate(sent))
    bodies, replies = receive(wire[start : start + size] for start in range(0, len(wire), size))
    assert bodies == sent
    assert [(reply.word, reply.label.sequence) for reply in replies] == [(Word.OK, n) for n in range(len(sent))]


def test_a_damaged_body_is_answered_error_and_the_next_is_taken():
    bodies, replies = receive([frame(1, b"first")[:-1] + b"?", frame(2, b"second")])
    assert bodies == [b"second"]
    assert [reply.word for reply in replies] == [Word.ERROR, Word.OK]


def test_a_frame_that_cannot_be_stored_is_not_answered(monkeypatch):
    def fail(self):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Bodies, "flush", fail)
    _, replies = receive([frame(1, b"first") + frame(2, b"second")])
    assert replies == [(Word.DENY, b"cannot store a frame: No space left on device")]


@pytest.mark.parametrize(("length", "words"), [(None, [Word.OK]), (-1, [Word.DENY])])
def test_only_a_stream_with_half_a_frame_is_interrupted(length, words):
    replies = bytearray()
    inbound = Inbound(lambda send_note: Bodies(), replies.extend)
    inbound.feed(frame(1, b"first")[:length])
    inbound.interrupt("there is no room")
    assert [reply.word for reply in ReplyDecoder().feed(replies)] == words


def test_an_oversized_frame_is_refused_at_its_header():
    bodies, (note,) = receive([struct.pack(">QQQQ32s", 1 << 40, 1, 0, 0, b""), frame(2, b"late")])
    assert not bodies
    assert note.word is Word.DENY
    assert b"the limit is" in note.payload


@pytest.mark.parametrize(
    ("text", "address"),
    [("gpu:81", ("gpu", 81)), ("gpu", ("gpu", 8000)), ("[::1]:9", ("::1", 9)), ("[::1]", ("::1", 8000))],
)
def test_addresses(text, address):
    assert Address.parse(text) == address


@pytest.mark.parametrize("text", [":80", "gpu:", "gpu:http", "gpu:70000", "https://gpu:80", "::1"])
def test_what_is_not_an_address(text):
    with pytest.raises(LinkError, match="write HOST:PORT"):
        Address.parse(text)
