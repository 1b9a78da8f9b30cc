"""A faulty device to try the checker on. It needs torch alone."""

from msprobe_lite.testing.device import FAULTS, inject

__all__ = ["FAULTS", "inject"]
