"""Builds the pickles and frames of mindstudio-probe's clients, without running them."""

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
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.records.codec.opaque import encode_opaque_header
from msprobe_lite.records.metadata import Origin, RoutingHeader
from msprobe_lite.upstream.api.call import ASSUMED_DEVICE
from msprobe_lite.upstream.api.check import check_api
from msprobe_lite.upstream.api.tensors import to_snapshot
from msprobe_lite.upstream.names import to_op_name

MODULES = {
    "1.0.3": "msprobe.pytorch.api_accuracy_checker.tensor_transport_layer.attl",
    "8.1.2": "msprobe.pytorch.api_accuracy_checker.common.utils",
}
ApiData = collections.namedtuple("ApiData", "name args kwargs result step rank")


def pickled(name, args, kwargs, result, *, release="8.1.2", step=0, rank=0, plain_pickle=False):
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
    if plain_pickle:
        Pickler(file).dump(data)
    else:
        torch.save(data, file, pickle_module=types.SimpleNamespace(Pickler=Pickler, __name__="pickle"))
    return file.getvalue()


def frame(body, sequence, *, release="8.1.2", rank=0, step=0):
    checksum = hashlib.md5(body).hexdigest() if release == "1.0.3" else f"{zlib.crc32(body):08x}"
    return struct.pack(">QQQQ", len(body), sequence, rank, step) + checksum.encode() + body


def check_pickle(name, data, **options):
    """Check a pickled call as a worker does."""
    origin = Origin(phase="backward" if name.startswith("Aten.") else "forward")
    head = encode_opaque_header(RoutingHeader(to_op_name(name), origin), 1, "pickle", len(data))
    return check_api(decode_call(bytearray(head + data)), **options)


def check_sent(api, args, kwargs, result, *, release="8.1.2", **options):
    return check_pickle(f"{api}.0", pickled(f"{api}.0", args, kwargs, result, release=release), **options)


def check_dumped(api, args, kwargs, given, produced, device="cpu"):
    def recorded(values):
        return tree_map_only(torch.Tensor, lambda t: to_snapshot(t.cpu(), "npu", requires_grad=t.requires_grad), values)

    def listed(value):
        return [listed(item) for item in value] if isinstance(value, list | tuple) else recorded(value)

    arguments = {"args": listed(args), "kwargs": {k: listed(v) for k, v in kwargs.items()}, "gradients": listed(given)}
    call = Call(to_op_name(f"{api}.0"), Origin(phase="backward"), ASSUMED_DEVICE, arguments, listed(produced))
    return check_api(call, device)
