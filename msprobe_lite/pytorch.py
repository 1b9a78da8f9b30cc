"""Stands in for mindstudio-probe's `msprobe.pytorch`, and has that name too where mindstudio-probe is not installed."""

import torch  # noqa: F401 (first, because under `msprobe-lite run` its import loads the modules below)

from msprobe_lite.stacks.debugger import AclGraphDumper, PrecisionDebugger
from msprobe_lite.stacks.seeds import seed_all

__all__ = ["AclGraphDumper", "PrecisionDebugger", "seed_all"]
