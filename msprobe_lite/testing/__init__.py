"""A faulty device to try the checker on. It needs torch alone."""

from msprobe_lite.testing.catalogue import FAULTS, Fault
from msprobe_lite.testing.device import inject

__all__ = ["FAULTS", "Fault", "inject"]
