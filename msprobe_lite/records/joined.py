"""The bodies of a collective's members, as one."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import msgspec

from msprobe_lite.records.body import Bytes, Kind, pack, read_header, read_prefix


def encode_joined(bodies: Sequence[Bytes]) -> bytes:
    return b"".join([pack(Kind.JOINED, 0, msgspec.msgpack.encode([len(body) for body in bodies])), *bodies])


def decode_joined(body: bytearray) -> list[bytearray]:
    ends = accumulate(read_header(body, list[int]), initial=read_prefix(body).header_end)
    return [body[start:end] for start, end in pairwise(ends)]
