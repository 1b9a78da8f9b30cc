"""Finds the wrong kernel: recomputes the operator calls of a live PyTorch run on another device."""

import importlib
from typing import TYPE_CHECKING, Any

from msprobe_lite._version import __version__
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.summary import Finding, Summary

if TYPE_CHECKING:
    from msprobe_lite.bench_functions import bench
    from msprobe_lite.cli.loading import load
    from msprobe_lite.session.attaching import attach
    from msprobe_lite.session.ports import watch
    from msprobe_lite.session.ray_hook import ray_hook
    from msprobe_lite.session.session import Session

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

# These need torch, which the server and the commands should not have to wait for.
_LAZY = {
    "attach": "msprobe_lite.session.attaching",
    "bench": "msprobe_lite.bench_functions",
    "Session": "msprobe_lite.session.session",
    "watch": "msprobe_lite.session.ports",
}


def __getattr__(name: str) -> Any:
    if name == "ray_hook":  # every worker of a job loads it, and most never need torch
        return importlib.import_module("msprobe_lite.session.ray_hook").ray_hook
    if name == "load":  # reading a run needs no torch
        return importlib.import_module("msprobe_lite.cli.loading").load
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("torch")  # first, because under `msprobe-lite run` its import loads these modules
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
