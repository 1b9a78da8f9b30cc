"""Converts upstream's names for calls into our operator names."""

import re

from msprobe_lite.records.call_kind import UPSTREAM_OVERLOAD
from msprobe_lite.records.codec.envelope import Bytes

UNKNOWN_OP = f"unknown.call.{UPSTREAM_OVERLOAD}"

_NAME = r"(Functional|Tensor|Torch|NPU|Aten|VF|MindSpeed|Distributed)\.((?:\w{1,40}\.)?\w{1,80})\.\d{1,18}"
CALL_NAME = re.compile(_NAME, re.ASCII)
_CALL_NAME_BYTES = re.compile(_NAME.encode())
# A pickled call has its name within this many bytes.
NAME_BYTES = 1024


def to_op_name(name: str) -> str:
    """Return our operator name for one of upstream's call names.

    `Torch.linalg.norm.3` becomes `torch.linalg_norm.upstream`, which reports show as `Torch.linalg_norm`.
    """
    match = CALL_NAME.fullmatch(name)
    return f"{match[1].lower()}.{match[2].replace('.', '_')}.{UPSTREAM_OVERLOAD}" if match else UNKNOWN_OP


def find_call_name(head: Bytes) -> str:
    """Return the name in the first bytes of a pickled call, or "" if there is none. The pickle is not parsed."""
    match = _CALL_NAME_BYTES.search(bytes(head[:NAME_BYTES]))
    return match[0].decode() if match else ""
