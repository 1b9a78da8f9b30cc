"""Provides faulty devices to try the checker on, and a simulated NPU. They need only torch."""

from msprobe_lite.testing.faults import FAULTS, Fault
from msprobe_lite.testing.injection import inject
from msprobe_lite.testing.npu.faults import NPU_FAULTS
from msprobe_lite.testing.npu.install import simulate_npu

__all__ = ["FAULTS", "NPU_FAULTS", "Fault", "inject", "simulate_npu"]
