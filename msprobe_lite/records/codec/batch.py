"""Packs several bodies into one, so that a worker gets all the parts of a collective together."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import msgspec

from msprobe_lite.records.codec.envelope import BodyKind, Bytes, pack_envelope, read_header, read_prefix


def encode_batch(bodies: Sequence[Bytes]) -> bytes:
    """Return a body whose header lists the lengths of `bodies`, and which holds them one after another."""
    header = msgspec.msgpack.encode([len(body) for body in bodies])
    return b"".join([pack_envelope(BodyKind.BATCH, 0, header), *bodies])


def decode_batch(body: bytearray) -> list[bytearray]:
    """Return copies of the bodies in a batch."""
    ends = accumulate(read_header(body, list[int]), initial=read_prefix(body).header_end)
    return [body[start:end] for start, end in pairwise(ends)]
