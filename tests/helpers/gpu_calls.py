"""Calls that were recorded on a real GPU."""

import gzip
import struct

import torch

from helpers.files import DATA
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.records.tree import leaves


def recorded_calls():
    with gzip.open(DATA / "gpu_calls.gz") as file:
        while length := file.read(4):
            yield decode_call(bytearray(file.read(*struct.unpack(">I", length))))


def main_output(call):
    """Return the values of the call's first result, or an empty tensor if that is not a floating tensor."""
    first = next(leaves(call.result))[1]
    return first.values if isinstance(first, TensorSnapshot) and first.dtype.is_floating_point else torch.empty(0)


CALLS = list(recorded_calls())
