"""Finds the wrong kernel: recomputes the operator calls of a live PyTorch run on another device."""

import importlib
from typing import TYPE_CHECKING, Any

from msprobe_lite._version import __version__
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.findings import Finding
from msprobe_lite.records.summary import Summary

if TYPE_CHECKING:
    from msprobe_lite.operators.user_references import bench
    from msprobe_lite.report.dataframe import load
    from msprobe_lite.session.attach import attach
    from msprobe_lite.session.ray_hook import ray_hook
    from msprobe_lite.session.session import Session
    from msprobe_lite.session.watch import watch

__all__ = [
    "Finding",
    "MsprobeError",
    "Session",
    "Summary",
    "__version__",
    "attach",
    "bench",
    "load",
    "ray_hook",
    "watch",
]

# These are imported on first use, so that the server and the commands need not wait for torch.
_LAZY_MODULES = {
    "attach": "session.attach",
    "bench": "operators.user_references",
    "load": "report.dataframe",
    "ray_hook": "session.ray_hook",
    "Session": "session.session",
    "watch": "session.watch",
}
# Every worker of a Ray job loads `ray_hook`, and most of them never need torch.
_WITHOUT_TORCH = ("load", "ray_hook")


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _WITHOUT_TORCH:
        importlib.import_module("torch")  # first, because under `msprobe-lite run` its import loads these modules
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
