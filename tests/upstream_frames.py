"""Writes what mindstudio-probe's clients write, without them."""

import collections
import hashlib
import io
import pickle
import struct
import types
import zlib

import torch
from torch.utils._pytree import tree_map, tree_map_only

from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import decode_call
from msprobe_lite.records.origin import Heading, Origin
from msprobe_lite.records.parcels import parcel_head
from msprobe_lite.upstream.calls import ASSUMED_DEVICE
from msprobe_lite.upstream.judging import check_api
from msprobe_lite.upstream.names import op_of
from msprobe_lite.upstream.values import snapshot

MODULES = {
    "1.0.3": "msprobe.pytorch.api_accuracy_checker.tensor_transport_layer.attl",
    "8.1.2": "msprobe.pytorch.api_accuracy_checker.common.utils",
}
ApiData = collections.namedtuple("ApiData", "name args kwargs result step rank")


def pickled(name, args, kwargs, result, *, release="8.1.2", step=0, rank=0, plainly=False):
    class Pickler(pickle._Pickler):
        def save_global(self, value, name=None):
            if value is ApiData:
                self.write(f"c{MODULES[release]}\nApiData\n".encode())
            elif isinstance(value, torch.memory_format):  # pickle finds no module for it
                self.write(f"ctorch\n{str(value).removeprefix('torch.')}\n".encode())
            else:
                super().save_global(value, name)

    result = tuple(result) if isinstance(result, tuple) else result
    parts = tree_map(lambda value: value.detach() if isinstance(value, torch.Tensor) else value, (args, kwargs, result))
    data, file = ApiData(name, *parts, step, rank), io.BytesIO()
    if plainly:
        Pickler(file).dump(data)
    else:
        torch.save(data, file, pickle_module=types.SimpleNamespace(Pickler=Pickler, __name__="pickle"))
    return file.getvalue()


def frame(body, sequence, *, release="8.1.2", rank=0, step=0):
    checksum = hashlib.md5(body).hexdigest() if release == "1.0.3" else f"{zlib.crc32(body):08x}"
    return struct.pack(">QQQQ", len(body), sequence, rank, step) + checksum.encode() + body


def verdict_on_pickle(name, data, **options):
    """As a worker reaches it."""
    origin = Origin(phase="backward" if name.startswith("Aten.") else "forward")
    head = parcel_head(Heading(op_of(name), origin), 1, "pickle", len(data))
    return check_api(decode_call(bytearray(head + data)), **options)


def verdict_on(api, args, kwargs, result, *, release="8.1.2", **options):
    return verdict_on_pickle(f"{api}.0", pickled(f"{api}.0", args, kwargs, result, release=release), **options)


def verdict_on_dumped(api, args, kwargs, given, produced, judge="cpu"):
    def recorded(values):
        return tree_map_only(torch.Tensor, lambda t: snapshot(t.cpu(), "npu", requires_grad=t.requires_grad), values)

    def listed(value):
        return [listed(item) for item in value] if isinstance(value, list | tuple) else recorded(value)

    arguments = {"args": listed(args), "kwargs": {k: listed(v) for k, v in kwargs.items()}, "gradients": listed(given)}
    call = Call(op_of(f"{api}.0"), Origin(phase="backward"), ASSUMED_DEVICE, arguments, listed(produced))
    return check_api(call, judge)
