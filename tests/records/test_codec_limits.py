"""The limits on what a client may send."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from msprobe_lite.errors import FormatError
from msprobe_lite.records.call import Call, CallSlice, FullTensor, TensorSnapshot
from msprobe_lite.records.codec import call as call_codec
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.codec.escaping import has_only_plain_strings
from msprobe_lite.records.codec.limits import MAX_STRING_LENGTH, truncate_strings
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import OutputResult, Result, Status


def zeros(*shape, dtype=torch.float32):
    values = torch.zeros(shape, dtype=dtype)
    return TensorSnapshot(values, shape, values.stride())


OP, ORIGIN = "aten.neg.default", Origin()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"result": [[[[[[[[[[1]]]]]]]]]]}, "nested too deeply"),
        ({"result": b"bytes"}, "does not know"),
        ({"result": [zeros(1) for _ in range(5)]}, "5 tensors"),
        ({"result": zeros(*[1] * 65)}, "length <= 64"),
        ({"slices": (CallSlice({}, None, {}, {}, {}),) * 4097}, "4,097 slices"),
        ({"slices": (CallSlice({}, None, {}, {}, {"self": FullTensor("self", (1,) * 65, ())}),)}, "65 dimensions"),
        ({"verdict": Result(OP, Origin(rank=7), Status.PASS)}, "verdict of another"),
        ({"verdict": Result(OP, ORIGIN, Status.ERROR)}, "none of its outputs"),
        ({"verdict": Result(OP, ORIGIN, Status.PASS, "x" * 300_000)}, "bytes of verdict"),
    ],
)
def test_a_call_beyond_a_limit_is_not_decoded(monkeypatch, fields, words):
    monkeypatch.setattr(call_codec, "MAX_TENSORS", 4)
    with pytest.raises(FormatError, match=words):
        decode_call(bytearray(b"".join(encode_call(Call(OP, **fields), 1))))


def test_long_strings_are_truncated_in_every_field():
    def result(text):
        return Result(OP, Origin(module=text), Status.PASS, "short", (OutputResult(text, Status.PASS, "exact"),))

    assert truncate_strings(result("x" * 9999)) == result("x" * (MAX_STRING_LENGTH - 3) + "...")


@given(st.text(st.characters(max_codepoint=0xA0), max_size=12))
@example("\x7f")
@example("\udc80")
@example('12345"6789')
def test_a_record_counts_as_plain_only_if_its_strings_need_no_change(text):
    is_plain = text.isascii() and text.isprintable() and len(text) <= 8 and not set(text) & {'"', "\\"}
    for record in (Origin(module=text), {text: 1.5}, [(None, text)]):
        assert has_only_plain_strings(record, 8) == is_plain
