"""Upstream's names for calls, and ours for the same."""

import re

from msprobe_lite.records.body import Bytes

# In place of an overload. It marks a `Call` that holds an API's positional and keyword arguments, not a schema's.
_MARK = "upstream"
UNNAMED = f"unknown.call.{_MARK}"

_NAME = r"(Functional|Tensor|Torch|NPU|Aten|VF|MindSpeed|Distributed)\.((?:\w{1,40}\.)?\w{1,80})\.\d{1,18}"
CALL_NAME = re.compile(_NAME, re.ASCII)
_IN_BYTES = re.compile(_NAME.encode())
# A pickled call has its name within this many bytes.
NAME_BYTES = 1024


def op_of(name: str) -> str:
    """`Torch.linalg.norm.3` is `torch.linalg_norm.upstream`, which reports show as `Torch.linalg_norm`."""
    match = CALL_NAME.fullmatch(name)
    return f"{match[1].lower()}.{match[2].replace('.', '_')}.{_MARK}" if match else UNNAMED


def is_upstreams(op: str) -> bool:
    return op.endswith(f".{_MARK}")


def name_in(head: Bytes) -> str:
    """From the first bytes of a pickled call, without reading it. Empty if there is none."""
    match = _IN_BYTES.search(bytes(head[:NAME_BYTES]))
    return match[0].decode() if match else ""
