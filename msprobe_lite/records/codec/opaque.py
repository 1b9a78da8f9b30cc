"""Encodes a call whose only argument is raw bytes, without torch and before those bytes have arrived."""

import msgspec
from msgspec.msgpack import Ext

from msprobe_lite.records.codec.envelope import BodyKind, alignment_padding, pack_envelope
from msprobe_lite.records.codec.escaping import to_msgpack
from msprobe_lite.records.metadata import DeviceInfo, RoutingHeader

# How `encode_call` refers to the first tensor of a body.
_FIRST_TENSOR = Ext(1, bytes(4))


def encode_opaque_header(header: RoutingHeader, sequence: int, argument: str, nbytes: int) -> bytes:
    """Return the start of a body, which `nbytes` more bytes complete.

    `decode_call` reads the complete body as a call whose `argument` is a uint8 tensor of those bytes.
    """
    stored_fields = {
        "device": DeviceInfo(),
        "tensors": [("uint8", [nbytes], [1], 0, 0, "cpu", False, False, False)],
        "arguments": {argument: _FIRST_TENSOR},
        "result": None,
        "changed": {},
    }
    start = pack_envelope(BodyKind.CALL, sequence, to_msgpack(msgspec.to_builtins(header) | stored_fields))
    return start + bytes(alignment_padding(len(start)) if nbytes else 0)
