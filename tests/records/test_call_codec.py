"""A call survives encoding, and a damaged body is refused."""

import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from msprobe_lite.capture.snapshot.whole import WholeSnapshot
from msprobe_lite.errors import FormatError
from msprobe_lite.records.call import DTYPES, Call, DeviceName
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.codec.control import Hello, decode_message, encode_message


def body_of(**arguments):
    return bytearray(b"".join(encode_call(Call("aten.op.default", arguments=WholeSnapshot(arguments).arguments), 1)))


def round_trip(**arguments):
    return decode_call(body_of(**arguments)).arguments


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_dtype_keeps_its_bits(dtype):
    raw = torch.randint(2 if dtype == torch.bool else 256, (3, 32), dtype=torch.uint8)
    snapshot = round_trip(x=raw.view(dtype))["x"]
    assert snapshot.dtype == dtype
    assert torch.equal(snapshot.tensor().view(torch.uint8), raw)


@given(st.lists(st.integers(0, 4), max_size=4), st.data())
def test_any_layout_keeps_its_values_strides_and_offset(shape, data):
    strides = [data.draw(st.integers(0, 7)) for _ in shape]
    view = torch.arange(200.0).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    snapshot = round_trip(x=view)["x"]
    assert torch.equal(snapshot.tensor(), view)
    assert (snapshot.strides, snapshot.offset) == (view.stride(), view.storage_offset())


def test_flags_and_aliasing_are_kept():
    base = torch.randn(6, dtype=torch.complex64)
    got = round_trip(a=base, same=base, conj=base.conj(), neg=base.conj().imag, own=torch.ones(2, requires_grad=True))
    assert got["a"] is got["same"]
    assert got["a"].storage == got["conj"].storage == got["neg"].storage != got["own"].storage
    assert (got["conj"].conj, got["neg"].neg, got["own"].requires_grad, got["a"].conj) == (True, True, True, False)
    assert torch.equal(got["conj"].tensor(), base.conj())
    assert torch.equal(got["neg"].tensor(), -base.imag)


def test_an_expanded_tensor_costs_only_what_it_stores():
    assert len(body_of(x=torch.ones(1).expand(10**5, 10**5))) < 1000


def test_plain_arguments_keep_their_types():
    values = [1, 1.0, True, None, "mean", 2j, float("inf"), -(2**63), torch.bfloat16, torch.channels_last]
    got = round_trip(values=values, device=torch.device("cpu"))
    assert [(type(value), value) for value in got["values"]] == [(type(value), value) for value in values]
    assert got["device"] == DeviceName("cpu")


@given(st.data())
def test_a_damaged_body_is_a_call_or_a_format_error(data):
    body = body_of(x=torch.ones(2, 3), dims=[1, 2], dtype=torch.half)
    for _ in range(data.draw(st.integers(1, 4))):
        body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    try:
        outcome = decode_call(body[: data.draw(st.sampled_from([None, 10, 60, -1]))])
    except FormatError as error:
        outcome = error
    assert isinstance(outcome, Call | FormatError)


def test_a_later_format_version_is_refused_by_name():
    body = bytearray(encode_message(Hello("client", "job")))
    struct.pack_into(">H", body, 4, 99)
    with pytest.raises(FormatError, match=r"version 99.*upgrade"):
        decode_message(body)
