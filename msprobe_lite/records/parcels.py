"""A call whose only argument is a run of bytes. It can be begun before they have come, and without torch."""

import msgspec
from msgspec.msgpack import Ext

from msprobe_lite.records.body import Kind, pack, padding
from msprobe_lite.records.escaping import to_msgpack
from msprobe_lite.records.origin import Device, Heading

_FIRST_TENSOR = Ext(1, bytes(4))


def parcel_head(heading: Heading, sequence: int, argument: str, nbytes: int) -> bytes:
    """With `nbytes` more behind it, this is a body that `decode_call` reads, and the argument is a uint8 tensor."""
    tensor = ("uint8", [nbytes], [1], 0, 0, "cpu", False, False, False)
    rest = {"device": Device(), "tensors": [tensor], "arguments": {argument: _FIRST_TENSOR}, "result": None}
    head = pack(Kind.CALL, sequence, to_msgpack(msgspec.structs.asdict(heading) | rest | {"changed": {}}))
    return head + bytes(padding(len(head)) if nbytes else 0)
